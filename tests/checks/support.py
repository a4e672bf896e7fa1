"""Models for the tests of check and adapt."""

import numpy as np
import onnx
from onnx import numpy_helper

import onnxferry
from tests.onnx_models import parse


def graph(nodes, inputs="float[2, 3] x", outputs="float[2, 3] y", held="", opset=17, after="", **domains):
    return parse(f"g ({inputs}) => ({outputs}) {f'<{held}>' * bool(held)} {{ {nodes} }} {after}", opset, **domains)


def edited(model, edit):
    edit(model)
    return model


def with_weights(model, **arrays):
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items())
    return model


def function(nodes, head="F (a) => (b)", opset=17):
    return f'<domain: "local", opset_import: ["": {opset}, "local": 1]> {head} {{ {nodes} }}'


def branches(then, otherwise="q = Identity(x)", first="float[2, 3] p", second="float[2, 3] q", condition="c"):
    bodies = f"then_branch = t () => ({first}) {{ {then} }}, else_branch = e () => ({second}) {{ {otherwise} }}"
    return f"[choose] y = If({condition}) <{bodies}>"


def loop(nodes, taken="float[2, 3] s", given="float[2, 3] t", start="x", results="y", trips="n", going="Identity(on)"):
    body = f"b (int64 i, bool on, {taken}) => (bool next, {given}) {{ next = {going}  {nodes} }}"
    return f'[loop] {results} = Loop({trips}, "", {start}) <body = {body}>'


def found(model, target="ort-cpu", **options):
    return [(item.code, item.severity, item.path) for item in onnxferry.check(model, target, **options).findings]


def adapted(model, target, folder, **options):
    """The result as it is written, which has passed onnx's full check."""
    onnxferry.save(onnxferry.adapt(model, target, **options), folder / "adapted.onnx")
    onnx.checker.check_model(folder / "adapted.onnx", full_check=True)
    return onnx.load(folder / "adapted.onnx")


def op_types(graph):
    """At any depth."""
    inner = (op for node in graph.node for item in node.attribute for op in op_types(item.g))
    return [*(node.op_type for node in graph.node), *inner]
