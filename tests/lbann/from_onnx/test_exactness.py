"""The proof that ends `to-lbann`, and the numbers that LBANN's float32 cannot hold."""

import json
import logging
from dataclasses import replace

import numpy as np
import onnx
import pytest

import onnxferry
from onnxferry.lbann.from_onnx.registry import converters
from tests.lbann.from_onnx.support import model_of, run_onnx
from tests.lbann.models import normal


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("[N,4] x", "y = Tanh(x)"),
        ("[1,4] x", "y = Transpose(x)"),
        ("[3,batch,4] x", "a = Softmax<axis=0>(x); y = Flatten<axis=2>(a)"),
        ("[N,4] x; [M,4] z; [?,2] unused", "y = Neg(x); y2 = Less(z, x)"),
        ("int64[N] x; bool[N] z", "y = Where(z, x, x); y2 = Add(x, x)"),
        ("float16[N,4] x", "y = Exp(x)"),
    ],
)
def test_the_results_match_in_any_layout_and_type(inputs, body, tmp_path):
    proof = onnxferry.to_lbann(model_of(inputs, body), tmp_path, require_proof=True).proof
    assert (proof.verdict, proof.draws > 5) == ("match", True)


@pytest.mark.parametrize("body", ["y = Tanh(x)", "a = Tanh(x); y = ArgMax<axis=1>(a)"])
def test_a_wrong_conversion_is_refused_and_leaves_the_earlier_output(body, monkeypatch, tmp_path):
    model = model_of("[N,4] x", body)
    earlier = onnxferry.to_lbann(model, tmp_path / "out").read_text()
    monkeypatch.setitem(converters(), ("", "Tanh"), replace(converters()["", "Tanh"], convert=halved))
    with pytest.raises(onnxferry.MismatchError):
        onnxferry.to_lbann(model, tmp_path / "out", proof_json=tmp_path / "proof.json")
    assert (tmp_path / "out/experiment.prototext").read_text() == earlier
    assert json.loads((tmp_path / "proof.json").read_text())["verdict"] == "differ"


def halved(c):
    return c.result(c.net.entrywise("scale", c.flow().sample, constant=0.5), c.flow().batch)


def test_given_inputs_and_outputs_are_used(ferry, tmp_path):
    onnx.save(model_of("[N,S] x", "y = Neg(x)"), tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", x=(x := normal(2, 3)))
    flags = "to-lbann", tmp_path / "model.onnx", "-o", tmp_path / "out", "--inputs", tmp_path / "x.npz"
    for expected, status in ((-x, 0), (x, 1)):
        np.savez(tmp_path / "y.npz", y=expected)
        assert ferry(*flags, "--dim", "S=3", "--expect", tmp_path / "y.npz").status == status
    assert "'x' has the shape [2, 3]" in ferry(*flags, "--dim", "S=4").err


def test_a_given_integer_that_lbann_cannot_read_is_a_difference(tmp_path):
    with pytest.raises(onnxferry.MismatchError):
        onnxferry.to_lbann(model_of("int64[N,2] x", "y = Abs(x)"), tmp_path, inputs={"x": [[1, 2**24 + 1]]})


def test_a_whole_shape_sizes_what_has_no_name(tmp_path):
    model = model_of("[?,?,S] x; [?,S] z", "y = Softmax(x); y2 = Neg(z)")
    file = onnxferry.to_lbann(model, tmp_path, shape={"x": (2, 3, 4), "z": (2, 4)}, require_proof=True)
    assert file.experiment.fields == {"samples": (16,)}
    with pytest.raises(onnxferry.UsageError, match="also given as 5"):
        onnxferry.to_lbann(model, tmp_path, shape={"x": (2, 3, 4)}, dims={"S": 5})
    with pytest.raises(onnxferry.InputError, match="cannot have the shape"):
        onnxferry.to_lbann(model, tmp_path, shape={"x": (2, 3)})


def test_noise_is_named_as_not_compared(tmp_path):
    model = model_of("[N,4] x", "y = RandomNormalLike(x); y2 = Neg(x)")
    assert [gap.what for gap in onnxferry.to_lbann(model, tmp_path).proof.not_compared][:1] == ["y"]
    with pytest.raises(onnxferry.MismatchError, match="a proof is required"):
        onnxferry.to_lbann(model, tmp_path, require_proof=True)


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(x, odd); y = Mod(a, sixty)",
        "y = Add(x, even)",
        "y = Div(odd, x)",
        "y = Mul(x, x)",
        "y = Pow(x, sixty)",
        "y = Max(x, odd)",
        "y = ReduceProd(x, last)",
        "y = ReduceSumSquare(x, last)",
        "y = MatMul(x, matrix)",
        "c = Less(x, sixty); y = Where(c, x, most)",
        "y = Gather(table, x)",
        "y = Pad(x, pads, odd)",
        "y = OneHot(x, sixty, table)",
        "s = Shape(x); c = ConstantOfShape<value=int64[1] {16777217}>(s); y = Identity(c)",
        "f = Cast<to=1>(x); i = Cast<to=7>(f); y = Mul(i, i)",
    ],
)
def test_integers_that_float32_would_round_are_refused(body, tmp_path):
    constants = {"odd": 2**24 + 1, "even": 2**24, "most": 2**63 - 1, "sixty": 60, "last": [-1], "pads": [0, 1, 0, 1]}
    model = model_of("int64[N,2] x", body, table=[1, 2**24 + 1], matrix=[[1000], [1000]], **constants)
    with pytest.raises(onnxferry.UnsupportedError, match=r"16,777,216.*--allow-lossy"):
        onnxferry.to_lbann(model, tmp_path)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [("int8[N,2] x", "y = Neg(x)"), ("uint32[N,2] x", "y = Sub(x, x)"), ("int64[N,2] x", "y = Cast<to=2>(x)")],
)
def test_no_flag_allows_an_integer_that_wraps(inputs, body, tmp_path):
    with pytest.raises(onnxferry.UnsupportedError, match="wraps around"):
        onnxferry.to_lbann(model_of(inputs, body), tmp_path, allow_lossy=True)


