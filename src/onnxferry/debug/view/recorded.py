"""What the page needs of a trace. `page/steps.js` reads it."""

import math
from collections.abc import Mapping
from typing import Any

from onnxferry.debug.series import IterationSample, Range, Series, number
from onnxferry.debug.trace.profile import Deviation
from onnxferry.debug.trace.result import Trace
from onnxferry.debug.view.boxes import Box, Wire
from onnxferry.debug.view.privacy import PathRemover
from onnxferry.debug.watcher import Stop
from onnxferry.graph.origins import Origin

# The colours span this many powers of ten below the largest error. Rounding alone gets none.
_DECADES, _LEAST_SCALE = 3, 1e-3


class Recorded:
    def __init__(self, trace: Trace, boxes: Mapping[Box, int], shareable: PathRemover) -> None:
        self._trace, self._shareable, self._series = trace, shareable, trace.by_place()
        self._boxes = {place: index for box, index in reversed([*boxes.items()]) for place in box.aliases}
        self._boxes |= {box.place: index for box, index in boxes.items() if box.place}
        self._tracks: dict[Origin, int] = {}

    def of_wire(self, wire: Wire) -> dict[str, Any]:
        while wire.argument is not None:
            wire = wire.argument
        error = self._trace.errors.get(wire.place)
        return {"track": self._track(wire.place), "error": None if error is None else _figure(error)}

    def of_box(self, box: Box) -> dict[str, Any]:
        body = box.place if box.kind == "branch" else box.bodies[0].place if box.is_loop else None
        return {} if body is None else {"track": self._track(body), "reach": self._trace.reach.get(body)}

    def whole(self) -> dict[str, Any]:
        """After all boxes and wires, since it has only the tracks that those use."""
        trace, stop = self._trace, self._trace.stop
        marks = [] if stop is None else [self._mark(stop, trace.last_loops) | {"stops": stop.reason}]
        marks += [
            self._mark(each, self._series[Origin(each.path, each.calls)][1])
            for each in trace.nonfinite
            if stop is None or (stop.reason, stop.path, stop.calls) != (each.reason, each.path, each.calls)
        ]
        scale = max([_LEAST_SCALE, *(each.added for each in trace.profile if math.isfinite(each.added))])
        return {
            "tracks": [self._samples(*self._series[place]) for place in self._tracks],
            "marks": marks,
            "agreement": self._shareable(trace.agreement),
            "asked": [[indices.start, indices.stop] for indices in trace.settings.iteration],
            "arguments": trace.settings.arguments,
            "profile": [self._deviation(each, scale) for each in trace.profile],
            "scale": [_figure(scale / 10**_DECADES), _figure(scale)],
        }

    def _track(self, place: Origin) -> int | None:
        return self._tracks.setdefault(place, len(self._tracks)) if place in self._series else None

    def _samples(self, series: Series, loops: list[Origin]) -> dict[str, Any]:
        samples = series.samples
        forms = {form: index for index, form in enumerate(dict.fromkeys(sample.form for sample in samples))}
        return {
            "loop": self._boxes.get(loops[-1]) if loops else 0,
            "count": series.count,
            "forms": list(forms),
            "samples": [_row(sample, forms[sample.form]) for sample in samples],
            "range": str(series.range),
        }

    def _mark(self, stop: Stop, loops: list[Origin]) -> dict[str, Any]:
        return {
            "message": self._shareable(stop.message),
            "box": self._boxes.get(Origin(stop.path, stop.calls), 0),
            "loop": self._boxes.get(loops[-1]) if loops and len(loops) == len(stop.iteration) else None,
            "at": stop.iteration,
        }

    def _deviation(self, node: Deviation, scale: float) -> dict[str, Any]:
        heat = min(1 + math.log10(node.added / scale) / _DECADES, 1) if node.added else 0
        return {
            "box": self._boxes.get(Origin(node.path, node.calls)),
            "boxes": [self._boxes[place] for place in node.nodes if place in self._boxes],
            "added": _figure(node.added),
            "total": _figure(node.total),
            "heat": round(max(heat, 0), 2),
            "at": node.iteration,
            "counterpart": node.counterpart,
        }


def _figure(error: float) -> str:
    return f"{error:.2g}"


def _row(sample: IterationSample, form: int) -> list[Any]:
    """`page/model.js` names the columns."""
    ends = [_ends(each) for each in (sample.range, sample.span)[: 1 + (sample.span != sample.range)]]
    return [sample.ordinal, sample.iteration, form, str(sample.range), number(sample.mean), *ends]


def _ends(span: Range) -> list[float | None]:
    rounded = (float(f"{end:.6g}") for end in (span.low, span.high))
    return [*(end if math.isfinite(end) else None for end in rounded), span.nonfinite]
