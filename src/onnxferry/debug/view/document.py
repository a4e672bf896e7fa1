"""A view as one HTML page that needs nothing else. The model's text is in it only as JSON."""

import base64
import hashlib
import json
import math
from collections import Counter
from html import escape
from string import Template
from typing import Any

from onnxferry import progress
from onnxferry.debug.series import Range, Series, number
from onnxferry.debug.trace.result import Trace
from onnxferry.debug.view import geometry
from onnxferry.debug.view.boxes import Box, Scene, Wire
from onnxferry.debug.view.cards import clipped, label_of
from onnxferry.debug.view.details import attributes_of, op_manual, weight_facts, weight_of
from onnxferry.debug.view.dot import SPACING
from onnxferry.debug.view.picture import asset
from onnxferry.debug.view.sheets import Layout, Sheet
from onnxferry.errors import counted
from onnxferry.graph import scopes
from onnxferry.graph.origins import Origin
from onnxferry.graph.schemas import qualified
from onnxferry.ops.registry import Registry, is_custom

_SCRIPTS = ("model.js", "geometry.js", "steps.js", "drawing.js", "panel.js", "camera.js", "controls.js")


def document(scene: Scene, layout: Layout, registry: Registry, trace: Trace | None) -> str:
    data = json.dumps(_Data(scene, layout, registry, trace).whole(), separators=(",", ":"), default=str)
    script = "\n".join(['"use strict";', *map(asset, _SCRIPTS)])
    return Template(asset("page.html")).substitute(
        title=escape(clipped(scene.root.title, 200)),
        style=asset("graph.css") + asset("page.css"),
        # No name can then end the element that holds the data.
        data=data.replace("<", "\\u003c"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


class _Data:
    def __init__(self, scene: Scene, layout: Layout, registry: Registry, trace: Trace | None) -> None:
        self._scene, self._layout, self._registry, self._trace = scene, layout, registry, trace
        self._boxes = {box: index for index, box in enumerate(scene.root.walk())}
        self._wires = {wire: index for index, wire in enumerate(scene.wires)}
        self._recorded = trace.by_place() if trace else {}
        self._tracks = {place: index for index, place in enumerate(self._recorded)}
        self._manuals: dict[str, Any] = {}

    def whole(self) -> dict[str, Any]:
        weights = {wire.value: tensor for wire in self._wires if (tensor := weight_of(wire.value)) is not None}
        facts = {}
        with progress.task("Reading the weights", sum(tensor.size for tensor in weights.values())) as advance:
            for value, tensor in weights.items():
                facts[value] = weight_facts(tensor)
                advance(tensor.size)
        sizes = {
            "spacing": SPACING,
            "margin": geometry.MARGIN,
            "heading": geometry.HEADING,
            "drop": geometry.LABEL_DROP,
        }
        return {
            "sizes": sizes,
            "boxes": [self._box(box) for box in self._boxes],
            "wires": [self._wire(wire, facts.get(wire.value)) for wire in self._wires],
            "manuals": self._manuals,
            "facts": _model_facts(self._scene),
            "trace": None if self._trace is None else self._run(self._trace),
        }

    def _box(self, box: Box) -> dict[str, Any]:
        card, node = self._layout.cards[box], box.node
        described: dict[str, Any] = {
            "kind": box.kind,
            "style": card.style,
            "name": box.title,
            "title": card.title if card.title != box.title else None,
            "subtitle": box.subtitle,
            "lines": card.lines,
            "size": [card.width, card.height, card.heading_width],
            "parent": None if box.parent is None else self._boxes[box.parent],
            "open": box.is_open or None,
            "path": box.place and box.place.path,
            "calls": box.place and box.place.calls,
            "aliases": [place.path for place in box.aliases],
            "reads": [[name, self._wires[wire]] for name, wire in box.reads],
            "writes": [[name, self._wires[wire]] for name, wire in box.writes],
            "findings": [
                {key: getattr(finding, key) for key in ("severity", "code", "target", "message", "fix")}
                for finding in box.findings
            ],
            "sheet": self._sheet(self._layout.sheets[box]) if box in self._layout.sheets else None,
            "doc": (node and node.doc_string) or (box.graph.doc_string if box.graph is not None else None),
            "track": self._body_track(box),
        }
        if node is not None:
            name = qualified(node.domain, node.op_type)
            described |= {"op": name, "attributes": attributes_of(node), "metadata": list(node.metadata_props.items())}
            if name not in self._manuals and is_custom(self._scene.model, node):
                op = self._registry.find(self._scene.model, node)
                self._manuals[name] = op and op_manual(op)
        return _without_blanks(described)

    def _body_track(self, box: Box) -> int | None:
        if box.graph is None or box.place is None or box.kind not in ("branch", "control"):
            return None
        return self._tracks.get(box.place if box.kind == "branch" else box.aliases[len(box.writes)])

    def _wire(self, wire: Wire, weight: dict[str, Any] | None) -> dict[str, Any]:
        passed = wire
        while passed.argument is not None:
            passed = passed.argument
        return _without_blanks(
            {
                "name": wire.value.name,
                "path": wire.place.path if wire.place.path != wire.value.name else None,
                "type": wire.type,
                "label": label_of(wire),
                "doc": wire.value.doc_string,
                "sources": [self._boxes[box] for box in wire.sources],
                "targets": [self._boxes[box] for box, _ in wire.targets],
                "weight": weight,
                "track": self._tracks.get(passed.place),
            }
        )

    def _sheet(self, sheet: Sheet) -> dict[str, Any]:
        """`page/model.js` names the columns."""
        return {
            "rows": sheet.row_count,
            "spots": [[None if spot.box is None else self._boxes[spot.box], spot.row, spot.x] for spot in sheet.spots],
            "edges": [
                [self._wires[e.wire], e.line, e.spots, e.offsets, e.ports, +e.arrives, +e.upward, +e.labelled]
                for e in sheet.edges
            ],
        }

    def _run(self, trace: Trace) -> dict[str, Any]:
        by_place = {box.place: index for box, index in self._boxes.items()}
        stop = trace.stop
        described = None
        if stop is not None:
            at = Origin(stop.path, stop.calls)
            holders = (index for box, index in self._boxes.items() if at in box.aliases)
            described = {
                "message": stop.message,
                "box": by_place.get(at) or next(holders, 0),
                "at": [
                    [by_place.get(loop), index] for loop, index in zip(trace.last_loops, stop.iteration, strict=False)
                ],
            }
        tracks = [_track(series, [by_place.get(loop) for loop in loops]) for series, loops in self._recorded.values()]
        return {"tracks": tracks, "stop": described, "agreement": trace.agreement}


def _track(series: Series, loops: list[int | None]) -> dict[str, Any]:
    samples = series.samples
    forms = {form: index for index, form in enumerate(dict.fromkeys(sample.form for sample in samples))}
    rows = [
        [each.ordinal, each.iteration, forms[each.form], str(each.range), number(each.mean), *_ends(each.span)]
        for each in samples
    ]
    return {"loops": loops, "count": series.count, "forms": list(forms), "samples": rows, "range": str(series.range)}


def _ends(span: Range) -> list[float | None]:
    rounded = (float(f"{end:.6g}") for end in (span.low, span.high))
    return [*(end if math.isfinite(end) else None for end in rounded), span.nonfinite]


def _model_facts(scene: Scene) -> list[tuple[str, str]]:
    model = scene.model
    weights = [
        tensor for value in scopes.values(model) if value.is_initializer() and (tensor := value.const_value) is not None
    ]
    ops = Counter(node.op_type for node in scopes.nodes(model))
    facts = {
        "nodes": f"{ops.total():,}",
        "commonest": ", ".join(f"{op} {count:,}" for op, count in ops.most_common(5)),
        "initializers": f"{len(weights):,}, with {counted(sum(tensor.size for tensor in weights), 'element')}",
        "opsets": ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in model.opset_imports.items()),
        "IR version": str(model.ir_version),
        "producer": " ".join(str(part) for part in (model.producer_name, model.producer_version) if part),
        "about": model.doc_string,
    }
    return [(key, text) for key, text in (*facts.items(), *model.metadata_props.items()) if text]


def _without_blanks(described: dict[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in described.items() if item or item == 0}
