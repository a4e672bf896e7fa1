"""Divides a program that also computes the terms of an objective into `forward` and a method that builds on it."""

import copy

from onnxferry.torch.program import Program, Statement, mentions, remove_unused
from onnxferry.torch.writing.tree import Function

OBJECTIVE_METHOD = "objective_terms"
_INNER_METHOD = "activations"


def root_methods(program: Program, outputs: list[int], terms: list[int], inputs: list[int]) -> dict[str, Function]:
    """The methods by name. The lists have places among the program's results, and among its inputs for `forward`."""
    *body, _ = program.body
    predicted, summed = ([program.results[place] for place in places] for places in (outputs, terms))
    given = [program.inputs[place] for place in inputs]

    def method(parameters: list[str], statements: list[Statement], results: list[str]) -> Function:
        own = [*copy.deepcopy(statements), Statement("return", [], ", ".join(results) or "()", is_pinned=True)]
        remove_unused(own, set())
        return Function(parameters, results, own)

    forward = method(given, body, predicted)
    if not terms:
        return {"forward": forward}
    # A size that is read off an input is simply read again.
    computed = {
        name
        for statement in forward.body
        for name in statement.targets
        if not (program.variables[name].is_number and {*program.inputs}.issuperset(statement.reads()))
    }
    rest = [statement for statement in body if computed.isdisjoint(statement.targets)]
    shared = [name for name in mentions(method([], rest, summed).body) if name in computed]
    results, arguments = list(dict.fromkeys([*predicted, *shared])), ", ".join(given)
    is_enough = set(shared) <= set(predicted)
    targets = [
        name if name in computed else program.add_variable(copy.copy(program.variables[given[0]])) if given else name
        for name in (predicted if is_enough else results)
    ]
    call = Statement(
        "assign", targets, f"self{'' if is_enough else f'.{_INNER_METHOD}'}({arguments})", unpacks=len(targets) > 1
    )
    objective = method(program.inputs, [call, *rest], summed)
    if is_enough:
        return {"forward": forward, OBJECTIVE_METHOD: objective}
    return {
        _INNER_METHOD: method(given, body, results),
        "forward": method(given, [call, *rest], predicted),
        OBJECTIVE_METHOD: objective,
    }
