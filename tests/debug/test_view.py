import html
import itertools
import json
import random
import re
from dataclasses import dataclass
from xml.etree import ElementTree as ET

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxferry
from onnxferry.debug.view import grouping
from onnxferry.debug.view.geometry import arrange, path_of
from onnxferry.debug.view.sheets import Layout
from onnxferry.io.loading import load_model
from tests.debug.nestings import Nesting
from tests.debug.support import EXAMPLES, INNER, LOOP_IN_LOOP, Finding, chain, countdown, encoder, with_functions
from tests.onnx_models import CASES, cases, parse, saved

SVG = "{http://www.w3.org/2000/svg}"


def data_of(view):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', view.html())[1])


def box_at(data, path):
    return next(box for box in data["boxes"] if box.get("path", "") == path)


@pytest.mark.parametrize("case", cases("control", "sequence", "custom", "plain", "faulty"), ids=lambda case: case.name)
def test_every_node_of_every_case_is_in_each_form(case, capfd):
    def names(graph):
        for node in graph.node:
            yield from [node.name] if node.name and node.op_type != "Constant" else []
            yield from (name for attribute in node.attribute for name in names(attribute.g))

    view = onnxferry.view(case / "model.onnx", findings=())
    boxes = data_of(view)["boxes"]
    tree, paths = str(view), [box.get("path", "") for box in boxes]
    is_all_unfolded = all("open" in box for box in boxes if "sheet" in box)
    titles = [title.text for title in ET.fromstring(view.svg()).iter(f"{SVG}title")]
    for name in names(onnx.load(case / "model.onnx", load_external_data=False).graph):
        assert name in tree
        assert any(path.endswith(name) for path in paths)
        assert any(title.endswith(name) for title in titles) or not is_all_unfolded
    assert capfd.readouterr() == ("", "")


@dataclass
class Rectangle:
    left: float
    top: float
    right: float
    bottom: float

    def meets(self, other):
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )


def drawing(layout, box, frame, x=0.0, y=0.0):
    """Checks one sheet and those within. Yields each edge with its upper and lower end in the whole picture."""
    sheet, rectangles = layout.sheets[box], []
    for spot, middle in zip(sheet.spots, frame.xs, strict=True):
        if spot.box:
            size, top = frame.frames.get(spot.box) or layout.cards[spot.box], frame.tops[spot.row]
            rectangles.append(Rectangle(middle - size.width / 2, top, middle + size.width / 2, top + size.height))
            if spot.box.is_open:
                yield from drawing(layout, spot.box, size, x + rectangles[-1].left, y + top)
    assert not any(one.meets(other) for one, other in itertools.combinations(rectangles, 2))
    assert all(each.left > 0 and each.right < frame.width and each.bottom < frame.height for each in rectangles)
    for edge in sheet.edges:
        path, upper, lower = path_of(layout, box, frame, edge)
        at = upper
        for command, numbers in re.findall(r"([VC])([^VC]+)", path):
            numbers = [float(number) for number in numbers.split()]
            to = (at[0], numbers[0]) if command == "V" else numbers[-2:]
            swept = Rectangle(min(at[0], to[0]), at[1] + 0.01, max(at[0], to[0]), to[1] - 0.01)
            assert not any(swept.meets(each) for each in rectangles)
            at = to
        yield edge, (round(x + upper[0], 2), round(y + upper[1], 2)), (round(x + lower[0], 2), round(y + lower[1], 2))


@pytest.mark.parametrize("seed", range(12))
def test_however_it_is_folded_nothing_overlaps_and_edges_meet_at_the_borders(seed):
    scene, chance = onnxferry.view(Nesting(seed).model)._scene, random.Random(seed)
    layout = Layout(scene)
    for share in (1, 0.8, 0.6):
        for box in list(layout.sheets)[1:]:
            box.is_open = chance.random() < share
        edges = list(drawing(layout, scene.root, arrange(layout, scene.root)))
        starts = {(edge.wire, upper) for edge, upper, _ in edges}
        ends = {(edge.wire, lower) for edge, _, lower in edges}
        assert all((edge.wire, upper) in ends for edge, upper, _ in edges if edge.source is None)
        assert all((edge.wire, lower) in starts for edge, _, lower in edges if edge.target is None)
        assert share < 1 or any(edge.source is None and edge.line == "captured" for edge, _, _ in edges)


