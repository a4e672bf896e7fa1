"""`onnxferry check`."""

import argparse

NAME = "check"
SUMMARY = "find what is wrong with a model, where, and for which target"
EXAMPLES = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def execute(options: argparse.Namespace) -> int:
    raise NotImplementedError