@pytest.mark.parametrize("exponent", [-1, [2, -2], -0.5])
def test_a_negative_power_of_an_integer_is_refused_because_of_zero(exponent, tmp_path):
    with pytest.raises(onnxferry.UnsupportedError, match="base can be 0 and its exponent negative"):
        onnxferry.to_lbann(model_of("int64[N,2] x", "y = Pow(x, k)", k=exponent), tmp_path)
    onnxferry.to_lbann(model_of("int64[N,2] x", "a = Max(x, one); y = Pow(a, k)", one=1, k=-1), tmp_path, compare=False)


def test_the_stated_limit_on_integers_holds(tmp_path, caplog):
    caplog.set_level(logging.INFO, "onnxferry")
    onnxferry.to_lbann(model_of("int64[N,2] x", "y = Mul(x, k)", k=61), tmp_path)
    assert "stay below 262,144" in caplog.text
    x = np.array([[262143, -262143]])
    np.testing.assert_array_equal(run_onnx(onnxferry.from_lbann(tmp_path), [x])[0], 61 * x)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("double[N,3] x", "y = Relu(x)"),
        ("[N,3] x", "a = Cast<to=11>(x); b = Tanh(a); y = Cast<to=1>(b)"),
        ("[N,3] x", "a = Cast<to=11>(x); k = Constant<value=double {0.1}>(); y = Max(a, k)"),
        ("int64[N,3] x", "y = Add(x, odd)"),
    ],
)
def test_rounding_needs_the_users_leave(inputs, body, ferry, tmp_path):
    onnx.save(model_of(inputs, body, odd=2**24 + 1), tmp_path / "model.onnx")
    flags = "to-lbann", tmp_path / "model.onnx", "-o", tmp_path / "out"
    refused = ferry(*flags)
    assert (refused.status, "--allow-lossy" in refused.err, (tmp_path / "out").exists()) == (1, True, False)
    allowed = ferry(*flags, "--allow-lossy")
    assert "The results match" in allowed.out
    assert "LBANN" in allowed.err


def test_a_constant_saturates_when_it_is_cast_like_a_sample_of_float8(tmp_path):
    body = "k = CastLike(big, z); f = Cast<to=1>(k); y = Add(x, f)"
    model = model_of("[N,2] x; float8e4m3fn[N,2] z", body, big=1000.0)
    onnxferry.to_lbann(model, tmp_path, compare=False)
    back = onnxferry.from_lbann(tmp_path, device="cpu")
    (y,) = run_onnx(back, [np.zeros((1, 2), np.float32)] * len(back.graph.inputs))
    np.testing.assert_array_equal(y, [[448, 448]])
