"""Builds a DataSource from prototext, and runs its folded preprocessing on ONNX Runtime."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from onnxferry.lbann.data import DataSource
from onnxferry.lbann.model.experiment_messages import Experiment
from onnxferry.lbann.model.releases import TRANSFORMS, span_of
from onnxferry.lbann.model.text import parse_text


def source_of(text, folders=(), before_0_100=None):
    root = parse_text(text, Experiment, "data.prototext")
    if before_0_100 is None and (is_modern := span_of(root).is_after(TRANSFORMS)) is not None:
        before_0_100 = not is_modern
    return DataSource(root.data_reader, root.data_set_metadata, folders, before_0_100=before_0_100)


def reader(name, body="", role="train"):
    return f'reader {{ name: "{name}" role: "{role}" {body} }}\n'


def source(name, body="", folders=(), metadata="", **options):
    return source_of(f"data_reader {{ {reader(name, body)} }} {metadata}", folders, **options)


def transforms(*steps):
    return " ".join(f"transforms {{ {step} }}" for step in steps)


def run_folded(preprocessing, samples):
    nodes, constants = [], []

    def as_value(operand):
        if isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand)
        array = array.astype(samples.dtype) if array.dtype.kind == "f" else array
        constants.append(ir.val(f"constant{len(constants)}", const_value=ir.tensor(array)))
        return constants[-1]

    def emit(op_type, *inputs, **attributes):
        nodes.append(ir.node(op_type, [as_value(operand) for operand in inputs], attributes))
        return nodes[-1].outputs[0]

    dtype = ir.DataType.from_numpy(samples.dtype)
    x = ir.val("x", dtype, ["batch", *preprocessing.raw_dims])
    y = emit("Identity", preprocessing.fold(emit, x))
    y.dtype, y.shape = dtype, ir.Shape(["batch", *preprocessing.dims])
    graph = ir.Graph([x], [y], nodes=nodes, initializers=constants, opset_imports={"": 17}, name="preprocessing")
    model = ir.to_proto(ir.Model(graph, ir_version=8))
    onnx.checker.check_model(model, full_check=True)
    (result,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": samples})
    assert result.shape == (len(samples), *preprocessing.dims)
    return result
