"""Tells the block size of the NCHWc layout from the file, since it is that of the machine that saved the file.

ONNX Runtime keeps channels in blocks of 8 or 16, by the processor, and lays out the filters to match. It records the
size nowhere. But it pads channels to whole blocks with zeros, and leaves some inputs plain, and so a file mostly
allows only one size.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.errors import UnsupportedError, UsageError
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_array, constant_tensor
from onnxferry.graph.labels import label

NCHWC = "com.microsoft.nchwc"
BLOCK_SIZES = (8, 16)
#: In each NCHWc node's metadata, so that a part of the model keeps what the whole tells: the sizes that are possible.
NOTE = "onnxferry.nchwc_block"
UNTOLD = (
    "the order of the filters depends on the machine that saved the file, and the file does not tell it. "
    "Give `adapt --target onnx` --nchwc-block 16 if that machine had AVX-512 or was an ARM, else --nchwc-block 8. "
    "Or save the model again at the level ORT_ENABLE_EXTENDED."
)
# Without filters, all sizes give the same results.
_ANY = "any"

_Test = Callable[[int], bool]


def note_block_size(nodes: Iterable[ir.Node], stated: int | None = None) -> None:
    """Notes on the NCHWc nodes what all these nodes tell. `stated` is the user's word, which must agree with that."""
    if stated not in (None, *BLOCK_SIZES):
        raise UsageError(f"the NCHWc block size must be 8 or 16, not {stated!r}.")
    nodes = list(nodes)
    own, tests = [node for node in nodes if node.domain == NCHWC], list(_tests(nodes))
    sizes = tuple(size for size in BLOCK_SIZES if all(test(size) for test in tests))
    if stated and stated not in sizes:
        raise UsageError(f"the model's channels and filters do not fit an NCHWc block size of {stated}.")
    matters = sizes != BLOCK_SIZES or any(n.op_type == "Conv" or n.metadata_props.get(NOTE, _ANY) != _ANY for n in own)
    for node in own:
        node.metadata_props[NOTE] = " ".join(map(str, [stated] if stated else sizes)) if matters else _ANY


def possible_block_sizes(node: ir.Node) -> tuple[int, ...]:
    if NOTE not in node.metadata_props:
        note_block_size(scopes.nodes([node] if node.graph is None else node.graph))
    note = node.metadata_props[NOTE]
    return tuple(size for size in BLOCK_SIZES if note == _ANY or str(size) in note.split())


def is_untold(node: ir.Node) -> bool:
    """Whether the node's result depends on the block size, and the file fits several."""
    return node.domain == NCHWC and len(possible_block_sizes(node)) > 1 and node.metadata_props[NOTE] != _ANY


def refuse_untold(model: ir.Model) -> ir.Model:
    """For a model whose numbers the user gets. ONNX Runtime would read it with this machine's size, right or wrong."""
    if NCHWC in model.opset_imports and any(map(is_untold, scopes.nodes(model))):
        raise UnsupportedError(f"{label(model)}: {UNTOLD}")
    return model


def plain_filters(stored: Array, block: int) -> Array:
    """The filters as a standard Conv takes them. The stored ones have that shape, but not that order."""
    filters, depth = stored.shape[:2]
    inner = block if depth >= block else 1
    blocks = stored.reshape(filters // block, depth // inner, math.prod(stored.shape[2:]), inner, block)
    return blocks.transpose(0, 4, 1, 3, 2).reshape(stored.shape)


def _tests(nodes: list[ir.Node]) -> Iterator[_Test]:
    # A part that another tool cut out of a model may begin with blocked values, which ONNX Runtime names so.
    blocked = {x for n in nodes for x in n.inputs[:1] if x and x.is_graph_input() and str(x.name).startswith("reorder")}
    for node in nodes:
        x = node.inputs[0] if node.inputs else None
        if node.domain == NCHWC and NOTE in node.metadata_props:
            yield possible_block_sizes(node).__contains__
        elif node.domain == NCHWC and x is not None:
            yield from _node_tests(node, x, x in blocked)
        elif node.op_type == "Reshape" and x in blocked:
            target = constant_array(node.inputs[-1])
            if target is not None and target.shape == (5,):
                yield int(target[4]).__eq__
        if node.op_type != "ReorderOutput" and (node.domain == NCHWC or not blocked.isdisjoint(node.inputs)):
            blocked.update(node.outputs)


def _node_tests(node: ir.Node, x: ir.Value, is_blocked: bool) -> Iterator[_Test]:
    source = x.producer()
    if (stored := _filters(node)) is not None:
        (filters, depth), groups = stored.shape.numpy()[:2], _integer(node, "group", 1)
        if groups == 1 and not is_blocked:
            yield lambda size: filters % size == 0 and depth < size
        elif depth == 1 and filters == groups:
            yield lambda size: filters % size == 0
        else:
            yield lambda size: filters % (size * max(groups, 1)) == 0 and depth % size == 0
        if source is not None and groups == 1 and (used := _entering_channels(source)):
            yield functools.partial(_is_padded, stored, 1, used)
    elif node.op_type == "ReorderOutput" and (stored := _filters(source)) is not None:
        yield functools.partial(_is_padded, stored, 0, _integer(node, "channels", 0))
    elif node.op_type.endswith("Pool") and source is not None and (used := _entering_channels(source)):
        yield lambda size: used % size == 0


def _is_padded(stored: ir.TensorProtocol, axis: int, used: int, size: int) -> bool:
    """Whether the filters have this many channels, and then zeros to the end of the block."""
    spare = stored.shape.numpy()[axis] - used
    if not 0 < spare < size:
        return spare == 0
    filters, depth = stored.shape.numpy()[:2]
    whole = filters % size == 0 and (depth < size or depth % size == 0)
    return whole and not plain_filters(stored.numpy(), size).swapaxes(0, axis)[used:].any()


def _filters(node: ir.Node | None) -> ir.TensorProtocol | None:
    if node is None or (node.domain, node.op_type) != (NCHWC, "Conv") or len(node.inputs) < 2:
        return None
    stored = constant_tensor(node.inputs[1])
    return stored if stored is not None and len(stored.shape) == 4 else None


def _entering_channels(node: ir.Node) -> int | None:
    x = node.inputs[0] if node.op_type == "ReorderInput" and node.inputs else None
    if x is None or x.shape is None or len(x.shape) != 4:
        return None
    channels = x.shape[3 if _integer(node, "channels_last", 0) else 1]
    return channels if isinstance(channels, int) and channels > 0 else None


def _integer(node: ir.Node, name: str, default: int) -> int:
    found = node.attributes.get(name)
    return found.value if found is not None and isinstance(found.value, int) else default
