"""Builds small models, and holds their conversions to ONNX Runtime."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

from onnxferry.graph.comparison import compare_results
from onnxferry.io.loading import load_model
from onnxferry.ops.registry import load_registry
from onnxferry.runtime.feeds import checked_feeds
from onnxferry.tensorflow.conversion import convert
from onnxferry.tensorflow.library import tf

REGISTRY = load_registry()


def _runs_channels_first():
    try:
        tf.nn.conv2d(tf.ones([1, 2, 3, 3]), tf.ones([1, 1, 2, 2]), 1, "VALID", "NCHW")
    except tf.errors.OpError:
        return False
    return True


# On a CPU, only oneDNN has channels-first kernels.
DEVICES = ("cpu", "gpu" if _runs_channels_first() else "cpu")


def parse(text, opset=21, domains=""):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{domains}]> {text}')


def converted(proto, device="cpu", **options):
    return convert(load_model(proto), REGISTRY, device, **options)


def on_ort(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return dict(zip((output.name for output in proto.graph.output), session.run(None, feeds), strict=True))


def assert_agree(proto, *feeds, device="cpu", rtol=None, atol=None):
    """One conversion matches ONNX Runtime on each of the feeds. Returns the conversion."""
    conversion = converted(proto, device)
    for given in feeds:
        got = conversion.run(checked_feeds(load_model(proto), given))
        assert compare_results(got, on_ort(proto, given), rtol, atol).problems == []
    return conversion


def op_types(conversion):
    graph = conversion.function.graph.as_graph_def()
    return [node.op for nodes in (graph.node, *(f.node_def for f in graph.library.function)) for node in nodes]


@dataclass
class Case:
    """One node. An input that is None is left out."""

    op: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    opset: int = 21
    domain: str = ""
    #: Whether it converts when the first input's rank is unknown.
    any_rank: bool = False

    def model(self, constants=(), dynamic=False, order=None, ranked=True):
        """The model and its feeds. With `order`, the first input comes through a Transpose, so it is held so."""
        names = ["" if array is None else f"in{place}" for place, array in enumerate(self.inputs)]
        arrays = {name: np.asarray(array) for name, array in zip(names, self.inputs, strict=True) if name}
        weights = [numpy_helper.from_array(arrays.pop(names[p]), names[p]) for p in constants if names[p]]
        nodes = []
        if order is not None:
            arrays["in0"], names[0] = arrays["in0"].transpose(order).copy(), "turned"
            nodes.append(helper.make_node("Transpose", ["in0"], ["turned"], perm=np.argsort(order).tolist()))
        outputs = [f"out{place}" for place in range(self.outputs)]
        given = {name: value for name, value in self.attributes.items() if value is not None}
        nodes.append(helper.make_node(self.op, names, outputs, domain=self.domain, **given))
        infos = []
        for name, array in arrays.items():
            shape = [None] * array.ndim if dynamic and name == "in0" else array.shape
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            infos.append(helper.make_tensor_value_info(name, dtype, shape if ranked or name != "in0" else None))
        graph = helper.make_graph(nodes, "case", infos, [onnx.ValueInfoProto(name=name) for name in outputs], weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("ai.onnx.ml", 4)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), arrays
