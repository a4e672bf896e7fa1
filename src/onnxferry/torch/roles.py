"""What a programmer would call each value: by the model's own name for it, or by the part that it plays."""

import re

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.op_families import RESHAPING
from onnxferry.graph.origins import origin_of
from onnxferry.torch.names import snake_case
from onnxferry.torch.patterns import matches
from onnxferry.training import LAYER_NAME

# The ops after which a value is still the same thing.
_REARRANGING = RESHAPING | {"Cast", "Expand", "RotaryEmbedding", "Transpose"}
_ADJUSTING = _REARRANGING | {"Add", "Mul", "Div", "Where", "Dropout"}
_MADE_OF_SIZES = {"Range": "positions", "ConstantOfShape": "filled"}
_EMPTY_WORDS = re.compile(r"val|value|tmp|temp|out|output|input|result|tensor|var|node|getitem|convert.*|.{,2}")
_LONGEST_CHAIN = 8
# An LSTM's step, spelled out. The names that it binds are roles.
_CELL = (
    "Add:cell",
    ("Mul", ("Sigmoid:forget_gate", "forget_gate_")),
    ("Mul", ("Sigmoid:input_gate", "input_gate_"), ("Tanh:candidate", "candidate_")),
)
_HIDDEN = ("Mul:hidden", ("Sigmoid:output_gate", "output_gate_"), ("Tanh", _CELL))


def roles(model: ir.Model, analysis: Analysis) -> dict[ir.Value, str]:
    """Most values have none."""
    found: dict[ir.Value, str] = {}
    nodes = [node for node in scopes.nodes(model) if node.outputs and node not in analysis.problems]
    for node in nodes:
        data = [x for x in node.inputs if x is not None and constant_tensor(x) is None and x not in analysis.contents]
        inherited = found[data[0]] if data and all(x in found for x in data) else None
        if (role := _MADE_OF_SIZES.get(node.op_type, inherited)) and node.op_type not in ("Gather", "Conv", "MatMul"):
            found.update((y, "mask" if y.dtype == ir.DataType.BOOL else role) for y in node.outputs)
    for node in nodes:
        if node.op_type == "Softmax" and node.inputs:
            _name_attention(node, found)
        elif node.op_type == "Mul" and (step := next(matches(analysis, _HIDDEN, node.outputs[0], {}), None)):
            found.update((value, role.rstrip("_")) for role, value in step.items())
        elif node.op_type == "Attention":
            _name_operands(dict(zip(("query", "key", "value"), node.inputs, strict=False)), found)
            found[node.outputs[0]] = "context"
    for node in nodes:
        found.update((value, name) for value in node.outputs if (name := _own_name(node, value)))
        for _, body in scopes.bodies(node) if node.op_type == "If" else ():
            pairs = zip(body.outputs, node.outputs, strict=False)
            found.update((inner, snake_case(outer.name)) for inner, outer in pairs if outer.is_graph_output())
    return found


def _own_name(node: ir.Node, value: ir.Value) -> str | None:
    """The value's name, if a person chose it."""
    is_exported = LAYER_NAME in node.meta or any(key.startswith("pkg.") for key in node.metadata_props)
    if is_exported or origin_of(value) is None or not re.fullmatch(r"[A-Za-z][A-Za-z_]{,30}\d?", value.name or ""):
        return None
    name = snake_case(value.name)
    stem = name.replace("_", "").rstrip("0123456789")
    return None if node.op_type.lower() in stem or _EMPTY_WORDS.fullmatch(stem) else name


def _name_attention(softmax: ir.Node, found: dict[ir.Value, str]) -> None:
    scores, weights = _back_to_product(softmax.inputs[0], _LONGEST_CHAIN), _on_to_product(softmax.outputs[0])
    if not scores or not weights or (first := scores[-1].producer()) is None:
        return
    second = next(node for node, _ in weights[-1].uses() if node.op_type == "MatMul")
    _name_operands({"query": first.inputs[0], "key": first.inputs[-1], "value": second.inputs[-1]}, found)
    for node in filter(None, (value.producer() for value in scores)):
        found.update((x, "mask") for x in node.inputs if node.op_type == "Add" and x is not None)
    found.update(dict.fromkeys(scores, "scores") | dict.fromkeys(weights, "attention"))
    context = second.outputs[0]
    found[context] = "context"
    while len(readers := context.consumers()) == 1 and readers[0].op_type in _REARRANGING:
        found[context := readers[0].outputs[0]] = "context"


def _back_to_product(value: ir.Value | None, steps: int) -> list[ir.Value]:
    """The values from this one back to a product of two computed matrices, if there is one."""
    if value is None or not steps or (node := value.producer()) is None or not node.inputs:
        return []
    if node.op_type == "MatMul":
        return [] if any(constant_tensor(x) is not None for x in node.inputs) else [value]
    earlier = (_back_to_product(x, steps - 1) for x in node.inputs if node.op_type in _ADJUSTING)
    return next(([value, *chain] for chain in earlier if chain), [])


def _on_to_product(value: ir.Value) -> list[ir.Value]:
    chain = [value]
    while not any((node.op_type, place) == ("MatMul", 0) for node, place in chain[-1].uses()):
        reader = next((node for node in chain[-1].consumers() if node.op_type in _ADJUSTING), None)
        if reader is None or len(chain) > _LONGEST_CHAIN:
            return []
        chain.append(reader.outputs[0])
    return chain


def _name_operands(operands: dict[str, ir.Value | None], found: dict[ir.Value, str]) -> None:
    for role, value in operands.items():
        while value is not None and (node := value.producer()) is not None and node.inputs:
            # What feeds several of them, as a fused projection does, is none of them.
            found[value] = role if found.get(value) not in {"", *operands} - {role} else ""
            if node.op_type in ("Concat", "Mul", "Div"):
                # The newest part of a cache, or what is scaled.
                value = node.inputs[-1 if node.op_type == "Concat" else 0]
            else:
                value = node.inputs[0] if node.op_type in _REARRANGING | {"Slice"} else None
