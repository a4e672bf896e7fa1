"""Turns the messages of a model file into a network."""

import logging
import sys
from typing import Any

import numpy as np

from onnxferry.errors import OnnxferryError, did_you_mean
from onnxferry.lbann.model import meanings, releases, topology
from onnxferry.lbann.model.experiment_messages import (
    Experiment,
    Initializer,
    LayerMetric,
    LayerTerm,
    ModelMessage,
    WeightsMessage,
)
from onnxferry.lbann.model.layer_messages import LAYER_TYPES, RETIRED_LAYER_TYPES, LayerMessage, Unpooling
from onnxferry.lbann.model.network import Layer, Network, Weights
from onnxferry.lbann.model.operator_messages import KIND_BY_OLD_FIELD, KIND_BY_TYPE_NAME, OperatorLayer
from onnxferry.lbann.model.releases import Span
from onnxferry.lbann.model.schema import Message

logger = logging.getLogger(__name__)

_DTYPES = {"DEFAULT_DATATYPE": None, "FLOAT": np.dtype("f4"), "DOUBLE": np.dtype("f8"), "FP16": np.dtype("f2")}
_NUMBERED_TYPES = {"1": "FLOAT", "2": "DOUBLE", "3": "FP16"}
_OLD_NUMBERED_TYPES = {"1": "DOUBLE", "2": "FP16"}


def interpret(experiment: Experiment, span: Span) -> Network:
    """The experiment's model, as LBANN understood it at some time in `span`."""
    model = experiment.model
    if model is None or not model.layer:
        raise OnnxferryError(f"{experiment.place.file}: there is no model with layers in this file.")
    _check_model(model)
    types = _Types(span)
    layers: dict[str, Layer] = {}
    for index, message in enumerate(model.layer):
        layer = _layer(message, index, types)
        if layers.setdefault(layer.name, layer) is not layer:
            raise layer.error(f"the layer at {layers[layer.name].place} has the same name. Rename one.")
    weights = _all_weights(model, layers, types)
    topology.complete_edges(layers)
    for layer in layers.values():
        meanings.settle(layer, span)
        _pair(layer, layers)
    topology.assign_tensors(layers)
    algorithm = experiment.trainer and experiment.trainer.training_algorithm
    trains = max(model.num_epochs, model.num_batches, model.super_steps) > 0 or algorithm is not None
    # Only load_model acts without training.
    callbacks = [name for each in model.callback for name in each.given() if trains or name == "load_model"]
    if "alternate_updates" in callbacks:
        _note_switches(layers)
    return Network(
        name=model.name if model.name.isprintable() else "",
        place=model.place,
        layers=layers,
        order=topology.execution_order(layers),
        weights=weights,
        terms=_terms(model, layers),
        trains=trains,
        weights_callback=next(iter(callbacks), None),
        cpu_only=model.disable_cuda,
        runs_in_place=False if experiment.states_no_in_place else span.is_after(releases.IN_PLACE_LAYERS),
        stated_inputs=experiment.stated_inputs,
        stated_outputs=experiment.stated_outputs,
        stated_types=experiment.stated_types,
        splits_keep_type=span.is_after(releases.SPLITS_KEEP_TYPE) is not False,
    )


class _Types:
    """Reads data types, which a binary file gives by numbers that changed after 0.104."""

    def __init__(self, span: Span) -> None:
        self._renumbered = span.is_after(releases.DATATYPES_RENUMBERED)

    def of(self, owner: LayerMessage | WeightsMessage) -> np.dtype[Any] | None:
        name: str = owner.datatype
        if name in ("", "0"):
            return None
        if self._renumbered is None and name in _OLD_NUMBERED_TYPES:
            self._renumbered = True
            logger.warning(
                f"{owner.place}: assumed that data type {name} is {_NUMBERED_TYPES[name]}, as in LBANN 0.105. "
                f"If it is {_OLD_NUMBERED_TYPES[name]}, add --lbann-version 0.104."
            )
        name = (_OLD_NUMBERED_TYPES if self._renumbered is False else _NUMBERED_TYPES).get(name, name)
        if name not in _DTYPES:
            raise OnnxferryError(
                f"{owner.place}: {owner.NOUN} {owner.name!r}: datatype {name} is not FLOAT, DOUBLE or FP16."
            )
        return _DTYPES[name]


def _check_model(model: ModelMessage) -> None:
    if model.type == "sequential_model":
        raise OnnxferryError(
            f"{model.place}: sequential models ended before LBANN 0.98. Give each layer its parents and remove `type`."
        )
    for name in sorted(model.skipped):
        # Any other unknown field is harmless, but a skipped layer could change a sum without a trace.
        if suggestion := did_you_mean(name.lower(), ["layer"]) if len(name) <= 7 else "":
            raise OnnxferryError(f"{model.place}: the model has an unknown field {name!r}.{suggestion}")


