"""What an op's converter works with: the node's operands, the types of its results, and where the batch lies."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx
import onnx_ir as ir

from onnxferry.analysis.nodes import Inferred
from onnxferry.analysis.sharing import owner
from onnxferry.analysis.symbolic import Size
from onnxferry.analysis.types import fixed_sizes, shape_text
from onnxferry.analysis.weights import role_of
from onnxferry.converter_table import refuse_unknown_choices
from onnxferry.data import Array
from onnxferry.graph import scopes
from onnxferry.graph.schemas import attribute_value, standard_schema, stated_attributes
from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.arithmetic import SampleOrNumber
from onnxferry.lbann.from_onnx.net import InexpressibleError, MixedSamplesError, Net, Sample, Step, Stored, plain_name
from onnxferry.lbann.from_onnx.values import Batch, BatchedDims, Const, Flow, Known, Unknown
from onnxferry.lbann.model.network import Dims

_NOT_NUMBERS = (ir.DataType.STRING, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)


class NodeContext:
    """Converts one node after another."""

    def __init__(self, net: Net, batch_size: Size, opset: int) -> None:
        self.net, self.batch_size, self.opset = net, batch_size, opset
        self.node: ir.Node
        self.schema: onnx.defs.OpSchema
        self.operands: Sequence[Known | None] = ()
        self.types: list[Unknown] = []
        self.inferred = Inferred()
        # The dense layers without a bias, by their ONNX values. An Add that follows can become that bias.
        self.unbiased: dict[ir.Value, Step] = {}
        self._shared: dict[tuple[tuple[Const, ...], Hashable], Stored] = {}

    def begin(self, node: ir.Node, operands: Sequence[Known | None], types: list[Unknown], inferred: Inferred) -> None:
        self.node, self.operands, self.types, self.inferred = node, operands, types, inferred
        schema = standard_schema(node.op_type, self.opset)
        assert schema is not None
        self.schema = schema
        refuse_unknown_choices(node.op_type, stated_attributes(node))

    def refuse(self, cause: str) -> NoReturn:
        raise InexpressibleError(cause)

    def refuse_mixing(self, how: str) -> NoReturn:
        raise MixedSamplesError(f"it mixes the samples of a batch: {how}")

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute_value(self.node, self.schema, name, default)

    def operand(self, place: int) -> Known | None:
        return self.operands[place] if place < len(self.operands) else None

    def known(self, place: int) -> Known:
        return self.operand(place) or self.refuse(f"input {place} is missing.")

    def flow(self, place: int = 0) -> Flow:
        if not isinstance(x := self.known(place), Flow):
            self.refuse(f"input {place} is a constant while another is computed, which LBANN's layers do not allow.")
        return x

    def const(self, place: int, what: str) -> Const:
        if not isinstance(x := self.known(place), Const):
            self.refuse(f"LBANN needs a constant for its {what}.")
        return x

    def ints(self, place: int, name: str, default: Any = None) -> Any:
        """A list of numbers that is an input in newer opsets, and an attribute in older ones."""
        if (x := self.operand(place)) is None:
            return self.attribute(name, default)
        if isinstance(x, Flow):
            self.refuse(f"LBANN's shapes are fixed, so it needs a constant for its {name}.")
        return x.array().ravel().tolist()

    def is_used(self, output: int) -> bool:
        return any(map(scopes.is_used, self.node.outputs[output : output + 1]))

    @property
    def shape(self) -> BatchedDims:
        """Of the first result, with the batch."""
        return self.shape_of(0)

    def shape_of(self, output: int) -> BatchedDims:
        if (shape := self.types[output].shape) is None:
            self.refuse("the shape of its result depends on the data, and LBANN's shapes are fixed.")
        return shape

    @property
    def is_integer(self) -> bool:
        dtype = self.types[0].dtype
        return dtype is not None and dtype.is_integer()

    def axis(self, axis: int, x: Flow, *, within_sample: bool = True) -> int:
        """An axis counted from the front. Unless told otherwise, the op works along it, so it may not be the batch."""
        if not -len(x.shape) <= axis < len(x.shape):
            self.refuse(f"its operand {shape_text(x.shape)} has no axis {axis}.")
        axis %= len(x.shape)
        if within_sample and x.batch and x.batch.axis == axis:
            self.refuse_mixing(f"it works along axis {axis} of {shape_text(x.shape)}, which holds the batch.")
        return axis

    def dims(self, batch: Batch | None, shape: BatchedDims | None = None) -> Dims:
        """One sample's share of a shape; by default, of the first result's."""
        shape = share = self.shape if shape is None else shape
        if batch is not None:
            if shape[batch.axis] % (self.batch_size * batch.before):
                self.refuse_mixing("it changes the size of the axis that holds the batch.")
            share = (*shape[: batch.axis], shape[batch.axis] // self.batch_size, *shape[batch.axis + 1 :])
        if 0 in share:
            self.refuse(f"LBANN has no empty tensors, such as {shape_text(shape)}.")
        if (dims := fixed_sizes(share)) is None:
            self.refuse_mixing(f"the shape {shape_text(shape)} counts the batch twice.")
        return dims

    def result(self, sample: Sample, batch: Batch | None, output: int = 0) -> Flow:
        """The sample, which may have other dims, as an output of the node."""
        shape, dtype = self.shape_of(output), self.types[output].dtype
        dims = self.dims(batch, shape)
        if dtype is None or dtype in _NOT_NUMBERS:
            self.refuse("LBANN computes with real numbers alone.")
        if math.prod(dims) != sample.size:
            self.refuse(f"its operands do not fit the shape {shape_text(shape)} of its result.")
        return Flow(sample.view(*dims), shape, dtype, batch)

    def empty(self, output: int = 0) -> Const:
        """LBANN has no empty tensors, but a Concat may pass over one."""
        dtype = self.types[output].dtype or ir.DataType.FLOAT
        # It has no entries for any batch size, so any will do for its shape.
        shape = [size if isinstance(size, int) else 1 for size in self.shape_of(output)]
        return Const(ir.Tensor(np.empty(shape, dtype.numpy()), dtype))

    def new_batch(self) -> Batch | None:
        """Where the batch lies in a result that is made of constants alone."""
        if self.batch_size == 1:
            return None
        axes = [axis for axis, size in enumerate(self.shape) if size % self.batch_size == 0]
        return Batch(axes[0]) if axes else self.refuse_mixing("all of them share its result.")

    def common_batch(self, operands: Sequence[Known]) -> Batch | None:
        """Where the batch lies when these operands are broadcast to the result."""
        flows = [x for x in operands if isinstance(x, Flow)]
        batches = {x.batch and x.batch._replace(axis=x.batch.axis + len(self.shape) - len(x.shape)) for x in flows}
        if len(batches) > 1:
            shapes = " and ".join(shape_text(x.shape) for x in flows)
            self.refuse_mixing(f"they lie differently in its operands {shapes}.")
        return batches.pop() if batches else self.new_batch()

    def terms(self, *operands: Known) -> tuple[list[SampleOrNumber], Batch | None]:
        """The operands, each broadcast to the result or else a single number."""
        batch = self.common_batch(operands)
        return [self.term(x, batch) for x in operands], batch

    def term(self, x: Known, batch: Batch | None) -> SampleOrNumber:
        dims = self.dims(batch)
        if isinstance(x, Const) and x.is_uniform and not self.trains(x):
            return float(x.floats().flat[0])
        return self.spread(x, batch, dims)

    def spread(self, x: Known, batch: Batch | None, dims: Dims) -> Sample:
        """An operand, broadcast to a sample of these dims."""
        own = batch and batch._replace(axis=batch.axis + len(x.shape) - len(dims))
        sample = self.sample(x, own)
        trailing = dims[len(dims) - len(sample.dims) :]
        if len(sample.dims) > len(dims) or any(a not in (1, b) for a, b in zip(sample.dims, trailing, strict=True)):
            self.refuse(f"its operand {shape_text(x.shape)} cannot be broadcast to its result.")
        return moves.repeat(self.net, sample, dims)

    def sample(self, x: Known, batch: Batch | None) -> Sample:
        """An operand as a layer's output. `batch` is where a constant meets the batch, if its axis is not negative."""
        if isinstance(x, Flow):
            return x.sample
        assert isinstance(x, Const)
        if x.dtype in _NOT_NUMBERS:
            self.refuse("LBANN computes with real numbers alone.")
        x = self.one_samples_share(x, batch)
        if self.trains(x):
            return self.net.held(self.weights(x, "values"), x.shape)
        return self.net.table(x.floats())

    def trains(self, x: Const) -> bool:
        """An exporter may have merged a uniform weight with equal constants, so there this node's use alone counts."""
        if not x.is_trained or (value := x.folded or x.source) is None or value not in self.node.inputs:
            return x.is_trained
        uses = [(self.node, place) for place, each in enumerate(self.node.inputs) if each is value]
        return not x.has_many_uses or not x.is_uniform or role_of(x.source, x.tensor, uses) == "parameter"

    def one_samples_share(self, x: Const, batch: Batch | None) -> Const:
        """An exporter that knows the batch size repeats constants for each sample."""
        if batch is None or batch.axis < 0 or x.shape[batch.axis] == 1:
            return x
        dims = self.dims(batch, x.shape)
        assert isinstance(self.batch_size, int), "a constant's size is no multiple of a symbolic batch"
        values = x.array().reshape(math.prod(dims[: batch.axis]) * batch.before, self.batch_size, -1)
        if not ((values == values[:, :1]) | (values != values)).all():
            self.refuse(f"its constant {shape_text(x.shape)} treats the samples of a batch differently.")
        return Const(ir.Tensor(np.ascontiguousarray(values[:, 0]).reshape(dims), x.dtype), x.source, x.folded)

    def weights(
        self,
        x: Const | tuple[Const, ...],
        form: Hashable,
        arrange: Callable[..., Array] = np.atleast_1d,
        *,
        is_statistic: bool = False,
    ) -> Stored:
        """A constant, or several, as weights. Their uses in the same form share them, as tied weights must."""
        parts = x if isinstance(x, tuple) else (x,)
        trained = not is_statistic and any(map(self.trains, parts))
        name, size = plain_name(parts[0].name), sum(part.tensor.size for part in parts)
        made = Stored(name or f"{self.net.prefix}.weights", lambda: arrange(*map(Const.floats, parts)), size, trained)
        own = self._shared.setdefault((parts, (form, owner(self.node))), made)
        first = self._shared.setdefault((parts, form), own)
        changes = first is not own and (trained or is_statistic)
        return own if changes and all(part.is_uniform for part in parts) else first

    def take_as_bias(self, value: ir.Value, x: Flow, bias: Const) -> bool:
        """Gives the dense layer that computes a value this bias, if it has none and the bias runs along its neurons."""
        dense = self.unbiased.get(value)
        if dense is None or x.sample.step is not dense or (x.batch and x.batch.axis == len(x.shape) - 1):
            return False
        if not bias.shape[-1:] == x.shape[-1:] == dense.shapes[0][-1:] == (bias.tensor.size,):
            return False
        del self.unbiased[value]
        dense.weights.append(self.weights(bias, "values"))
        dense.params = dense.params.replace(**{"has_bias" if dense.kind == "fully_connected" else "bias": True})
        return True
