"""How a model's inputs and outputs appear in a SavedModel's signature, which can hold nothing but tensors.

A sequence `s` is three vectors: `s_values`, all elements flattened and joined; `s_dims`, their shapes joined; and
`s_ranks`, the rank of each. An optional `o` is its value, and the scalar `o_present`.
"""

import keyword
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.types import shape_text
from onnxferry.data import Data
from onnxferry.errors import InputError, listed
from onnxferry.graph.names import UniqueNames
from onnxferry.graph.tensors import decoded
from onnxferry.tensorflow import containers
from onnxferry.tensorflow.containers import Item, ValueSpec, kind_of
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.packing import PARTS, pack_sequence, unpack_sequence
from onnxferry.tensorflow.sizes import asserted
from onnxferry.tensorflow.tensors import Computed, Order, TensorOperand, channels_last
from onnxferry.tensorflow.types import DType, signature_type

SIGNATURE = "serving_default"
# What the REST interface of TensorFlow Serving reads and writes.
_JSON_TYPES = {"float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint32", "uint64", "bool", "string"}


@dataclass(frozen=True)
class Port:
    """One input or output of the ONNX model, with the keys of the tensors that stand for it."""

    name: str
    kind: ValueSpec
    keys: tuple[str, ...]
    #: The order of a tensor's axes in the signature.
    order: Order = None
    #: For a sequence of maps, the key of each column.
    labels: tuple[int | str, ...] | None = None

    @property
    def fits_json(self) -> bool:
        return self.dtype.name in _JSON_TYPES

    @property
    def dtype(self) -> DType:
        return signature_type(self.kind.narrow) if self.kind.narrow else self.kind.dtype

    def specs(self) -> list[Any]:
        shape = self.kind.shape
        shape = tuple(shape[axis] for axis in self.order) if shape and self.order else shape
        forms: list[tuple[Any, DType]] = [(None if self.kind.optional else shape, self.dtype)]
        if self.kind.sequence:
            forms = [([None], self.dtype), ([None], tf.int64), ([None], tf.int64)]
        forms += [([], tf.bool)] * self.kind.optional
        return [tf.TensorSpec(*form, name=key) for form, key in zip(forms, self.keys, strict=True)]

    def describe(self) -> list[tuple[str, str, str]]:
        """For each tensor: its key, its type and shape, and the ONNX name if that differs."""
        rows = []
        for spec in self.specs():
            shape = "" if spec.shape.rank is None else shape_text(spec.shape)
            notes = [f"for {self.name}"] * (spec.name != self.name) + ["channels last"] * bool(self.order)
            notes += [] if self.labels is None else [f"a column for each of {listed(self.labels)}"]
            rows.append((spec.name, spec.dtype.name + shape, ", ".join(notes)))
        return rows

    def receive(self, parts: Iterator[TfTensor]) -> Item:
        """In the graph: the value that the signature's tensors stand for."""
        payload, *rest = (next(parts) for _ in self.keys)
        payload = tf.cast(payload, self.kind.dtype) if self.kind.narrow else payload
        if self.order:
            return Computed(payload, self.order, narrow=self.kind.narrow)
        if self.kind.sequence:
            payload, rest = _to_list(payload, *rest[:2]), rest[2:]
        return containers.unflatten(iter([payload, *rest]), self.kind)

    def send(self, item: Item) -> dict[str, TfTensor]:
        """In the graph: the signature's tensors for a value."""
        payload, *rest = (
            [item.get(self.order)]
            if isinstance(item, TensorOperand) and self.order
            else containers.flatten(item, self.kind)
        )
        if self.kind.sequence:
            payload, *layout = _from_list(payload, self.kind.dtype)
            rest = [*layout, *rest]
        return dict(zip(self.keys, [tf.cast(payload, self.dtype) if self.kind.narrow else payload, *rest], strict=True))

    def encode(self, data: Data) -> list[NDArray[Any]]:
        """What a caller sends."""
        dtype = self.dtype.as_numpy_dtype
        present = [np.array(data is not None)] * self.kind.optional
        if self.order:
            return [np.ascontiguousarray(np.asarray(data).transpose(self.order), dtype)]
        if not self.kind.sequence:
            return [np.asarray([] if data is None else data).astype(dtype, copy=False), *present]
        return [*pack_sequence("", map(np.asarray, data or ()), dtype).values(), *present]

    def decode(self, parts: Sequence[Any]) -> Data:
        """What a caller makes of the tensors that come back."""
        if self.kind.optional and not parts[-1]:
            return None
        values = decoded(np.asarray(parts[0], self.dtype.as_numpy_dtype))
        if self.labels is not None:
            return [dict(sorted(zip(self.labels, row.tolist(), strict=True))) for row in values]
        if self.kind.narrow:
            values = values.astype(self.kind.narrow.numpy())
        if not self.kind.sequence:
            return values.transpose(np.argsort(self.order)) if self.order else values
        return [*unpack_sequence("", dict(zip(PARTS, (values, *parts[1:3]), strict=True)))]


