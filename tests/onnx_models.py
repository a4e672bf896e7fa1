"""Small ONNX models for tests: written as text, or recorded in tests/data/onnx."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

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
