"""Small ONNX models for tests: written as text, or recorded in tests/data/onnx."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

CASES = Path(__file__).parent / "data" / "onnx"


def cases(*kinds):
    return [case for kind in kinds for case in sorted((CASES / kind).iterdir())]


def parse(text, opset=17, **domains):
    """A model from ONNX's text syntax, with any functions after the graph."""
    imports = ", ".join(f'"{name.replace("_", ".")}": {version}' for name, version in {"": opset, **domains}.items())
    ir_version = max(8, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    return onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>\n{text}")


def saved(model, path):
    onnx.save(model, path)
    return path


def on_ort(model, feeds):
    """The outputs on ONNX Runtime alone, with nothing of ours in between."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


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
