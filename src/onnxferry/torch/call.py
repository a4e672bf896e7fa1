"""What a converter is given: one node, with its inputs as code."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.symbolic import lowest
from onnxferry.analysis.types import Shape, dims
from onnxferry.analysis.weights import is_dotted
from onnxferry.converter_table import unknown_rank
from onnxferry.errors import UnsupportedError
from onnxferry.graph.schemas import attribute_value
from onnxferry.graph.tensors import FLOAT_TYPES
from onnxferry.torch.builder import dtype_code
from onnxferry.torch.dtypes import T, torch_name
from onnxferry.torch.names import Path, layer_path, original_node, path_of, scope_of, snake_case
from onnxferry.torch.patterns import OpStep
from onnxferry.torch.program import DEVICE, Argument, StateEntry, Statement, TorchLayer
from onnxferry.torch.values import ConstantTensor, Held, Number, Numbers, Term, code_of
from onnxferry.training import LAYER_NAME, TRAINING

if TYPE_CHECKING:
    from onnxferry.torch.translation import ProgramTranslation


class UnknownFormError(UnsupportedError):
    """An input's type or rank is not known, which may be because an earlier node was refused."""


class TorchCall:
    """`n[0]` is the code of the first input, as a tensor."""

    def __init__(self, translation: "ProgramTranslation", step: OpStep, schema: onnx.defs.OpSchema) -> None:
        self.translation, self.b, self.step, self.schema = translation, translation.builder, step, schema
        self.node, self.op_type, self.inputs = step.node, step.op_type, step.inputs
        self.held: list[Held | None] = [None if value is None else translation.held(value) for value in step.inputs]
        #: Types that PyTorch has no kernels for, with the types that this node is computed in.
        self.widened: dict[ir.DataType, ir.DataType] = {}
        self._wide: dict[str, str] = {}
        self._checked: dict[int, Shape] = {}
        #: What the layer does in training, by the word of whoever made the model.
        self.training: Mapping[str, Any] = step.node.meta.get(TRAINING, {})

    def __getitem__(self, place: int) -> str:
        held = self.held[place] if self.has(place) else None
        assert held is not None, "the analysis reports a missing input"
        value = self.inputs[place]
        wide = self.widened.get(value.dtype) if value is not None and value.dtype is not None else None
        return self.b.tensor(held) if wide is None else self._widened(self.b.tensor(held), wide)

    def _widened(self, code: str, dtype: ir.DataType) -> str:
        if code not in self._wide:
            self._wide[code] = self.b.let(f"{code}.long()" if dtype == T.INT64 else f"{code}.to({dtype_code(dtype)})")
        return self._wide[code]

    def has(self, place: int) -> bool:
        return place < len(self.inputs) and self.inputs[place] is not None

    def optional(self, place: int) -> str:
        return self[place] if self.has(place) else "None"

    def wants(self, place: int) -> bool:
        return place < len(self.node.outputs) and self.node.outputs[place] in self.translation.needed

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute, or else its default in the standard, or else `default`. Floats are NumPy's float32."""
        if name in self.step.attributes:
            return self.step.attributes[name]
        return _plain(attribute_value(self.node, self.schema, name, default))

    def dtype(self, place: int) -> ir.DataType:
        return self._dtype_of(self.inputs[place])

    def result_dtype(self, place: int = 0) -> ir.DataType:
        return self._dtype_of(self.node.outputs[place])

    def _dtype_of(self, value: ir.Value | None) -> ir.DataType:
        if value is None or not value.dtype:
            raise UnknownFormError("the type of an input is not known.")
        return self.widened.get(value.dtype, value.dtype)

    def is_float(self, place: int = 0) -> bool:
        return self.dtype(place) in FLOAT_TYPES

    def shape(self, place: int) -> Shape | None:
        return self._checked.get(place, dims(self.inputs[place]))

    def ranked(self, place: int) -> Shape:
        """The shape of an input whose rank is inferred, or else is the model's word, checked in each run."""
        if (shape := self.shape(place)) is not None:
            return shape
        if (shape := self.translation.analysis.likely_shape(self.inputs[place])) is None:
            raise UnknownFormError(unknown_rank(f"input {place}"))
        self.b.pin("assign", [], f"require_rank({self[place]}, {len(shape)})")
        return self._checked.setdefault(place, (None,) * len(shape))

    def rank(self, place: int) -> int:
        return len(self.ranked(place))

    def size(self, place: int, axis: int) -> Number:
        value = self.inputs[place]
        assert value is not None
        shape, named = dims(value), self.b.named_shapes.get(value)
        if shape and isinstance(shape[axis], int):
            return shape[axis]
        return self.b.number(
            f"{self[place]}.shape[{axis}]", shape[axis] if shape else None, named[axis] if named else None
        )

    def constant(self, place: int) -> ConstantTensor | None:
        held = self.held[place] if self.has(place) else None
        return held if isinstance(held, ConstantTensor) else None

    def array(self, place: int) -> NDArray[Any] | None:
        """The contents of a small constant."""
        return constant.array() if (constant := self.constant(place)) else None

    def known(self, place: int) -> list[Number] | None:
        """The elements, if they are constants or follow from sizes."""
        if isinstance(held := self.held[place], Numbers):
            return list(held.items.flat)
        if (array := self.array(place)) is None:
            return None
        return list(array.flat) if array.dtype == np.float32 else list(array.ravel().tolist())

    def numbers(self, place: int, count: int | None = None) -> list[Number] | None:
        """The elements of a vector as Python's numbers. None if not even their count is known."""
        if (known := self.known(place)) is not None:
            return known
        shape = self.shape(place)
        length = shape[0] if shape and isinstance(shape[0], int) else count
        if length is None:
            return None
        items = self.b.let(f"{self[place]}.tolist()", "sizes", "list[int]")
        return [Term(f"{items}[{index}]") for index in range(length)]

    def listed(self, place: int) -> str:
        """The code of a list of the elements, or of None for an input that is left out."""
        if not self.has(place):
            return "None"
        known = self.known(place)
        flat = ".reshape(-1)" if self.shape(place) == () else ""
        return f"{self[place]}{flat}.tolist()" if known is None else code_of(known)

    def number(self, place: int, default: Number = None) -> Number:
        """The only element, as a Python number."""
        if not self.has(place):
            return default
        if known := self.known(place):
            return known[0]
        kind = "bool" if self.dtype(place) == T.BOOL else "int" if self.dtype(place).is_integer() else "float"
        return self.b.number(f"{self[place]}.item()", annotation=kind)

    def scalar(self, place: int, beside: int) -> str | None:
        """The code of a Python number that broadcasts against another input as this input does, if there is one."""
        held, shape, other = self.held[place], self.shape(place), self.shape(beside)
        if shape is None or any(size != 1 for size in shape) or len(shape) > len(other or ()) or self.widened:
            return None
        if isinstance(held, str) or (isinstance(held, ConstantTensor) and held.role != "buffer"):
            return None
        return code_of(self.number(place))

    def elements(self, place: int) -> NDArray[Any] | None:
        """What the analysis knows of a small input: numbers, symbolic sizes, or None for each."""
        value, analysis = self.inputs[place], self.translation.analysis
        return None if value is None else analysis.contents.get(value, analysis.array(value))

    def is_size(self, place: int) -> bool:
        """Whether a scalar is a size that is never negative, or such a size as a float."""
        value = self.inputs[place]
        while value is not None and (node := value.producer()) is not None and node.op_type == "Cast":
            value = node.inputs[0]
        contents = None if value is None else self.translation.analysis.contents.get(value)
        return contents is not None and contents.flat[0] is not None and lowest(contents.flat[0]) >= 0

    def options(self, dtype: ir.DataType | None = None) -> str:
        """The keywords for a new tensor."""
        return f"dtype={dtype_code(dtype or self.result_dtype())}, device={DEVICE}"

    def let(self, code: str, hint: str = "value") -> str:
        """A variable for a tensor that is used twice. It also spares the code its parentheses."""
        return self.b.let(code, hint)

    def unpack(self, code: str, count: int) -> tuple[str, ...]:
        names = [self.b.variable(hint="part") for _ in range(count)]
        self.b.block.append(Statement("assign", names, code, self.b.scope, unpacks=True))
        return tuple(names)

    def layer(
        self,
        constructor: str,
        arguments: Sequence[Argument],
        tensors: Mapping[str, int] | None = None,
        *,
        transposed: bool = False,
        flattened: bool = False,
        further: Mapping[str, StateEntry] | None = None,
        adjustments: Sequence[str] = (),
    ) -> str | None:
        """A layer that holds these inputs under these names. None if they are not constants that it can have.

        `transposed` and `flattened` say how it stores the weight. `further` are more entries of the layer's state dict.
        """
        places = {name: place for name, place in (tensors or {}).items() if self.has(place)}
        constants = {name: constant for name, place in places.items() if (constant := self.constant(place))}
        key = constructor, tuple(arguments), tuple(constants.items()), transposed
        if constants and key in self.b.layers:
            return self.b.layers[key]
        if (
            self.widened
            or len(set(constants.values())) < len(places)
            or len({self.dtype(place) for place in places.values()}) > 1
        ):
            return None
        for name, constant in constants.items():
            is_statistic = name.startswith("running_")
            if constant.code or constant.stored.dtype not in FLOAT_TYPES or not constant.size:
                return None
            if constant.role == "buffer" and not is_statistic:
                return None
        entries = {name: constant.stored for name, constant in constants.items()}
        if transposed:
            entries["weight"] = rearranged(entries["weight"], entries["weight"].shape[::-1], np.transpose)
        elif flattened:
            entries["weight"] = rearranged(entries["weight"], [constants["weight"].size], np.ravel)
        entries.update(further or {})
        dtypes = [f"torch.{torch_name(entry.dtype)}" for entry in entries.values()][:1]
        arguments = [*arguments, *(Argument("dtype", code, "torch.float32") for code in dtypes)]
        frozen = [f"{name}.requires_grad_(False)" for name, constant in constants.items() if constant.role == "frozen"]
        path = self._layer_path(constructor)
        member = self.b.layers[key] = self.b.program.add_member(
            TorchLayer(path, constructor, arguments, entries, (*frozen, *adjustments))
        )
        for name, constant in constants.items():
            constant.code = f"{member}.{name}"
        if transposed or flattened:
            constants["weight"].code += ".T" if transposed else f".reshape({code_of(constants['weight'].stored.shape)})"
        return member

    def stateless(self, constructor: str, arguments: Sequence[Argument], call: str) -> str:
        """`call`, or the same as a layer where the node is an element of an `nn.Sequential` by itself."""
        if self.b.scope[-1:] and self.b.scope[-1].isdigit() and self.translation.steps_in[self.b.scope] == 1:
            layer = self.layer(constructor, arguments)
            return f"{layer}({self[0]})" if layer else call
        return call

    def _layer_path(self, constructor: str) -> Path:
        node = self.step.named or self.node
        if LAYER_NAME in node.meta:
            return layer_path(node)
        scope, weights = scope_of(node) or (), [self.constant(place) for place in range(len(self.inputs))]
        for name in (weight.name for weight in weights if weight and is_dotted(weight.name)):
            *parts, last = name.replace(".MatMul.", ".").split(".")
            parts[-1] += "".join(re.findall(r"^(?:weight|bias)(_[a-z]+)$", last))
            if (path := path_of(parts))[: max(len(scope) - 1, 0)] == scope[:-1]:
                return path
        if scope:
            return scope
        kind, own = snake_case(re.sub(r"^nn\.|\dd$", "", constructor)), original_node(node).name or ""
        is_made_up = re.match(rf"(?i)node_|n?\d|(\w+\.)?{re.escape(original_node(node).op_type)}([_.@]|$)", own)
        name = kind if is_made_up or not own or "/" in own else own
        return (*self.b.scope, *path_of([name]))


def rearranged(stored: StateEntry, shape: Sequence[int], change: Callable[[NDArray[Any]], NDArray[Any]]) -> StateEntry:
    return StateEntry(stored.dtype, tuple(shape), lambda: change(stored.read()))


def argument(name: str, value: Any) -> Argument:
    return Argument(name, code_of(value))


def option(name: str, value: Any, default: Any) -> Argument:
    return Argument(name, code_of(value), code_of(default))


def keywords(*options: Argument) -> str:
    """Those that differ from their defaults, each after a comma."""
    return "".join(f", {name}={code}" for name, code, default in options if code != default)


def _plain(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_plain(part) for part in item]
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    return np.float32(item) if isinstance(item, float) else item
