"""The folder that `to-torch` writes: what it computes, how it reads, and what it refuses."""

import ast
import importlib.util
import json
import math
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import onnxferry
from onnxferry.comparison import compare_results
from onnxferry.data import unflatten
from onnxferry.torch.writing.source import helpers
from tests.converter_models import SPELLINGS, X, grid_samples_on_ties, resizes_on_ties, same_padded, spelled
from tests.lbann.recordings import DIGITS
from tests.onnx_models import CASES, cases, normal, parse, saved
from tests.torch.support import assert_agree, called, written

EXPORTED = sorted((CASES.parent / "pytorch").glob("*.onnx"))
RECORDED = cases("plain", "control", "sequence", "custom")


def with_weights(model, **arrays):
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def renamed(model, names):
    """Values and nodes get names that the text syntax has no place for."""
    for item in [*model.graph.input, *model.graph.output, *model.graph.initializer, *model.graph.node]:
        item.name = names.get(item.name, item.name)
    for node in model.graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
    return model


def assert_tidy(folder):
    rules = "--extend-select=B,C4,E4,E7,E9,F,I,PIE,RET,SIM,UP,W", "--ignore=SIM108"
    done = subprocess.run(
        [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", *rules, folder], capture_output=True
    )
    assert done.returncode == 0, done.stdout.decode()
    tree = ast.parse((folder / "model.py").read_bytes())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    packages = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports}
    assert packages <= {"torch", "safetensors", "pathlib", "collections", "typing"}
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert {node.name for node in tree.body if getattr(node, "name", "") in helpers()} <= used


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case.name)
def test_recorded_models_give_their_outputs(case, tmp_path):
    facts = json.loads((case / "case.json").read_text())
    inputs, expected = (unflatten(dict(np.load(case / f"{name}.npz"))) for name in ("inputs", "expected"))
    module, _ = written(case / "model.onnx", tmp_path)
    graph = onnx.load(case / "model.onnx").graph
    results = called(module, [inputs.get(value.name) for value in graph.input])
    found = {value.name: result for value, result in zip(graph.output, results, strict=True) if result is not None}
    assert compare_results(found, expected, facts.get("rtol"), facts.get("atol")).problems == []
    assert_tidy(tmp_path)


@pytest.mark.parametrize("path", EXPORTED, ids=lambda path: path.stem)
def test_exported_models_are_proven_and_move_between_types_and_devices(path, tmp_path):
    assert onnxferry.to_torch(path, tmp_path).proof
    assert_tidy(tmp_path)
    module, _ = written(path, tmp_path)
    inputs = list(onnxferry.run(path).inputs.values())
    wide = called(module.double(), [x.astype(np.float64) if x.dtype == np.float32 else x for x in inputs])
    for found, expected in zip(wide, called(module.float(), inputs), strict=True):
        assert found.dtype == (np.float64 if expected.dtype == np.float32 else expected.dtype)
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    # A tensor that was made on the CPU would not mix with these.
    results = module.to("meta")(*(torch.from_numpy(x).to("meta") for x in inputs))
    assert all(result.is_meta for result in (results if isinstance(results, tuple) else [results]))


def block(number):
    """A layer of a transformer as PyTorch's older exporter writes it at opset 11."""
    steps = """
        {s}product = MatMul(x{n}, {s}matrix)  {s}h = Add({s}bias, {s}product)
        {s}scaled = Div({s}h, root)  {s}erf = Erf({s}scaled)  {s}open = Add({s}erf, one)
        {s}double = Mul({s}h, {s}open)  {s}gelu = Mul({s}double, half)  {s}sum = Add({s}gelu, x{n})
        {s}mean = ReduceMean<axes=[-1]>({s}sum)  {s}centred = Sub({s}sum, {s}mean)  {s}square = Pow({s}centred, two)
        {s}variance = ReduceMean<axes=[-1]>({s}square)  {s}safe = Add({s}variance, epsilon)
        {s}deviation = Sqrt({s}safe)  {s}unit = Div({s}centred, {s}deviation)
        {s}stretched = Mul({s}unit, {s}gamma)  x{m} = Add({s}stretched, {s}beta)
    """
    return steps.format(s=f"b{number}", n=number, m=number + 1)


