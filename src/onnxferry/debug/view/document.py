"""A view as one HTML page that needs nothing else. The model's text is in it only as JSON."""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from html import escape
from string import Template
from typing import Any

from onnxferry import progress
from onnxferry.debug.trace.result import Trace
from onnxferry.debug.view import geometry
from onnxferry.debug.view.boxes import Box, DrawnBody, Scene, Wire
from onnxferry.debug.view.cards import clipped, label_of
from onnxferry.debug.view.details import attributes_of, op_manual, weight_facts, weight_of
from onnxferry.debug.view.dot import SPACING
from onnxferry.debug.view.picture import asset
from onnxferry.debug.view.privacy import PathRemover
from onnxferry.debug.view.recorded import Recorded
from onnxferry.debug.view.sheets import Layout, Sheet
from onnxferry.errors import counted
from onnxferry.graph import scopes
from onnxferry.graph.schemas import qualified
from onnxferry.ops.registry import Registry, is_custom
from onnxferry.runtime.control import can_step_through

_SCRIPTS = "model geometry steps drawing chart panel camera controls search stepper address"


def document(
    scene: Scene,
    layout: Layout,
    registry: Registry,
    trace: Trace | None,
    shareable: PathRemover,
    arguments: Sequence[str],
) -> str:
    whole = _Data(scene, layout, registry, trace, shareable).whole() | {"arguments": arguments or None}
    data = json.dumps(whole, separators=(",", ":"), default=str)
    script = "\n".join(['"use strict";', *(asset(f"{name}.js") for name in _SCRIPTS.split())])
    return Template(asset("page.html")).substitute(
        title=escape(clipped(scene.root.title, 200)),
        style=asset("graph.css") + asset("page.css"),
        # No name can then end the element that holds the data.
        data=data.replace("<", "\\u003c"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


class _Data:
    def __init__(
        self, scene: Scene, layout: Layout, registry: Registry, trace: Trace | None, shareable: PathRemover
    ) -> None:
        self._shareable = shareable
        self._scene, self._layout, self._registry = scene, layout, registry
        self._boxes = {box: index for index, box in enumerate(scene.root.walk())}
        self._wires = {wire: index for index, wire in enumerate(scene.wires)}
        self._recorded = trace and Recorded(trace, self._boxes, shareable)
        self._manuals: dict[str, Any] = {}

    def whole(self) -> dict[str, Any]:
        weights = {wire.value: tensor for wire in self._wires if (tensor := weight_of(wire.value)) is not None}
        facts = {}
        with progress.task("Reading the weights", sum(tensor.size for tensor in weights.values())) as advance:
            for value, tensor in weights.items():
                facts[value] = weight_facts(tensor)
                facts[value]["facts"] = self._pairs(facts[value]["facts"])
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
            "trace": self._recorded and self._recorded.whole(),
        }

    def _pairs(self, pairs: Iterable[Sequence[str]]) -> list[list[str]]:
        return [list(map(self._shareable, pair)) for pair in pairs]

    def _box(self, box: Box) -> dict[str, Any]:
        card, node = self._layout.cards[box], box.node
        described: dict[str, Any] = {
            "kind": box.kind,
            "style": card.style,
            "name": box.title,
            "title": card.title if card.title != box.title else None,
            "subtitle": box.subtitle,
            "module": box.module,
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
                {
                    key: self._shareable(getattr(finding, key))
                    for key in ("severity", "code", "target", "message", "fix")
                }
                for finding in box.findings
            ],
            "sheet": self._sheet(self._layout.sheets[box]) if box in self._layout.sheets else None,
            "doc": self._shareable((node and node.doc_string) or (box.graph is not None and box.graph.doc_string)),
            "bodies": [self._body(body) for body in box.bodies],
            "facts": self._pairs(_counts(box) if box.parent else _model_facts(self._scene)),
            "loop": box.is_loop or None,
            "opaque": bool(node is not None and box.bodies and not can_step_through(node)) or None,
            **(self._recorded.of_box(box) if self._recorded else {}),
        }
        if node is not None:
            name = qualified(node.domain, node.op_type)
            described |= {
                "op": name,
                "attributes": self._pairs(attributes_of(node)),
                "metadata": self._pairs(node.metadata_props.items()),
            }
            if name not in self._manuals and is_custom(self._scene.model, node):
                op = self._registry.find(self._scene.model, node)
                self._manuals[name] = op and op_manual(op, self._shareable)
        return _without_blanks(described)

    def _body(self, body: DrawnBody) -> dict[str, Any]:
        return {
            "place": str(body.place),
            "captures": [self._wires[wire] for wire in body.captures],
            "carries": [[wire and self._wires[wire] for wire in stages] for stages in body.carries],
        }

    def _wire(self, wire: Wire, weight: dict[str, Any] | None) -> dict[str, Any]:
        return _without_blanks(
            {
                "name": wire.value.name,
                "path": str(wire.place) if str(wire.place) != wire.value.name else None,
                "type": wire.type,
                "label": label_of(wire),
                "doc": self._shareable(wire.value.doc_string),
                "origin": None if wire.sources else _origin(wire),
                "weight": weight,
                "argument": wire.argument and self._wires[wire.argument],
                **(self._recorded.of_wire(wire) if self._recorded else {}),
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


def _origin(wire: Wire) -> str:
    """Of a value that has no box."""
    node = wire.value.producer()
    return "an initializer" if node is None else f"the Constant {node.name or 'node'}"


def _counts(box: Box) -> list[tuple[str, str]]:
    if not (ops := box.ops() if box.children else None):
        return []
    return [("nodes", f"{ops.total():,}"), ("commonest", ", ".join(f"{op} {n:,}" for op, n in ops.most_common(5)))]


def _model_facts(scene: Scene) -> list[tuple[str, str]]:
    model = scene.model
    weights = [
        tensor for value in scopes.values(model) if value.is_initializer() and (tensor := value.const_value) is not None
    ]
    functions = f"{len(model.functions):,}, whose nodes count in each call" if model.functions else ""
    facts = dict(_counts(scene.root)) | {
        "functions": functions,
        "initializers": f"{len(weights):,}, with {counted(sum(tensor.size for tensor in weights), 'element')}",
        "opsets": ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in model.opset_imports.items()),
        "IR version": str(model.ir_version),
        "producer": " ".join(str(part) for part in (model.producer_name, model.producer_version) if part),
        "about": model.doc_string,
    }
    return [(key, text) for key, text in (*facts.items(), *model.metadata_props.items()) if text]


def _without_blanks(described: dict[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in described.items() if item or item == 0}
