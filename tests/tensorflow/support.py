"""Builds small models, and holds their conversions to ONNX Runtime."""

import onnx
import onnx.parser
import onnxruntime

from onnxferry.comparison import compare_results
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
