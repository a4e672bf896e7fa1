"""Turns a model, valid or not, into boxes and wires."""

import contextlib
import re
from collections.abc import Sequence

import onnx_ir as ir

from onnxferry.analysis.symbolic import UNNAMED, Expr
from onnxferry.analysis.types import describe_type, dims
from onnxferry.analysis.walk import analyse
from onnxferry.checks.findings import Finding
from onnxferry.debug.flat import Flat, bodies_as_shown
from onnxferry.debug.view.boxes import Box, BoxKind, DrawnBody, Line, Scene, Wire
from onnxferry.debug.view.details import parameter_names, weight_of, weight_rows
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.control_flow import body_layout, carried_by
from onnxferry.graph.copying import copy_model
from onnxferry.graph.editing import sort_nodes
from onnxferry.graph.exported_names import LBANN_KIND
from onnxferry.graph.origins import Origin
from onnxferry.graph.paths import Paths
from onnxferry.ops.registry import Registry, is_custom
from onnxferry.runtime.control import can_step_through, is_control_flow

#: Past this many nodes drawn inside functions, a function that is drawn already is not drawn again.
MOST_CALLED_NODES = 50_000
DEEPEST_CALL = 32
#: If more weights of one graph than this go into bodies or functions, their readers list them, and no edge is drawn.
MOST_WEIGHT_EDGES = 6
_LBANN_PARAMETER = re.compile(r".+_p[0-9]+", re.DOTALL)
_CallPath = tuple[str, ...]


def build_scene(model: ir.Model, registry: Registry, title: str, findings: Sequence[Finding]) -> Scene:
    """Takes the model over."""
    paths = Paths(model)
    as_given = copy_model(model) if model.functions else None
    with contextlib.suppress(OnnxferryError):
        sort_nodes(model)
    # Text that is not UTF-8 can be read and drawn, but not handed to onnx again.
    with contextlib.suppress(OnnxferryError):
        analyse(model, registry, trust_declarations=True)
    builder = _SceneBuilder(model, registry, paths, {finding.path for finding in findings})
    scene = builder.build(title)
    typed: dict[Origin, ir.Value] = {}
    if as_given is not None and builder.drew_all_calls:
        # The types in a function are those of each call.
        with contextlib.suppress(OnnxferryError):
            flat = Flat(as_given)
            analyse(flat.model, registry, trust_declarations=True)
            typed = flat.values
    numbers: dict[str, int] = {}
    repeated = (box for loop in scene.root.walk() if loop.is_loop for child in loop.children for box in child.walk())
    in_loops = {wire for box in repeated for _, wire in box.writes}
    for wire in scene.wires:
        passed = wire
        while passed.argument is not None:
            passed = passed.argument
        value = typed.get(passed.place, passed.value)
        # In a loop, an unnamed size may be another in each iteration.
        # Nor can the symbols of two analyses be compared.
        is_numbered = wire not in in_loops and (passed.place in typed or not typed)
        wire.type = _type_text(value, numbers) if is_numbered else describe_type(value)
    _mark(scene.root, findings)
    return scene


def _type_text(value: ir.Value, numbers: dict[str, int]) -> str:
    """Sizes that the model does not name are `?1`, `?2` and so on. A bare `?` has no symbol at all."""
    text, sizes = describe_type(value), dims(value) or ()
    if all(not isinstance(size, Expr) or size.is_named for size in sizes):
        return text
    texts = []
    for size in sizes:
        texts.append(UNNAMED if size is None else str(size))
        unnamed = [name for name in size.symbols if name.startswith(UNNAMED)] if isinstance(size, Expr) else []
        if unnamed:
            names = "|".join(map(re.escape, sorted(unnamed, key=len, reverse=True)))
            texts[-1] = re.sub(names, lambda name: f"?{numbers.setdefault(name[0], len(numbers) + 1)}", texts[-1])
    return f"{text.partition('[')[0]}[{', '.join(texts)}]"


def _mark(root: Box, findings: Sequence[Finding]) -> None:
    if not findings:
        return
    boxes: dict[str, list[Box]] = {}
    own = {box.place.path for box in root.walk() if box.place}
    for box in root.walk():
        aliases = [place.path for place in box.aliases if place.path not in own]
        for path in dict.fromkeys([*([box.place.path] if box.place else []), *aliases]):
            boxes.setdefault(path, []).append(box)
    for finding in findings:
        for box in boxes.get(finding.path, [root]):
            box.findings.append(finding)


