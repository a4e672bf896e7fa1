"""The script that holds the node tests to their list notices a change either way."""

import pytest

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
    assert [line.partition(":")[0] for line in changes(failures, CAUSES, "")] == changed