def encoder(half=0.5):
    model = parse(
        f"g (float[batch, tokens, 4] x0) => (float[batch, tokens, 4] x3) {{ {''.join(map(block, range(3)))} }}", 11
    )
    numbers = {"root": 2**0.5, "one": 1, "half": half, "two": 2, "epsilon": 1e-6}
    with_weights(model, **{name: np.float32(number) for name, number in numbers.items()})
    names = {}
    for n in range(3):
        shapes = {"matrix": (4, 4), "bias": (4,), "gamma": (4,), "beta": (4,)}
        with_weights(model, **{f"b{n}{name}": normal(*shapes[name], seed=4 * n + k) for k, name in enumerate(shapes)})
        own = {"bias": "dense.bias", "gamma": "norm.weight", "beta": "norm.bias"}
        names |= {f"b{n}{name}": f"blocks.{n}.{path}" for name, path in own.items()} | {
            f"b{n}matrix": f"onnx::MatMul_{n}"
        }
    for place, node in enumerate(model.graph.node):
        inner = "dense/" if place % 17 < 2 else "norm/" if place % 17 >= 8 else ""
        node.name = f"/blocks.{place // 17}/{inner}{node.op_type}_{place}"
    return renamed(model, names)


def test_layers_are_recognised_and_nested_and_repeated_blocks_are_one_class(tmp_path):
    module, source = written(model := encoder(), tmp_path)
    assert_agree(module, model, {"x0": normal(2, 3, 4)}, {"x0": normal(1, 7, 4)})
    assert isinstance(module.blocks, nn.Sequential)
    assert len({type(block) for block in module.blocks}) == 1
    assert (type(module.blocks[2].dense), type(module.blocks[2].norm)) == (nn.Linear, nn.LayerNorm)
    assert list(module.state_dict())[:4] == [f"blocks.0.{a}.{b}" for a in ("dense", "norm") for b in ("weight", "bias")]
    assert "F.gelu(" in source
    assert "float32 [batch, tokens, 4]" in source
    assert not module.training


def test_values_are_named_for_the_part_that_they_play(tmp_path):
    model = parse(
        """g (float[n, t, 4] tokens, float[t, t] bias) => (float[n, t, 4] y, float[n, t, 4] z) {
        fused = MatMul(tokens, w)  t1, t2, t3 = Split<axis=2, num_outputs=3>(fused)  t4 = Transpose<perm=[0, 2, 1]>(t2)
        t5 = MatMul(t1, t4)  t6 = Add(t5, bias)  t7 = Softmax(t6)  t8 = MatMul(t7, t3)
        drift = Tanh(t8)  y = Mul(drift, t8)  z = Neg(drift)
    }""",
        18,
    )
    module, source = written(with_weights(model, w=normal(4, 12)), tmp_path)
    assert all(f" {names} = " in source for names in ("query, key, value", "context", "drift"))
    assert_agree(module, model, {"tokens": normal(2, 3, 4), "bias": normal(3, 3)})


@pytest.mark.parametrize(("nodes", "activation"), SPELLINGS.items())
def test_each_spelling_of_an_activation_is_one_call(tmp_path, nodes, activation):
    module, source = written(model := spelled(nodes), tmp_path)
    assert re.findall(r"\.(gelu|hardswish)\(", source.lower()) == [activation] * bool(activation)
    assert_agree(module, model, {"x": X})


def test_resize_breaks_ties_as_onnx_runtime_does(tmp_path):
    model, feeds = resizes_on_ties()
    assert_agree(written(model, tmp_path)[0], model, feeds)


@pytest.mark.parametrize("sizes", [(4, 5), (1, 7), (3, 2, 6)])
def test_grid_sample_breaks_ties_as_onnx_runtime_does(tmp_path, sizes):
    model, feeds = grid_samples_on_ties(*sizes)
    assert_agree(written(model, tmp_path)[0], model, feeds)


def test_same_padding_is_refused_only_where_runtimes_differ(tmp_path):
    model = same_padded("Conv", "SAME_UPPER", 2, "n")
    assert_agree(written(model, tmp_path)[0], model, {"x": normal(1, 1, 7)}, {"x": normal(1, 1, 8)})
    for op in ("Conv", "AveragePool"):
        with pytest.raises(onnxferry.UnsupportedError, match="place the windows differently"):
            written(same_padded(op, "SAME_UPPER", 4, 12), tmp_path / op)


def test_non_zero_of_a_scalar_is_refused(tmp_path):
    with pytest.raises(onnxferry.UnsupportedError, match="for a scalar"):
        written(parse("g (float x) => (int64[?, ?] y) { y = NonZero(x) }"), tmp_path)


