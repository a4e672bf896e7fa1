"""Tells a fault of the model from made-up inputs that do not fit it."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry import ort_messages
from onnxferry.analysis.forms import by_parameter
from onnxferry.analysis.symbolic import Expr, evaluate
from onnxferry.analysis.types import dims
from onnxferry.checks.runs import Attempt
from onnxferry.graph import scopes
from onnxferry.graph.schemas import op_names, standard_schema
from onnxferry.proof import operands
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.changes import form_of
from onnxferry.proof.sample_inputs import Sampler
from onnxferry.proof.sizes import Sizes
from onnxferry.runtime.remote import Values

_STEERING = {*operands.SIZES, *operands.SPANS, *operands.AXES, *operands.INDICES}
# These refuse some values of operands that steer nothing: a divisor of 0, a probability, a box outside the image.
_RESTRICTED = op_names("Div Dropout MaxRoiPool Mod Multinomial NonMaxSuppression Pow Resize RoiAlign")
_MOST_PROBES, _LARGEST_PROBE = 40, 4096


def sizes_in(sampler: Sampler, feeds: Values) -> Sizes:
    """The size that each symbol has in these inputs."""
    sizes = {}
    for value in sampler.analysed.inputs:
        data = feeds.get(str(value.name))
        for size, real in zip(dims(value) or (), data.shape if isinstance(data, np.ndarray) else (), strict=False):
            if isinstance(size, Expr) and size.name:
                sizes[size.name] = real
    return sizes


def guessed_sizes(sampler: Sampler, node: ir.Node) -> set[Expr] | None:
    """The symbolic sizes that a node sees. None if made-up values may make it fail too, or if that is unknown."""
    analysed, found = sampler.analysed, set[Expr]()
    if any(scopes.bodies(node)):
        return None
    for place, value in enumerate(node.inputs):
        if value is None or value not in analysed.variable:
            continue
        if not isinstance(value.type, ir.TensorType) or (shape := dims(value)) is None:
            return None
        sizes = list(shape)
        if (known := analysed.analysis.contents.get(value)) is not None:
            sizes += known.ravel().tolist()
        elif not _any_value_will_do(sampler, node, place, value):
            return None
        found.update(size for size in sizes if isinstance(size, Expr))
        if None in sizes:
            return None
    own = {*sampler.sizes.free, *sampler.sizes.fixed}
    return found if all(size.symbols <= own for size in found) else None


def probing_sizes(sampler: Sampler, node: ir.Node, guessed: set[Expr], start: Sizes) -> list[Sizes]:
    """Other sizes at which the node might run: 1, larger ones, and each number that the node itself holds."""
    names = [name for name in sampler.sizes.free if any(name in size.symbols for size in guessed)]
    own = [size for value in node.inputs for size in dims(value) or ()]
    own += [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.INT]
    numbers = [
        number for number in dict.fromkeys([1, *own]) if isinstance(number, int) and 0 < number <= _LARGEST_PROBE
    ]
    changes = [{name: start[name] * factor for name in names} for factor in (2, 5, 16)]
    changes += [dict.fromkeys(names, 1)]
    changes += [{name: number} for number, name in itertools.product(numbers, names)]
    return [start | change for change in changes[:_MOST_PROBES] if change]


def with_plain_values(feeds: Values) -> list[Values]:
    """All zeros, and all ones. Some kernels take no other value for an operand, as for the zero point of float8."""
    numeric = {
        name: data for name, data in feeds.items() if isinstance(data, np.ndarray) and data.dtype.kind not in "OU"
    }
    return [feeds | {name: np.full_like(data, number) for name, data in numeric.items()} for number in (0, 1)]


def fails_at_any_size(sampler: Sampler, node: ir.Node, guessed: set[Expr], failures: Sequence[Attempt]) -> bool:
    """Whether the node's failures, which are all the runs that are known to have reached it, look alike.

    Each size must have varied, and the runtime's words must not have followed it, since then it may be the cause.
    They may repeat a single size of an input, such as the batch, if they say nothing else that differs.
    """
    drawn = [sizes_in(sampler, attempt.feeds) for attempt in failures]
    constraints = sampler.analysed.analysis.constraints.get(node, ())
    if all(any(constraint.holds(sizes) is False for constraint in constraints) for sizes in drawn):
        return False
    if any(len({evaluate(size, sizes) for sizes in drawn}) < 3 for size in guessed):
        return False
    if len({attempt.cause for attempt in failures}) == 1:
        return True
    if len(guessed) != 1 or (name := next(iter(guessed)).name) is None:
        return False
    wordings = {ort_messages.wording(attempt.cause) for attempt in failures}
    columns = zip(*(ort_messages.numbers(attempt.cause) for attempt in failures), strict=False)
    follows = [sizes[name] for sizes in drawn]
    return len(wordings) == 1 and all(len(set(column)) == 1 or list(column) == follows for column in columns)


def alike(analysed: AnalysedModel, node: ir.Node) -> list[ir.Node]:
    """The node and its repeats in other layers. A run stops at the first, and the kernel would refuse them all."""
    wanted = form_of(analysed, node, "shapes")
    same_op = (other for other in analysed.nodes if other.graph is node.graph and other.op_type == node.op_type)
    return [other for other in same_op if other is node or form_of(analysed, other, "shapes") == wanted]


def _any_value_will_do(sampler: Sampler, node: ir.Node, place: int, value: ir.Value) -> bool:
    """Whether the operand is plain data, or an input whose limits are known and kept."""
    dtype = value.dtype
    if not dtype or dtype == ir.DataType.STRING or (node.op_type in _RESTRICTED and place > 0 and dtype.is_integer()):
        return False
    if value in sampler.analysed.inputs and not node.domain:
        limits = [*operands.length_limits(node, place), *operands.table_sizes(node, place)]
        if limits and all(isinstance(limit, int) for limit in limits):
            return True
    if (node.op_type, place) in _STEERING or (node.op_type in _RESTRICTED and place > 0 and node.op_type != "Div"):
        return False
    if dtype.is_floating_point() or (dtype.is_integer() and dtype.bitwidth <= 8):
        # A single number for a custom op is mostly a setting, with limits of its own.
        return not node.domain or any(size != 1 for size in dims(value) or ())
    schema = standard_schema(node.op_type, sampler.analysed.analysis.opsets.get(node) or 1, node.domain)
    if schema is None:
        return False
    kinds = [parameter.type_str for parameter, _ in by_parameter(schema.inputs, range(len(node.inputs)))]
    return kinds[place] == schema.outputs[0].type_str and "(" not in kinds[place]
