"""Rules on the IR version and the opsets."""

from collections.abc import Iterator

import onnx

from onnxferry.checks.rule import CheckContext, Effect, Violation, rule
from onnxferry.graph import scopes
from onnxferry.graph.editing import unused_imports
from onnxferry.graph.ir_versions import version_for_form
from onnxferry.graph.paths import function_label
from onnxferry.graph.schemas import is_standard, known_opsets, qualified, since_version, standard_schema, versions_of
from onnxferry.rewrites import opsets, versions


@rule(Effect.INVALID, "Save the model with an IR version that the target takes.", versions.set_ir_version)
def ir_version(context: CheckContext) -> Iterator[Violation]:
    """The file's IR version is newer than the target or onnx knows, or too old for what the file holds.

    onnx stamps each model with its own newest version, whether the model needs it or not.
    """
    model = context.checked.model
    version = model.ir_version
    if not context.loaded and version > (newest := context.target.ir_versions[-1]):
        effect = Effect.INVALID if version > onnx.IR_VERSION else Effect.REFUSED
        yield Violation(
            None, f"the IR version is {version}, and {context.target.title} takes up to {newest}.", effect=effect
        )
    elif version > onnx.IR_VERSION:
        yield Violation(
            None, f"the IR version is {version}, and onnx knows up to {onnx.IR_VERSION}.", effect=Effect.TOLERATED
        )
    elif version < 1:
        yield Violation(None, "the model states no IR version.")
    elif version < (needed := version_for_form(model)):
        yield Violation(
            None, f"the IR version is {version}, but the model's form needs {needed}.", effect=Effect.TOLERATED
        )


@rule(Effect.REFUSED, "Remove the domain from opset_import.", versions.drop_unused_imports)
def unused_import(context: CheckContext) -> Iterator[Violation]:
    """The model imports a domain of which it has no op, at a version that the target does not take.

    ONNX Runtime's tools import all of its domains, and an older release then refuses the file.
    """
    model = context.checked.model
    for domain in unused_imports(model):
        if not context.loaded and not context.target.takes_import(domain, version := model.opset_imports[domain]):
            yield Violation(
                None, f"no node is of the domain {domain}, whose version {version} {context.target.title} lacks."
            )
        elif (version := model.opset_imports[domain]) not in (known_opsets(domain) or [version]):
            yield Violation(
                None, f"no node is of the domain {domain}, whose version {version} onnx lacks.", effect=Effect.INVALID
            )


@rule(Effect.REFUSED, "Export the model at an opset that the target takes.", opsets.move_opset)
def opset_version(context: CheckContext) -> Iterator[Violation]:
    """The model imports an opset that the target does not take, or that onnx does not know.

    onnx's newest opset is usually ahead of the runtimes. The nodes are still checked, at the nearest opset.
    """
    unused = unused_imports(context.checked.model)
    for domain, version in context.checked.model.opset_imports.items():
        if domain in unused:
            continue
        what = f"the opset of {domain} is {version}" if domain else f"the opset is {version}"
        known = known_opsets(domain)
        taken = None if context.loaded and not context.target.reads_any_opset else context.target.opsets.get(domain)
        if taken is not None and version not in taken:
            # Then `restriction` finds the nodes that it would misread.
            effect = Effect.SUSPECT if context.target.reads_any_opset and version in (known or ()) else None
            verb = "knows" if effect else "takes"
            yield Violation(
                None, f"{what}, and {context.target.title} {verb} {taken[0]} to {taken[-1]}.", effect=effect
            )
        elif known is not None and version not in known:
            yield Violation(None, f"{what}, and onnx knows {known[0]} to {known[-1]}.", effect=Effect.INVALID)


@rule(Effect.INVALID, "Add the domain to opset_import.", versions.import_domains)
def missing_opset(context: CheckContext) -> Iterator[Violation]:
    """A node is of a domain that the model, or its function, does not import.

    The version of the standard's own domains is never guessed, unless each version gives the node the same meaning.
    """
    analysis = context.checked.analysis
    lacking = [node for node, opset in analysis.opsets.items() if opset is None]
    if any(not node.domain for node in lacking):
        yield Violation(None, "no opset is imported for the standard's ops.", effect=Effect.BROKEN, repairable=False)
    for node in lacking:
        if node.domain:
            effect = (
                Effect.TOLERATED
                if not context.target.strict and context.target.has_op(node.domain, node.op_type, 1)
                else None
            )
            yield Violation(node, f"its domain {node.domain} is not imported.", effect=effect)


@rule(Effect.INVALID, "Export the model at an opset that has the op.", opsets.move_opset)
def op_not_in_opset(context: CheckContext) -> Iterator[Violation]:
    """A standard op is not in the model's opset yet, or no longer.

    ONNX Runtime has a few, such as LayerNormalization, at opsets before the standard had them.
    """
    for node, opset in context.checked.analysis.opsets.items():
        if opset is None or not is_standard(node):
            continue
        schema, name = standard_schema(node.op_type, opset, node.domain), qualified(node.domain, node.op_type)
        if schema is None:
            since = versions_of(node.op_type, node.domain)[0]
            cause = f"{name} is in the standard from opset {since} on, and the model's is {opset}."
        elif schema.deprecated:
            cause = f"{name} was taken out of the standard at opset {schema.since_version}."
        else:
            continue
        has_it = context.target.can_load and (context.loaded or context.target.has_op(node.domain, node.op_type, opset))
        yield Violation(node, cause, effect=Effect.TOLERATED if has_it else None, repairable=not node.domain)


@rule(Effect.INVALID, "Write the function for the model's opset.", opsets.upgrade_functions)
def function_opset(context: CheckContext) -> Iterator[Violation]:
    """A function imports another opset than the model, and one of its ops differs between the two.

    Runtimes put the function's nodes into the model, where they are read by the model's opset.
    """
    model = context.checked.model
    for function in model.functions.values():
        for node in scopes.nodes(function):
            inner, outer = function.opset_imports.get(node.domain), model.opset_imports.get(node.domain)
            since = inner and since_version(node.op_type, inner, node.domain)
            if inner and outer and since and since != since_version(node.op_type, outer, node.domain):
                cause = f"{function_label(function)} has opset {inner} and the model {outer}"
                yield Violation(node, f"{cause}, and {node.op_type} differs between them.", repairable=inner < outer)