def test_what_only_resembles_a_layer_stays_as_it_is(tmp_path):
    module, source = written(model := encoder(half=0.50001), tmp_path)
    assert "F.gelu(" not in source
    assert_agree(module, model, {"x0": normal(2, 3, 4)})


def test_sizes_are_plain_python_and_stay_dynamic(tmp_path):
    model = parse("""g (float[n, m] x) => (float[?, ?] y, int64 rest)
    <int64 first = {0}, int64[1] two = {2}, int64 five = {5}> {
        shape = Shape(x)  size = Size(x)  rows = Gather(shape, first)  any = Constant<value_ints=[-1]>()
        axes = Constant<value_ints=[0]>()  listed = Unsqueeze(rows, axes)  doubled = Mul(listed, two)
        target = Concat<axis=0>(doubled, any)  y = Reshape(x, target)
        short = Sub(five, size)  rest = Div(short, rows)
    }""")
    module, source = written(model, tmp_path)
    assert re.search(r"x\.reshape\(\w+ \* 2, -1\)", source)
    assert_agree(module, model, {"x": normal(3, 4)}, {"x": normal(1, 2)})


def test_large_sizes_are_divided_exactly(tmp_path):
    model = parse(f"g (float[n] x) => (int64 y) <int64 big = {{{-(2**63) + 1}}}> {{ n = Size(x)  y = Div(big, n) }}")
    assert_agree(written(model, tmp_path)[0], model, {"x": normal(14)})


def test_sizes_of_one_name_are_not_taken_to_be_equal(tmp_path):
    model = parse("g (float[n] a, float[n] b) => (int64[1] d) { m = Shape(a)  k = Shape(b)  d = Sub(m, k) }")
    assert called(written(model, tmp_path)[0], [normal(5), normal(2)])[0] == 3


def test_weights_are_parameters_and_masks_are_buffers(tmp_path):
    model = parse("g (float[4, 4] x) => (float[4, 4] y) { a = Mul(x, gain)  b = Add(a, causal)  y = Gather(b, order) }")
    with_weights(model, gain=normal(4), causal=np.triu(np.full((4, 4), -np.inf, "f"), 1), order=np.arange(8) % 4)
    module, _ = written(model, tmp_path)
    assert ([*dict(module.named_parameters())], [*dict(module.named_buffers())]) == (["gain"], ["causal", "order"])


def test_the_exporter_s_notes_tell_parameters_from_buffers(tmp_path):
    model = parse("g (float[n, 5] x) => (float[n, 5] y) { a = MatMul(x, mix)  b = Mul(a, expand)  y = Add(b, mask) }")
    with_weights(model, mix=normal(5, 5), expand=normal(5), mask=normal(5, seed=1))
    kind, folded = "pkg.torch.export.graph_signature.InputSpec.kind", "pkg.onnxscript.optimizer.folded_from"
    notes = [(kind, "BUFFER"), (folded, "['rotary.inv_freq', 'val_3']"), (kind, "PARAMETER")]
    for tensor, (key, text) in zip(model.graph.initializer, notes, strict=True):
        model.graph.value_info.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
        model.graph.value_info[-1].metadata_props.add(key=key, value=text)
    module, _ = written(model, tmp_path)
    assert ([*dict(module.named_parameters())], [*dict(module.named_buffers())]) == (["mask"], ["mix", "expand"])


def test_tied_weights_are_one_parameter(tmp_path):
    model = parse(
        "g (int64[n] ids) => (float[n, 5] y) { x = Gather(embed, ids)  t = Transpose(embed)  y = MatMul(x, t) }"
    )
    module, _ = written(with_weights(model, embed=normal(5, 3)), tmp_path)
    assert [type(layer) for layer in module.children()] == [nn.Embedding]
    assert len(list(module.parameters())) == 1
    assert_agree(module, model, {"ids": np.array([4, 0])})


def test_layers_that_share_a_bias_still_train_their_matrices(tmp_path):
    model = parse("""g (float[n, 2, 3] x) => (float[n, 2, 3] y) {
        a = MatMul(x, val_1)  b = Add(a, bias)  c = MatMul(b, val_2)  y = Add(c, bias)
    }""")
    module, _ = written(with_weights(model, val_1=normal(3, 3), val_2=normal(3, 3).T, bias=normal(3)), tmp_path)
    assert sorted(weight.numel() for weight in module.parameters()) == [3, 9, 9]
    assert_agree(module, model, {"x": normal(4, 2, 3)})


