"""Moves a model to another opset, in place, at every depth and in functions, by the rules of `table`.

onnx's version converter needs the weights in one protobuf message and loses a model's functions.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnxferry.analysis.forms import form_problems, type_problem
from onnxferry.analysis.walk import shapes_restored, trusting_analysis
from onnxferry.errors import UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.constants import FREE_INITIALIZERS
from onnxferry.graph.diagnostics import Diagnostic, format_refusal
from onnxferry.graph.editing import drop_unused
from onnxferry.graph.functions import inline_functions
from onnxferry.graph.labels import label
from onnxferry.graph.paths import Paths
from onnxferry.graph.schemas import (
    default_attribute,
    known_opsets,
    least_ir_version,
    opset_of,
    standard_schema,
    versions_of,
)
from onnxferry.opsets import changes_from_14, changes_of_types, changes_to_13  # noqa: F401 (they fill the table)
from onnxferry.opsets.edit import Edit, KnownValues, NoEqualError
from onnxferry.opsets.table import CHANGES, OLDEST_REACHED, Change, is_read

#: Writes types and shapes onto a model. It takes the keyword `trust_declarations` of `analyse`.
Infer = Callable[..., KnownValues | None]
_STANDARD_ONLY = trusting_analysis(None)


def raise_opset(model: ir.Model, opset: int, infer: Infer = _STANDARD_ONLY) -> bool:
    """Brings the model to at least this opset, or refuses. Returns whether it moved."""
    if opset <= (opset_of(model) or 0):
        return False
    require_moved(model, opset, move_opset(model, opset, infer))
    return True


def require_known_opset(model: ir.Model, domain: str = "") -> None:
    version, known = model.opset_imports.get(domain, 0), known_opsets(domain)
    if known is not None and version > known[-1]:
        raise UnsupportedError(
            f"{label(model)}: it has opset {version}{f' of {domain}' if domain else ''}, but the installed onnx knows "
            f"opsets up to {known[-1]}. Upgrade onnxferry, or export at an older opset."
        )


def require_moved(model: ir.Model, opset: int, refused: list[Diagnostic]) -> None:
    if refused:
        raise UnsupportedError(format_refusal(f"{label(model)} cannot move to opset {opset}:", refused, Paths(model)))


def move_opset(model: ir.Model, opset: int, infer: Infer = _STANDARD_ONLY) -> list[Diagnostic]:
    """Rewrites each standard node for this opset, and returns those that have no equal there. They are left invalid.

    A node is taken to be written for its `version` if it has one, and else for the opset of its function or model.
    """
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(f"the installed onnx knows opsets up to {newest}, not {opset}.")
    with _planned(model, opset, infer) as (edits, refused):
        read = [value for edit in edits for value in edit.node.inputs]
        for edit in edits:
            edit.commit()
        drop_unused(read)
    for node in scopes.nodes(model):
        node.version = None
    if opset > (opset_of(model) or 0):
        raise_ir_version(model, least_ir_version({"": opset}))
    model.opset_imports[""] = opset
    for function in model.functions.values():
        if "" in function.opset_imports:
            function.opset_imports[""] = opset
    return refused


def obstacles(model: ir.Model, opset: int, infer: Infer = _STANDARD_ONLY) -> list[Diagnostic]:
    """What `move_opset` would refuse. Functions whose nodes depend on their callers are inlined, as they are there."""
    with _planned(model, opset, infer) as (edits, refused):
        for edit in edits:
            edit.discard()
    return refused


def means_the_same(node: ir.Node, current: int, opset: int) -> bool:
    """Whether a node whose values have their types can move between these opsets as it is."""
    try:
        edit = _plan(Edit(node, opset, set(), lambda: None), current)
    except (NoEqualError, _NeedsCallerError):
        return False
    same = not edit.changes_node()
    edit.discard()
    return same


def raise_ir_version(model: ir.Model, version: int) -> None:
    if model.ir_version < FREE_INITIALIZERS <= version:
        # Left among the inputs, the weights would stop being constants.
        for graph in scopes.graphs(model):
            for value in [value for value in graph.inputs if value.is_initializer()]:
                graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, version)


class _NeedsCallerError(Exception):
    """How a node in a function is rewritten depends on the types or attributes that each call gives it."""


def _no_types() -> None:
    raise _NeedsCallerError


@contextlib.contextmanager
def _planned(model: ir.Model, opset: int, infer: Infer) -> Iterator[tuple[list[Edit], list[Diagnostic]]]:
    """All edits are made before any is committed, since inference needs the whole model at one opset."""
    moving = _moving_nodes(model, opset)

    def needs_caller(node: ir.Node) -> bool:
        try:
            if node in moving:
                _plan(Edit(node, opset, set(), _no_types), moving[node]).discard()
        except (_NeedsCallerError, NoEqualError) as error:
            return isinstance(error, _NeedsCallerError)
        return False

    if moving and model.functions:
        inline_functions(model, needs_caller)
        moving = _moving_nodes(model, opset)
    edits: list[Edit] = []
    refused: dict[ir.Node, Diagnostic] = {}
    taken = scopes.taken_names(model) if moving else set()
    with contextlib.ExitStack() as stack:

        def inferred(is_trusting: bool) -> KnownValues | None:
            stack.close()
            stack.enter_context(shapes_restored(model))
            return infer(model, trust_declarations=is_trusting)

        # A declared shape may be stale, so it counts only for a node that cannot move without it.
        for is_trusting in (False, True):
            infer_once = functools.cache(functools.partial(inferred, is_trusting))
            for node in list(refused if is_trusting else moving):
                try:
                    edits.append(_plan(Edit(node, opset, taken, infer_once), moving[node]))
                    refused.pop(node, None)
                except (NoEqualError, _NeedsCallerError) as error:
                    cause = str(error) or "an attribute refers to one of a function, but the node is in none."
                    refused[node] = Diagnostic(node, f"it cannot move from opset {moving[node]} to {opset}: {cause}")
        yield edits, list(refused.values())


def _moving_nodes(model: ir.Model, opset: int) -> dict[ir.Node, int]:
    """The nodes that may need an edit, each with the opset that it is written for."""
    found, needs_edit = {}, functools.cache(_needs_edit)
    for graph in [model.graph, *(function.graph for function in model.functions.values())]:
        imported = graph.opset_imports.get("") or opset_of(model) or opset
        for node in scopes.nodes(graph):
            current = node.version or imported
            if not node.domain and current != opset and needs_edit(node.op_type, current, opset):
                found[node] = current
    return found


def _needs_edit(op_type: str, current: int, opset: int) -> bool:
    crossed = [version for version in versions_of(op_type) if min(current, opset) < version <= max(current, opset)]
    if opset < current:
        return bool(crossed)
    for version in crossed:
        old, new = standard_schema(op_type, version - 1), standard_schema(op_type, version)
        if CHANGES.get((op_type, version), Change()).up or not _is_known(op_type, version):
            return True
        if old and new and (_types(old) - _types(new) or set(old.attributes) - set(new.attributes)):
            return True
    return False


def _types(schema: OpSchema) -> set[str]:
    return {kind for parameter in schema.inputs for kind in parameter.types}


def _is_known(op_type: str, version: int) -> bool:
    return version == versions_of(op_type)[0] or is_read(op_type, version)


def _plan(edit: Edit, current: int) -> Edit:
    try:
        if edit.opset > current:
            _raise(edit, current)
        else:
            _lower(edit, current)
    except (NoEqualError, _NeedsCallerError):
        edit.discard()
        raise
    except (ValueError, TypeError, IndexError) as error:
        edit.discard()
        raise NoEqualError("its attributes and inputs do not fit each other.") from error
    return edit


def _raise(edit: Edit, current: int) -> None:
    draft = edit.draft
    for version in range(current + 1, edit.opset + 1):
        if version not in versions_of(op_type := draft.op_type):
            continue
        old = standard_schema(op_type, version - 1)
        _apply(edit, version, old, CHANGES.get((op_type, version), Change()).up)
        new = standard_schema(draft.op_type, version)
        if new is None or (new.deprecated and old is not None):
            raise NoEqualError(f"the op left the standard in opset {version}.")
        if old is not None and draft.op_type == op_type:
            _drop_retired(edit, old, new)


def _lower(edit: Edit, current: int) -> None:
    draft, opset = edit.draft, edit.opset
    if opset < OLDEST_REACHED:
        raise NoEqualError(f"nodes are rewritten only down to opset {OLDEST_REACHED}.")
    for version in range(current, opset, -1):
        if version not in versions_of(op_type := draft.op_type):
            continue
        new, old, oldest = (standard_schema(op_type, each) for each in (version, version - 1, opset))
        if new is None or old is None or oldest is None or old.deprecated:
            raise NoEqualError("the op is not in that opset.")
        _apply(edit, version, new, CHANGES.get((op_type, version), Change()).down)
        if draft.op_type == op_type:
            _drop_extensions(edit, new, old)
    edit.infer()
    for made, value in zip(draft.outputs, edit.node.outputs, strict=False):
        made.type = value.type
    schema = standard_schema(draft.op_type, opset)
    assert schema is not None
    problems = [*form_problems(draft, schema), type_problem(draft, schema), type_problem(draft, schema, outputs=True)]
    if problem := next(filter(None, problems), None):
        raise NoEqualError(problem.message.replace("this opset", f"opset {opset}"))


def _apply(edit: Edit, version: int, schema: OpSchema | None, rule: Callable[[Edit], None] | None) -> None:
    """`schema` is the one that the draft is written for."""
    if not _is_known(edit.draft.op_type, version):
        raise NoEqualError(f"the op changed in opset {version}, which is newer than this version of onnxferry.")
    if rule is None:
        return
    if any(attribute.is_ref() for attribute in edit.draft.attributes.values()):
        raise _NeedsCallerError
    if schema is not None and (problem := next(iter(form_problems(edit.draft, schema)), None)):
        raise NoEqualError(problem.message)
    rule(edit)


def _drop_retired(edit: Edit, old: OpSchema, new: OpSchema) -> None:
    """Refuses a node that uses attributes or types that the newer version lacks."""
    # This one was only a hint to work in place.
    edit.take("consumed_inputs")
    if gone := sorted(set(edit.draft.attributes) & set(old.attributes) - set(new.attributes)):
        raise NoEqualError(f"attribute {gone[0]} is gone from opset {new.since_version}.")
    if _types(old) - _types(new):
        edit.infer()
        if problem := type_problem(edit.draft, new):
            raise NoEqualError(problem.message.replace("this opset", f"opset {new.since_version}"))


def _drop_extensions(edit: Edit, new: OpSchema, old: OpSchema) -> None:
    """Removes the attributes, inputs and outputs that the older version lacks, if the node makes no use of them."""
    draft = edit.draft
    for name in sorted(set(draft.attributes) & set(new.attributes) - set(old.attributes)):
        if draft.attributes[name].is_ref():
            raise _NeedsCallerError
        default = default_attribute(new, name)
        if default is None or edit.take(name) != default.value:
            raise NoEqualError(f"its attribute {name} came with opset {new.since_version}.")
    if any(draft.inputs[old.max_input :]) or any(map(edit.wants, range(old.max_output, len(draft.outputs)))):
        raise NoEqualError(f"it has inputs or outputs that came with opset {new.since_version}.")
    draft.resize_inputs(min(len(draft.inputs), old.max_input))
    draft.resize_outputs(min(len(draft.outputs), old.max_output))