def _layer(message: LayerMessage, index: int, types: _Types) -> Layer:
    name = _checked_name(message) or f"layer{index}"
    kind, params = _kind(message, name)
    layer = Layer(
        name,
        kind,
        params,
        message.place,
        parents=list(message.parents),
        children=list(message.children),
        is_operator=message.has("operator_layer"),
        weights=message.weights,
        hint=message.hint_layer or None,
        dtype=types.of(message),
        data_layout=sys.intern(message.data_layout.lower()) or "data_parallel",
        pinned_to_cpu=message.device_allocation.lower() == "cpu",
        frozen=message.freeze,
        sized_by_reader=message.num_neurons_from_data_reader,
    )
    if layer.data_layout not in ("data_parallel", "model_parallel"):
        raise layer.error(f"data_layout must be data_parallel or model_parallel, not {message.data_layout!r}.")
    if (strategy := message.parallel_strategy) is not None:
        layer.grid = strategy.grid_tag or 0
        layer.split_over_ranks = any(count > 1 for name, count in strategy.given().items() if name.endswith("groups"))
    layer.grid = max(message.grid_tag or layer.grid, 0)
    if isinstance(params, Unpooling):
        layer.hint = params.pooling_layer or layer.hint
    return layer


def _kind(message: LayerMessage, name: str) -> tuple[str, Message]:
    def refusal(cause: str) -> OnnxferryError:
        return OnnxferryError(f"{message.place}: layer {name!r}: {cause}")

    fields = [field for field in vars(message) if field in LAYER_TYPES or field in RETIRED_LAYER_TYPES]
    if len(fields) != 1:
        found = f"two types, {fields[0]} and {fields[1]}" if fields else "no type"
        raise refusal(f"it has {found}. A layer needs exactly one, such as `relu {{}}`.")
    (field,) = fields
    if field in RETIRED_LAYER_TYPES:
        raise refusal(f"no release from 0.98 on runs a `{field}` layer: {RETIRED_LAYER_TYPES[field]}.")
    params = vars(message)[field]
    if not isinstance(params, OperatorLayer):
        return KIND_BY_OLD_FIELD.get(field, field), params
    packed = params.ops[0].parameters if len(params.ops) == 1 else None
    if packed is None or packed.content is None:
        raise refusal("an operator_layer must hold exactly one operator with its parameters.")
    return KIND_BY_TYPE_NAME[packed.type_name], packed.content


def _checked_name(message: LayerMessage | WeightsMessage) -> str:
    if " " in message.name or not message.name.isprintable():
        raise OnnxferryError(
            f"{message.place}: {message.NOUN} {message.name!r}: a name must be printable UTF-8 without white space."
        )
    return message.name


def _all_weights(model: ModelMessage, layers: dict[str, Layer], types: _Types) -> dict[str, Weights]:
    declared: dict[str, Weights] = {}
    for index, message in enumerate(model.weights):
        name = _checked_name(message) or f"weights{index}"
        where = f"{message.place}: weights {name!r}"
        if name in declared:
            raise OnnxferryError(f"{where}: the weights at {declared[name].place} have the same name. Rename one.")
        given = [*message.given().items(), *(message.initializer or Initializer()).given().items()]
        initializers = [(field, value) for field, value in given if field in Initializer.FIELDS]
        if len(initializers) > 1:
            raise OnnxferryError(f"{where}: there are two initializers. Remove one.")
        optimizer = message.optimizer
        has_optimizer = optimizer is None or bool(optimizer.skipped)
        declared[name] = Weights(name, message.place, types.of(message), next(iter(initializers), None), has_optimizer)
    for layer in layers.values():
        for name in layer.weights:
            if name not in declared:
                raise layer.error(f"its weights {name!r} are not declared in the model.{did_you_mean(name, declared)}")
    return declared


def _pair(layer: Layer, layers: dict[str, Layer]) -> None:
    """Ties a layer to the other layer that it takes its meaning from."""
    if layer.kind == "unpooling" and layer.hint is not None:
        # Unpooling reads what only the CPU code of pooling records.
        layers[layer.hint].pinned_to_cpu = True
    elif layer.kind == "rowwise_weights_norms" and layer.weights:
        # The layer that uses the weights gives them their shape.
        candidates = [layers[layer.hint], *layers.values()] if layer.hint else layers.values()
        users = (other for other in candidates if layer.weights[0] in other.weights and other.kind != layer.kind)
        layer.hint = next((user.name for user in users), None)


def _note_switches(layers: dict[str, Layer]) -> None:
    for layer in layers.values():
        if layer.kind == "identity_zero":
            now, other = ("zeros", "remove") if layer.frozen else ("its input", "add")
            layer.assumption = (
                f"assumed that it gives {now}. An alternate_updates callback can switch it between its input and "
                f"zeros, and the last training step decides. For the other result, {other} `freeze: true`"
            )


def _terms(model: ModelMessage, layers: dict[str, Layer]) -> list[str]:
    objective = model.objective_function.layer_term if model.objective_function else ()
    metrics = [metric.layer_metric for metric in model.metric if metric.layer_metric]
    terms: list[LayerTerm | LayerMetric] = [*objective, *metrics]
    for term in terms:
        if term.layer not in layers:
            logger.warning(f"{term.place}: the objective or a metric names {term.layer!r}, which is not a layer.")
    return [term.layer for term in terms if term.layer in layers]
