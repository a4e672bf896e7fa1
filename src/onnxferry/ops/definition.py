"""One definition of a custom op, from which its schema, docs, tests, execution and conversion all come.

    SWISH = Op(
        "com.example", "Swish",
        doc="Computes `X * sigmoid(alpha * X)`.",
        inputs=[Input("X", "T")], outputs=[Output("Y", "T")], types={"T": FLOATS},
        attributes=[Attribute("alpha", float, 1.0)],
        examples=[Example([np.float32([-1, 0, 2])], {"alpha": 2.0})],
    )

    @SWISH.shapes
    def shapes(node, x):
        return x

    @SWISH.kernel
    def kernel(node, x):
        return x / (1 + np.exp(-node["alpha"] * x))

    @SWISH.body
    def body(b, node, x):
        return b.Mul(x, b.Sigmoid(b.Mul(x, node["alpha"])))

Each of the three gets one argument for each declared input, None for an optional one that is absent, and a variadic
input as trailing arguments. Each returns its one output, or a list or tuple of them. Outputs that the node does not
want may be None, or left off the end.
"""

import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, NoReturn, TypeVar

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.errors import InputError, UnsupportedError, did_you_mean, one_line
from onnxferry.graph.schemas import qualified
from onnxferry.graph.tensors import ir_type

#: Element types go by ONNX's names: float, double, float16, bfloat16, int8, uint4, bool, string and so on.
FLOATS = ("float", "float16", "bfloat16", "double")

#: A size, the name of a size, or None if nothing is known.
DeclaredDim = int | str | None

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ATTRIBUTE_TYPES: dict[Any, ir.AttributeType] = {
    int: ir.AttributeType.INT,
    float: ir.AttributeType.FLOAT,
    str: ir.AttributeType.STRING,
    np.ndarray: ir.AttributeType.TENSOR,
    list[int]: ir.AttributeType.INTS,
    list[float]: ir.AttributeType.FLOATS,
    list[str]: ir.AttributeType.STRINGS,
}


class FormError(UnsupportedError):
    """A node uses its op in a way that the definition does not allow or cover. The caller adds which node."""


class UnknownInputError(FormError):
    """A body needs the type or rank of an input, which the model does not tell."""


@dataclass(frozen=True)
class Parameter:
    name: str
    #: A key of the op's `types`, or one element type.
    type: str
    doc: str = ""
    _: KW_ONLY
    optional: bool = False
    #: Takes all the remaining places. Its values may differ in type.
    variadic: bool = False


class Input(Parameter):
    """An input of an op."""


class Output(Parameter):
    """An output of an op."""


@dataclass(frozen=True)
class Attribute:
    """An attribute of an op. Without a default it is None when absent, unless it is `required`."""

    name: str
    #: int, float, str, list[int], list[float], list[str] or np.ndarray.
    type: Any
    default: Any = None
    doc: str = ""
    _: KW_ONLY
    required: bool = False

    @property
    def onnx_type(self) -> ir.AttributeType:
        return _ATTRIBUTE_TYPES[self.type]


