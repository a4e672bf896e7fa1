"""Reads NumPy's files without trusting them: nothing is unpickled, and no header decides an allocation."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from onnxferry.io.npy_header import ARCHIVE_FAULTS, NpyHeader, read_npy_header

_CHUNK_BYTES = 1 << 20


class NpyError(Exception):
    """The message completes a sentence that starts with the file's name."""


@contextmanager
def open_array(path: Path, key: str | None = None) -> Iterator[IO[bytes]]:
    """Opens an npy file, or the array `key` of an npz file."""
    try:
        if key is None:
            with path.open("rb") as stream:
                yield stream
            return
        with zipfile.ZipFile(path) as archive:
            if f"{key}.npy" not in archive.namelist():
                raise NpyError(f"has no array named {key!r}")
            with archive.open(f"{key}.npy") as member:
                yield member
    except OSError as error:
        raise NpyError(f"cannot be read ({error.strerror or error})") from error
    except ARCHIVE_FAULTS as error:
        raise NpyError("is damaged, or is not a NumPy file") from error


def read_header(stream: IO[bytes]) -> NpyHeader:
    """Leaves the stream at the first value."""
    try:
        header = read_npy_header(stream, newest=2)
    except ValueError as error:
        raise NpyError("does not start with a NumPy header") from error
    if header.dtype.hasobject:
        raise NpyError("holds pickled objects, which are never loaded")
    if header.dtype.kind not in "fiu":
        raise NpyError(f"holds values of type {header.dtype}, not real numbers")
    if any(isinstance(size, bool) or size < 0 for size in header.shape):
        raise NpyError(f"claims the impossible shape {list(header.shape)}")
    return header


def read_values(stream: IO[bytes], header: NpyHeader) -> NDArray[Any]:
    size = math.prod(header.shape) * header.dtype.itemsize
    data = bytearray()
    while len(data) < size and (chunk := stream.read(min(_CHUNK_BYTES, size - len(data)))):
        data += chunk
    if len(data) < size:
        raise NpyError(f"is cut short: its header promises {size:,} bytes of values, and it holds {len(data):,}")
    # Reading to the end also makes zipfile compare the checksum.
    if stream.read(1):
        raise NpyError("holds more bytes than its header accounts for")
    values = np.frombuffer(data, header.dtype).astype(header.dtype.newbyteorder("="), copy=False)
    return values.reshape(header.shape, order="F" if header.fortran_order else "C")
