"""The script that holds the node tests to their list notices a change either way."""

import pytest

from tools.node_scoring import Score
from tools.tensorflow_node_tests import changes

CAUSES = [
    {"cause": "none", "verdict": "refused", "message": "no converter", "cases": ["test_a"]},
    {"cause": "dice", "verdict": "random", "cases": ["test_b"]},
]
AS_LISTED = {"test_a": ("refused", "there is no converter")}


@pytest.mark.parametrize(
    ("failures", "changed"),
    [
        (AS_LISTED, []),
        (AS_LISTED | {"test_b": ("random", "differs")}, []),
        ({}, ["test_a"]),
        ({"test_a": ("refused", "it crashed")}, ["test_a"]),
        ({"test_a": ("wrong", "no converter")}, ["test_a"]),
        (AS_LISTED | {"test_b": ("refused", ""), "test_c": ("refused", "")}, ["test_b", "test_c"]),
    ],
)
def test_changes(failures, changed):
    scores = dict.fromkeys(["test_a", "test_b"], Score("passed"))
    scores |= {name: Score(verdict, message=text) for name, (verdict, text) in failures.items()}
    assert [line.partition(":")[0] for line in changes(scores, CAUSES)] == changed
