"""What a layer's converter works with: a node builder that knows shapes, weights and the run's settings."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.errors import InputError, OnnxferryError, UnsupportedError
from onnxferry.graph.builder import Builder, Operand
from onnxferry.lbann.model.limits import MAX_RANK, MAX_SAMPLE_ENTRIES, why_no_table
from onnxferry.lbann.model.network import Device, Dims, Layer, Network, Tensor
from onnxferry.lbann.to_onnx.inputs import InputShapes
from onnxferry.lbann.to_onnx.parameters import LayerParameter, WeightSource

BATCH = ir.SymbolicDim("batch")


_onnx_type = functools.cache(ir.DataType.from_numpy)


class ShapeError(InputError):
    """A layer does not fit its parents. LBANN would refuse the model too."""


@dataclass(frozen=True)
class LayerWarning:
    """Something that the user should know, if the layer turns out to be needed."""

    layer: Layer
    text: str


class LayerContext(Builder):
    """Converts one layer after another. Dims never include the batch, so ONNX's axis is LBANN's plus one."""

    def __init__(
        self,
        network: Network,
        shapes: InputShapes,
        *,
        device: Device,
        default_dtype: np.dtype[Any],
        mean_noise: bool,
        weights: WeightSource | None = None,
    ) -> None:
        """With `weights`, converters can look at fixed tables."""
        super().__init__(set(network.layers))
        self.network = network
        self.shapes = shapes
        self.device = device
        self.default_dtype = default_dtype
        self.mean_noise = mean_noise
        # For `to-lbann`, which also looks for the nodes that release 0.1.0 made of a layer.
        self.as_first_release = False
        self.values: dict[Tensor, ir.Value] = {}
        # What each pooling layer read, for the unpooling layer that is paired with it.
        self.pooled: dict[str, ir.Value] = {}
        self.parameters: list[LayerParameter] = []
        self.remarks: list[LayerWarning] = []
        self.random: list[Layer] = []
        # [batch size]. Its producer is added once it is known which inputs the graph keeps.
        self.batch_size = ir.Value(name=self.fresh_name("batch_size"), type=ir.TensorType(ir.DataType.INT64))
        self.layer: Layer = network.order[0]
        self.dtype = ir.DataType.from_numpy(default_dtype)
        self.main_node: ir.Node | None = None
        self.parameter_count = 0
        self._weights = weights
        self._last_parameter: dict[str, LayerParameter] = {}
        self._dims: dict[ir.Value, Dims] = {}
        self._shapes: dict[Dims, ir.Shape] = {}

    def begin(self, layer: Layer) -> None:
        self.layer, self.prefix = layer, f"{layer.name}."
        self.dtype = _onnx_type(layer.dtype or self.default_dtype)
        self.main_node, self.parameter_count = None, 0

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu" or self.layer.pinned_to_cpu

    @property
    def limits(self) -> "np.finfo[Any]":
        return np.finfo(self.dtype.numpy())

    def main(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Adds the node that gets the layer's name. Without a call of this, the last node gets it."""
        self.main_node = self.node(op_type, operands, attributes)
        return self.main_node.outputs[0]

    def dims(self, value: ir.Value) -> Dims:
        return self._dims[value]

    def size(self, value: ir.Value) -> int:
        return math.prod(self._dims[value])

    def has_dims(self, value: ir.Value) -> bool:
        return value in self._dims

    def shaped(self, value: ir.Value, dims: Sequence[int]) -> ir.Value:
        """Declares the dims that a value has for each sample."""
        dims = tuple(dims)
        if dims not in self._shapes:
            self._shapes[dims] = ir.Shape([BATCH, *self.valid_dims(dims)], frozen=True)
        self._dims[value] = dims
        return value

    def declare_shape(self, value: ir.Value) -> None:
        """Writes a value's dims into the graph."""
        value.shape = self._shapes[self._dims[value]]

    def valid_dims(self, dims: Sequence[int]) -> Dims:
        if not dims or min(dims) < 1:
            self.mismatch(f"its output would have the shape {list(dims)}. Check its sizes and the input's shape.")
        if len(dims) > MAX_RANK or math.prod(dims) > MAX_SAMPLE_ENTRIES:
            self.mismatch(
                f"the shape {list(dims)} passes the limit of {MAX_RANK} dimensions or {MAX_SAMPLE_ENTRIES:,} entries."
            )
        return tuple(dims)

    def output_dims(self, declared: Sequence[int]) -> Dims:
        """The dims that the layer declares, unless a hint layer replaces them."""
        hint = self.layer.hint
        return self.valid_dims(declared) if hint is None else self.dims(self.values[Tensor(hint)])

    def reshape(self, value: ir.Value, dims: Sequence[int]) -> ir.Value:
        if self._dims.get(value) == tuple(dims):
            return value
        # Zero keeps the batch dimension.
        return self.shaped(self.Reshape(value, [0, *self.valid_dims(dims)]), dims)

    def like_hint(self, value: ir.Value) -> ir.Value:
        dims = self.output_dims(())
        self.expect(math.prod(dims) == self.size(value), f"as many entries as its hint layer's {list(dims)}")
        return self.reshape(value, dims)

    def flat(self, value: ir.Value) -> ir.Value:
        return self.reshape(value, [self.size(value)])

    def for_each_sample(self, value: ir.Value | float, dims: Sequence[int]) -> ir.Value:
        """Repeats a value that has no batch dimension."""
        shape = self.Concat(self.batch_size, list(self.valid_dims(dims)), axis=0)
        return self.shaped(self.Expand(value if isinstance(value, ir.Value) else self.number(value), shape), dims)

    def number(self, value: Any) -> ir.Value:
        """A constant of the layer's type."""
        return self.constant(value, self.dtype)

    def as_number(self, value: ir.Value) -> ir.Value:
        """LBANN has no integers or truth values."""
        return self.cast(value, self.dtype)

    def positions(self, count: int) -> ir.Value:
        """0, 1, ... as int64."""
        return self.Range(np.int64(0), count, 1)

    def check_table(self, entries: int) -> None:
        if cause := why_no_table(entries):
            self.refuse(cause)

    def parameter(
        self,
        suffix: str | Sequence[str],
        shape: Sequence[int],
        *,
        rows: Dims | None = None,
        column_major: bool = True,
        changes_without_optimizer: bool = False,
    ) -> ir.Value:
        """The layer's next weights, as `<layer>_p<i>` of this shape. See LayerParameter for the arguments."""
        layer, index = self.layer, self.parameter_count
        self.parameter_count += 1
        if min(shape) < 1:
            self.mismatch(f"its weights would have the shape {list(shape)}. Check its sizes.")
        if index < len(layer.weights):
            names = [layer.weights[index]]
            dtype = self.network.weights[names[0]].dtype or self.default_dtype
        else:
            names = [layer.name + ending for ending in ([suffix] if isinstance(suffix, str) else suffix)]
            dtype = layer.dtype or self.default_dtype
            if names[0] in self.network.weights:
                self.refuse(f"its own weights would be named {names[0]!r}, like others. Add them to its `weights`.")
        value = ir.Value(
            name=f"{layer.name}_p{index}", type=ir.TensorType(ir.DataType.from_numpy(dtype)), shape=ir.Shape(shape)
        )
        self.parameters.append(
            LayerParameter(
                value,
                layer,
                names,
                tuple(shape),
                rows or tuple(shape),
                column_major,
                changes_without_optimizer,
            )
        )
        self._last_parameter[layer.name] = self.parameters[-1]
        return self.cast(value, self.dtype)

    def fixed_values(self, layer: Layer) -> NDArray[Any] | None:
        """The values of a weights layer that is never trained, if they can be had."""
        parameter = self._last_parameter.get(layer.name)
        declared = self.network.weights.get(parameter.names[0]) if parameter else None
        if self._weights is None or parameter is None or declared is None or declared.has_optimizer or declared.dtype:
            return None
        try:
            return self._weights.tensor(parameter).numpy()
        except OnnxferryError:
            # It is raised again if the outputs need these weights.
            return None

    def remark(self, text: str) -> None:
        self.remarks.append(LayerWarning(self.layer, text))

    def refuse(self, cause: str) -> NoReturn:
        raise UnsupportedError(f"{self.layer}: {cause}")

    def mismatch(self, cause: str) -> NoReturn:
        raise ShapeError(f"{self.layer}: {cause}")

    def expect(self, condition: bool, wanted: str) -> None:
        """Refuses the parents' shapes unless the condition holds. `wanted` says what the layer needs."""
        if not condition:
            found = (f"{tensor.layer!r} gives {list(self.dims(self.values[tensor]))}" for tensor in self.layer.inputs)
            self.mismatch(f"shape mismatch: it needs {wanted}, but {' and '.join(found)}.")
