"""What all readers of NumPy's files share: the header, which is not trusted, and how an archive shows damage."""

import io
import tokenize
import warnings
import zipfile
import zlib
from typing import IO, Any, NamedTuple

import numpy as np

try:
    from lzma import LZMAError
except ImportError:  # A Python that was built without it.
    LZMAError = RuntimeError  # type: ignore[assignment,misc]

#: zipfile reports damage with all of these. RuntimeError covers encryption and unknown compression.
ARCHIVE_FAULTS = (zipfile.BadZipFile, zlib.error, LZMAError, EOFError, RuntimeError, ValueError, OverflowError)
# NumPy reads as many bytes as the header claims for itself before it checks that number against this one.
_MOST_BYTES = 10_000 + 12
# The header is a Python literal, so the parser's own faults come through.
_FAULTS = (LookupError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError)


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def read_npy_header(stream: IO[bytes], newest: int = 3) -> NpyHeader:
    """Leaves the stream at the first value.

    Raises:
        ValueError: It is damaged, or of a later version of the format than `newest`.
    """
    start = io.BytesIO(stream.read(_MOST_BYTES))
    major, minor = np.lib.format.read_magic(start)
    if not 1 <= major <= newest or minor:
        raise ValueError(f"format version {major}.{minor}")
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            header = NpyHeader(*read(start))
    except _FAULTS as error:
        raise ValueError(str(error)) from error
    stream.seek(start.tell())
    return header