class _SceneBuilder:
    def __init__(self, model: ir.Model, registry: Registry, paths: Paths, marked: set[str]) -> None:
        self._model, self._registry, self._paths, self._marked = model, registry, paths, marked
        self._wires: dict[tuple[ir.Value, _CallPath], Wire] = {}
        self._returns: list[tuple[Box, Box, Wire]] = []
        self._in_rows: set[ir.Value] = set()
        outputs = (value for graph in scopes.graphs(model) for value in graph.outputs)
        self._returned_as_is = {value.name for value in outputs if value.producer() is None}
        self._around: list[ir.Graph] = []
        self._drawn: set[ir.Function] = set()
        self._called_nodes, self.drew_all_calls = 0, True

    def build(self, title: str) -> Scene:
        root = Box("model", title, place=Origin(""), is_open=True)
        self._fill(root, self._model.graph, ())
        for function in self._model.functions.values():
            if function not in self._drawn:
                box = root.add(Box("function", function.name, "never called", place=Origin(self._paths.of(function))))
                self._fill(box, function.graph, ("",))
        for wire in self._wires.values():
            if wire.targets and not wire.sources:
                home = wire.targets[0][0].parent or root
                wire.sources.append(home.add(self._pill("undefined", wire, "nothing computes it")))
        return Scene(self._model, root, list(self._wires.values()), self._returns)

    def _wire(self, value: ir.Value, calls: _CallPath) -> Wire:
        if (value, calls) not in self._wires:
            self._wires[value, calls] = Wire(value, Origin(self._paths.of(value), calls))
        return self._wires[value, calls]

    def _pill(self, kind: BoxKind, wire: Wire, role: str) -> Box:
        return Box(kind, str(wire.value.name), role, place=wire.place, writes=[("", wire)])

    def _fill(self, box: Box, graph: ir.Graph, calls: _CallPath) -> tuple[list[Box], list[Box]]:
        """Draws a graph into a box, and returns the boxes of its inputs and of its outputs."""
        box.graph = graph
        self._around.append(graph)
        inner = graph is not self._model.graph
        weights = [value for value in scopes.defined(graph) if self._fits_in_rows(value, graph)]
        crossing = {value for value in weights if self._crosses_a_border(value, graph)}
        self._in_rows.update(set(weights) - crossing if len(crossing) <= MOST_WEIGHT_EDGES else weights)
        uncounted = {value for value in weights if value in self._in_rows and value.producer() is not None}
        inputs = []
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()]):
            if value not in self._in_rows:
                wire, is_input = self._wire(value, calls), value.is_graph_input()
                pill = box.add(
                    self._pill("input", wire, "input") if is_input else self._pill("weight", wire, "initializer")
                )
                wire.sources.append(pill)
                if is_input:
                    pill.side = "top" if inner else None
                    inputs.append(pill)
                if value.is_initializer():
                    pill.rows = weight_rows([("", value)])
        for node in graph:
            if not (node.outputs and node.outputs[0] in self._in_rows):
                self._add_node(box, node, calls)
                first_read = uncounted.intersection(scopes.reads(node)) if uncounted else set()
                box.children[-1].constants = len(first_read)
                uncounted -= first_read
        outputs = []
        for returned in graph.outputs:
            wire = self._wire(self._meant(returned), calls)
            pill = box.add(Box("output", str(returned.name), "output", reads=[("", wire)]))
            pill.side = "bottom" if inner else None
            self._connect(wire, pill, graph)
            outputs.append(pill)
        self._around.pop()
        return inputs, outputs

    def _meant(self, returned: ir.Value) -> ir.Value:
        """A body that returns an outer value as it is has a stand-in of the same name."""
        if not scopes.is_undefined(returned):
            return returned
        outer = (value for graph in reversed(self._around) for value in scopes.defined(graph))
        return next((value for value in outer if value.name == returned.name), returned)

    def _fits_in_rows(self, value: ir.Value, graph: ir.Graph) -> bool:
        """Whether it is a weight that its readers can list, so that it needs no box."""
        producer = value.producer()
        if producer is not None and (producer.op_type != "Constant" or self._paths.of(producer) in self._marked):
            return False
        users = [usage.node for usage in value.uses()]
        if (
            not users
            or value.is_graph_output()
            or value.name in self._returned_as_is
            or (value.is_graph_input() and graph is not self._model.graph)
        ):
            return False
        left_out = _LBANN_PARAMETER.fullmatch(str(value.name)) and all(LBANN_KIND in u.metadata_props for u in users)
        return bool(weight_of(value) is not None or left_out)

    def _crosses_a_border(self, value: ir.Value, graph: ir.Graph) -> bool:
        return any(
            user.graph is not graph or user.op_identifier() in self._model.functions or any(scopes.bodies(user))
            for user, _ in value.uses()
        )

    def _connect(self, wire: Wire, target: Box, graph: ir.Graph | None, line: Line = "plain") -> None:
        captured = wire.value.graph is not None and wire.value.graph is not graph
        wire.targets.append((target, "captured" if captured and line == "plain" else line))

    def _add_node(self, parent: Box, node: ir.Node, calls: _CallPath) -> None:
        kind: BoxKind = "custom" if is_custom(self._model, node) else "node"
        box = parent.add(Box(kind, node.op_type, self._paths.short_name(node), node=node))
        box.place = Origin(self._paths.of(node), calls)
        input_names, output_names = parameter_names(self._model, self._registry, node)
        box.reads = [(name, self._wire(v, calls)) for name, v in zip(input_names, node.inputs, strict=True) if v]
        box.writes = [
            (name, self._wire(v, calls)) for name, v in zip(output_names, node.outputs, strict=True) if v.name
        ]
        box.aliases = [wire.place for _, wire in box.writes]
        takers, givers = self._add_insides(box, node, calls)
        for place, value in enumerate(node.inputs):
            if value in self._in_rows and value is not None:
                producer = value.producer()
                box.aliases += [
                    Origin(self._paths.of(thing), calls) for thing in (value, producer) if thing is not None
                ]
            elif value is not None:
                for target in takers.get(place, [box]):
                    line: Line = "condition" if target.kind == "branch" else "plain"
                    self._connect(self._wire(value, calls), target, node.graph, line)
        named = zip(input_names, node.inputs, strict=True)
        box.rows += weight_rows([(name, value) for name, value in named if value and value in self._in_rows])
        if node.outputs and weight_of(node.outputs[0]) is not None:
            box.kind, box.rows = "weight", weight_rows([("", node.outputs[0])])
        for place, value in enumerate(node.outputs):
            if value.name:
                self._wire(value, calls).sources += givers.get(place, [box])

    def _add_insides(
        self, box: Box, node: ir.Node, calls: _CallPath
    ) -> tuple[dict[int, list[Box]], dict[int, list[Box]]]:
        """Returns the boxes within that take each of the node's inputs, and those that give each of its outputs."""
        bodies = bodies_as_shown(node)
        if (function := self._model.functions.get(node.op_identifier())) is not None:
            return self._add_call(box, node, function, calls)
        if not bodies:
            return {}, {}
        box.kind = "control"
        carries = [[self._wire(v, calls) if v else None for v in carried] for carried in carried_by(node)]
        for _, body in bodies:
            captures = [self._wire(value, calls) for value in scopes.captured(body) if value.graph is not body]
            box.bodies.append(DrawnBody(Origin(self._paths.of(body), calls), captures, carries))
        if len(bodies) == 1 and is_control_flow(node) and node.op_type != "If":
            return self._add_loop(box, node, bodies[0][1], calls)
        givers: dict[int, list[Box]] = {}
        for label, body in bodies:
            branch = box.add(Box("branch", label, place=Origin(self._paths.of(body), calls)))
            for place, pill in enumerate(self._fill(branch, body, calls)[1]):
                givers.setdefault(place, []).append(pill)
        return ({0: list(box.children)}, givers) if is_control_flow(node) else ({}, {})

    def _add_loop(
        self, box: Box, node: ir.Node, body: ir.Graph, calls: _CallPath
    ) -> tuple[dict[int, list[Box]], dict[int, list[Box]]]:
        box.aliases.append(Origin(self._paths.of(body), calls))
        box.is_loop = can_step_through(node)
        inputs, outputs = self._fill(box, body, calls)
        is_loop, is_map = node.op_type == "Loop", node.op_type == "SequenceMap"
        for pill in inputs:
            pill.subtitle = "each item" if is_map else "each slice"
        for pill in outputs:
            pill.subtitle = "collected" if is_map else "stacked"
        if is_loop:
            for pill, role in [
                *zip(inputs, ("iteration", "condition"), strict=False),
                *((p, "go on?") for p in outputs[:1]),
            ]:
                pill.subtitle = role
        first_input, first_result, _ = body_layout(node)
        pairs = zip(carried_by(node), inputs[first_input:], outputs[first_result:], strict=False)
        for _, received, returned in pairs:
            received.kind = returned.kind = "carried"
            received.subtitle, returned.subtitle = "carried in", "carried on"
            self._returns.append((received, returned, returned.reads[0][1]))
        skipped = max(len(node.inputs) - len(inputs), 0) if node.op_type == "Scan" else 0
        return _by_place(inputs, skipped), _by_place(outputs[first_result:])

    def _add_call(
        self, box: Box, node: ir.Node, function: ir.Function, calls: _CallPath
    ) -> tuple[dict[int, list[Box]], dict[int, list[Box]]]:
        box.kind = "function"
        too_many = function in self._drawn and self._called_nodes > MOST_CALLED_NODES
        if too_many or len(calls) >= DEEPEST_CALL or function.graph in self._around:
            box.rows.append("not unfolded here")
            self.drew_all_calls = False
            return {}, {}
        self._drawn.add(function)
        self._called_nodes += sum(1 for _ in scopes.nodes(function)) + len(function.inputs) + 1
        inside = (*calls, self._paths.of(node))
        box.aliases.append(Origin(self._paths.of(function), inside))
        inputs, outputs = self._fill(box, function.graph, inside)
        for parameter, given in zip(function.inputs, node.inputs, strict=False):
            self._wire(parameter, inside).argument = None if given is None else self._wire(given, calls)
        return _by_place(inputs), _by_place(outputs)


def _by_place(boxes: list[Box], first: int = 0) -> dict[int, list[Box]]:
    return {place: [box] for place, box in enumerate(boxes, first)}
