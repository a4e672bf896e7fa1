"""Makes a valid model of a part of another."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.walk import analyse
from onnxferry.data import Data
from onnxferry.debug.extract.cut import Cut
from onnxferry.debug.flat import Flat
from onnxferry.errors import OnnxferryError, UnsupportedError, listed
from onnxferry.graph import scopes
from onnxferry.graph.constants import stored_tensor
from onnxferry.graph.cutting import forget_untyped_shapes, submodel
from onnxferry.graph.origins import forget_origins
from onnxferry.io.saving import note_sources, sources_of
from onnxferry.ops.lowering import lower_ops
from onnxferry.ops.registry import Registry
from onnxferry.proof.inputs import feeds_for
from onnxferry.runtime.pieces import known_sizes, type_of

logger = logging.getLogger(__name__)

#: What values of the flat model hold in one run.
Seen = Mapping[ir.Value, Data]


@dataclass(frozen=True)
class Part:
    """What `extract` gives. It unpacks as `model, inputs`.

    Attributes:
        model: The part, as a model of its own.
        inputs: What it read in the chosen iteration, by name. None unless that was asked for.
        written: The files that `out` asked for. That of the inputs comes last.
        faults: How its nodes break the standard, as they do in the whole model. onnx's full check may refuse it then.
    """

    model: ir.Model
    inputs: dict[str, Data] | None
    written: tuple[Path, ...] = ()
    faults: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.inputs))


def make_part(
    flat: Flat,
    cut: Cut,
    registry: Registry,
    replayed: Seen | None,
    sample: Callable[[], Seen],
    run: Callable[[ir.Model, Mapping[str, Data]], Mapping[str, Data]],
) -> Part:
    """ONNX wants the rank of each input and output. Where inference cannot tell it, `sample` and `run` show it."""
    found = analyse(flat.model, registry, trust_declarations=True).problems
    faults = [f"{flat.place(node)}: {each.message}" for node in scopes.nodes(cut.nodes) for each in found.get(node, ())]
    model = _copied(flat, cut)
    graph, own = model.graph, dict(zip(cut.inputs, model.graph.inputs, strict=True))
    loosened = False
    seen = replayed if replayed is not None else sample() if any(map(_is_vague, graph.inputs)) else {}
    for value, data in seen.items():
        loosened |= _fit(own[value], data)
    declared = {value: value.shape for value in graph.outputs if value.producer() is not None}
    if loosened:
        # The sizes declared further on are then those of some iteration, not of all.
        for value in scopes.values(graph):
            value.shape = value.shape if value.producer() is None else None
    analyse(model, registry, trust_declarations=True)
    for value, shape in declared.items():
        if value.shape is None and shape is not None:
            value.shape = ir.Shape([None] * len(shape))
    feeds = {str(own[value].name): data for value, data in seen.items()}
    if any(map(_is_vague, graph.outputs)) and not any(map(_is_vague, graph.inputs)):
        _fit_outputs(model, feeds, lambda: {str(own[value].name): data for value, data in sample().items()}, run)
    if vague := [value.name for value in (*graph.inputs, *graph.outputs) if _is_vague(value)]:
        raise UnsupportedError(
            f"the type or rank of {listed(map(repr, vague))} is unknown, and a valid model must declare it. "
            "Give --inputs with which this part runs, or declare it in the model's value_info."
        )
    # onnx's checker refuses an op of the default domain that it does not know.
    lower_ops(model, registry, lambda node: not node.domain)
    forget_origins(model)
    forget_untyped_shapes(model)
    if faults:
        logger.warning(f"the part is as the model has it, which breaks the standard at {faults[0]}")
    return Part(model, None if replayed is None else feeds, faults=tuple(faults))


def _copied(flat: Flat, cut: Cut) -> ir.Model:
    source = flat.model
    name = flat.place(cut.graph).path if cut.graph is not source.graph else source.graph.name
    defaults = [value for value in cut.inputs if value.is_graph_input()]
    weights = {value: stored_tensor(value) for value in [*defaults, *cut.weights]}
    model = submodel(source, cut.nodes, cut.inputs, weights, cut.outputs, name or "part")
    note_sources(model, sources_of(source))
    return model


def _fit(value: ir.Value, data: Data) -> bool:
    """Makes a value's declaration admit the data, and returns whether that took a size back."""
    if data is None or isinstance(data, dict):
        return False
    with contextlib.suppress(OnnxferryError):
        value.type = type_of(value, data)
    before, sizes = value.shape, known_sizes(value, data)
    if before is not None and sizes is not None and len(before) == len(sizes):
        pairs = list(zip(before, sizes, strict=True))
        value.shape = ir.Shape([size if isinstance(declared, int) else declared for declared, size in pairs])
        return any(isinstance(declared, int) and size is None for declared, size in pairs)
    if isinstance(data, np.ndarray):
        value.shape = ir.Shape([None] * data.ndim)
    elif data:
        value.shape = None
    return before is not None and value.shape is not before


def _fit_outputs(
    model: ir.Model,
    feeds: Mapping[str, Data],
    sample: Callable[[], Mapping[str, Data]],
    run: Callable[[ir.Model, Mapping[str, Data]], Mapping[str, Data]],
) -> None:
    for is_second_try in (False, True):
        with contextlib.suppress(OnnxferryError):
            given = sample() if is_second_try else feeds
            results = run(
                model, given if len(given) == len(model.graph.inputs) else {**feeds_for(model, None), **given}
            )
            for value in filter(_is_vague, model.graph.outputs):
                _fit(value, results[str(value.name)])
            return


def _is_vague(value: ir.Value) -> bool:
    return value.type is None or (isinstance(value.type, ir.TensorType) and value.shape is None)