def test_a_captured_initializer_runs_through_both_borders_and_carried_values_are_marked():
    data = data_of(onnxferry.view(LOOP_IN_LOOP / "model.onnx"))
    wire = next(index for index, wire in enumerate(data["wires"]) if wire["name"] == "top_weight")
    for path in ("", "outer_loop", "outer_loop/body/inner_loop"):
        assert [edge[1] for edge in box_at(data, path)["sheet"]["edges"] if edge[0] == wire] == ["captured"]
    carried = [box["name"] for box in data["boxes"] if box["kind"] == "carried"]
    assert sorted(carried) == ["inner_next", "inner_state", "outer_next", "outer_state"]


def test_shapes_in_a_loop_are_inferred_and_a_growing_size_is_not_claimed():
    tree = str(
        onnxferry.view(
            parse("""g (float[2, 3] x, int64 n) => (float[] y) {
                y, z = Loop (n, , x, x) <body = b (int64 i, bool go, float[] s, float[] k)
                        => (bool go, float[] t, float[] m) {
                    t = Concat <axis = 0> (s, k) m = Neg (k)
                }>
            }""")
        )
    )
    assert "-> t float32[?, 3]" in tree
    assert "-> m float32[2, 3]" in tree


def test_a_function_is_drawn_in_each_call_with_that_calls_types():
    data = data_of(onnxferry.view(with_functions()))
    calls = [box["calls"] for box in data["boxes"] if box.get("path") == "lab::Scale/multiply"]
    assert calls == [["first", "lab::Block/scale"], ["second", "lab::Block/scale"]]
    assert {wire["type"] for wire in data["wires"] if wire["name"] in ("a", "b")} == {"float32[n, 2]"}


def test_functions_that_call_themselves_or_multiply_are_drawn_within_limits(monkeypatch):
    def function(name, callee):
        head = '<domain: "lab", opset_import: ["lab": 1]>'
        return f"{head} {name} (a) => (c) {{ b = lab.{callee} (a) c = lab.{callee} (b) }}"

    monkeypatch.setattr("onnxferry.debug.view.scene.MOST_CALLED_NODES", 200)
    functions = [function(f"F{level}", f"F{min(level + 1, 14)}") for level in range(15)]
    data = data_of(onnxferry.view(parse("g (float x) => (float y) { y = lab.F0 (x) }" + "".join(functions), lab=1)))
    assert len(data["boxes"]) < 500
    assert "not unfolded here" in box_at(data, "lab::F14/F14#0")["lines"]


