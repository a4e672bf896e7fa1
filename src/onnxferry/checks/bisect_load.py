"""Finds the nodes on which a runtime fails, by loading parts of each graph, bodies included."""

import bisect
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxferry import ort_messages
from onnxferry.analysis.types import type_string
from onnxferry.checks.rule import CheckContext
from onnxferry.graph import scopes
from onnxferry.graph.constants import FREE_INITIALIZERS
from onnxferry.graph.cutting import upstream
from onnxferry.graph.schemas import since_version
from onnxferry.runtime import probes
from onnxferry.targets.base import Failure
from onnxferry.targets.tensorrt_builder import BuildFailure

# Each search takes a few dozen loads. Nodes like one that was found take one load each, and are not counted.
MOST_SEARCHES = 25


@dataclass(frozen=True)
class FailingPart:
    """A few nodes on which the runtime fails."""

    #: Sorted. Without the last of them the others load.
    nodes: Sequence[ir.Node]
    failure: Failure
    #: Whether they load with the optimizer off.
    optimizer: bool


def failing_parts(context: CheckContext) -> list[FailingPart]:
    """Among the nodes against which nothing had been found when this was first asked."""
    if context not in _found:
        asks = (
            context.target.can_load
            and not context.loaded
            # TensorRT names the node itself.
            and not isinstance(context.failure, BuildFailure)
            and (context.failure is None or context.failure.kind != "hung")
        )
        _found[context] = list(_Bisection(context).run()) if asks else []
    return _found[context]


_found: weakref.WeakKeyDictionary[CheckContext, list[FailingPart]] = weakref.WeakKeyDictionary()


class _Bisection:
    def __init__(self, context: CheckContext) -> None:
        self._context, self._searches = context, 0
        self._opsets = {node: opset for node, opset in context.valid_nodes() if self._can_stand_alone(node, opset)}
        self._answers: dict[tuple[bytes, bool], Failure | None] = {}

    def run(self) -> Iterator[FailingPart]:
        graphs = defaultdict(list)
        for node in self._opsets:
            graphs[node.graph].append(node)
        for nodes in graphs.values():
            while self._searches < MOST_SEARCHES and (failure := self._load(nodes)) and failure.kind != "hung":
                self._searches += 1
                found = self._smallest(nodes)
                groups = [found, *self._alike(found, nodes)]
                yield from (part for group in groups if (part := self._failing_part(group)))
                lasts = {group[-1] for group in groups}
                nodes = [node for node in nodes if node not in lasts]

    def _can_stand_alone(self, node: ir.Node, opset: int) -> bool:
        analysis = self._context.checked.analysis
        own = analysis.opsets[node] or opset
        return (
            node.op_type != "Constant"
            and node not in analysis.dead
            and not any(scopes.bodies(node))
            and not any(attribute.is_ref() for attribute in node.attributes.values())
            and all(value is None or type_string(value.type) for value in node.inputs)
            and since_version(node.op_type, own, node.domain) == since_version(node.op_type, opset, node.domain)
            and self._context.target.load_applies_to(node, opset)
        )

    def _smallest(self, nodes: list[ir.Node]) -> list[ir.Node]:
        end = bisect.bisect_left(range(1, len(nodes)), True, key=lambda count: bool(self._load(nodes[:count]))) + 1
        last, earlier = nodes[end - 1], set(nodes[:end])
        needed, _ = upstream(last.outputs, lambda value: value.producer() not in earlier)
        ancestors = [node for node in nodes[:end] if node in needed]
        pool = ancestors if self._load(ancestors) else nodes[:end]
        count = bisect.bisect_left(range(1, len(pool)), True, key=lambda count: bool(self._load(pool[-count:]))) + 1
        near = _with_producers(last, pool[-count:])
        return near if self._load(near) else pool[-count:]

    def _alike(self, found: list[ir.Node], nodes: list[ir.Node]) -> Iterator[list[ir.Node]]:
        for node in nodes:
            if node.op_type == found[-1].op_type and node is not found[-1]:
                if self._load([node]):
                    yield [node]
                elif (
                    len(found) > 1 and self._load(group := _with_producers(node, nodes)) and not self._load(group[:-1])
                ):
                    yield group

    def _failing_part(self, nodes: list[ir.Node]) -> FailingPart | None:
        failure, whole = self._load(nodes), self._context.failure
        if failure is None:
            return None
        # Where a weight was left out, the part may fail for that alone.
        partial = any(probes.is_left_out(value) for node in nodes for value in node.inputs)
        if partial and (whole is None or not ort_messages.has_cause_of(whole.message, failure.message)):
            return None
        return FailingPart(nodes, failure, self._load(nodes, optimize=False) is None)

    def _load(self, nodes: Sequence[ir.Node], *, optimize: bool = True) -> Failure | None:
        if not nodes:
            return None
        model, target = self._context.checked.model, self._context.target
        opsets = {"": target.nearest_opset("", model.opset_imports.get("", 13))}
        opsets.update((node.domain, self._opsets[node]) for node in nodes)
        key = (
            probes.serialized_part(
                nodes, opsets, min(max(model.ir_version, FREE_INITIALIZERS), target.ir_versions[-1])
            ),
            optimize,
        )
        if key not in self._answers:
            self._answers[key] = target.load(key[0], optimize=optimize)
        return self._answers[key]


def _with_producers(node: ir.Node, among: Sequence[ir.Node]) -> list[ir.Node]:
    producers = {value.producer() for value in node.inputs if value is not None}
    return [*(other for other in among if other in producers and other is not node), node]
