"""Opens and reads files so that every failure is a refusal that names the file."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxferry.errors import InputError

COPY_AGAIN = "Copy it from the run again, or pick another snapshot with --snapshot."


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot be read: {error.strerror or error}. Check the path and its permissions.")


@contextmanager
def opened(path: Path) -> Iterator[io.FileIO]:
    """The file, unbuffered. An OSError raised inside is blamed on it, so do no other I/O there."""
    try:
        with io.FileIO(path) as file:
            yield file
    except OSError as error:
        raise unreadable(path, error) from error


def size_of(file: io.FileIO) -> int:
    return os.fstat(file.fileno()).st_size


def read_at(file: io.FileIO, offset: int, count: int) -> bytes:
    """Up to `count` bytes from `offset` on."""
    file.seek(offset)
    return file.read(count)