@dataclass(frozen=True)
class Example:
    """One use of an op, on which its shape inference, kernel, body and ONNX Runtime's kernel must agree."""

    #: An array for each input, None for an absent one. Strings are arrays of `str` or of objects.
    inputs: Sequence[Array | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    #: The expected arrays (None for an output that is not asked for), or how many outputs the node has.
    #: By default it has those that are not optional.
    outputs: Sequence[Array | None] | int | None = None
    name: str = ""
    #: The inputs, by name, that are initializers, as weights are.
    constants: Sequence[str] = ()
    rtol: float = 1e-4
    atol: float = 1e-5
    #: Why ONNX Runtime's own kernel is not compared on this example, if it is not.
    not_on_ort: str = ""


@dataclass(frozen=True)
class TensorInfo:
    """What is known of a tensor before the model runs."""

    #: A NumPy type may be given too. An output's may be None where the op's type constraints settle it.
    dtype: ir.DataType | None = None
    #: None if even the rank is unknown.
    shape: Sequence[DeclaredDim] | None = None
    #: The contents of a small constant.
    value: Array | None = None
    #: The elements of a small integer tensor that follows from shapes, as far as they are known.
    elements: Sequence[DeclaredDim] | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", ir_type(self.dtype))

    def with_shape(self, shape: Sequence[DeclaredDim] | None) -> "TensorInfo":
        return TensorInfo(self.dtype, shape)

    def dim(self, axis: int) -> DeclaredDim:
        return None if self.shape is None else self.shape[axis]


@dataclass(frozen=True)
class Node:
    """One use of an op, as its kernel, body and shape inference see it. `node["alpha"]` is an attribute."""

    #: Every declared attribute, with defaults filled in.
    attributes: Mapping[str, Any]
    #: For each of the node's outputs, whether it has a name.
    outputs: Sequence[bool]
    #: The domain and name that the node uses, which may be an alias.
    domain: str = ""
    op_type: str = ""
    #: The node in its graph, for the rare op whose meaning depends on its neighbours.
    source: ir.Node | None = field(default=None, compare=False, repr=False)

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and self.outputs[output]

    def refuse(self, name: str, reason: str) -> NoReturn:
        """Refuses this form of the op. `name` is the attribute, input or output at fault."""
        what = f"attribute {name}={self[name]!r}" if name in self.attributes else name
        raise FormError(f"{what}: {reason.rstrip('.')}.")


class Op:
    """A custom op. Add its functions with the decorators `shapes`, `kernel` and `body`.

    Args:
        domain: "" for an op that some runtime put in the default domain.
        name: The node's op_type.
        doc: Markdown. The first sentence is the summary.
        inputs: In order.
        outputs: In order.
        types: The element types that each type variable may stand for.
        attributes: A node with any other attribute is refused.
        version: The first version of the domain to which this definition applies.
        aliases: Other names of the same op, as "domain::Name".
        examples: What `onnxferry ops test` runs.
    """

    def __init__(
        self,
        domain: str,
        name: str,
        *,
        doc: str,
        inputs: Sequence[Input],
        outputs: Sequence[Output],
        types: Mapping[str, Sequence[str]] | None = None,
        attributes: Sequence[Attribute] = (),
        version: int = 1,
        aliases: Sequence[str] = (),
        examples: Sequence[Example] = (),
    ) -> None:
        self.domain, self.name, self.version = _domain(domain), name, version
        self.doc = inspect.cleandoc(doc)
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.types = {key: _several(allowed) for key, allowed in (types or {}).items()}
        self.attributes = {attribute.name: attribute for attribute in attributes}
        self.aliases = tuple(map(split_name, _several(aliases)))
        self.examples = [
            dataclasses.replace(example, name=example.name or f"example_{number}")
            for number, example in enumerate(examples, 1)
        ]
        self.shapes_function: Callable[..., Any] | None = None
        self.kernel_function: Callable[..., Any] | None = None
        self.body_function: Callable[..., Any] | None = None
        caller = sys._getframe(1)
        #: The file and line that made it.
        self.defined_at = f"{caller.f_code.co_filename}, line {caller.f_lineno}"
        self._check_declaration()

    def shapes(self, function: _Function) -> _Function:
        """Decorates `(node, *inputs: TensorInfo) -> TensorInfo`. Without one, the body tells the shapes."""
        self.shapes_function = function
        return function

    def kernel(self, function: _Function) -> _Function:
        """Decorates `(node, *inputs: ndarray) -> ndarray`. It must not change its inputs."""
        self.kernel_function = function
        return function

    def body(self, function: _Function) -> _Function:
        """Decorates `(b: Body, node, *inputs: ir.Value) -> ir.Value`, which builds the op from standard ones."""
        self.body_function = function
        return function

    @property
    def names(self) -> tuple[tuple[str, str], ...]:
        """Each domain and name that a node may use."""
        return ((self.domain, self.name), *self.aliases)

    @property
    def summary(self) -> str:
        return re.split(r"(?<=\.)\s", one_line(self.doc.split("\n\n")[0]), maxsplit=1)[0]

    def allowed_types(self, parameter: Parameter) -> tuple[ir.DataType, ...]:
        return tuple(ir.DataType[name.upper()] for name in self.types.get(parameter.type, (parameter.type,)))

    def __str__(self) -> str:
        return qualified(self.domain, self.name)

    def __repr__(self) -> str:
        return f"<Op {self}>"

    def _check_declaration(self) -> None:
        known = [dtype.name.lower() for dtype in ir.DataType]
        for parameters in (self.inputs, self.outputs):
            if any(parameter.variadic for parameter in parameters[:-1]):
                raise InputError(f"{self}: only the last input or output can be variadic.")
            for parameter in parameters:
                for name in self.types.get(parameter.type, (parameter.type,)):
                    if name not in known:
                        hint = did_you_mean(str(name), [*known, *self.types])
                        raise InputError(f"{self}: {parameter.name} has the unknown type {name!r}.{hint}")
        for attribute in self.attributes.values():
            if attribute.type not in _ATTRIBUTE_TYPES:
                raise InputError(
                    f"{self}: the type of attribute {attribute.name} must be int, float, str, "
                    "list[int], list[float], list[str] or np.ndarray."
                )
            if attribute.default is not None and not _is_of_type(attribute.default, attribute.type):
                raise InputError(f"{self}: the default of attribute {attribute.name} is not of its type.")
        if not self.outputs:
            raise InputError(f"{self}: an op needs at least one output.")


def split_name(name: str) -> tuple[str, str]:
    """The inverse of `qualified`."""
    domain, _, op_type = name.rpartition("::")
    return _domain(domain), op_type


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _several(names: Sequence[str]) -> tuple[str, ...]:
    """One name stands for a list of one, not for its letters."""
    return (names,) if isinstance(names, str) else tuple(names)


def _is_of_type(value: Any, kind: Any) -> bool:
    if items := getattr(kind, "__args__", None):
        return isinstance(value, list | tuple) and all(_is_of_type(item, items[0]) for item in value)
    return kind is np.ndarray or isinstance(value, {int: Integral, float: Real}.get(kind, kind))
