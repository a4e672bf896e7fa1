import pytest

from onnxferry import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.paths import Paths
from onnxferry.io.loading import load_model
from tests.onnx_models import cases, parse

NESTED = """
g (bool c, float[1] x) => (float[1] y) {
    [choose] chosen = If(c) <
        then_branch = a () => (float[1] sum) { doubled = Add(x, x)  [sum] sum = Add(doubled, x) },
        else_branch = b () => (float[1] u) { [twin] t = Neg(x)  [twin] u = Neg(t) }
    >
    y = local.Block(chosen)
}
<domain: "local", opset_import: ["": 17]>
Block (p) => (q) { [negate] q = Neg(p) }
"""


@pytest.fixture
def model():
    return load_model(parse(NESTED, local=1))


def test_nodes_go_by_name_or_else_by_place(model):
    assert [Paths(model).of(node) for node in scopes.nodes(model)] == [
        "choose",
        "choose/then_branch/Add#0",
        "choose/then_branch/sum",
        "choose/else_branch/Neg#0",
        "choose/else_branch/Neg#1",
        "Block#1",
        "local::Block/negate",
    ]


def test_a_value_and_a_node_may_share_a_name(model):
    paths = Paths(model)
    node = paths.node("choose/then_branch/sum")
    assert paths.of(node.outputs[0]) == "choose/then_branch/%sum"
    assert paths.value("choose/then_branch/sum") is node.outputs[0]


def test_names_that_look_like_paths_stay_apart(model):
    model.graph[1].name = "choose/then_branch/sum"
    paths = Paths(model)
    assert all(paths.node(paths.of(node)) is node for node in scopes.nodes(model))


@pytest.mark.parametrize(
    ("path", "advice"),
    [("choose/else_branch/twin", "ambiguous.*Neg#0"), ("sum", "Did you mean choose/then_branch/sum")],
)
def test_a_wrong_path_gets_advice(path, advice, model):
    with pytest.raises(OnnxferryError, match=advice):
        Paths(model).node(path)


@pytest.mark.parametrize("case", cases("control", "sequence"), ids=lambda case: case.name)
def test_every_path_leads_back(case):
    model = load_model(case / "model.onnx")
    paths = Paths(model)
    for thing in [*scopes.nodes(model), *scopes.values(model), *scopes.graphs(model)]:
        assert paths.resolve(paths.of(thing)) is thing
