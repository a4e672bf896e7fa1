"""A value's type and shape: reading them from it, comparing them, and putting them into words."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxferry.analysis.symbolic import UNNAMED, Dim, Expr, Size, symbol
from onnxferry.io.sparse_and_maps import is_map

Shape = tuple[Dim, ...]

# Exporters write these for sizes that have nothing to do with each other.
_NO_NAMES = (None, "", "?", "None", "-1")
_TENSOR_TYPES = {dtype: f"tensor({dtype.name.lower()})" for dtype in ir.DataType if dtype}


class _InferredDim(ir.SymbolicDim):
    """Carries an expression in a value's shape. All else sees its text, or None if it has an unnamed symbol."""

    __slots__ = ("size",)

    def __init__(self, size: Expr) -> None:
        super().__init__(str(size) if size.is_named else None)
        self.size = size


class TypeAndShape(NamedTuple):
    """A value's type, and the shape of the tensor in it. Either may be unknown."""

    type: Any = None
    shape: Shape | None = None

    @staticmethod
    def of(value: ir.Value | None) -> "TypeAndShape":
        return TypeAndShape() if value is None else TypeAndShape(TypeAndShape.type_of(value), dims(value))

    @staticmethod
    def of_tensor(tensor: ir.TensorProtocol) -> "TypeAndShape":
        return TypeAndShape(ir.TensorType(tensor.dtype), tuple(tensor.shape.numpy()))

    @staticmethod
    def type_of(value: ir.Value) -> Any:
        """None for a type without an element type too."""
        known = value.type is not None and (isinstance(innermost(value.type), ir.OpaqueType) or bool(value.dtype))
        return value.type if known else None

    def apply(self, value: ir.Value) -> None:
        # Setting a value's dtype changes its type in place, so no two values may share one.
        value.type = ir.TensorType(self.type.dtype) if type(self.type) is ir.TensorType else self.type
        if self.shape is None:
            value.shape = None
        else:
            value.shape = ir.Shape([_InferredDim(size) if isinstance(size, Expr) else size for size in self.shape])

    def __str__(self) -> str:
        return type_name(self.type) + ("" if self.shape is None else shape_text(self.shape))


def dims(value: ir.Value | None) -> Shape | None:
    """A value's sizes: those that the analysis has written onto it, or else those that it declares."""
    if value is None or value.shape is None:
        return None
    return tuple([size.size if type(size) is _InferredDim else _declared_size(size) for size in value.shape.dims])


def declared_dims(value: ir.Value) -> Shape | None:
    """A value's sizes as a file would have them: numbers, and names of which nothing more is known."""
    return None if value.shape is None else tuple(map(_declared_size, value.shape.dims))


def _declared_size(size: int | ir.SymbolicDim) -> Dim:
    if isinstance(size, int):
        return size if size >= 0 else None
    return None if size.value in _NO_NAMES else symbol(str(size.value))


def with_axis_symbols(value: ir.Value, shape: Shape) -> tuple[Size, ...]:
    """The shape of a model's input, in which a size that has no name gets one such as `?x[0]`."""
    return tuple(symbol(f"{UNNAMED}{value.name}[{axis}]") if size is None else size for axis, size in enumerate(shape))


def is_placeholder(size: int | ir.SymbolicDim) -> bool:
    """A name such as `?`, which is meant for any size, and which a runtime takes for one and the same."""
    return isinstance(size, ir.SymbolicDim) and bool(size.value) and size.value in _NO_NAMES


def without_symbols(shape: Iterable[object]) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


def fixed_sizes(shape: Shape | None) -> tuple[int, ...] | None:
    """The shape, if all of its sizes are numbers."""
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    return sizes if shape is not None and len(sizes) == len(shape) else None


def differ(first: Dim, second: Dim) -> bool:
    return isinstance(first, int) and isinstance(second, int) and first != second


def contradict(first: Shape | None, second: Shape | None) -> bool:
    return first is not None and second is not None and (len(first) != len(second) or any(map(differ, first, second)))


def join_shapes(first: Shape | None, second: Shape | None) -> Shape | None:
    """What holds for a tensor that has one shape or the other."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def innermost(kind: Any) -> Any:
    while isinstance(kind, ir.SequenceType | ir.OptionalType):
        kind = kind.elem_type
    return kind


def type_string(kind: Any) -> str | None:
    """An element type or a type as schemas spell it, such as `seq(tensor(float))`. None if unknown, and for a map."""
    if type(kind) is ir.TensorType:
        return _TENSOR_TYPES.get(kind.dtype)
    if kind is None or isinstance(kind, ir.OpaqueType):
        return None
    if isinstance(kind, ir.DataType):
        return _TENSOR_TYPES.get(kind)
    inner = type_string(kind.elem_type)
    if inner is None or isinstance(kind, ir.TensorType):
        return inner
    if isinstance(kind, ir.SparseTensorType):
        return f"sparse_{inner}"
    return f"{'seq' if isinstance(kind, ir.SequenceType) else 'optional'}({inner})"


def type_from(text: str) -> Any:
    """The reverse of `type_string`."""
    outer, _, inner = text[:-1].partition("(")
    if outer in ("seq", "optional"):
        return (ir.SequenceType if outer == "seq" else ir.OptionalType)(type_from(inner))
    return (ir.TensorType if outer == "tensor" else ir.SparseTensorType)(ir.DataType[inner.upper()])


def type_name(kind: Any) -> str:
    """A type, or its spelling, as messages have it: `float64`, `sequence of int32`."""
    if is_map(innermost(kind)):
        return "map" if is_map(kind) else f"sequence of {type_name(kind.elem_type)}"
    outer, _, inner = (kind if isinstance(kind, str) else type_string(kind) or "tensor(?)")[:-1].partition("(")
    if outer == "tensor":
        return {"float": "float32", "double": "float64"}.get(inner, inner)
    return {"seq": f"sequence of {type_name(inner)}", "optional": f"optional {type_name(inner)}"}.get(outer, outer)


def describe_type(value: ir.Value) -> str:
    """Such as `float32[batch, 3]` or `sequence of int64`."""
    return str(TypeAndShape.of(value))


def shape_text(shape: Any) -> str:
    return f"[{', '.join(map(size_text, shape))}]"


def size_text(size: Dim) -> str:
    return "?" if size is None or (isinstance(size, Expr) and not size.is_named) else str(size)