LOOP = """g (float[2] a, float[2] b, int64 trips, bool go) => (float[2] c, float[2] d, float[?, 2] rows) {
    c, d, rows = Loop(%s, a, b) <body = body (int64 i, bool on, float[2] p, float[2] q)
        => (bool next, float[2] q2, float[2] s, float[2] row) {
        step = Cast<to=1>(i)  t = Add(p, q)  s = Add(t, step)  q2 = Identity(q)  row = Identity(p)
        top = ReduceMax<keepdims=0>(s)  limit = Constant<value_float=20.0>()  next = Less(top, limit)
    }>
}"""


@pytest.mark.parametrize("limits", ["trips, go", '"", go'])
def test_a_loop_updates_all_of_its_values_at_once(limits, tmp_path):
    module, source = written(model := parse(LOOP % limits), tmp_path)
    assert re.search(r"^ +(for|while) ", source, re.MULTILINE)
    start = {"a": np.float32([1, 2]), "b": np.float32([3, 1])}
    feeds = [start | {"trips": np.array(trips), "go": np.array(go)} for trips in (0, 2, 50) for go in (True, False)]
    assert_agree(module, model, *feeds)


HOSTILE = [
    'x"""\nraise SystemExit #',
    "a'b\\",
    "class",
    "self",
    "torch",
    "forward",
    "training",
    "F",
    "a.b",
    "a_b",
    "a/b/c",
    "a.b.weight",
    "0",
    "1.2.3",
    "__init__",
    "v1",
    "m0",
    "DEVICE",
    "resize",
    "\N{FULLWIDTH LATIN SMALL LETTER X}",
    "\r\x0c\u2028# coding: rot13",
    "x" * 5000,
    "/" * 3 + "a/" * 500,
]


@pytest.mark.parametrize("shift", range(0, len(HOSTILE), 2))
def test_names_and_doc_strings_stay_text(shift, tmp_path):
    count = len(HOSTILE)
    steps = "".join(
        f"p{k} = MatMul(y{k}, w{k})  q{k} = Mul(p{k}, u{k})  y{k + 1} = Add(q{k}, x{k})\n" for k in range(7)
    )
    inputs = ", ".join(f"float[n, 2] {name}" for name in ["y0", *(f"x{k}" for k in range(7))])
    model = parse(f"g ({inputs}) => (float[n, 2] y7) {{ {steps} }}")
    with_weights(
        model,
        **{f"{kind}{k}": normal(*shape, seed=k) for k in range(7) for kind, shape in (("w", (2, 2)), ("u", (2,)))},
    )
    values = ["y0", "y7", *(f"{kind}{k}" for kind in "xwu" for k in range(7))]
    names = [HOSTILE[(shift + place) % count] for place in range(count)]
    renamed(model, dict(zip(values, names, strict=True)))
    for node, name in zip(model.graph.node, names[::-1], strict=False):
        node.name = name
    model.doc_string = model.graph.doc_string = "\n".join(names) + "\nimport onnx"
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = names[0]
    module, source = written(model, tmp_path)
    assert_agree(module, model, {value.name: normal(3, 2, seed=k) for k, value in enumerate(model.graph.input)})
    assert len(list(module.parameters())) == 14
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(source)))
    assert_tidy(tmp_path)


UNSUPPORTED = """g (string[2] s, float[1, 1, 2, 2, 2, 2] x) => (string[2] t, float[1, 1, 1, 1, 1, 1] y) {
    t = StringConcat(s, s)  y = Conv(x, x)
}"""


def test_all_ops_that_cannot_be_converted_are_named_at_once(ferry, tmp_path):
    path = saved(parse(UNSUPPORTED, 20), tmp_path / "model.onnx")
    done = ferry("to-torch", path, "-o", tmp_path / "out")
    assert done.status == 1
    assert re.search(r"StringConcat \(1 node.*\n.*Conv \(1 node.*4 axes", done.err)
    assert list(tmp_path.iterdir()) == [path]
    report = onnxferry.check(path, "torch")
    assert len([finding for finding in report.findings if finding.severity == "error"]) == 2


def test_nothing_is_written_if_the_results_differ(tmp_path):
    model, x = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), np.float32([1, 2])
    with pytest.raises(onnxferry.MismatchError):
        onnxferry.to_torch(model, tmp_path / "out", inputs={"x": x}, expect={"y": x})
    assert not list(tmp_path.iterdir())


