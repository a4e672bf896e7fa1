"""Turns the messages of a model file into a network."""

import logging
import sys
from typing import Any

import numpy as np

from onnxferry.errors import InputError, did_you_mean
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
from onnxferry.lbann.model.network import DTYPES, Layer, Network, UnknownMeaning, Weights
from onnxferry.lbann.model.operator_messages import KIND_BY_OLD_FIELD, KIND_BY_TYPE_NAME, OperatorLayer
from onnxferry.lbann.model.releases import Span
from onnxferry.lbann.model.schema import Message
from onnxferry.lbann.model.training import Training, frozen_after, training_of

logger = logging.getLogger(__name__)

_NUMBERED_TYPES = {"1": "FLOAT", "2": "DOUBLE", "3": "FP16"}
_OLD_NUMBERED_TYPES = {"1": "DOUBLE", "2": "FP16"}


def interpret(
    experiment: Experiment, span: Span, training: Training | None = None, steps: int | None = None
) -> Network:
    """The experiment's model, as LBANN understood it at some time in `span`, and after `steps` of training."""
    model = experiment.model
    if model is None or not model.layer:
        raise InputError(f"{experiment.place.file}: there is no model with layers in this file.")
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
        meanings.normalize(layer, span)
        _pair(layer, layers)
    topology.assign_tensors(layers)
    training = training or training_of(experiment)
    _switch(layers, training, steps)
    return Network(
        name=model.name if model.name.isprintable() else "",
        place=model.place,
        layers=layers,
        order=topology.execution_order(layers),
        weights=weights,
        terms=_terms(model, layers),
        trains=training.trains,
        weights_changed_by=training.weights_changed_by,
        cpu_only=model.disable_cuda,
        stated_inputs=experiment.stated_inputs,
        stated_outputs=experiment.stated_outputs,
        stated_types=experiment.stated_types,
        stated_preprocessing=experiment.stated_preprocessing,
        splits_keep_type=releases.splits_keep_type(span),
    )


class _Types:
    """Reads data types, which a binary file gives by numbers that changed after 0.104."""

    def __init__(self, span: Span) -> None:
        self._renumbered = span.is_after(releases.DATATYPES_RENUMBERED)

    def of(self, owner: LayerMessage | WeightsMessage) -> np.dtype[Any] | None:
        name: str = owner.datatype
        if name in ("", "0", "DEFAULT_DATATYPE"):
            return None
        name = (_OLD_NUMBERED_TYPES if self._renumbered is False else _NUMBERED_TYPES).get(name, name)
        if name not in DTYPES:
            raise InputError(
                f"{owner.place}: {owner.NOUN} {owner.name!r}: datatype {name} is not FLOAT, DOUBLE or FP16."
            )
        return DTYPES[name]

    def doubt(self, owner: LayerMessage | WeightsMessage) -> UnknownMeaning | None:
        number = owner.datatype
        if self._renumbered is not None or number not in _OLD_NUMBERED_TYPES:
            return None
        old, new = _OLD_NUMBERED_TYPES[number], _NUMBERED_TYPES[number]
        return UnknownMeaning(
            f"data type {number} is {old} in LBANN 0.104 and {new} in 0.105",
            "Add --lbann-version 0.104 or --lbann-version 0.105.",
            releases.DATATYPES_RENUMBERED,
        )


def _check_model(model: ModelMessage) -> None:
    if model.type == "sequential_model":
        raise InputError(
            f"{model.place}: sequential models ended before LBANN 0.98. Give each layer its parents and remove `type`."
        )
    for name in sorted(model.skipped):
        # Any other unknown field is harmless, but a skipped layer could change a sum without a trace.
        if suggestion := did_you_mean(name.lower(), ["layer"]) if len(name) <= 7 else "":
            raise InputError(f"{model.place}: the model has an unknown field {name!r}.{suggestion}")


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
        groups = [count for name, count in strategy.given().items() if name.endswith("groups")]
        layer.split_over_ranks, layer.uses_distconv = any(count > 1 for count in groups), any(groups)
    layer.doubt = types.doubt(message)
    layer.grid = max(message.grid_tag or layer.grid, 0)
    if isinstance(params, Unpooling):
        layer.hint = params.pooling_layer or layer.hint
    return layer


def _kind(message: LayerMessage, name: str) -> tuple[str, Message]:
    def refusal(cause: str) -> InputError:
        return InputError(f"{message.place}: layer {name!r}: {cause}")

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
        raise InputError(
            f"{message.place}: {message.NOUN} {message.name!r}: a name must be printable UTF-8 without white space."
        )
    return message.name


def _all_weights(model: ModelMessage, layers: dict[str, Layer], types: _Types) -> dict[str, Weights]:
    declared: dict[str, Weights] = {}
    for index, message in enumerate(model.weights):
        name = _checked_name(message) or f"weights{index}"
        where = f"{message.place}: weights {name!r}"
        if name in declared:
            raise InputError(f"{where}: the weights at {declared[name].place} have the same name. Rename one.")
        given = [*message.given().items(), *(message.initializer or Initializer()).given().items()]
        initializers = [(field, value) for field, value in given if field in Initializer.FIELDS]
        if len(initializers) > 1:
            raise InputError(f"{where}: there are two initializers. Remove one.")
        optimizer = message.optimizer
        has_optimizer = optimizer is None or bool(optimizer.skipped or optimizer.given().keys() - {"no_optimizer"})
        declared[name] = Weights(name, message.place, types.of(message), next(iter(initializers), None), has_optimizer)
    doubts = {name: types.doubt(message) for name, message in zip(declared, model.weights, strict=True)}
    for layer in layers.values():
        for name in layer.weights:
            layer.doubt = layer.doubt or doubts.get(name)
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


def _switch(layers: dict[str, Layer], training: Training, steps: int | None) -> None:
    """An identity_zero layer gives zeros while it is frozen, and alternate_updates freezes layers in turn."""
    seen: set[str] = set()
    for alternation in training.alternations:
        names = {*alternation.layers_1.split(), *alternation.layers_2.split()}
        frozen = frozen_after(steps or 0, alternation)
        for layer in (layers[name] for name in names if name in layers and layers[name].kind == "identity_zero"):
            if steps is None or layer.name in seen:
                layer.doubt = UnknownMeaning(
                    "an alternate_updates callback switches it between its input and zeros, and the run does not "
                    "show which came last",
                    "Leave it out of the outputs, or remove the callback and set `freeze: true` if it gives zeros.",
                )
            layer.frozen = frozen.get(layer.name, layer.frozen)
        seen |= names


def _terms(model: ModelMessage, layers: dict[str, Layer]) -> list[str]:
    objective = model.objective_function.layer_term if model.objective_function else ()
    metrics = [metric.layer_metric for metric in model.metric if metric.layer_metric]
    terms: list[LayerTerm | LayerMetric] = [*objective, *metrics]
    for term in terms:
        if term.layer not in layers:
            logger.warning(f"{term.place}: the objective or a metric names {term.layer!r}, which is not a layer.")
    return [term.layer for term in terms if term.layer in layers]
