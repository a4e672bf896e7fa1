"""The object that `trace` returns."""

from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnxferry.data import Data
from onnxferry.debug.flat import Flat, Iteration, bodies_as_shown
from onnxferry.debug.series import Series, number
from onnxferry.debug.trace.profile import Deviation
from onnxferry.debug.trace.recorder import TraceSettings
from onnxferry.debug.watcher import Stop
from onnxferry.errors import counted
from onnxferry.graph import scopes
from onnxferry.graph.origins import Origin


@dataclass(frozen=True)
class Trace:
    """What a model did.

    Attributes:
        outputs: The model's outputs by name. Empty if the trace stopped.
        values: The chosen values by path, each by iteration. Outside all loops, that is the empty tuple.
        stop: Why the trace ended early. None if it did not.
        agreement: How closely the run matched the other, in words, if it was compared and did match.
        nonfinite: Where the first NaN or infinity was computed, and after an infinity the first NaN. Empty if nowhere.
        profile: With `profile`, the nodes by the error that each adds itself, the worst first.
        errors: With `profile`, the total error of each value that has a counterpart.
    """

    outputs: dict[str, Data] = field(repr=False)
    values: dict[str, dict[Iteration, Data]] = field(repr=False)
    stop: Stop | None
    agreement: str
    nonfinite: tuple[Stop, ...]
    profile: tuple[Deviation, ...] = field(repr=False)
    errors: dict[Origin, float] = field(repr=False)
    _flat: Flat = field(repr=False)
    _series: dict[ir.Value | ir.Graph, Series] = field(repr=False)
    _chosen: dict[str, ir.Value] = field(repr=False)
    #: The files that the models came from.
    sources: list[Path] = field(repr=False)
    #: The loops that were running when it stopped.
    last_loops: list[Origin] = field(repr=False)
    settings: TraceSettings = field(repr=False)
    #: If only some iterations were recorded, the highest index that each loop's body reached.
    reach: dict[Origin, int] = field(repr=False)

    def rows(self, value: str | None = None) -> list[tuple[str, ...]]:
        """A table of each value's shape, range and mean, and of how often each body ran. The first row is its head.

        With one of the keys of `values`, the same for each iteration of that value.
        """
        if value is not None:
            return self._iteration_rows(self._chosen[value])
        rows: list[tuple[str, ...]] = [("value", "times", "type and shape", "range", "mean", "error")]
        self._add_rows(self._flat.model.graph, "", rows)
        return rows if self.errors else [row[:-1] for row in rows]

    def profile_rows(self) -> list[tuple[str, ...]]:
        """A table of the nodes that add any error. The first row is its head."""
        rows: list[tuple[str, ...]] = [("adds", "total", "op", "node", "")]
        for each in self.profile:
            place = Origin(each.path, each.calls)
            when = self._flat.describe(self._flat.nodes[place].graph, each.iteration)
            notes = [
                f"at {when}" if when else "",
                f"with {counted(len(each.nodes) - 1, 'other node')}" if each.nodes[1:] else "",
                f"against {each.counterpart}" if each.counterpart not in ("", str(place)) else "",
            ]
            if each.added:
                note = "; ".join(filter(None, notes))
                rows.append((f"{each.added:.2g}", f"{each.total:.2g}", each.op_type, str(place), note))
        return rows

    def arrays(self) -> dict[str, Data]:
        """The outputs, and each chosen value as `path@2,5`, or outside all loops as `path`."""
        return self.outputs | {
            f"{path}@{','.join(map(str, iteration))}" if iteration else path: data
            for path, by_iteration in self.values.items()
            for iteration, data in by_iteration.items()
        }

    def _iteration_rows(self, value: ir.Value) -> list[tuple[str, ...]]:
        samples = self._series[value].samples if value in self._series else []
        rows: list[tuple[str, ...]] = [("iteration", "type and shape", "range", "mean")]
        for before, sample in zip([None, *samples], samples, strict=False):
            if before is not None and (skipped := sample.ordinal - before.ordinal - 1):
                rows.append((f"({skipped:,} more)", "", "", ""))
            when = self._flat.describe(value.graph, sample.iteration) or "once"
            rows.append((when, sample.form, str(sample.range), number(sample.mean)))
        return rows

    def by_place(self) -> dict[Origin, tuple[Series, list[Origin]]]:
        """The series of each value and body that ran, with the loops around it."""
        flat = self._flat
        return {
            place: (series, [flat.place(loop) for loop in flat.loops(graph)])
            for thing, series in self._series.items()
            for graph in [thing if isinstance(thing, ir.Graph) else thing.graph]
            for place in flat.places(thing)
        }

    def is_of(self, model: ir.Model) -> bool:
        """Whether the model has the values of the one that was traced."""
        ours, theirs = ({value.name for value in scopes.values(each)} for each in (self._flat.given, model))
        return ours == theirs

    def _add_rows(self, graph: ir.Graph, indent: str, rows: list[tuple[str, ...]]) -> None:
        home = self._flat.place(graph) if indent else Origin("")

        def add(values: list[ir.Value]) -> None:
            for value in values:
                if (series := self._series.get(value)) is not None:
                    place = self._flat.place(value)
                    name = place.path.removeprefix(f"{home.path}/") if indent and place.calls == home.calls else place
                    error = f"{self.errors[place]:.2g}" if place in self.errors else ""
                    figures = str(series.range), number(series.mean), error
                    rows.append((f"{indent}{name}", f"{series.count:,}", series.form, *figures))

        add([value for value in scopes.defined(graph) if value.producer() is None])
        for node in graph:
            for _, body in bodies_as_shown(node):
                if self._flat.opaque_around(body) is not None:
                    rows.append((f"{indent}{self._flat.place(body)}/", "?", "not stepped through", "", "", ""))
                    continue
                count = self._series[body].count if body in self._series else 0
                note = "" if node.op_type != "If" else "taken" if count else "not taken"
                rows.append((f"{indent}{self._flat.place(body)}/", f"{count:,}", note, "", "", ""))
                if count:
                    self._add_rows(body, f"{indent}  ", rows)
            add(list(node.outputs))
