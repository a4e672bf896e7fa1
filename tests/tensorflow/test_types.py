"""Each converter, on each element type that its op allows."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from onnxferry import OnnxferryError
from onnxferry.comparison import compare_results
from onnxferry.tensorflow.registry import converters
from tests.onnx_models import Case
from tests.tensorflow.support import converted, op_types

TYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float double string"
X = np.arange(1, 9).reshape(1, 2, 2, 2) % 5 + 1
# In place of the inputs of the type under test.
T, SCALAR = object(), object()
ZERO, ONE = np.array([0]), np.array([1])
WINDOW = {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1]}
FORMS = {
    **dict.fromkeys(["Abs", "Neg", "Sign", "Relu", "Round", "Sqrt", "Erf", "Sigmoid", "Softsign", "IsNaN"], ([T], {})),
    **dict.fromkeys(["ArgMax", "NonZero", "Transpose", "Trilu", "BitwiseNot", "Softmax", "Hardmax", "Det"], ([T], {})),
    **{f"Reduce{name}": ([T, ONE], {}) for name in ("Sum", "Max", "Mean", "Prod", "L1", "L2", "SumSquare")},
    **dict.fromkeys(["Add", "Mul", "Div", "Mod", "Max", "Equal", "Less", "MatMul", "PRelu", "Pow"], ([T, T], {})),
    "Mod fmod": ([T, T], {"fmod": 1}),
    "BitShift": ([T, T], {"direction": "RIGHT"}),
    "Clip": ([T, SCALAR], {}),
    "Where": ([X > 2, T, SCALAR], {}),
    "Concat": ([T, T], {"axis": 1}),
    "Einsum": ([T, T], {"equation": "abcd,abde->ce"}),
    "Expand": ([T, np.array([2, 1, 1, 1])], {}),
    "Tile": ([T, np.array([2, 1, 1, 2])], {}),
    "Slice": ([T, ONE, ZERO, ONE, -ONE], {}),
    "Pad": ([T, np.arange(8) % 2, SCALAR], {}),
    "Gather": ([T, ONE], {"axis": 1}),
    "CumSum": ([T, np.array(1)], {}),
    "TopK": ([T, ONE], {"largest": 0}),
    "Unique": ([T], {"sorted": 0, "axis": 1}),
    "Unique flat": ([T], {"sorted": 0}),
    "ReverseSequence": ([T, np.array([2])], {"batch_axis": 0, "time_axis": 1}),
    **{f"ScatterND {mode}": ([T, ZERO[None], T], {"reduction": mode}) for mode in ("none", "add", "mul", "max")},
    "Conv": ([T, T], {}),
    "MaxPool": ([T], WINDOW),
    "AveragePool": ([T], WINDOW),
    "Resize": ([T, None, np.float32([1, 1, 2, 2])], {}),
}
NO_JUDGE = {
    *((form, "string") for form in ("Trilu", "Unique", "Resize", "ScatterND add", "ScatterND mul", "ScatterND max")),
    *((f"ScatterND {mode}", "bool") for mode in ("add", "mul", "max")),
}


def typed(array, name):
    if name == "string":
        return array.astype(str).astype(object)
    return (array % 2 if name == "bool" else array).astype(
        {"float": "f", "bfloat16": ml_dtypes.bfloat16}.get(name, name)
    )


def expected_of(case, name, form):
    """From onnx's reference evaluator. It gets floats, and the types that it mishandles, as float64."""
    dtype = typed(X, name).dtype
    if "float" in name or (case.op in ("MaxPool", "Resize", "ReduceSumSquare") and name != "string"):
        pairs = zip(case.inputs, FORMS[form][0], strict=True)
        case = replace(case, inputs=[x.astype("d") if mark is T or mark is SCALAR else x for x, mark in pairs])
    model, feeds = case.model()
    results = [np.asarray(y) for y in ReferenceEvaluator(model).run(None, feeds)]
    return {f"out{place}": y.astype(dtype) if y.dtype.kind in "fU" else y for place, y in enumerate(results)}


@pytest.mark.parametrize("form", FORMS)
def test_every_type_that_an_op_allows(form):
    op, (inputs, attributes), problems = form.split()[0], FORMS[form], []
    formal = onnx.defs.get_schema(op, 23).inputs[next(place for place, item in enumerate(inputs) if item is T)]
    names = [name for name in TYPES.split() if f"tensor({name})" in formal.types and (form, name) not in NO_JUDGE]
    for name in names:
        arrays = [typed(X, name) if x is T else typed(np.array(3), name) if x is SCALAR else x for x in inputs]
        case = Case(op, arrays, attributes, 2 if op == "TopK" else 1, 23)
        model, feeds = case.model()
        found = compare_results(converted(model).run(feeds), expected_of(case, name, form))
        problems += [f"{name}: {problem}" for problem in found.problems]
    assert names
    assert not problems, "\n".join(problems)


def test_a_type_without_a_kernel_is_cast_and_reported():
    x = np.uint32([[4_000_000_000, 1], [2, 3]])
    model, feeds = Case("MatMul", [x, np.uint32([[1, 0], [5, 1]])]).model()
    conversion = converted(model)
    np.testing.assert_array_equal(conversion.run(feeds)["out0"], x @ feeds["in1"], strict=True)
    (cast,) = conversion.casts
    node, text = cast.place, cast.message
    assert (node.op_type, text) == ("MatMul", "TensorFlow has no kernel for uint32, so it is computed in int64.")
    with pytest.raises(OnnxferryError, match=r"at MatMul#0\): TensorFlow has no kernel for uint32.*forbidden"):
        converted(model, casts=False)


def test_a_type_with_a_kernel_is_not_cast():
    conversion = converted(Case("MatMul", [np.eye(2, dtype="int32")] * 2).model()[0], casts=False)
    assert "Cast" not in op_types(conversion)


@pytest.mark.parametrize("name", ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT4E2M1"])
def test_narrow_floats_round_as_ml_dtypes_does(name):
    to = getattr(onnx.TensorProto, name)
    x = np.arange(2**16, dtype="uint16").view("float16")
    x = x[~np.isnan(x)].astype("f")
    model, feeds = Case("Cast", [x], {"to": to, "saturate": 0}, opset=25).model()
    got, expected = converted(model).run(feeds)["out0"], x.astype(onnx.helper.tensor_dtype_to_np_dtype(to))
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(got.astype("f"), expected.astype("f"))


def test_each_converter_is_of_a_known_op():
    assert [name for name in converters() if not onnx.defs.has(*name[::-1])] == [("com.microsoft", "Tokenizer")]
