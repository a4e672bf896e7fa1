"""Programs written against a release must keep working, so public_interface.txt may gain things but never lose one.

`python -m tests.test_public_interface` pins all that there is now.
"""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

import onnxferry
from onnxferry import Finding, Part, Report, Stop, Trace, Verdict, View, ops
from onnxferry.checks.rules import all_rules
from onnxferry.cli import build_parser
from onnxferry.tensorflow import backend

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


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in current()))
