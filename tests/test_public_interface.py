"""Programs written against a release must keep working, so public_interface.txt may gain things but never lose one.

`python -m tests.test_public_interface` pins all that there is now.
"""

import argparse
import ast
import dataclasses
import inspect
import re
from collections import defaultdict
from pathlib import Path

import pytest

import onnxferry
from onnxferry import Finding, Part, Report, Stop, Trace, Verdict, View, ops
from onnxferry.checks.rules import all_rules
from onnxferry.cli import build_parser, main
from onnxferry.tensorflow import backend
from tests.onnx_models import parse

PINNED = Path(__file__).with_name("public_interface.txt")
# The members that the docs name. Users get these objects, but never make them.
MEMBERS = {
    Report: "findings verdicts ok",
    Finding: "code severity node path target message fix",
    Verdict: "target takes basis",
    Part: "model inputs",
    Trace: "outputs values stop agreement rows arrays",
    Stop: "reason path iteration message calls",
    View: "html svg save",
    ops.Op: "shapes kernel body",
    ops.Node: "attributes domain op_type wants refuse",
    ops.TensorInfo: "dtype shape value with_shape dim",
    ops.Body: "constant cast outputs split dtype shape rank size dim ints is_constant value weight branch loop require",
}


def signature(name, function):
    whole = inspect.signature(function)
    bare = [item.replace(annotation=item.empty) for item in whole.parameters.values() if item.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def python_lines():
    for module in (onnxferry, ops):
        for name in module.__all__:
            thing, label = getattr(module, name), f"{module.__name__}.{name}"
            is_made_by_users = inspect.isfunction(thing) or (module is ops and callable(thing))
            is_made_by_users &= thing not in (ops.Body, ops.Node)
            yield signature(label, thing) if is_made_by_users else label
    for name in ("prepare", "run_model", "run_node", "supports_device", "is_compatible"):
        yield signature(f"{backend.__name__}.{name}", getattr(backend, name))
    for kind, names in MEMBERS.items():
        for name in names.split():
            member, label = getattr(kind, name, None), f"{kind.__name__}.{name}"
            fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
            assert member is not None or name in fields, label
            yield signature(label, member) if inspect.isfunction(member) else label


def commands():
    (choice,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return choice.choices


def command_lines():
    for name, parser in commands().items():
        for action in parser._actions:
            if action.option_strings and not isinstance(action, argparse._HelpAction):
                flag = f"onnxferry {name} {action.option_strings[0]}"
                if action.choices:
                    yield from (f"{flag} {choice}" for choice in action.choices)
                else:
                    yield flag if action.nargs == 0 else f"{flag} VALUE"


def current():
    return [
        *python_lines(),
        *command_lines(),
        *(f"check code {code}" for code in sorted(rule.code for rule in all_rules())),
    ]


def promises(lines):
    """A signature promises the place of each positional argument, and each keyword with its default."""
    for line in lines:
        name, _, arguments = line.removesuffix(")").partition("(")
        positional, _, keywords = arguments.partition("*, ")
        yield name
        yield from ((name, place, each) for place, each in enumerate(positional.split(", ")) if each)
        yield from ((name, each) for each in keywords.split(", ") if each)


def test_all_that_is_pinned_is_still_there():
    assert set(promises(PINNED.read_text().splitlines())) - set(promises(current())) == set()


def test_each_function_documents_its_arguments():
    for function in filter(inspect.isfunction, (getattr(onnxferry, name) for name in onnxferry.__all__)):
        documented = re.findall(r"^    (\w+):", inspect.getdoc(function), re.MULTILINE)
        assert set(inspect.signature(function).parameters) <= set(documented), function.__name__


def test_the_examples_in_each_help_text_parse():
    for name, parser in commands().items():
        examples = [line.split()[1:] for line in parser.epilog.splitlines()[1:]]
        assert examples
        for words in examples:
            assert words[0] == name
            build_parser().parse_args(words)


def functions_of(command):
    several = {"ops": ["list_ops", "verify_ops", "new_op"], "check": ["check", "explain"]}
    return several.get(command, [re.sub(r"_tf$", "_tensorflow", command.replace("-", "_"))])


@pytest.mark.parametrize("command", commands())
def test_each_flag_is_a_keyword(command):
    keywords = {key for name in functions_of(command) for key in inspect.signature(getattr(onnxferry, name)).parameters}
    # These choose what is printed, or which function is called.
    of_the_command = {"help", "debug", "json", "explain"}
    assert {action.dest for action in commands()[command]._actions} - of_the_command - keywords == set()


class CalledError(BaseException):
    pass


@pytest.mark.parametrize("command", commands())
def test_each_command_leaves_its_work_to_one_public_function(command, monkeypatch, tmp_path):
    """None of the examples' files exists, so a command that did any work first would fail."""

    def stand_in(function):
        def call(*arguments, **keywords):
            inspect.signature(function).bind(*arguments, **keywords)
            raise CalledError

        return call

    monkeypatch.chdir(tmp_path)
    for name in functions_of(command):
        monkeypatch.setitem(vars(onnxferry), name, stand_in(getattr(onnxferry, name)))
    for line in commands()[command].epilog.splitlines()[1:]:
        with pytest.raises(CalledError):
            main(line.split()[1:])


def test_a_report_is_true_only_if_it_is_ok():
    assert onnxferry.check(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "onnx")
    assert not onnxferry.check(parse("g (float[2] x) => (float[2] y) { y = Neg(z) }"), "onnx")


def test_refusals_can_be_caught_by_kind(tmp_path):
    model = parse("g (float[2] x, int64 i) => (float y) { y = Gather(x, i) }")
    inputs = {"x": [1, 2], "i": 0}
    for kind, arguments in {
        onnxferry.UsageError: {"runtime": "abacus"},
        onnxferry.InputError: {"inputs": {"x": [1, 2]}},
        onnxferry.RunError: {"inputs": inputs | {"i": 9}},
        onnxferry.MismatchError: {"inputs": inputs, "expect": {"y": 2.0}},
        onnxferry.OutputError: {"out": tmp_path},
    }.items():
        with pytest.raises(kind):
            onnxferry.run(model, **arguments)
    with pytest.raises(onnxferry.UnsupportedError):
        onnxferry.to_lbann(parse("g (float[n, 2] x) => (int64[2, ?] y) { y = NonZero(x) }"), tmp_path / "out")


def source_nodes():
    for file in Path(onnxferry.__file__).parent.rglob("*.py"):
        yield from ((f"{file.parent.name}/{file.name}", node) for node in ast.walk(ast.parse(file.read_bytes())))


def test_every_refusal_has_a_kind():
    def makes_or_extends_the_base(node):
        named = [node.func] if isinstance(node, ast.Call) else node.bases if isinstance(node, ast.ClassDef) else []
        return any(getattr(each, "id", "") == "OnnxferryError" for each in named)

    assert {file for file, node in source_nodes() if makes_or_extends_the_base(node)} == {"onnxferry/errors.py"}


def test_no_type_name_is_defined_twice():
    files = defaultdict(list)
    for file, node in source_nodes():
        if isinstance(node, ast.ClassDef):
            files[node.name].append(file)
    assert {name: places for name, places in files.items() if len(places) > 1} == {}


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in current()))
