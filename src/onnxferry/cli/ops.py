"""`onnxferry ops`."""

import argparse
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onnxferry.cli.options import add_ops
from onnxferry.cli.terminal import print_result, print_table
from onnxferry.errors import OnnxferryError, counted
from onnxferry.io.files import check_output, replacing

if TYPE_CHECKING:
    from onnxferry.ops.definition import Op
    from onnxferry.ops.registry import Registry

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
    parser.add_argument("words", nargs="*", metavar="NAME", help="an op, with or without its domain, or a domain")
    add_ops(parser)
    parser.add_argument("--export", type=Path, metavar="DIR", help="test: write the examples as ONNX backend tests")
    parser.add_argument("-o", dest="out", type=Path, metavar="FILE.py", help="new: the file (default: after the op)")


def execute(options: argparse.Namespace) -> int:
    action, *names = options.words if options.words[:1] in (["test"], ["new"]) else ["show", *options.words]
    if options.export and action != "test":
        options.parser.error("--export belongs to `ops test`")
    if options.out and action != "new":
        options.parser.error("-o belongs to `ops new`")
    if action == "new" and (len(names) != 1 or "::" not in names[0] or not names[0].rpartition("::")[2].isidentifier()):
        options.parser.error("`ops new` takes one DOMAIN::NAME, as in com.example::Swish")

    from onnxferry.ops.plugins import ops_from
    from onnxferry.ops.registry import load_registry

    registry = load_registry(options.ops)
    if action == "new":
        _new(registry, names[0], options.out)
        return 0
    named = list(dict.fromkeys(op for name in names for op in registry.named(name)))
    if action == "test":
        _test(named or list(dict(ops_from(options.ops))) or list(registry), options.export)
    elif names and not any(op.domain in names for op in named):
        for place, op in enumerate(named):
            _describe(registry, op, first=not place)
    else:
        _list(named or list(registry))
    return 0


def _list(ops: Sequence["Op"]) -> None:
    from onnxferry.ops.manual import abilities

    print_table((str(op), abilities(op), textwrap.shorten(op.summary, 70, placeholder=" ...")) for op in ops)
    print_result(f"{len(ops)} ops. `onnxferry ops NAME` describes one.")


def _describe(registry: "Registry", op: "Op", *, first: bool) -> None:
    from onnxferry.ops.manual import facts, tables

    print_result(f"{op}  {registry.origin(op)}" if first else f"\n\n{op}  {registry.origin(op)}")
    print_result(f"\n{op.doc}\n\n{' '.join(facts(op))}")
    for title, rows in tables(op).items():
        print_result(f"\n{title}")
        print_table(([" ".join(cell.split()) for cell in row] for row in rows[1:]), indent="  ")


def _test(ops: Sequence["Op"], export: Path | None) -> None:
    from onnxferry.api.ops import examine_op
    from onnxferry.ops.export import check_folder, export_cases

    if export:
        check_folder(export)
    failed, cases = 0, []
    for op in ops:
        verdicts = examine_op(op)
        problems = [f"{verdict.example.name}: {problem}" for verdict in verdicts for problem in verdict.problems]
        if problems or not verdicts:
            failed += 1
            print_result("\n        ".join([f"FAILED  {op}", *(problems or ["it has no examples."])]))
        else:
            sources = ", ".join(dict.fromkeys(source for verdict in verdicts for source in verdict.sources))
            print_result(f"ok      {op}: {counted(len(verdicts), 'example')}, alike in {sources}")
        cases += [(op, verdict) for verdict in verdicts]
    print_result(f"{len(ops) - failed} passed, {failed} failed")
    if failed:
        raise OnnxferryError(f"{failed} of {len(ops)} ops failed their tests.{' Nothing was exported.' * bool(export)}")
    if export:
        export_cases(cases, export)
        print_result(f"Wrote {len(cases)} cases to {export}")


def _new(registry: "Registry", full_name: str, out: Path | None) -> None:
    from onnxferry.graph.schemas import STANDARD_OPS
    from onnxferry.ops.definition import split_name
    from onnxferry.ops.starter import file_name, starting_file

    domain, name = split_name(full_name)
    if (domain, name) in STANDARD_OPS or registry.lookup(domain, name) is not None:
        raise OnnxferryError(f"{full_name} is defined already. Choose another domain or name.")
    path = out or Path(file_name(name))
    check_output(path)
    if path.exists():
        raise OnnxferryError(f"{path}: the file exists. Choose another with -o.")
    with replacing(path) as (draft,):
        draft.write_text(starting_file(domain, name), encoding="utf-8")
    print_result(f"Wrote {path}. Edit it, then run `onnxferry ops test --ops {path}`.")
