"""The passes for the limits of TensorRT that no formula for one node lifts."""

import contextlib
import functools
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.types import is_placeholder
from onnxferry.errors import counted, listed
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.control_flow import loop_head_shapes
from onnxferry.graph.editing import drop_unused, put_before
from onnxferry.graph.op_families import CASTS, QDQ
from onnxferry.graph.origins import inherit_origin, origin_path
from onnxferry.ops.definition import UnknownInputError
from onnxferry.ops.replacing import replace_by_body
from onnxferry.rewrites import quantization
from onnxferry.rewrites.context import RewriteContext, restart
from onnxferry.rewrites.equivalents import raise_for_bodies
from onnxferry.rewrites.loops import rebuild, unroll
from onnxferry.rewrites.ranges import Ranges, whole_numbers_of
from onnxferry.targets import tensorrt_limits

_T = ir.DataType
_CASTING = CASTS | {"Identity"}


def placeholder_axes(graph: ir.Graph) -> list[tuple[ir.Value, int]]:
    """The axes of inputs that share a name, such as `?`, by which exporters mean no size in particular."""
    by_name = defaultdict(list)
    for value in graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if is_placeholder(size):
                by_name[str(size)].append((value, axis))
    return [each for axes in by_name.values() if len(axes) > 1 for each in axes]


def drop_placeholders(context: RewriteContext) -> bool:
    """Leaves the axes without a name."""
    axes = placeholder_axes(context.model.graph)
    for value, axis in axes:
        value.shape = ir.Shape([None if place == axis else size for place, size in enumerate(value.shape or ())])
    return context.note("placeholders dropped from the shapes of", dict.fromkeys(value.name for value, _ in axes))


def rename_branch_outputs(context: RewriteContext) -> bool:
    """Renames the outputs of one branch."""
    inlined, b, renamed = context.inline(), context.builder(), []
    for node in context.marked():
        taken = {value.name for value in node.attributes["then_branch"].as_graph().outputs}
        for value in node.attributes["else_branch"].as_graph().outputs:
            if value.name in taken:
                renamed.append(value.name)
                value.name = b.fresh_name(f"{value.name}.else")
    return context.note("outputs of else branches renamed", renamed) or inlined


def quantizers_named_twice(graph: ir.Graph) -> list[ir.Node]:
    """TensorRT has one scope for the layers of all graphs."""
    names = {node: tensorrt_limits.layer_name(node) for node in scopes.nodes(graph) if node.outputs}
    firsts = {name: node for node, name in reversed(names.items())}
    return [node for node, name in names.items() if node.op_type in QDQ and firsts[name] is not node]


def rename_quantizers(context: RewriteContext) -> bool:
    """Gives the node a name of its own."""
    b, nodes = context.builder(), quantizers_named_twice(context.model.graph)
    for node in nodes:
        node.name = b.fresh_name(node.name or node.op_type)
    return context.note("nodes whose names another graph had, now", map(origin_path, nodes))


def complete_loops(context: RewriteContext) -> bool:
    """Gives the Loop a condition, or carries the iteration number as a value."""
    inlined, b, loops = context.inline(), context.builder(), context.marked()
    for loop in loops:
        body = loop.attributes["body"].as_graph()
        restart(b, loop)
        loop.resize_inputs(max(len(loop.inputs), 2))
        shape, condition_shape = loop_head_shapes(loop)
        if loop.inputs[1] is None:
            loop.replace_input_with(1, b.constant(np.full(condition_shape, True)))
        if not tensorrt_limits.lacks_counter(loop):
            put_before(loop, b)
            continue
        number = body.inputs[0]
        counter = ir.Value(
            name=b.fresh_name(f"{number.name}.carried"), type=ir.TensorType(_T.INT64), shape=ir.Shape(shape)
        )
        number.replace_all_uses_with(counter, replace_graph_outputs=True)
        following = b.Add(counter, 1)
        following.shape = counter.shape
        body.extend(b.nodes)
        inherit_origin(b.nodes, loop)
        body.inputs.insert(2, counter)
        body.outputs.insert(1, following)
        b.nodes = []
        inputs = [*loop.inputs[:2], b.constant(np.zeros(shape, np.int64)), *loop.inputs[2:]]
        rebuild(loop, b, inputs, range(1, len(loop.outputs) + 1), len(loop.outputs) + 1)
    return context.note("Loops given a condition or a counter of their own", map(origin_path, loops)) or inlined


