"""Opens and reads files so that every failure is a refusal that names the file."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxferry.io.files import reading

COPY_AGAIN = "Copy it from the run again, or pick another snapshot with --snapshot."


@contextmanager
def opened(path: Path) -> Iterator[io.FileIO]:
    """The file, unbuffered. An OSError raised inside is blamed on it, so do no other I/O there."""
    with reading(path), io.FileIO(path) as file:
        yield file


def size_of(file: io.FileIO) -> int:
    return os.fstat(file.fileno()).st_size


def read_at(file: io.FileIO, offset: int, count: int) -> bytes:
    """Up to `count` bytes from `offset` on."""
    file.seek(offset)
    return file.read(count)
