"""A model's names as Python's. Nothing of a name but ASCII letters, digits and underscores reaches the code."""

import builtins
import keyword
import re
from collections import defaultdict
from collections.abc import Container

import onnx_ir as ir

from onnxferry.graph.exported_names import module_classes, module_path
from onnxferry.graph.origins import source_of
from onnxferry.training import LAYER_NAME, ROLE

#: The names that lead from the model to one of its modules or tensors.
Path = tuple[str, ...]

_LONGEST_NAME, _DEEPEST_PATH = 60, 16
# What nn.Module, nn.ModuleDict and nn.ModuleList define themselves, and the methods that a model may get.
_MODULE_ATTRIBUTES = re.compile(
    r"add_module|append|apply|bfloat16|buffers|call_super_init|children|clear|compile|cpu|cuda|double|dump_patches"
    r"|eval|extend|extra_repr|float|forward|get_(buffer|extra_state|parameter|submodule)|half|insert|ipu|items|keys"
    r"|load_state_dict|modules|mtia|named_(buffers|children|modules|parameters)|parameters|pop|register_\w+[^_]"
    r"|requires_grad_|set_(extra_state|submodule)|share_memory|state_dict|T_destination|to|to_empty|train|training"
    r"|type|update|values|xpu|zero_grad|activations|objective_terms"
)
#: No variable and no class may have one of these names.
RESERVED = frozenset({*dir(builtins), "self", "torch", "nn", "F", "Path", "Tensor", "l", "load", "load_file"}) - {
    "input"
}
_INSTANCE = re.compile(r"_instance\d+(?=_|$)")


def identifier(text: str | None, fallback: str = "value") -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text or "")[:_LONGEST_NAME].strip("_") or fallback
    name = f"{fallback}_{name}" if name[0].isdigit() else name
    return f"{name}_" if keyword.iskeyword(name) else name


def attribute(text: str) -> str:
    """The name of a submodule or a tensor. A number stays one, as the place in a list."""
    if re.fullmatch(r"0|[1-9][0-9]{0,5}", text):
        return text
    name = identifier(text, "layer")
    return f"{name}_" if _MODULE_ATTRIBUTES.fullmatch(name) else name


def snake_case(text: str | None, fallback: str = "value") -> str:
    return identifier(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text or "").lower(), fallback)


def camel_case(text: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in identifier(text, "block").split("_"))


def unique(wanted: str, taken: Container[str], separator: str = "_") -> str:
    """The name, or else the name with a free number. The search takes logarithmic time."""
    if wanted not in taken:
        return wanted
    stem, used, free = wanted.rstrip("_") + separator, 1, 2
    while f"{stem}{free}" in taken:
        used, free = free, 2 * free
    while free - used > 1:
        middle = (used + free) // 2
        used, free = (middle, free) if f"{stem}{middle}" in taken else (used, middle)
    return f"{stem}{free}"


def path_of(parts: list[str]) -> Path:
    path = tuple(attribute(part) for part in parts[:_DEEPEST_PATH] if part)
    return ("layers", *path) if path and path[0].isdigit() else path


def original_node(node: ir.Node) -> ir.Node:
    """The node of the user's model that this one is, or was made for."""
    return source_of(node) or node


def layer_path(node: ir.Node) -> Path:
    return path_of(re.split(r"[./]", node.meta[LAYER_NAME])) or ("layer",)


def nest_layers(graph: ir.Graph) -> None:
    """LBANN's Python modules name a layer `net_block1_conv_instance1`. It becomes `net.block1.conv`."""
    names = {node: str(node.meta[LAYER_NAME]) for node in graph if re.fullmatch(r"\w+", node.meta.get(LAYER_NAME, ""))}
    roots = {name.partition("_")[0] for name in names.values() if _INSTANCE.search(name)}
    words = {node: tuple(_INSTANCE.sub("", name).split("_", _DEEPEST_PATH - 1)) for node, name in names.items()}
    words = {node: name for node, name in words.items() if name[0] in roots}
    following = defaultdict(set)
    for name in set(words.values()):
        for length in range(1, len(name)):
            following[name[:length]].add(name[length])
    for node, name in words.items():
        # A module ends where names part ways.
        ends = ("." if len(following[name[:length]]) > 1 else "_" for length in range(1, len(name) + 1))
        node.meta[LAYER_NAME] = "".join(word + end for word, end in zip(name, ends, strict=True))[:-1]


def scope_of(node: ir.Node) -> Path | None:
    """The module that a node belonged to before it was exported, if its name or its metadata tells."""
    if LAYER_NAME in node.meta:
        # LBANN numbers the layers that have no name.
        has_weights = any(value is not None and value.meta.get(ROLE, "buffer") != "buffer" for value in node.inputs)
        return layer_path(node)[:-1] if has_weights or not re.fullmatch(r"layer\d+", node.meta[LAYER_NAME]) else None
    parts = module_path(original_node(node))
    return None if parts is None else path_of(parts)


def exported_classes(node: ir.Node) -> dict[Path, str]:
    """The classes of the modules around a node, which PyTorch's newer exporter notes."""
    pairs = module_classes(original_node(node)).items()
    return {path_of(scope.split(".")): camel_case(name.rpartition(".")[2]) for scope, name in pairs}
