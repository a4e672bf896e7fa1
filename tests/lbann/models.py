"""Writes small LBANN models, and runs what they convert to."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

import onnxferry


def layer(name, parents, body):
    return f'layer {{ name: "{name}" parents: {list(parents.split())} {body} }}\n'


def sample_input(name="x"):
    return f'layer {{ name: "{name}" input {{ data_field: "samples" }} }}\n'


def term(*names):
    terms = "".join(f'layer_term {{ layer: "{name}" }} ' for name in names)
    return f"objective_function {{ {terms}}}\n"


def operator(name, fields=""):
    packed = f"[type.googleapis.com/lbann_data.{name}Operator] {{ {fields} }}"
    return f"operator_layer {{ ops {{ parameters {{ {packed} }} }} }}"


def weights(name, matrix, extra=""):
    """Embeds an H x W matrix, or a vector."""
    values = np.asarray(matrix, np.float64).ravel("F").tolist()
    return f'weights {{ name: "{name}" {extra} initializer {{ value_initializer {{ values_d: {values} }} }} }}\n'


def write_model(folder, *parts, around=""):
    path = folder / "model.prototext"
    path.write_text(f"model {{\n{''.join(parts)}}}\n{around}")
    return path


def run(model, inputs):
    """The outputs by name, once the model has passed onnx's full check."""
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else onnx.load(model)
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    results = session.run(None, {wanted.name: inputs[wanted.name] for wanted in session.get_inputs()})
    return {output.name: result for output, result in zip(session.get_outputs(), results, strict=True)}


def convert_layer(folder, body, *arrays, declared="", **options):
    """Converts a model of one layer `y`, with an input for each array."""
    names = [f"x{index}" for index in range(len(arrays))]
    path = write_model(folder, *map(sample_input, names), layer("y", " ".join(names), body), declared)
    return onnxferry.from_lbann(path, inputs={n: a.shape[1:] for n, a in zip(names, arrays, strict=True)}, **options)


def apply_layer(folder, body, *arrays, declared="", **options):
    model = convert_layer(folder, body, *arrays, declared=declared, **options)
    return run(model, {f"x{index}_0": array.astype(np.float32) for index, array in enumerate(arrays)})["y_0"]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)
