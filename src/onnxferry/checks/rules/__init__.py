"""The rules, by family. They run in this order: those that need the runtime's verdict come last."""

import importlib

from onnxferry.checks.rule import RULES, Rule
from onnxferry.errors import UsageError, did_you_mean

#: Each module with its heading in the docs.
FAMILIES = {
    "structure": "Names and order",
    "data": "Weights",
    "nodes": "Nodes",
    "declarations": "Declared types and shapes",
    "versions": "Versions",
    "support": "What the target lacks",
    "tensorrt": "TensorRT's own limits",
    "verdicts": "The checker's and the runtime's own words",
    "trial": "When the model runs",
}


def rules_of(family: str) -> list[Rule]:
    module = importlib.import_module(f"{__name__}.{family}")
    return [rule for rule in RULES.values() if rule.find.__module__ == module.__name__]


def all_rules() -> list[Rule]:
    return [rule for family in FAMILIES for rule in rules_of(family)]


def rule_named(code: str) -> Rule:
    rules = {rule.code: rule for rule in all_rules()}
    if code not in rules:
        raise UsageError(f"no rule has the code {code!r}.{did_you_mean(str(code), rules)}")
    return rules[code]
