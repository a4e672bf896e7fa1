"""`onnxferry check`."""

import argparse
import textwrap
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import onnxferry
from onnxferry.api.targets import TARGETS
from onnxferry.cli.feeding import print_feeding
from onnxferry.cli.options import add_inputs, add_ops, add_timeout, keywords
from onnxferry.cli.terminal import print_error, print_result, print_table
from onnxferry.errors import counted, listed, printable

if TYPE_CHECKING:
    from onnxferry import Finding, Report

NAME = "check"
SUMMARY = "find what is wrong with a model, where, and for which target"
EXAMPLES = """\
  onnxferry check model.onnx
  onnxferry check model.onnx --target ort-cpu --target tensorrt
  onnxferry check model.onnx --inputs inputs.npz
  onnxferry check a.onnx b.onnx --warnings-as-errors --json --ignore unsorted-nodes
  onnxferry check --explain no-kernel"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL.onnx... [--target T]... [--json] [options]\n       %(prog)s --explain CODE"
    add = parser.add_argument
    add("model", type=Path, nargs="*", metavar="MODEL.onnx", help="the models")
    targets = f"what must take it: {', '.join(TARGETS)} (repeatable; default: ort-cpu)"
    add("--target", action="append", choices=TARGETS, metavar="T", help=targets)
    add("--json", action="store_true", help="print the findings as JSON")
    add(
        "--ignore",
        action="extend",
        type=_codes,
        default=[],
        metavar="CODE",
        help="leave these out (repeatable, or A,B)",
    )
    add("--explain", metavar="CODE", help="tell what a code means, and exit")
    add("--warnings-as-errors", action="store_true", help="exit with 1 on a warning too")
    add("--no-run", dest="run", action="store_false", help="only load the model, and do not run it")
    add_ops(parser)
    add_inputs(parser)
    add_timeout(parser)


def execute(options: argparse.Namespace) -> int:
    if bool(options.model) == (options.explain is not None):
        options.parser.error("give either a model or --explain CODE")
    if options.explain is not None:
        print_result(onnxferry.explain(options.explain))
        return 0
    report = onnxferry.check(**keywords(options, but=["json"]))
    unread = {item.file: item.message for item in report.findings if item.code == "unreadable"}
    for message in unread.values():
        print_error(message)
    if options.json:
        print_result(report.to_json())
    elif len(options.model) > 1 or not unread:
        for file in dict.fromkeys(item.file for item in report.findings if item.file not in unread):
            _print_findings([item for item in report.findings if item.file == file], len(options.model) > 1)
        _print_verdicts(report, len(options.model) > 1)
        print_feeding(report.feeding)
    return 0 if report.ok else 1


def _codes(text: str) -> list[str]:
    return [code.strip() for code in text.split(",")]


def _print_findings(findings: "list[Finding]", with_file: bool) -> None:
    """Each fault once for all the targets that agree on it, and with all the places that have it."""
    from onnxferry.checks.findings import SEVERITIES

    targets: dict[tuple[str, str, str, str, str], list[str]] = defaultdict(list)
    for item in findings:
        targets[item.severity, item.code, item.message, item.fix, item.path].append(item.target)
    paths: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for (*fault, path), names in targets.items():
        paths[*fault, ", ".join(names)].append(path or "the model")
    file = f"{findings[0].file}: " if with_file else ""
    ranked = sorted(paths.items(), key=lambda item: SEVERITIES.index(item[0][0]))
    for (severity, code, message, fix, who), places in ranked:
        print_result(printable(f"{file}{severity} [{code}] at {listed(places, 6)} ({who})"))
        for text in (message, f"Fix: {fix}"):
            print_result(
                textwrap.fill(
                    printable(text),
                    110,
                    initial_indent="  ",
                    subsequent_indent="  ",
                    break_on_hyphens=False,
                    break_long_words=False,
                )
            )
        print_result()


def _print_verdicts(report: "Report", with_file: bool) -> None:
    counts = Counter((finding.file, finding.target, finding.severity) for finding in report.findings)
    rows = [["File", "Target", "Takes it", "Errors", "Warnings", "Basis"]]
    for verdict in report.verdicts:
        errors, warnings = (counts[verdict.file, verdict.target, severity] for severity in ("error", "warning"))
        takes = "yes" if verdict.takes else "no" if errors else "no (ignored)"
        ran = f"; ran on {counted(verdict.runs, 'set')} of inputs" if verdict.runs else ""
        rows.append([str(verdict.file), verdict.target, takes, str(errors), str(warnings), verdict.basis + ran])
    print_table(row if with_file else row[1:] for row in rows)