def test_run_takes_torch_as_a_runtime_and_an_input_in_place_of_its_default():
    model = with_weights(parse("g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }"), w=np.float32([2, 3]))
    x = np.float32([1, 2])
    assert onnxferry.run(model, {"x": x}, runtime="torch")["y"].tolist() == [2, 6]
    assert onnxferry.run(model, {"x": x, "w": x}, runtime="torch")["y"].tolist() == [1, 4]


@pytest.mark.parametrize("change", ["none", "edited", "trained", "patched", "added"])
def test_only_an_untouched_folder_is_replaced(change, tmp_path):
    from safetensors.torch import save_file

    module, source = written(model := encoder(), tmp_path)
    if change == "none":
        assert written(model, tmp_path)[1] == source
        return
    if change == "trained":
        save_file(module.state_dict(), tmp_path / "weights.safetensors")
    elif change == "patched":
        (file := tmp_path / "weights.safetensors").write_bytes(file.read_bytes()[:-4] + np.float32(7).tobytes())
    else:
        (tmp_path / ("model.py" if change == "edited" else "notes.txt")).write_text(f"{source}# Mine\n")
    with pytest.raises(onnxferry.OutputError, match="would be lost"):
        written(model, tmp_path)


def test_without_torch_it_says_how_to_get_it(ferry, monkeypatch, tmp_path):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "torch" else find(name, *rest))
    path = saved(encoder(), tmp_path / "model.onnx")
    done = ferry("to-torch", path, "-o", tmp_path / "out")
    assert (done.status, "pip install '.[torch]'" in done.err) == (1, True)
    assert onnxferry.check(path, "torch")


def test_loops_that_python_cannot_nest_are_refused(tmp_path):
    node = helper.make_node("Neg", ["x"], ["y0"])
    for depth in range(21):
        inputs = [helper.make_tensor_value_info(f"{name}{depth}", kind, []) for name, kind in (("i", 7), ("on", 9))]
        outputs = [
            helper.make_tensor_value_info(name, kind, None) for name, kind in ((f"on{depth}", 9), (f"y{depth}", 1))
        ]
        node = helper.make_node(
            "Loop", ["n", ""], [f"y{depth + 1}"], body=helper.make_graph([node], "body", inputs, outputs)
        )
    model = parse("g (float x, int64 n) => (float[] y21) { y21 = Neg(x) }")
    model.graph.node[0].CopyFrom(node)
    with pytest.raises(onnxferry.UnsupportedError, match="cannot nest"):
        written(model, tmp_path)


def test_a_gate_is_accurate_in_gelu_s_tail(tmp_path):
    model = parse("g (float[n] a, float[n] b) => (float[n] y) { gate = Gelu(a)  y = Mul(b, gate) }", 20)
    a = np.linspace(-6, 6, 121, dtype=np.float32)
    exact = [1000 * x * math.erfc(-x / math.sqrt(2)) / 2 for x in a.tolist()]
    np.testing.assert_allclose(called(written(model, tmp_path)[0], [a, np.full_like(a, 1000)])[0], exact, rtol=1e-5)


def branches(first, second):
    return parse(f"""g (float[n, 2] x, bool flag) => (float[n, 2] y) {{
        y = If(flag) <then_branch = a () => (float[n, 2] p) {first}, else_branch = b () => (float[n, 2] q) {second}>
    }}""")


@pytest.mark.parametrize(("numbers", "count"), [("1, 2, 3, 4", 1), ("1, 2, 3, 5", 2)])
def test_a_weight_that_both_branches_hold_is_one_parameter(numbers, count, tmp_path):
    model = branches(
        "<float[2, 2] w = {1, 2, 3, 4}> { p = MatMul(x, w) }",
        f"<float[2, 2] w = {{{numbers}}}> {{ r = Neg(x)  q = MatMul(r, w) }}",
    )
    module, _ = written(model, tmp_path)
    assert len([*module.parameters()]) == count
    assert_agree(module, model, *({"x": normal(3, 2), "flag": np.array(flag)} for flag in (True, False)))


def test_parameters_that_an_exporter_found_equal_are_parted_once_for_both_branches(tmp_path):
    model = branches(*(f"{{ alias = Identity(w)  h = Mul(x, w)  {y} = Add(h, alias) }}" for y in "pq"))
    with_weights(model, w=normal(2))
    for graph in (model.graph, *(attribute.g for attribute in model.graph.node[0].attribute)):
        renamed(SimpleNamespace(graph=graph), {"w": "first.weight", "alias": "second.weight"})
    module, _ = written(model, tmp_path)
    assert [*dict(module.named_parameters())] == ["first.weight", "second.weight"]
    assert_agree(module, model, {"x": normal(3, 2), "flag": np.array(False)})