def unroll_loops(context: RewriteContext) -> bool:
    """Unrolls the Loop."""
    inlined, loops = context.inline(), unroll(context, context.is_marked)
    return context.note("Loops whose carried values change their shape unrolled", map(origin_path, loops)) or inlined


def requantize(context: RewriteContext) -> bool:
    """Changes to the signed type if the zero point is the middle of the range, and else computes in floats."""
    modified, body_for = context.inline() | raise_for_bodies(context), context.body_builders()
    signed, floats, biases = list[ir.Node](), list[str](), list[str]()

    with context.analysed():
        groups = {node: quantization.symmetric_group(node) for node in context.marked()}
        for node in dict.fromkeys(node for group in groups.values() for node in group):
            b, read = body_for(node), list(node.inputs)
            quantization.to_signed(b, node)
            put_before(node, b)
            drop_unused(read)
            signed.append(node)
        for node in [node for node, group in groups.items() if not group]:
            is_bias = tensorrt_limits.quantized_value(node).dtype == _T.INT32
            with contextlib.suppress(UnknownInputError):
                b = body_for(node)
                replace_by_body(node, b, functools.partial(quantization.in_floats, b, node, *filter(None, node.inputs)))
                (biases if is_bias else floats).append(origin_path(node))
    names = context.builder()
    for node in signed:
        if node.op_type == "QuantizeLinear":
            # It holds other numbers now, and the proof compares values of one name.
            node.outputs[0].name = names.fresh_name(f"{node.outputs[0].name}.signed")
            node.outputs[0].type = node.outputs[0].shape = None
    if floats:
        context.warnings.append(
            f"{context.target.title} lacks the quantization of {counted(len(floats), 'node')} "
            f"({listed(floats, 2)}). It is computed in floats, with the same result "
            "but without the speed of integers."
        )
    modified |= context.note("unsigned quantization made signed at", map(origin_path, signed))
    return context.note("quantization computed in floats at", [*floats, *biases]) or modified


def copy_weights(context: RewriteContext) -> bool:
    """Gives the node's graph a copy of the weights."""
    inlined, body_for, nodes = context.inline(), context.body_builders(), context.marked()
    for node in nodes:
        if (shared := node.inputs[0]) is not None and (tensor := constant_tensor(shared)) is not None:
            b = body_for(node)
            node.replace_input_with(0, b.weight(tensor.dtype, tensor.shape.numpy(), np.asarray, shared, key="copy"))
            put_before(node, b)
            drop_unused([shared])
    return context.note("quantized weights copied into the bodies of", map(origin_path, nodes)) or inlined


def widen_casts(context: RewriteContext) -> bool:
    """Keeps the value in int32, wrapped to the range of its type."""
    inlined, b, widened = context.inline(), context.builder(), []
    with context.analysed() as analysis:
        ranges = Ranges(analysis)
        for node in context.marked():
            x, narrow, graph = node.inputs[0], node.outputs[0], node.graph
            # Other readers get their casts from `convert_types`.
            readers = [user for user, place in narrow.uses() if user.op_type in _CASTING and not place]
            if x is None or x.dtype is None or narrow.dtype is None or graph is None or not readers:
                continue
            wide, held = restart(b, node).cast(x, _T.INT32), whole_numbers_of(narrow.dtype)
            # The standard leaves a float that is out of range undefined.
            if x.dtype.is_integer() and not ranges.of(x).is_within(held):
                count = held.high - held.low + 1
                rest = b.Sub(wide, b.Mul(b.Div(wide, count), count))
                rest = b.Where(b.Less(rest, held.low), b.Add(rest, count), rest)
                wide = b.Where(b.Greater(rest, held.high), b.Sub(rest, count), rest)
            put_before(node, b)
            for reader in readers:
                reader.replace_input_with(0, wide)
                if reader.op_type == "Identity":
                    reader.op_type, reader.attributes["to"] = "Cast", ir.AttrInt64("to", int(narrow.dtype))
            drop_unused([narrow])
            widened.append(origin_path(node))
    return context.note("narrow integers kept in int32 at", widened) or inlined
