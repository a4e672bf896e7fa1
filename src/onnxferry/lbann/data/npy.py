"""Reads NumPy's files without trusting them: nothing is unpickled, and no header decides an allocation."""

import io
import lzma
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
_MAX_HEADER_BYTES = 10_000
_CHUNK_BYTES = 1 << 20
# The header is a Python literal, so the parser's own faults come through.
_HEADER_FAULTS = (ValueError, LookupError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError)
# zipfile reports damage with all of these. RuntimeError covers encryption and unknown compression.
_ARCHIVE_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OverflowError)


class NpyError(Exception):
    """The message completes a sentence that starts with the file's name."""


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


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
    except _ARCHIVE_FAULTS as error:
        raise NpyError("is damaged, or is not a NumPy file") from error


def read_header(stream: IO[bytes]) -> Header:
    """Leaves the stream at the first value."""
    # NumPy reads as many bytes as the header claims for itself before it checks that number.
    start = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
    try:
        with warnings.catch_warnings(action="ignore"):
            header = Header(*_HEADER_READERS[np.lib.format.read_magic(start)](start))
    except _HEADER_FAULTS as error:
        raise NpyError("does not start with a NumPy header") from error
    if header.dtype.hasobject:
        raise NpyError("holds pickled objects, which are never loaded")
    if header.dtype.kind not in "fiu":
        raise NpyError(f"holds values of type {header.dtype}, not real numbers")
    if any(isinstance(size, bool) or size < 0 for size in header.shape):
        raise NpyError(f"claims the impossible shape {list(header.shape)}")
    stream.seek(start.tell())
    return header


def read_values(stream: IO[bytes], header: Header) -> NDArray[Any]:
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
