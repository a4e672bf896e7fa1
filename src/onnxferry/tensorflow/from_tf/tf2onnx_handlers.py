"""The handlers of tf2onnx that agree with TensorFlow on edge values. Each is run on a graph of its one op.

tf2onnx's loader, rewriters and optimizers are not used, and its tables are only read.
"""

from typing import Any

import onnx
import onnx_ir as ir

from onnxferry.errors import MissingExtraError
from onnxferry.logs import silenced
from onnxferry.opsets.moving import raise_opset
from onnxferry.tensorflow.from_tf.builder import TfBuilder, element_type
from onnxferry.tensorflow.from_tf.registry import CONVERTERS, TfOpConverter
from onnxferry.tensorflow.library import cause_of, tf

_NEWEST_OPSET = 18
#: Each op, with the attributes that its handler honours.
HANDLED = {
    "AdjustContrastv2": (),
    "AdjustHue": (),
    "LSTMBlockCell": ("forget_bias", "cell_clip", "use_peephole"),
    "MatrixDeterminant": (),
    "RaggedGather": (),
    "SparseReshape": (),
}


def _convert(b: TfBuilder, *arguments: Any, **_: Any) -> list[ir.Value]:
    inputs = tf.nest.flatten(arguments)
    fragment = ir.serde.deserialize_model(_handled(b, inputs))
    raise_opset(fragment, b.opset)
    graph = fragment.graph
    constants, results, nodes = list(graph.initializers.values()), list(graph.outputs), list(graph)
    graph.initializers.clear()
    graph.outputs.clear()
    graph.remove(nodes)
    for placeholder in graph.inputs:
        placeholder.replace_all_uses_with(inputs[int(str(placeholder.name).removeprefix("input_"))])
    for value in [*constants, *(output for node in nodes for output in node.outputs if output.name)]:
        value.name = b.fresh_name("handled")
    b.constants += constants
    b.nodes += nodes
    for result, tensor in zip(results, b.source.outputs, strict=True):
        result.type, result.shape = ir.TensorType(element_type(tensor.dtype)), None
    return results


def _handled(b: TfBuilder, inputs: list[ir.Value]) -> onnx.ModelProto:
    try:
        from tf2onnx import graph, handler, onnx_opset, tf_utils  # type: ignore[import-untyped]  # noqa: F401
    except ImportError as error:
        raise MissingExtraError("tf2onnx") from error

    op, opset = b.source, min(b.opset, _NEWEST_OPSET)
    built = graph.Graph([], {}, {}, opset=opset)
    names = [f"input_{place}" for place in range(len(inputs))]
    for name, value in zip(names, inputs, strict=True):
        if (array := b.known(value)) is not None:
            built.make_const(name, array)
        else:
            sizes = [b.size(value, axis) for axis in range(b.rank(value))]
            built.add_graph_input(name, int(b.dtype(value)), [-1 if size is None else size for size in sizes])
    types = [int(element_type(y.dtype)) for y in op.outputs]
    shapes = [None if y.shape.rank is None else [-1 if size is None else size for size in y.shape] for y in op.outputs]
    attributes = tf_utils.read_tf_node_attrs(op)[0]
    node = built.make_node(op.type, names, attributes, len(types), shapes=shapes, dtypes=types, infer_shape_dtype=False)
    built.outputs = [
        built.make_node("Identity", [name], shapes=[shape], dtypes=[dtype]).output[0]
        for name, shape, dtype in zip(node.output, shapes, types, strict=True)
    ]
    versions = handler.tf_op.get_opsets()[""][: opset + 1]
    function, options = next(table[op.type] for table in reversed(versions) if op.type in table)
    node.type = options.get("onnx_op", op.type)
    try:
        with silenced("tf2onnx"):
            function(built, node, **options)
            graph = built.make_graph("")
        return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    except ValueError as error:
        b.refuse(f"tf2onnx has no form for it: {cause_of(error)}")


CONVERTERS.update({op_type: TfOpConverter(_convert, attributes) for op_type, attributes in HANDLED.items()})