@pytest.mark.parametrize(("change", "count"), [(0, 1), (1e-6, 2)])
def test_an_output_layer_that_is_a_copy_of_the_embedding_is_tied_again(change, count, tmp_path):
    model = parse("g (int64[n] ids) => (float[n, 5] y) { x = Gather(embed, ids)  y = MatMul(x, head) }")
    module, _ = written(with_weights(model, embed=normal(5, 3), head=normal(5, 3).T + np.float32(change)), tmp_path)
    assert len([*module.parameters()]) == count
    assert_agree(module, model, {"ids": np.array([4, 0])})


@pytest.mark.parametrize(("second", "layers"), [("", [nn.LSTM]), (", clip=0.5", [])])
def test_a_recurrent_layer_that_is_called_twice_has_its_weights_once(second, layers, tmp_path):
    model = parse(f"""g (float[t, n, 3] x) => (float[t, 1, n, 2] y) {{
        w2 = Identity(w)  r2 = Identity(r)  w3 = Identity(w)  r3 = Identity(r)  minus = Neg(x)
        a = LSTM<hidden_size=2>(x, w2, r2)  b = LSTM<hidden_size=2{second}>(minus, w3, r3)  y = Add(a, b)
    }}""")
    module, _ = written(with_weights(model, w=normal(1, 8, 3), r=normal(1, 8, 2)), tmp_path)
    assert ([type(layer) for layer in module.children()], len([*module.parameters()])) == (layers, 2)
    assert_agree(module, model, {"x": normal(4, 2, 3)})


def test_a_function_s_weight_is_one_parameter_for_all_calls(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "own": 1]>
    g (float[n, 2] x) => (float[n, 2] y) { h = own.Step(x)  y = own.Step(h) }
    <domain: "own", opset_import: ["": 18]>
    Step (a) => (b) { w = Constant<value=float[2, 2] {1, 2, 3, 4}>()  t = Transpose(w)  b = MatMul(a, t) }""")
    module, _ = written(model, tmp_path)
    assert len([*module.parameters()]) == 1
    assert_agree(module, model, {"x": normal(3, 2)})


@pytest.mark.parametrize(
    "name", ["mask_head.fc.weight", "embeddings.mask_token", "attn.relative_position_bias_table", "block.layer_scale"]
)
def test_a_parameter_whose_name_resembles_a_buffer_s_is_trained(name, tmp_path):
    model = with_weights(parse("g (float[n, 3] x) => (float[n, 3] y) { y = Mul(x, w) }"), w=normal(3))
    assert [*dict(written(renamed(model, {"w": name}), tmp_path)[0].named_parameters())] == [name]


def test_relu_overwrites_only_what_nothing_else_needs(tmp_path):
    model = parse("""g (float[n] x) => (float[n] a, float[n] b, float[n] c, float[n] kept, float[n] d) {
        same = Sum(x)  a = Relu(same)  t = Tanh(x)  b = Relu(t)
        kept = Add(x, x)  c = Relu(kept)  free = Add(x, t)  d = Relu(free)
    }""")
    module, source = written(model, tmp_path)
    assert source.count("F.relu_(") == 1
    assert_agree(module, model, {"x": normal(9)})
    assert torch.autograd.gradcheck(module, torch.from_numpy(normal(9)).double().requires_grad_())


@pytest.mark.parametrize(("size", "is_disputed"), [(6, False), (7, True), ("N", True)])
def test_a_pool_whose_size_runtimes_dispute_is_refused(size, is_disputed, tmp_path):
    pool = 'MaxPool <kernel_shape = [2], strides = [2], auto_pad = "VALID", ceil_mode = 1>'
    model = parse(f"g (float[1, 1, {size}] x) => (float[1, 1, M] y) {{ y = {pool} (x) }}")
    if is_disputed:
        with pytest.raises(onnxferry.UnsupportedError, match="auto_pad=VALID with ceil_mode"):
            written(model, tmp_path / "out")
    else:
        assert_agree(written(model, tmp_path / "out")[0], model, {"x": normal(1, 1, size)})


def test_an_archived_run_must_be_unpacked(tmp_path):
    archive = shutil.make_archive(str(tmp_path / "run"), "gztar", DIGITS)
    with pytest.raises(onnxferry.InputError, match="Unpack it with"):
        onnxferry.to_torch(archive, tmp_path / "out")