def test_weight_statistics_are_numpys():
    weight = np.random.default_rng(0).standard_normal((40, 50)).astype(np.float32)
    weight[0], weight[1, 0] = 0, np.nan
    model = parse("g (float[1, 40] x) => (float[1, 50] y) { y = MatMul (x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    (shown,) = [wire["weight"] for wire in data_of(onnxferry.view(model))["wires"] if "weight" in wire]
    facts = dict(shown["facts"])
    assert facts["range"] == f"{np.nanmin(weight):.4g} to {np.nanmax(weight):.4g}"
    assert float(facts["deviation"]) == pytest.approx(np.nanstd(weight), rel=1e-3)
    assert (facts["zeros"], facts["NaN or infinite"]) == ("2.5%", "1")
    assert shown["histogram"] == np.histogram(weight[np.isfinite(weight)], 32)[0].tolist()


def test_faults_are_shown_for_what_they_are():
    def data(name):
        return data_of(onnxferry.view(CASES / "faulty" / name / "model.onnx"))

    assert [box["subtitle"] for box in data("dangling_input")["boxes"] if box["kind"] == "undefined"]
    assert any("is missing" in str(wire.get("weight")) for wire in data("missing_external_data")["wires"])
    assert not any(edge[6] for edge in data("unsorted_nodes")["boxes"][0]["sheet"]["edges"])
    cycle = parse("g (float x) => (float y) { a = Add (x, y) y = Neg (a) z = Abs (z) }")
    assert sum(edge[6] for edge in data_of(onnxferry.view(cycle))["boxes"][0]["sheet"]["edges"]) == 1


@pytest.mark.parametrize("seed", range(40))
def test_a_damaged_model_is_drawn_or_refused(seed):
    chance, model = random.Random(seed), Nesting(seed % 8).model if seed % 5 else with_functions()
    nodes, graphs = [node for function in model.functions for node in function.node], [model.graph]
    for graph in graphs:
        graphs += [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
        nodes += graph.node
    names = [name for node in nodes for name in node.output] + ["", "nowhere"]
    holders = [node for node in nodes if any(attribute.HasField("g") for attribute in node.attribute)]
    for _ in range(4):
        node, graph = chance.choice(chance.choice([nodes, holders])), chance.choice(graphs)
        items = chance.choice([node.input, node.output, node.attribute, graph.input, graph.output])
        if chance.random() < 0.3:
            node.op_type = chance.choice(["If", "Loop", "Scan", "Constant", "Unknown", ""])
        elif items is node.input:
            items.insert(chance.randint(0, len(items)), chance.choice(names))
        elif items:
            del items[chance.randrange(len(items))]
    try:
        load_model(model)
    except onnxferry.OnnxferryError:
        with pytest.raises(onnxferry.OnnxferryError, match="malformed"):
            onnxferry.view(model)
        return
    view = onnxferry.view(model)
    assert len(data_of(view)["boxes"]) > 3
    assert ET.fromstring(view.svg()) is not None
    assert str(view)


def test_names_that_are_not_utf8_are_drawn(tmp_path):
    damaged = countdown().SerializeToString().replace(b"lower", b"lo\xff\xfer").replace(b"still", b"st\xffll")
    (tmp_path / "m.onnx").write_bytes(damaged)
    view = onnxferry.view(tmp_path / "m.onnx")
    assert all("xfer" in text and "xffll" in text for text in (str(view), view.html(), view.svg()))


def test_findings_are_marked_by_path():
    findings = [
        Finding(f"{INNER}/add_shifted"),
        Finding("top_weight", "warning"),
        Finding(f"{INNER}/drift"),
        Finding(""),
    ]
    view = onnxferry.view(LOOP_IN_LOOP / "model.onnx", findings=findings)
    marked = {box.get("path", "") for box in data_of(view)["boxes"] if "findings" in box}
    assert marked == {f"{INNER}/add_shifted", "top_weight", f"{INNER}/mul_drift", ""}
    assert re.search(r"add_shifted = .*\n +! error E1: It is wrong\.", str(view))
    assert view.svg().count('class="badge"') == 3


def test_the_command_marks_checks_findings_for_the_chosen_target(ferry, tmp_path):
    model = CASES / "faulty/conv_float64/model.onnx"
    assert re.search(r"conv = Conv.*\n +! error", ferry("view", model).out)
    assert "! error" not in ferry("view", model, "--target", "onnx").out
    twice = saved(parse("g (float x) => (float y) { y = Abs (x) y = Neg (x) }"), tmp_path / "twice.onnx")
    assert "! error" in ferry("view", twice, "--target", "onnx").out


def test_an_lbann_run_is_drawn_by_layer(ferry, tmp_path):
    done = ferry("view", EXAMPLES / "digits")
    assert (done.status, done.err) == (0, "")
    assert re.search(r"  fc3  \(fully_connected layer\)\n    fc3\.\w+ = .*\n    fc3 = Gemm", done.out)
    boxes = data_of(onnxferry.view(EXAMPLES / "digits"))["boxes"]
    declared = re.findall(r'layer\s*{\s*name: "(\w+)"', (EXAMPLES / "digits/experiment.prototext").read_text())
    layers = [box["subtitle"].split(" · ")[0] for box in boxes if box.get("parent") == 0][1:-1]
    assert len(layers) > 10
    assert layers == [name for name in declared if name in layers]
    without_weights = ferry("view", EXAMPLES / "digits/experiment.prototext", "--input", "image=1,28,28")
    assert "input: conv1_p0" not in without_weights.out
    assert "conv1 = Conv(image_0, conv1_p0)" in without_weights.out


@pytest.mark.parametrize("wide", [False, True])
def test_a_large_graph_starts_folded_and_loses_no_node(wide, capfd):
    model = chain(1500)
    if wide:
        for node in model.graph.node:
            node.input[0] = "x"
        model.graph.node[-1].CopyFrom(helper.make_node("Sum", [f"v{at}" for at in range(1499)], ["v1499"]))
    boxes = data_of(onnxferry.view(model))["boxes"]
    assert sum("op" in box for box in boxes) == 1500
    assert sum(box.get("parent") == 0 for box in boxes) < 20
    assert max(np.bincount([box.get("parent", 0) for box in boxes])) <= grouping.LARGEST_WHOLE
    assert capfd.readouterr().err == ""


def test_jupyter_gets_the_page_in_a_frame():
    view = onnxferry.view(countdown())
    assert html.unescape(re.search(r'srcdoc="([^"]*)"', view._repr_html_())[1]) == view.html()


def test_a_trace_of_another_model_is_refused():
    with pytest.raises(onnxferry.OnnxferryError, match="another model"):
        onnxferry.view(countdown(), trace=onnxferry.trace(with_functions()))


def test_the_command_writes_the_same_bytes_each_time(ferry, tmp_path):
    for name in ("à b.html", "c.html", "à b.svg", "c.svg"):
        assert ferry("view", LOOP_IN_LOOP / "model.onnx", "-o", tmp_path / name).status == 0
    for suffix in ("html", "svg"):
        assert (tmp_path / f"à b.{suffix}").read_bytes() == (tmp_path / f"c.{suffix}").read_bytes()


def test_the_command_refuses(ferry, tmp_path):
    model = saved(countdown(), tmp_path / "model.html")
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "folder").mkdir()
    for arguments, status, words in [
        ([model, "-o", tmp_path / "graph.png"], 2, ".html or .svg"),
        ([model, "--stop-at-nan"], 2, "-o OUT.html"),
        ([model, "-o", model], 1, "replace an input"),
        ([model, "-o", tmp_path / "no" / "graph.html"], 1, "does not exist"),
        ([tmp_path / "empty.onnx"], 1, "empty"),
        ([tmp_path / "folder"], 1, "folder"),
        ([EXAMPLES / "digits", "--trace", "-o", tmp_path / "graph.html"], 1, "from-lbann"),
    ]:
        done = ferry("view", *arguments)
        assert (done.status, words in done.err) == (status, True), done.err
    assert len(list(tmp_path.iterdir())) == 3


def names_in(data, parent):
    return [box["name"] for box in data["boxes"] if data["boxes"][box.get("parent", 0)] is parent and "parent" in box]


def module_at(data, name):
    return next(box for box in data["boxes"] if box.get("module") == name)


@pytest.mark.parametrize("naming", ["names", "scopes", "outputs"])
def test_modules_are_found_as_each_exporter_names_them(naming):
    model = encoder()
    renamed = {node.output[0]: f"{node.name}_output_0" for node in model.graph.node if naming == "outputs"}
    for at, node in enumerate(model.graph.node if naming != "names" else ()):
        *parts, op = node.name.split("/")[1:]
        if naming == "scopes":
            scopes = ["", *itertools.accumulate(parts, "{}.{}".format), op]
            node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
        node.name = f"node_{at}"
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
    model.graph.output[0].name = model.graph.node[-1].output[0]
    data = data_of(onnxferry.view(model))
    assert names_in(data, module_at(data, "encoder")) == [f"layer.{at}" for at in range(4)]
    assert names_in(data, module_at(data, "encoder/layer.3/mlp")) == ["MatMul", "Relu", "Mul", "Tanh", "Add"]


def test_a_block_with_other_ops_is_not_called_the_same():
    model = encoder(5)
    next(node for node in model.graph.node if node.name == "/encoder/layer.3/mlp/Relu").op_type = "Erf"
    data = data_of(onnxferry.view(model))
    assert names_in(data, module_at(data, "encoder")) == ["layer.0 to layer.2", "layer.3", "layer.4"]


@pytest.mark.parametrize("seed", range(8))
def test_however_modules_interleave_no_node_is_lost_and_no_edge_runs_up(seed):
    chance, model = random.Random(seed), chain(150)
    for at, node in enumerate(model.graph.node):
        node.op_type, node.input[:] = "Add", [f"v{chance.randrange(at)}" if at else "x" for _ in range(2)]
        modules = [f"/m{chance.randrange(2 + seed)}" for _ in range(chance.randrange(4))]
        node.name = "".join([*modules, f"/n{at}"]) if chance.random() < 0.8 else f"n{at}"
    boxes = data_of(onnxferry.view(model))["boxes"]
    assert sorted(box["path"] for box in boxes if "op" in box) == sorted(node.name for node in model.graph.node)
    assert any(box["kind"] == "module" for box in boxes)
    assert not any(edge[6] for box in boxes if "sheet" in box for edge in box["sheet"]["edges"])


def test_a_merged_decoder_opens_narrow_without_its_weights_and_caches():
    def branch(name):
        nodes = " ".join(f"{name}{at} = MatMul (past_{at}, w{at})" for at in range(12))
        return f"{name} () => ({', '.join(f'float[n, 2] {name}{at}' for at in range(12))}) {{ {nodes} }}"

    def each(text):
        return ", ".join(text.format(at) for at in range(12))

    model = parse(f"""g (bool c, {each("float[n, 2] past_{}")}) => ({each("float[n, 2] present_{}")})
            <{each("float[2, 2] w{} = {{1, 2, 3, 4}}")}> {{
        [if] {each("present_{}")} = If (c) <then_branch = {branch("a")}, else_branch = {branch("b")}>
    }}""")
    view = onnxferry.view(model)
    data = data_of(view)
    assert names_in(data, data["boxes"][0]) == ["c", "past…", "If", "present…"]
    assert "B float32[2, 2]" in box_at(data, "if/then_branch/MatMul#3")["lines"]
    assert float(ET.fromstring(view.svg()).get("width")) < 1300


@pytest.mark.parametrize("name", ["control/torch_growing_loop_in_if", "custom/llama_transformer_optimizer"])
def test_all_counts_of_nodes_are_the_files(name):
    def count(graph):
        return sum(1 + sum(count(attribute.g) for attribute in node.attribute) for node in graph.node)

    graph, view = onnx.load(CASES / name / "model.onnx").graph, onnxferry.view(CASES / name / "model.onnx", findings=())
    data = data_of(view)
    assert any(node.op_type == "Constant" for node in graph.node) or "llama" in name
    assert str(view).startswith(f"model.onnx: {count(graph)} nodes")
    assert dict(data["boxes"][0]["facts"])["nodes"] == str(count(graph))
    for node in graph.node:
        for attribute in (attribute for attribute in node.attribute if attribute.g.node):
            assert f"{count(attribute.g)} node" in box_at(data, f"{node.name}/{attribute.name}")["lines"][0]


def test_a_constants_shape_cannot_be_taken_for_its_value():
    model = parse(
        """g () => (int64[2, 3] small, int64[40] large) {
        [s] small = Constant <value = int64[2, 3] {1, 2, 3, 4, 5, 6}> ()
        [l] large = Constant <value = int64[40] {%s}> ()
    }""".replace("%s", ",".join("7" * 40))
    )
    data = data_of(onnxferry.view(model))
    assert box_at(data, "s")["attributes"] == [["value", "int64[2, 3] = [[1, 2, 3], [4, 5, 6]]"]]
    assert box_at(data, "l")["attributes"] == [["value", "a tensor, int64[40]"]]
    assert box_at(data, "l")["lines"][-1] == "int64[40]"


def test_sizes_without_a_name_are_numbered():
    model = parse("g (float[?, ?] x) => (float[] y) { t = Transpose (x) y = Concat <axis = 0> (t, t) }")
    assert re.findall(r"float32(\[.*?\])", str(onnxferry.view(model)))[:3] == ["[?1, ?2]", "[?2, ?1]", "[2*?2, ?1]"]


@pytest.mark.parametrize("form", ["html", "svg"])
def test_a_page_holds_no_absolute_path(tmp_path, form):
    folder = tmp_path / "Jo Secret" / "runs"
    folder.mkdir(parents=True)
    model = onnx.load(CASES / "faulty/missing_external_data/model.onnx", load_external_data=False)
    node = model.graph.node[0]
    node.name, model.doc_string = "/encoder/dense/MatMul", "Trained on /data/secret/set.yaml, see https://a.org/b/c."
    node.doc_string = "/home/secret/net.py(12): forward\nC:\\Users\\secret\\net.py(3): call"
    node.metadata_props.add(key="stack_trace", value='File "/home/my secret/code/net.py", line 3')
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    findings = [*onnxferry.check(folder / "m.onnx").findings, Finding("", message="/encoder/dense/MatMul: wrong.")]
    assert any(str(folder) in finding.message for finding in findings)
    text = getattr(onnxferry.view(folder / "m.onnx", findings=findings), form)()
    assert "secret" not in text.lower()
    assert str(tmp_path) not in text
    assert "is missing" in text
    assert form == "svg" or all(kept in text for kept in ("https://a.org/b/c", "/encoder/dense/MatMul: wr", "net.py"))


def test_a_traced_page_holds_no_absolute_path(tmp_path):
    one, other = saved(encoder(1), tmp_path / "one.onnx"), saved(encoder(1, fault=0), tmp_path / "other.onnx")
    for second in (one, other):
        text = onnxferry.view(one, compare_model=second, findings=()).html()
        assert second.name in text
        assert tmp_path.name not in text
