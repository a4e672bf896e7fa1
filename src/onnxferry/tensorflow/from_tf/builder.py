"""The builder that converters of TensorFlow's ops are written with."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.builder import Operand
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.number_types import wider_types
from onnxferry.graph.schemas import op_names
from onnxferry.ops.body import Body
from onnxferry.ops.definition import FormError
from onnxferry.tensorflow.from_tf.values import Complex, Resource, Value

BOOL, FLOAT, DOUBLE, STRING = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.STRING
INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64

# Many ops of the standard, or their kernels, lack these.
_WIDENED = {ir.DataType[name] for name in ("INT8", "UINT8", "INT16", "UINT16", "UINT32", "BFLOAT16")}
# Arithmetic on sizes is done at once where they are known, so one formula serves fixed and dynamic shapes.
_ON_SIZES = op_names("Add Concat Div Gather Max Min Mul Neg Range Sub")


class TfBuilder(Body):
    """Builds the nodes of one model. An op that the opset lacks raises `NewerOpsetNeededError`."""

    largest_shared = 64

    def __init__(self, opset: int, taken_names: set[str]) -> None:
        super().__init__(opset, taken_names)
        #: The tf.Operation that is being converted.
        self.source: Any = None
        #: The present value of each variable that is known to be assigned to.
        self.state: dict[Resource, ir.Value] = {}
        #: What each variable that is assigned to held when it was saved.
        self.assigned: dict[Resource, Array] = {}
        #: Refusals of ops that have an effect, and so count even if no output follows from them.
        self.lost_effects: set[Diagnostic] = set()
        #: The constant that each other variable has become.
        self.weights: dict[Resource, Value] = {}
        self._arrays: dict[ir.Value, Array] = {}
        self._outermost = self.nodes

    @property
    def is_in_subgraph(self) -> bool:
        return self.nodes is not self._outermost

    def refuse(self, cause: str) -> NoReturn:
        raise FormError(cause)

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        if op_type in _ON_SIZES:
            arrays = [self._arrays.get(x) if isinstance(x, ir.Value) else np.asarray(x) for x in operands]
            if all(array is not None and array.dtype == np.int64 for array in arrays):
                return self.fold(op_type, *operands, **attributes)
        return super().op(op_type, *operands, **attributes)

    def constant(self, value: Any, dtype: Any = None) -> ir.Value:
        with np.errstate(over="ignore"):
            array = np.asarray(value, None if dtype is None else dtype.numpy())
        if array.dtype.kind in "OSU":
            texts = [text.encode() if isinstance(text, str) else bytes(text) for text in array.ravel().tolist()]
            array = np.array(texts, object).reshape(array.shape)
        self._arrays[made := super().constant(array)] = array
        return made

    def from_array(self, array: Array) -> ir.Value | Complex:
        if array.dtype.kind == "c":
            return Complex(self.constant(array.real.copy()), self.constant(array.imag.copy()))
        return self.constant(array)

    def known(self, value: Value) -> Array | None:
        """The contents of a constant."""
        if isinstance(value, Complex):
            real, imag = self.known(value.real), self.known(value.imag)
            if real is None or imag is None:
                return None
            return np.stack([real, imag], axis=-1).view(np.result_type(real, np.complex64))[..., 0]
        return self._arrays.get(value) if isinstance(value, ir.Value) else None

    def fixed(self, value: ir.Value, what: str) -> Any:
        """The contents as Python numbers or lists of them. The op is refused unless they are constant."""
        array = self.known(value)
        if array is None:
            self.refuse(f"its {what} must be constant.")
        return array.tolist()

    def axes(self, value: ir.Value, of: ir.Value) -> list[int]:
        """Constant axes of a tensor, counted from the front."""
        return [int(axis) % max(self.rank(of), 1) for axis in np.ravel(self.fixed(value, "axis"))]

    def rank(self, value: ir.Value) -> int:
        if value.shape is None:
            self.refuse("the rank of its input is unknown. Declare it with tf.ensure_shape.")
        return len(value.shape)

    def is_float(self, value: ir.Value) -> bool:
        return self.dtype(value).is_floating_point()

    def cast(self, value: ir.Value, dtype: Any) -> ir.Value:
        if value.dtype == dtype:
            return value
        return self.keeping_layout(lambda x: self.fold_cast(x, dtype, largest=None), [value])

    def widened(self, value: ir.Value) -> ir.Value:
        """The value in a type that runtimes compute with."""
        return self.cast(value, wider_types(dtype)[0]) if (dtype := self.dtype(value)) in _WIDENED else value

    def reshape(self, value: ir.Value, *sizes: int | ir.Value) -> ir.Value:
        """Each size is a number or a vector of them. A zero means zero."""
        shape = self.ints(*sizes)
        array, target = self.known(value), self.known(shape)
        if array is not None and target is not None:
            return self.constant(array.reshape(target))
        if target is not None and self.shape(value) == target.tolist():
            return value
        return self.Reshape(value, shape, allowzero=None if target is not None and target.all() else 1)

    def vector(self, value: ir.Value) -> ir.Value:
        """Integers as a vector of int64, which is how ONNX takes sizes and indices."""
        value = self.cast(value, INT64)
        return value if value.shape is not None and len(value.shape) == 1 else self.reshape(value, -1)

    def sizes(self, value: ir.Value, axes: Iterable[int] | None = None) -> ir.Value:
        """The shape, or the sizes of these axes."""
        if axes is None and value.shape is None:
            return self.Shape(value)
        axes = list(range(self.rank(value)) if axes is None else axes)
        known = [self.size(value, axis) for axis in axes]
        if None not in known:
            return self.constant(known, INT64)
        inner, perm = _before_layout(value)
        axes = [perm[axis] for axis in axes] if perm else axes
        whole = inner.shape is not None and axes == list(range(len(inner.shape)))
        return self.Shape(inner) if whole else self.Gather(self.Shape(inner), axes)

    def dim(self, value: ir.Value, axis: int) -> ir.Value:
        return self.sizes(value, [axis])

    def product(self, sizes: ir.Value) -> ir.Value:
        """Of a vector of sizes, as a vector of one."""
        array = self.known(sizes)
        return self.ReduceProd(self.ints(1, sizes), axes=[0]) if array is None else self.ints(int(array.prod()))

    def full(self, shape: ir.Value, filler: Any, dtype: ir.DataType) -> ir.Value:
        return self.Expand(self.constant(filler, dtype), shape)

    def zero(self, dtype: ir.DataType) -> ir.Value:
        return self.constant("" if dtype == STRING else 0, dtype)

    def pad(self, x: ir.Value, before: ir.Value, after: ir.Value, filler: ir.Value | None = None) -> ir.Value:
        pads = self.ints(before, after)
        if (known := self.known(pads)) is not None and not known.any():
            return x
        if x.dtype == STRING:
            # Runtimes pad no strings, so their places are padded.
            texts = self.Concat(self.reshape(filler or self.zero(STRING), 1), self.reshape(x, -1), axis=0)
            return self.Gather(texts, self.Pad(self.Add(self.places(x), 1), pads))
        return self.cast(self.Pad(self.widened(x), pads, filler and self.widened(filler)), self.dtype(x))

    def pad_rows(self, x: ir.Value, length: ir.Value) -> ir.Value:
        """With rows of zeros up to this length."""
        others = [0] * (self.rank(x) - 1)
        return self.pad(x, self.ints(0, *others), self.ints(self.Sub(length, self.dim(x, 0)), *others))

    def places(self, x: ir.Value) -> ir.Value:
        """The index of each element in the flattened tensor."""
        return self.reshape(self.count_to(self.Size(x)), self.sizes(x))

    def gather(self, x: ir.Value, indices: Operand, axis: int = 0) -> ir.Value:
        if x.dtype == STRING and self.rank(x) > 1:
            # ONNX Runtime's Gather loses strings unless it gathers along the last axis.
            return self.Gather(self.reshape(x, -1), self.Gather(self.places(x), indices, axis=axis))
        return self.fold("Gather", x, indices, axis=axis)

    def select(self, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
        """Where, for every type."""
        if x.dtype == BOOL:
            return self.Or(self.And(condition, x), self.And(self.Not(condition), y))
        if x.dtype == ir.DataType.UINT64:
            return self.cast(self.Where(condition, self.cast(x, INT64), self.cast(y, INT64)), x.dtype)
        return self.cast(self.Where(condition, self.widened(x), self.widened(y)), self.dtype(x))

    def transpose(self, x: ir.Value, perm: Sequence[int]) -> ir.Value:
        """Merges with a Transpose before it, and moves the axes of a constant at once."""
        perm = list(perm)
        if (node := x.producer()) is not None and node.op_type == "Transpose" and node.inputs[0] is not None:
            earlier = node.attributes.get_ints("perm") or ()
            if earlier:
                x, perm = node.inputs[0], [earlier[axis] for axis in perm]
        if perm == sorted(perm):
            return x
        array = self.known(x)
        return self.Transpose(x, perm=perm) if array is None else self.constant(array.transpose(perm).copy())

    def move_axis(self, x: ir.Value, source: int, target: int) -> ir.Value:
        perm = list(range(self.rank(x)))
        perm.insert(target % len(perm), perm.pop(source))
        return self.transpose(x, perm)

    def channels_first(self, x: ir.Value) -> ir.Value:
        return self.move_axis(x, -1, 1)

    def channels_last(self, x: ir.Value) -> ir.Value:
        """The ops after it work on `x` where they can, so that a network needs a Transpose only at its ends."""
        result = self.Transpose(x, perm=[0, *range(2, self.rank(x)), 1])
        result.meta["channels_first"] = x
        return result

    def keeping_layout(self, compute: Callable[..., ir.Value], operands: Sequence[ir.Value]) -> ir.Value:
        """Applies a pointwise function, with the channels first if an operand has just had them there."""
        ranks = [self.rank(x) for x in operands if "channels_first" in x.meta]
        if not ranks or any(x.shape is None or len(x.shape) > ranks[0] for x in operands):
            return compute(*operands)

        def moved(x: ir.Value) -> ir.Value:
            if not self.rank(x):
                return x
            missing = ranks[0] - self.rank(x)
            return self.channels_first(self.reshape(x, *[1] * missing, self.sizes(x)) if missing else x)

        return self.channels_last(compute(*map(moved, operands)))


def _before_layout(value: ir.Value) -> tuple[ir.Value, list[int]]:
    """The value with its channels first, if it has that form, and the place of each of its axes there."""
    if (inner := value.meta.get("channels_first")) is None:
        return value, []
    return inner, [0, *range(2, len(inner.shape)), 1]


def element_type(dtype: Any) -> ir.DataType:
    """ONNX's type for one of TensorFlow's. For a complex type, that of its parts."""
    dtype = dtype.base_dtype
    if dtype.name == "string":
        return STRING
    if dtype.name in ("variant", "resource"):
        raise FormError(f"ONNX has no type like {dtype.name}.")
    return ir.DataType.from_numpy(
        np.dtype(dtype.name.removeprefix("q") if dtype.is_quantized else dtype.real_dtype.as_numpy_dtype)
    )
