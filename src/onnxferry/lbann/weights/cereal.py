"""Finds the weights in a checkpoint's `model.bin`, a cereal archive with no header, field names or record lengths.

Layers cannot be parsed without every release's classes, so the file is scanned for the one pattern that starts each
thing of interest: a new id (32 bits, top bit set) and a length-prefixed string. That is either a type's name on its
first use, or a weights object and its name. Matrices are jumped over, so only the small records between them are read.
"""

import io
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxferry.errors import InputError, OnnxferryError
from onnxferry.lbann.weights.dense import DenseMatrix
from onnxferry.lbann.weights.grid import Distribution
from onnxferry.lbann.weights.reading import opened, read_at, size_of

_NEW_ID = 0x8000_0000
_ID_AND_LENGTH = struct.Struct("<IQ")
# The id's top byte, then a length below 65,536. A look-ahead, so that a false start cannot hide a true one.
_NEW_ID_AND_STRING = re.compile(rb"\x80(?=..\0{6})", re.DOTALL)
_MATRIX_TYPE = re.compile(rb"DistMatrix\(([\w:]+),(STAR|MC|MR|VC|VR),(STAR|MC|MR|VC|VR),(\w+)\)")
_WEIGHTS_TYPE = re.compile(rb"data_type_weights\([\w:]+\)")
_SIZES = (struct.Struct("<4I"), struct.Struct("<4Q"))
_WINDOW_BYTES = 1 << 14
_WINDOW_OVERLAP = 64


@dataclass(frozen=True)
class Record:
    """One weights object: its whole shape, and the piece of it that this file holds."""

    shape: tuple[int, int]
    distribution: Distribution
    piece: DenseMatrix
    on_gpu: bool


@dataclass(frozen=True)
class _MatrixType:
    dtype: np.dtype[np.floating]
    distribution: Distribution
    on_gpu: bool


class Archive:
    """The weights records of one `model.bin`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[str, Record] = {}
        #: Whether the file ends inside a matrix.
        self.truncated = False
        #: Whether records have the `sharded` byte; None if there is no record.
        self.knows_sharding: bool | None = None
        self._matrix_types: dict[int, _MatrixType] = {}
        self._weights_types: set[int] = set()
        with opened(path) as file:
            self._scan(file, size_of(file))

    def _scan(self, file: io.FileIO, size: int) -> None:
        position = 0
        # An optimizer's matrices start like their weights' matrix, and are as long.
        state_header, state_bytes = b"", 0
        while position < size:
            window = read_at(file, position, _WINDOW_BYTES)
            state = window.find(state_header) if state_header else -1
            for match in _NEW_ID_AND_STRING.finditer(window, 0, len(window) if state < 0 else state):
                if found := self._read_named(file, position + match.start() - 3, size):
                    position, state_header, state_bytes = found
                    break
            else:
                if state >= 0:
                    position += state + len(state_header) + state_bytes
                elif len(window) < _WINDOW_BYTES:
                    break
                else:
                    position += _WINDOW_BYTES - _WINDOW_OVERLAP
        self.truncated = position > size

    def _read_named(self, file: io.FileIO, at: int, size: int) -> tuple[int, bytes, int] | None:
        """Takes note of a type or a weights object. For the latter: its values' end, their header and their length."""
        named = _id_and_string(file, at) if at >= 4 else None
        if named is None:
            return None
        new_id, text, end = named
        if _WEIGHTS_TYPE.fullmatch(text):
            self._weights_types.add(new_id)
            named = _id_and_string(file, end)
            return self._read_weights(file, named[1], named[2], size) if named else None
        if matrix_type := _parse_matrix_type(text):
            self._matrix_types[new_id] = matrix_type
        elif int.from_bytes(read_at(file, at - 4, 4), "little") in self._weights_types:
            return self._read_weights(file, text, end, size)
        return None

    def _read_weights(self, file: io.FileIO, name: bytes, at: int, size: int) -> tuple[int, bytes, int] | None:
        # The name is followed by `frozen` and, in late versions, `sharded`. Only the true count leads to a known type.
        for flags in (1, 2):
            typed = self._matrix_type_at(file, at + flags)
            sized = _sizes_at(file, typed[1]) if typed else None
            if not typed or not sized:
                continue
            (matrix_type, start), (header, (height, width, piece_height, piece_width)) = typed, sized
            start += len(header)
            nbytes = piece_height * piece_width * matrix_type.dtype.itemsize
            if start + nbytes <= size:
                piece = DenseMatrix(self.path, start, piece_height, piece_width, matrix_type.dtype)
                record = Record((height, width), matrix_type.distribution, piece, matrix_type.on_gpu)
                self._add(name.decode(errors="replace"), record)
                self.knows_sharding = flags == 2
            return start + nbytes, header, nbytes
        return None

    def _matrix_type_at(self, file: io.FileIO, at: int) -> tuple[_MatrixType, int] | None:
        if known := self._matrix_types.get(int.from_bytes(read_at(file, at, 4), "little")):
            return known, at + 4
        named = _id_and_string(file, at)
        if named and (matrix_type := _parse_matrix_type(named[1])):
            self._matrix_types[named[0]] = matrix_type
            return matrix_type, named[2]
        return None

    def _add(self, name: str, record: Record) -> None:
        if name in self.records:
            raise InputError(
                f"{self.path}: holds two weights objects named {name!r}, and nothing tells which is the model's. "
                "Use a dump_weights or save_model snapshot of this run."
            )
        self.records[name] = record


def is_archive(path: Path) -> bool:
    """Whether the file starts as an archive does: with the model's name."""
    try:
        with opened(path) as file:
            head = file.read(264)
    except OnnxferryError:
        return False
    length = int.from_bytes(head[:8], "little")
    return 0 < length <= len(head) - 8 and min(head[8 : 8 + length]) >= ord(" ")


def _id_and_string(file: io.FileIO, at: int) -> tuple[int, bytes, int] | None:
    """A new id, the string after it, and where that ends."""
    head = read_at(file, at, _ID_AND_LENGTH.size)
    if len(head) < _ID_AND_LENGTH.size:
        return None
    new_id, length = _ID_AND_LENGTH.unpack(head)
    if not (new_id & _NEW_ID and 0 < length < 1 << 16):
        return None
    return new_id - _NEW_ID, file.read(length), at + len(head) + length


def _parse_matrix_type(text: bytes) -> _MatrixType | None:
    match = _MATRIX_TYPE.fullmatch(text)
    if not match:
        return None
    element, rows, columns, device = (group.decode() for group in match.groups())
    code = "<f2" if "half" in element or "fp16" in element else {"float": "<f4", "double": "<f8"}.get(element)
    return _MatrixType(np.dtype(code), (rows, columns), device == "GPU") if code else None


def _sizes_at(file: io.FileIO, at: int) -> tuple[bytes, tuple[int, ...]] | None:
    """A pointer's "not null" byte, the whole matrix's height and width, and the stored piece's."""
    head = read_at(file, at, 1 + _SIZES[-1].size)
    for layout in _SIZES:
        if head[:1] == b"\1" and len(head) > layout.size:
            height, width, piece_height, piece_width = sizes = layout.unpack_from(head, 1)
            if height and width and piece_height <= height and piece_width <= width:
                return head[: 1 + layout.size], sizes
    return None
