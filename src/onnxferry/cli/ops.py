"""`onnxferry ops`."""

import argparse
import shlex
import textwrap
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import onnxferry
from onnxferry.cli.options import add_ops, keywords
from onnxferry.cli.terminal import print_error, print_result, print_table
from onnxferry.errors import counted, one_line

if TYPE_CHECKING:
    from onnxferry.ops.definition import Op
    from onnxferry.ops.testing import OpTest

NAME = "ops"
SUMMARY = "list, describe and test custom ops, or start a new one"
EXAMPLES = """\
  onnxferry ops
  onnxferry ops MatMulNBits
  onnxferry ops new com.example::Swish
  onnxferry ops test --ops swish.py
  onnxferry ops test com.microsoft --export cases/"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    forms = ["[NAME ...]", "test [NAME ...] [--export DIR]", "new DOMAIN::NAME [-o FILE.py]"]
    parser.usage = "\n       ".join(f"%(prog)s {form}" for form in forms)
    parser.add_argument("names", nargs="*", metavar="NAME", help="an op, with or without its domain, or a domain")
    add_ops(parser)
    parser.add_argument("--export", type=Path, metavar="DIR", help="test: write the examples as ONNX backend tests")
    parser.add_argument("-o", dest="out", type=Path, metavar="FILE.py", help="new: the file (default: after the op)")


def execute(options: argparse.Namespace) -> int:
    action, *names = options.names if options.names[:1] in (["test"], ["new"]) else ["list", *options.names]
    if options.export and action != "test":
        options.parser.error("--export belongs to `ops test`")
    if options.out and action != "new":
        options.parser.error("-o belongs to `ops new`")
    arguments = keywords(options, but=["names"])
    if action == "new":
        if len(names) != 1:
            options.parser.error("`ops new` takes one DOMAIN::NAME, as in com.example::Swish")
        path = onnxferry.new_op(names[0], **arguments)
        print_result(f"Wrote {path}. Edit it, then run `onnxferry ops test --ops {shlex.quote(str(path))}`.")
        return 0
    if action == "test":
        return _print_tests(onnxferry.verify_ops(names, **arguments), options.export)
    origins = onnxferry.list_ops(names, **arguments)
    if names and not any(op.domain in names for op in origins):
        _print_descriptions(origins)
    else:
        _print_list(origins)
    return 0


def _print_list(ops: Collection["Op"]) -> None:
    from onnxferry.ops.manual import abilities

    print_table((str(op), abilities(op), textwrap.shorten(op.summary, 70, placeholder=" ...")) for op in ops)
    print_result(f"{len(ops)} ops. `onnxferry ops NAME` describes one.")


def _print_descriptions(origins: Mapping["Op", str]) -> None:
    from onnxferry.ops.manual import facts, tables

    for place, (op, origin) in enumerate(origins.items()):
        print_result(f"\n\n{op}  {origin}" if place else f"{op}  {origin}")
        print_result(f"\n{op.doc}\n\n{' '.join(facts(op))}")
        for title, rows in tables(op).items():
            print_result(f"\n{title}")
            print_table(([one_line(cell) for cell in row] for row in rows[1:]), indent="  ")


def _print_tests(tests: Sequence["OpTest"], export: Path | None) -> int:
    for test in tests:
        if test.ok:
            examples = counted(len(test.examples), "example")
            print_result(f"ok      {test.op}: {examples}, alike in {', '.join(test.sources)}")
        else:
            print_result("\n        ".join([f"FAILED  {test.op}", *test.problems]))
    failed = sum(not test.ok for test in tests)
    print_result(f"{len(tests) - failed} passed, {failed} failed")
    if failed:
        print_error(f"{failed} of {len(tests)} ops failed their tests.{' Nothing was exported.' if export else ''}")
        return 1
    if export:
        print_result(f"Wrote {sum(len(test.examples) for test in tests)} cases to {export}")
    return 0
