"""A mistake in a user's definition is told as that, with the op's name."""

import pytest

DEFINITION = """
import numpy as np
from onnxferry.ops import Attribute, Example, Input, Op, Output

OP = Op(
    "acme", "Same", doc="Copies.", inputs=[Input("X", "T")], outputs=[Output("Y", "T")], types={"T": ["float"]},
    attributes=[Attribute("k", int, 1)], aliases=["other::Same"], examples=[Example([np.float32([1, 2])])],
)
OP.shapes(lambda node, x: x)
OP.kernel(lambda node, x: +x)
OP.body(lambda b, node, x: b.Identity(x))
"""


def changed(tmp_path, old, new):
    assert old in DEFINITION
    (path := tmp_path / "same.py").write_text(DEFINITION.replace(old, new))
    return path


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("b.Identity(x)", "3.0", "output Y: the op's body gives a float"),
        ("x: x)", "x: [x.shape])", "output Y: the op's shape inference gives a list"),
        ("+x", "__import__('sys').exit(0)", "the op's kernel fails on it: SystemExit"),
        ("int, 1", "int, 'one'", "the default of attribute k"),
    ],
)
def test_a_mistake_is_named(ferry, tmp_path, old, new, told):
    outcome = ferry("ops", "test", "--ops", changed(tmp_path, old, new))
    assert outcome.status == 1
    assert told in outcome.out + outcome.err
    assert "acme::Same" in outcome.out + outcome.err


@pytest.mark.parametrize("name", ['"float"', '"other::Same"'])
def test_one_name_stands_for_a_list_of_one(ferry, tmp_path, name):
    assert ferry("ops", "test", "other::Same", "--ops", changed(tmp_path, f"[{name}]", name)).status == 0
