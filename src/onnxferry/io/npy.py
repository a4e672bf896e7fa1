"""Reads NumPy's files without trusting them: nothing is unpickled, and a header alone allocates nothing."""

import io
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

try:
    from lzma import LZMAError
except ImportError:  # A Python that was built without it.
    LZMAError = RuntimeError  # type: ignore[assignment,misc]

#: zipfile reports damage with all of these. RuntimeError covers encryption and unknown compression.
ARCHIVE_FAULTS = (zipfile.BadZipFile, zlib.error, LZMAError, EOFError, RuntimeError, ValueError, OverflowError)
# NumPy reads as many bytes as the header claims for itself before it checks that number against this one.
_MOST_BYTES = 10_000 + 12
# The header is a Python literal, so the parser's own faults come through.
_FAULTS = (ValueError, LookupError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError)


class NpyError(Exception):
    """The message completes a sentence that starts with the file's name."""


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


@contextmanager
def open_array(path: Path, key: str | None = None) -> Iterator[tuple[IO[bytes], int]]:
    """An npy file, or the array `key` of an npz file, and its size in bytes."""
    try:
        if key is None:
            with path.open("rb") as stream:
                yield stream, path.stat().st_size
            return
        with zipfile.ZipFile(path) as archive:
            if f"{key}.npy" not in archive.namelist():
                raise NpyError(f"has no array named {key!r}")
            with archive.open(info := archive.getinfo(f"{key}.npy")) as member:
                yield member, info.file_size
    except OSError as error:
        raise NpyError(f"cannot be read ({error.strerror or error})") from error
    except ARCHIVE_FAULTS as error:
        raise NpyError("is damaged, or is not a NumPy file") from error


def read_header(stream: IO[bytes], newest: int = 3, *, only_numbers: bool = False) -> NpyHeader:
    """Leaves the stream at the first value. `newest` is the last version of the format to accept."""
    start = io.BytesIO(stream.read(_MOST_BYTES))
    try:
        major, minor = np.lib.format.read_magic(start)
        if not 1 <= major <= newest or minor:
            raise NpyError(f"has a NumPy header of version {major}.{minor}")
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            header = NpyHeader(*read(start))
    except _FAULTS as error:
        raise NpyError("does not start with a NumPy header") from error
    if header.dtype.hasobject:
        advice = "" if only_numbers else ". Store strings as str arrays, and a sequence as name[0], name[1] and so on"
        raise NpyError(f"holds pickled Python objects, which are never loaded{advice}")
    if only_numbers and header.dtype.kind not in "fiu":
        raise NpyError(f"holds values of type {header.dtype}, not real numbers")
    if any(isinstance(size, bool) or size < 0 for size in header.shape):
        raise NpyError(f"claims the impossible shape {list(header.shape)}")
    stream.seek(start.tell())
    return header


def check_length(header: NpyHeader, held: int) -> None:
    """`held` bytes follow the header."""
    if (declared := math.prod(header.shape) * header.dtype.itemsize) > held:
        raise NpyError(
            f"declares more than it holds, so it is cut short: {header.dtype.name}{list(header.shape)} needs "
            f"{declared:,} bytes, and there are {held:,}"
        )


def read_array(stream: IO[bytes], size: int, *, only_numbers: bool = False) -> NDArray[Any]:
    """From a stream of `size` bytes, in this machine's byte order. NumPy alone would allocate all that is declared."""
    header = read_header(stream, only_numbers=only_numbers)
    check_length(header, size - stream.tell())
    stream.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            array: NDArray[Any] = np.lib.format.read_array(stream, allow_pickle=False)
    except (ValueError, TypeError, OverflowError) as error:
        raise NpyError("is not a whole NumPy array") from error
    except MemoryError as error:
        raise NpyError("declares more bytes than fit in memory") from error
    return array.astype(array.dtype.newbyteorder("="), copy=False)
