"""Writes a safetensors file, one tensor at a time. The library's own writer needs all of them in memory at once."""

import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onnxferry.io.files import checksum
from onnxferry.torch.dtypes import T, carrier
from onnxferry.torch.program import StateEntry

_CODES = {
    T.DOUBLE: "F64",
    T.FLOAT: "F32",
    T.FLOAT16: "F16",
    T.BFLOAT16: "BF16",
    T.BOOL: "BOOL",
    T.INT64: "I64",
    T.INT32: "I32",
    T.INT16: "I16",
    T.INT8: "I8",
    T.UINT64: "U64",
    T.UINT32: "U32",
    T.UINT16: "U16",
    T.UINT8: "U8",
    T.FLOAT8E4M3FN: "F8_E4M3",
    T.FLOAT8E5M2: "F8_E5M2",
}
_LENGTH = struct.Struct("<Q")
_OWN_DIGEST, _BLANK = "onnxferry.tensors.sha256", "0" * 64
_CHUNK_ELEMENTS, _LONGEST_HEADER = 2**20, 100_000_000


def write_weights(path: Path, tensors: Mapping[str, StateEntry], metadata: Mapping[str, str]) -> None:
    # The other 8-bit floats are stored as float32, and narrow again when they are loaded.
    dtypes = {name: carrier(t.dtype) if carrier(t.dtype) in _CODES else T.FLOAT for name, t in tensors.items()}
    # Wide types come first, so that each tensor is aligned.
    names = sorted(tensors, key=lambda name: -dtypes[name].itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt", _OWN_DIGEST: _BLANK, **metadata}}
    offset = 0
    for name in names:
        end = offset + math.prod(tensors[name].shape) * int(dtypes[name].itemsize)
        header[name] = {"dtype": _CODES[dtypes[name]], "shape": tensors[name].shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH.size)
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(text)) + text)
        for name in names:
            array = np.atleast_1d(tensors[name].read())
            rows = max(1, _CHUNK_ELEMENTS // max(1, math.prod(array.shape[1:])))
            for start in range(0, len(array), rows):
                file.write(array[start : start + rows].astype(dtypes[name].numpy(), copy=False).tobytes())
            del array
        file.flush()
        file.seek(_LENGTH.size + text.index(_BLANK.encode()))
        file.write(checksum(path, _LENGTH.size + len(text)).encode())


def untouched_metadata(path: Path) -> dict[str, str]:
    """Empty unless `write_weights` wrote the file, and its tensors have not changed since."""
    try:
        with path.open("rb") as file:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            metadata = dict(json.loads(file.read(min(length, _LONGEST_HEADER)))["__metadata__"])
        return metadata if metadata.pop(_OWN_DIGEST) == checksum(path, _LENGTH.size + length) else {}
    except (OSError, ValueError, TypeError, KeyError, struct.error):
        return {}
