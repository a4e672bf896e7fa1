"""Prints the instructions for feeding a model that `from-lbann` stored in it."""

from collections.abc import Mapping, Sequence

from onnxferry.cli.terminal import print_result
from onnxferry.errors import printable


def print_feeding(instructions: Mapping[str, Sequence[str]]) -> None:
    for name, lines in instructions.items():
        print_result(f"\nHow to feed {printable(name)}:")
        for line in lines:
            print_result(f"  {printable(line)}")
