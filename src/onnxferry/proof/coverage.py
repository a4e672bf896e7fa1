"""Which nodes a comparison of outputs has exercised: those that ran on something, and whose results reached one."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.op_families import SHAPE_READERS
from onnxferry.graph.schemas import op_names
from onnxferry.proof.analysed import AnalysedModel, is_always_empty, is_float
from onnxferry.proof.survey import Shown

# These keep little of a float, as do the ops that turn one into a label, a truth value or an index.
_COARSENING = op_names("Ceil Floor Hardmax Round Sign")
_QUANTIZING = op_names("QuantizeLinear DynamicQuantizeLinear")


class Coverage:
    """Follows values back from the outputs that were compared and showed something.

    Args:
        analysed: The original.
        shown: What each value has shown in the runs that were compared.
        outputs: The names of those outputs.
        truths: The truth values that conditions have held in those runs.
    """

    def __init__(
        self, analysed: AnalysedModel, shown: Mapping[str, Shown], outputs: Iterable[str], truths: set[tuple[str, bool]]
    ) -> None:
        self._analysed, self._shown, self._truths = analysed, shown, truths
        self._visible = {analysed.values[name] for name in outputs if name in analysed.values}
        self._spread(lambda value: False)
        needed = analysed.deciding(analysed.model.graph.outputs, lambda v: v.producer() in analysed.analysis.dead)
        #: The nodes on whose elements an output depends, if they run.
        self.live = {node for value in needed if (node := value.producer()) is not None}

    def has_run(self, node: ir.Node) -> bool:
        """Whether it has computed something, and not only empty tensors."""
        return any(self._state(value) > Shown.EMPTY for value in node.outputs)

    def is_exercised(self, node: ir.Node) -> bool:
        reads_nothing = any(
            self._state(value) == Shown.EMPTY for value in node.inputs if value in self._analysed.variable
        )
        return not reads_nothing and any(value in self._visible and self._tells(value) for value in node.outputs)

    def hidden_values(self, changed: set[ir.Node], can_compare: Callable[[ir.Value], bool]) -> list[ir.Value]:
        """The last values of the main graph that show what changed nodes compute, where no output does."""
        graph, after_change = self._analysed.model.graph, set[ir.Value]()
        for node in graph:
            is_hidden = any(n in changed and n in self.live and not self.is_exercised(n) for n in scopes.nodes([node]))
            if is_hidden or not after_change.isdisjoint(scopes.reads(node)):
                after_change.update(value for value in node.outputs if value not in self._visible)

        def is_wanted(value: ir.Value) -> bool:
            is_telling = is_float(value) and value in self._analysed.from_data and self._tells(value)
            return value in after_change and is_telling and value.producer() in self.live and can_compare(value)

        earlier = self._visible
        self._visible = set(earlier)
        found = self._spread(is_wanted)
        self._visible = earlier
        return found

    def add(self, outputs: Iterable[str]) -> None:
        """Further values have been compared."""
        self._visible.update(self._analysed.values[name] for name in outputs if name in self._analysed.values)
        self._spread(lambda value: False)

    def _state(self, value: ir.Value | None) -> Shown:
        is_unwatched = value not in self._analysed.variable and str(value and value.name) not in self._shown
        if value is not None and (is_unwatched or is_always_empty(value)):
            return Shown.VARIED if self._has_body_run(value.graph) else Shown.NEVER_COMPUTED
        return self._shown.get(str(value and value.name), Shown.NEVER_COMPUTED)

    def _has_body_run(self, graph: ir.Graph | None) -> bool:
        return graph not in self._analysed.owners or any(
            str(value.name) in self._shown for value in scopes.defined(graph)
        )

    def _tells(self, value: ir.Value) -> bool:
        """A value that follows from shapes alone is what it is, even if it is constant."""
        return self._state(value) >= (Shown.VARIED if value in self._analysed.from_data else Shown.CONSTANT)

    def _spread(self, is_wanted: Callable[[ir.Value], bool]) -> list[ir.Value]:
        """Makes visible what visible values show. Wanted values that are not visible become so, and are returned."""
        added = []
        for node in _backwards(self._analysed.model.graph):
            for value in node.outputs:
                if value not in self._visible and is_wanted(value):
                    added.append(value)
                    self._visible.add(value)
            seen = [value for value in node.outputs if value in self._visible and self._tells(value)]
            if not seen:
                continue
            bodies = [body for _, body in scopes.bodies(node)]
            for body in bodies:
                places = [value.index() for value in seen] if node.op_type == "If" else range(len(body.outputs))
                self._visible.update(body.outputs[place] for place in places if place is not None)
            is_coarse = not bodies and node.op_type not in _QUANTIZING and not any(map(is_float, seen))
            is_coarse = node.op_type in _COARSENING or (is_coarse and isinstance(seen[0].type, ir.TensorType))
            for value in filter(None, node.inputs):
                loses = node.op_type in SHAPE_READERS or (is_coarse and is_float(value))
                if not ((loses or self._passes_over(node, value)) and value in self._analysed.from_data):
                    self._visible.add(value)
        return added

    def _passes_over(self, node: ir.Node, value: ir.Value) -> bool:
        """Whether the node is a Where that has never chosen the value."""
        if node.op_type != "Where" or node.inputs[0] is value or node.inputs[0] is None:
            return False
        condition = str(node.inputs[0].name)
        chosen = [node.inputs[2 - truth] for truth in (False, True) if (condition, truth) in self._truths]
        return bool(chosen) and value not in chosen


def _backwards(graph: ir.Graph) -> Iterator[ir.Node]:
    """Each node before those that it reads from, and before those in its bodies."""
    for node in reversed(graph):
        yield node
        for _, body in scopes.bodies(node):
            yield from _backwards(body)
