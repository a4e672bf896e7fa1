"""Times `onnxferry from-lbann` on large model files, and a converted ResNet-50.

usage: python benchmarks/lbann_models.py [layers] [values] [resnet]
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from measure import ONNXFERRY, Command, measure_in_turns, print_header, print_row, python
from resnet50 import compare_latency

# What any converter on onnx-ir must do for a result of this size, with nothing read and nothing written.
BUILD_ONLY = """
import gc, onnx, onnx_ir as ir
gc.disable()
first = value = ir.Value(name="x", type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(["batch", 16]))
nodes, marks = [], {"lbannOp": "tanh", "lbannDataLayout": "data_parallel"}
for index in range(150_000):
    inputs, value = [value], ir.Value(name=f"layer{index}_0")
    nodes.append(ir.Node("", "Tanh", inputs, outputs=[value], name=f"layer{index}", metadata_props=dict(marks)))
value.type, value.shape = first.type, first.shape
graph = ir.Graph([first], [value], nodes=nodes, opset_imports={"": 13}, name="model")
onnx.checker.check_model(ir.to_proto(ir.Model(graph, ir_version=10)), full_check=True)
gc.freeze()
"""
# Operators that become one node, and some that become several.
OPERATORS = ["Tanh", "Abs", "Sigmoid", "Scale", "Square", "AddConstant", "Softplus", "Rsqrt", "Cos", "Negative"]
INPUT = '  layer {\n    name: "layer0"\n    children: "layer1"\n    input {\n      data_field: "samples"\n    }\n  }\n'


def operator_layer(index: int, operator: str, last: bool) -> str:
    """A layer as LBANN's Python front end writes it."""
    children = "" if last else f'    children: "layer{index + 1}"\n'
    constant = "            constant: 0.5\n" if operator in ("Scale", "AddConstant") else ""
    return (
        f'  layer {{\n    name: "layer{index}"\n    parents: "layer{index - 1}"\n{children}'
        "    operator_layer {\n      ops {\n        parameters {\n"
        f"          [type.googleapis.com/lbann_data.{operator}Operator] {{\n{constant}          }}\n"
        "        }\n      }\n    }\n  }\n"
    )


def convert(model: Path, size: int) -> Command:
    return [ONNXFERRY, "from-lbann", model, "--input", f"layer0={size}", "-o", model.with_suffix(".onnx")]


def many_layers(folder: Path) -> bool:
    models = {count: folder / f"{count}.prototext" for count in (10_000, 100_000)}
    for count, model in models.items():
        operators = zip(range(1, count + 1), itertools.cycle(OPERATORS))
        layers = "".join(operator_layer(index, name, index == count) for index, name in operators)
        model.write_text(f"model {{\n{INPUT}{layers}}}\n")
    commands = [*(convert(model, 16) for model in models.values()), python(BUILD_ONLY)]
    small, ours, floor = measure_in_turns(commands, repeats=3)
    graph = onnx.load(model.with_suffix(".onnx")).graph
    assert (graph.output[0].name, len(graph.node)) == ("layer100000_0", 150_000)
    time, memory = ours.seconds / small.seconds, ours.peak_mb / small.peak_mb
    work = "100,000 operator layers"
    above = f"{ours.seconds / floor.seconds:.2f}x the time"
    print_row(work, ours, f"onnx-ir builds as many nodes, and onnx checks them: {floor}", above, "none", met=True)
    scaling = f"{time:.1f}x the time, {memory:.1f}x the memory"
    return print_row(work, ours, f"10,000 layers: {small}", scaling, "at most 12x", met=max(time, memory) <= 12)


def many_values(folder: Path) -> bool:
    height, width = 2000, 2500
    values = np.random.default_rng(0).normal(size=height * width).astype(np.float32)
    model, bare = folder / "values.prototext", folder / "values.txt"
    np.savetxt(bare, values, "%.9g")
    with model.open("w") as file:
        file.write(
            f'model {{\n{INPUT}  layer {{ name: "layer1" weights: "w" fully_connected {{ num_neurons: {height} }} }}\n'
        )
        file.write('  weights {\n    name: "w"\n    initializer {\n      value_initializer {\n')
        file.writelines(f"        values: {value:.9g}\n" for value in values.tolist())
        file.write("      }\n    }\n  }\n}\n")
    load = python("import numpy, sys; numpy.loadtxt(sys.argv[1], numpy.float32)", bare)
    ours, baseline = measure_in_turns([convert(model, width), load], repeats=3)
    (written,) = onnx.load(model.with_suffix(".onnx")).graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(written), values.reshape(width, height).T)
    ratio = f"{ours.seconds / baseline.seconds:.1f}x the time"
    return print_row(
        "5 million embedded values", ours, f"`numpy.loadtxt` on the bare numbers: {baseline}", ratio, "none", met=True
    )


def resnet(folder: Path) -> bool:
    met = True
    for device, (ours, plain) in compare_latency(folder).items():
        work, ratio = f"ResNet-50 in ONNX Runtime, `--device {device}`", ours / plain
        baseline = f"plain graph: {plain * 1000:.1f} ms"
        met &= print_row(work, f"{ours * 1000:.1f} ms", baseline, f"{ratio:.3f}x", "at most 1.05x", met=ratio <= 1.05)
    return met


def main(names: list[str]) -> int:
    benchmarks = {"layers": many_layers, "values": many_values, "resnet": resnet}
    if set(names) - set(benchmarks):
        sys.exit(__doc__)
    print_header()
    with tempfile.TemporaryDirectory() as folder:
        results = [benchmarks[name](Path(folder)) for name in names or benchmarks]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
