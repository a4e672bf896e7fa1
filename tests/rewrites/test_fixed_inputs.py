"""--shape, --pin, --set and --fold-defaults. Expected values come from NumPy."""

import numpy as np
import onnx
import pytest

import onnxferry
from onnxferry import InputError, UsageError
from tests.checks.support import adapted, branches, function, graph, loop, op_types, with_weights
from tests.onnx_models import normal, on_ort, saved

FLATTENING = "s = Shape<end = 2>(x)  t = Concat<axis = 0>(s, rest)  y = Reshape(x, t)"


def flattening(nodes=FLATTENING, **options):
    return graph(nodes, "float[N, 3, H, W] x", "float[N, 3, A] y", "int64[1] rest = {-1}", **options)


def shapes(values):
    return {v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}


@pytest.mark.parametrize("options", [{"pin": {"N": 2, "H": 4, "W": 5}}, {"shape": {"x": (2, 3, 4, 5)}}])
def test_fixed_sizes_reach_the_outputs_and_fold_the_arithmetic(options, tmp_path):
    result, x = adapted(flattening(), "onnx", tmp_path, require_proof=True, **options), normal(2, 3, 4, 5)
    assert shapes([*result.graph.input, *result.graph.output]) == {"x": [2, 3, 4, 5], "y": [2, 3, 20]}
    assert op_types(result.graph) == ["Reshape"]
    np.testing.assert_array_equal(on_ort(result, {"x": x})[0], x.reshape(2, 3, 20))


def test_what_depends_on_a_free_size_stays(tmp_path):
    result, x = adapted(flattening(), "onnx", tmp_path, pin={"H": 4, "W": 5}), normal(7, 3, 4, 5)
    assert shapes(result.graph.output) == {"y": ["N", 3, 20]}
    np.testing.assert_array_equal(on_ort(result, {"x": x})[0], x.reshape(7, 3, 20))


def test_arithmetic_is_folded_in_functions_and_bodies_and_for_outputs(tmp_path):
    body = loop("k = local.F(x)  f = Cast<to = 1>(k)  t = Mul(s, f)", "float[N] s", "float[N] t")
    after = function("c = Shape(a)  d = Constant<value_ints = [3]>()  b = Mod(c, d)")
    model = graph(f"{body} z = Size(x)", "int64 n, float[N] x", "float[N] y, int64 z", after=after, local=1)
    result = adapted(model, "ort-cpu", tmp_path, pin={"N": 5})
    assert not {"Shape", "Size", "Mod", "Cast"} & set(op_types(result.graph))
    y, z = on_ort(result, {"n": np.array(3), "x": np.ones(5, "f4")})
    assert (y.tolist(), z) == ([8] * 5, 5)


def test_a_shape_fixes_its_named_sizes_in_other_inputs_unless_it_gives_one_name_two(tmp_path):
    model = graph("y = Concat<axis = 0>(a, b)", "float[n] a, float[n] b", "float[m] y")
    assert shapes(adapted(model, "onnx", tmp_path, shape={"a": [2]}).graph.output) == {"y": [4]}
    assert shapes(adapted(model, "onnx", tmp_path, shape={"a": [2], "b": [3]}).graph.output) == {"y": [5]}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shape": {"x": (1, 4, 2, 2)}}, InputError, r"cannot have the shape \[1, 4, 2, 2\]"),
        ({"shape": {"xx": (1,)}}, InputError, "no input 'xx'"),
        ({"shape": {"x": (1, 3, -1, 2)}}, UsageError, "whole number from 0"),
        ({"shape": {"x": (1, 3, 2, 2)}, "pin": {"N": 2}}, UsageError, "'N' is 2"),
        ({"shape": {"x": (1, 3, 2, 2)}, "dims": {"H": 3}}, UsageError, "'H' is 3"),
        ({"shape": {"x": (1, 3, 2, 2)}, "inputs": {"x": normal(2, 3, 2, 2)}}, InputError, "has the shape"),
        ({"set": {"x": 1}}, InputError, "give its --shape"),
        ({"set": {"x": "one"}}, InputError, "no number"),
        ({"set": {"x": [1, 2]}}, InputError, "cannot have the shape"),
    ],
)
def test_what_contradicts_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        onnxferry.adapt(flattening(), "onnx", **options)


@pytest.mark.parametrize(("text", "sign"), [("true", -1), ("False", 1), ("1", -1)])
def test_a_flag_that_is_set_takes_its_if_along(text, sign, ferry, tmp_path):
    model = saved(graph(branches("p = Neg(x)"), "bool[1] c, float[2, 3] x"), tmp_path / "model.onnx")
    outcome = ferry("adapt", model, "--target", "ort-cpu", "--set", f"c={text}", "-o", tmp_path / "out.onnx")
    assert "The results match" in outcome.out
    result, x = onnx.load(tmp_path / "out.onnx"), normal(2, 3)
    assert "If" not in op_types(result.graph)
    np.testing.assert_array_equal(on_ort(result, {"x": x})[0], sign * x)


def test_the_forms_of_a_value(tmp_path):
    model, x = graph("y = Add(x, k)", "int32[N] x, int32[N] k", "int32[N] y"), np.int32([1, 2, 3])
    np.save(tmp_path / "k.npy", x)
    for value in ("1,2,3", f"[1,{' ' * 5000}2, 3]", [1, 2, 3], np.int64([1, 2, 3]), str(tmp_path / "k.npy")):
        result = adapted(model, "onnx", tmp_path, set={"k": value}, compare=False)
        assert shapes(result.graph.input) == {"x": [3]}
        np.testing.assert_array_equal(on_ort(result, {"x": x})[0], 2 * x)
    with pytest.raises(InputError, match="int32 cannot hold"):
        onnxferry.adapt(model, "onnx", set={"k": "1.5,2"})


def test_given_inputs_may_hold_a_constant_only_with_its_value():
    model, x = graph("y = Mul(x, k)", "float[2, 3] x, float k"), normal(2, 3)
    assert onnxferry.adapt(model, "onnx", set={"k": 2}, inputs={"x": x, "k": np.float32(2)}).proof
    with pytest.raises(UsageError, match="another value for 'k'"):
        onnxferry.adapt(model, "onnx", set={"k": 2}, inputs={"x": x, "k": np.float32(3)})


@pytest.mark.parametrize("ir_version", [3, 8])
def test_defaults_become_constants(ir_version, tmp_path):
    model = with_weights(graph("y = Add(x, w)", "float[2, 3] x, float[3] w", opset=8), w=normal(3))
    model.ir_version = ir_version
    result, x = adapted(model, "ort-cpu", tmp_path, fold_defaults=True), normal(2, 3, seed=1)
    assert [value.name for value in result.graph.input] == ["x"]
    np.testing.assert_array_equal(on_ort(result, {"x": x})[0], x + normal(3))