def ports(kinds: Sequence[tuple[str, ValueSpec]], moved: Collection[str], *, inputs: bool) -> list[Port]:
    """Gives out the keys. Names that need no change come first, so that they never yield to one that was changed.

    Those in `moved` get their channels last.
    """

    def identity(key: str) -> str:
        # TensorFlow names its placeholders in lower case.
        return argument_name(key).lower() if inputs else key

    wanted = [
        (place, name + suffix)
        for place, (name, kind) in enumerate(kinds)
        for suffix in [*(PARTS if kind.sequence else [""]), *["_present"] * kind.optional]
    ]
    keys: dict[tuple[int, str], str] = {}
    names = UniqueNames(separator="_", identity=identity)
    for place, name in sorted(wanted, key=lambda pair: _accepted(pair[1], inputs) != kinds[pair[0]][0]):
        keys[place, name] = names.fresh(_accepted(name, inputs))
    return [
        Port(
            name,
            kind,
            tuple(keys[key] for key in wanted if key[0] == place),
            _moved(name, kind) if name in moved else None,
        )
        for place, (name, kind) in enumerate(kinds)
    ]


def _moved(name: str, kind: ValueSpec) -> Order:
    if kind.sequence or kind.optional or len(kind.shape or ()) < 3:
        raise InputError(f"--channels-last: {name!r} is not a tensor that is known to have 3 axes or more.")
    return channels_last(len(kind.shape or ()))


def argument_name(key: str) -> str:
    """The keyword by which Python's callers pass an input."""
    name = re.sub(r"\W", "_", key)
    return name if name[0].isalpha() else f"arg_{name}"


def output_kind(item: Item, value: ir.Value) -> ValueSpec:
    kind = kind_of(item)
    optional = kind.optional or isinstance(value.type, ir.OptionalType)
    return ValueSpec(kind.dtype, kind.shape, kind.narrow, kind.sequence, optional)


def _accepted(name: str, is_input: bool) -> str:
    """TensorFlow's names are made of these characters. An input's is also that of a Python argument."""
    key = re.sub(r"[^A-Za-z0-9_./-]", "_", name) or "_"
    if not is_input:
        return key
    key = key if key[0].isalpha() else f"arg_{key}"
    return f"{key}_" if keyword.iskeyword(key) or key == "self" else key


def _to_list(values: TfTensor, dims: TfTensor, ranks: TfTensor) -> TfTensor:
    def step(place: TfTensor, value: TfTensor, dim: TfTensor, handle: TfTensor) -> list[TfTensor]:
        shape = tf.slice(dims, [dim], [ranks[place]])
        count = tf.reduce_prod(shape)
        element = tf.reshape(tf.slice(values, [value], [count]), shape)
        return [place + 1, value + count, dim + ranks[place], containers.append(handle, element)]

    zero, length = tf.constant(0, tf.int64), tf.size(ranks, tf.int64)
    start = [zero, zero, zero, containers.empty_list(values.dtype)]
    _, value, dim, handle = tf.while_loop(lambda place, *_: place < length, step, start)
    used = (value == tf.size(values, tf.int64)) & (dim == tf.size(dims, tf.int64))
    fits = used & tf.reduce_all(tf.concat([dims, ranks], 0) >= 0)
    return asserted(handle, fits, "a sequence's values, dims and ranks do not agree")


def _from_list(handle: TfTensor, dtype: DType) -> list[TfTensor]:
    def parts(place: TfTensor) -> list[TfTensor]:
        element = containers.element_at(handle, place, dtype)
        shape = tf.shape(element, tf.int64)
        return [tf.reshape(element, [-1]), shape, tf.shape(shape, tf.int64)]

    dtypes = dtype, tf.int64, tf.int64
    lists = containers.build_lists(containers.list_length(handle), dtypes, parts)
    return [tf.reshape(containers.concat_list(*pair, ()), [-1]) for pair in zip(lists, dtypes, strict=True)]
