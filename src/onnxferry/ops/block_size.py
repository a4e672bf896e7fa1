"""Tells the block size of the NCHWc layout from the file, since it is that of the machine that saved the file.

ONNX Runtime keeps channels in blocks of 8 or 16, by the processor, and lays out the filters to match. It records the
size nowhere. But it pads channels to whole blocks with zeros, and leaves some inputs plain, and so a file mostly
allows only one size.
"""

import math
from collections.abc import Callable, Iterator

import onnx_ir as ir

from onnxferry.errors import UsageError
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_array, constant_tensor
from onnxferry.graph.data import Array

NCHWC = "com.microsoft.nchwc"
BLOCK_SIZES = (8, 16)
# In a node's metadata: the size that the user gave. In its `meta`: what was found.
_KEY = "onnxferry.nchwc_block"

_Test = Callable[[int], bool]


def state_block_size(model: ir.Model, size: int) -> None:
    """Records the user's word on the model's NCHWc nodes. It is held against the evidence like the rest."""
    if size not in BLOCK_SIZES:
        raise UsageError(f"the NCHWc block size must be 8 or 16, not {size!r}.")
    for node in scopes.nodes(model):
        if node.domain == NCHWC:
            node.metadata_props[_KEY] = str(size)
            node.meta.pop(_KEY, None)


def possible_block_sizes(node: ir.Node) -> tuple[int, ...]:
    """Those that the graph of an NCHWc node allows. Without a convolution in it, all that are allowed do the same."""
    sizes, unshaped = node.meta.get(_KEY, (None, None))
    # The analysis may since have found a number of channels that tells more.
    if sizes is None or (len(sizes) > 1 and unshaped is not None and unshaped.shape is not None):
        nodes = list(scopes.nodes([node] if node.graph is None else node.graph))
        tests = list(_tests(nodes))
        sizes = tuple(size for size in BLOCK_SIZES if all(test(size) for test in tests))
        own = [each for each in nodes if each.domain == NCHWC]
        entries = [x for each in own if each.op_type == "ReorderInput" for x in each.inputs if x and x.shape is None]
        for each in own:
            each.meta[_KEY] = sizes, entries[-1] if entries else None
    return sizes


def plain_filters(stored: Array, block: int) -> Array:
    """The filters as a standard Conv takes them. The stored ones have that shape, but not that order."""
    filters, depth = stored.shape[:2]
    inner = block if depth >= block else 1
    blocks = stored.reshape(filters // block, depth // inner, math.prod(stored.shape[2:]), inner, block)
    return blocks.transpose(0, 4, 1, 3, 2).reshape(stored.shape)


def _tests(nodes: list[ir.Node]) -> Iterator[_Test]:
    # A part that was cut out of a model may begin with blocked values, which ONNX Runtime names so.
    blocked = {x for node in nodes for x in node.inputs if x and not x.producer() and str(x.name).startswith("reorder")}
    for node in nodes:
        x = node.inputs[0] if node.inputs else None
        if node.domain == NCHWC and x is not None:
            yield from _node_tests(node, x, x in blocked)
        elif node.op_type == "Reshape" and x in blocked:
            target = constant_array(node.inputs[-1])
            if target is not None and target.shape == (5,):
                yield int(target[4]).__eq__
        if node.op_type != "ReorderOutput" and (node.domain == NCHWC or not blocked.isdisjoint(node.inputs)):
            blocked.update(node.outputs)


def _node_tests(node: ir.Node, x: ir.Value, is_blocked: bool) -> Iterator[_Test]:
    source = x.producer()
    if _KEY in node.metadata_props:
        yield lambda size: node.metadata_props[_KEY] == str(size)
    if (stored := _filters(node)) is not None:
        (filters, depth), groups = stored.shape.numpy()[:2], _integer(node, "group", 1)
        if groups == 1 and not is_blocked:
            yield lambda size: filters % size == 0 and depth < size
        elif depth == 1 and filters == groups:
            yield lambda size: filters % size == 0
        else:
            yield lambda size: filters % (size * max(groups, 1)) == 0 and depth % size == 0
        if source is not None and groups == 1 and (used := _entering_channels(source)):
            yield lambda size: _is_padded(stored, 1, used, size)
    elif node.op_type == "ReorderOutput" and (stored := _filters(source)) is not None:
        yield lambda size: _is_padded(stored, 0, _integer(node, "channels", 0), size)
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
