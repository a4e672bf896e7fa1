"""Notes on a converted model how LBANN trained it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.errors import listed
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.copying import copy_model
from onnxferry.graph.editing import drop_unused, put_after, replace_node
from onnxferry.graph.randomness import is_random
from onnxferry.lbann.model.experiment_messages import ModelMessage, ObjectiveFunction, Optimizer
from onnxferry.lbann.model.in_place import setup_order
from onnxferry.lbann.model.network import Layer, Tensor
from onnxferry.lbann.model.training_messages import STEP_CALLBACKS
from onnxferry.lbann.run import Run
from onnxferry.lbann.to_onnx.convert import Conversion
from onnxferry.lbann.to_onnx.gradients import correct_gradients
from onnxferry.lbann.to_onnx.layers.noise import NOISE, distribution
from onnxferry.lbann.to_onnx.parameters import LayerParameter
from onnxferry.training import LAYER_NAME, ROLE, TRAINING, TrainingPlan, UpdateRule

# Any layer freezes or frees its weights when the model is built, and these do so again when they are set up.
_FREEZING_AT_SETUP = frozenset(
    {
        "fully_connected",
        "channelwise_fully_connected",
        "convolution",
        "deconvolution",
        "batch_normalization",
        "weights_layer",
    }
)
_DEFAULT_DECAY = 0.9


def objective_of(run: Run) -> ObjectiveFunction:
    return (run.found.experiment.model or ModelMessage()).objective_function or ObjectiveFunction()


def plan_training(conversion: Conversion, predictions: int) -> tuple[ir.Model, TrainingPlan]:
    """The model with only its first outputs, and the plan. The conversion's own model is changed.

    There is an objective only if the conversion has its layers among the outputs.
    """
    run, graph, plan = conversion.run, conversion.model.graph, TrainingPlan()
    outputs = dict(zip(conversion.outputs, (str(value.name) for value in graph.outputs), strict=True))
    by_layer: defaultdict[Layer, list[ir.Node]] = defaultdict(list)
    for node in graph:
        if (layer := conversion.layer_of.get(node)) is not None:
            node.meta[LAYER_NAME] = layer.name
            by_layer[layer].append(node)
    trained = _give_roles(conversion)
    builder = Builder(scopes.taken_names(graph))
    for layer, nodes in by_layer.items():
        dtype = layer.dtype or run.facts.data_type.value
        plan.left_out += _mark(layer, nodes, dtype, builder)
        correct_gradients(layer, nodes, dtype, builder)
    terms = [term for term in objective_of(run).layer_term if term.layer in run.network.layers]
    if terms and all(Tensor(term.layer) in outputs for term in terms):
        # LBANN takes a factor of 0, which is also one that is left out, for 1.
        plan.terms = [(outputs[Tensor(term.layer)], term.scale_factor or 1.0) for term in terms]
        plan.with_terms = _part(conversion.model, [*list(outputs.values())[:predictions], *(n for n, _ in plan.terms)])
        for penalty in objective_of(run).l2_weight_regularization:
            names = [
                name for name, each in trained.items() if not penalty.weights or {*each.names} & {*penalty.weights}
            ]
            plan.penalties += [(penalty.scale_factor or 1.0, names)] if names else []
        _choose_rules(run, trained, plan)
        plan.left_out += _further_differences(run)
    return _part(conversion.model, list(outputs.values())[:predictions]), plan


def _give_roles(conversion: Conversion) -> dict[str, LayerParameter]:
    """Returns the weights that are trained, by the names of their initializers."""
    network, trained = conversion.run.network, {}
    # The last of them decides for weights that are shared.
    deciding = [*network.layers.values(), *(x for x in setup_order(network) if x.kind in _FREEZING_AT_SETUP)]
    is_frozen = {name: layer.frozen for layer in deciding for name in layer.weights}
    for value in conversion.model.graph.initializers.values():
        value.meta[ROLE] = "buffer"
    for parameter in conversion.parameters:
        declared = network.weights.get(name := parameter.names[0])
        if parameter.changes_without_optimizer and parameter.layer.kind != "dist_embedding":
            continue
        if is_frozen.get(name, parameter.layer.frozen) or (declared is not None and not declared.has_optimizer):
            parameter.value.meta[ROLE] = "frozen"
        else:
            parameter.value.meta[ROLE] = "parameter"
            trained[str(parameter.value.name)] = parameter
    return trained


def _mark(layer: Layer, nodes: list[ir.Node], dtype: np.dtype[Any], builder: Builder) -> Iterator[str]:
    """Marks what the layer does otherwise in training, and yields what cannot be marked."""
    params, main = layer.params, next((node for node in nodes if node.name == layer.name), nodes[-1])
    settings = params.given()
    if layer.kind in ("dropout", "selu_dropout") and settings.get("keep_prob", 0.0) >= 0:
        rate = round(1 - min(settings.get("keep_prob", 0.0), 1.0), 12)
        _append(main, builder, dropout=rate, is_alpha=layer.kind == "selu_dropout")
        if layer.kind == "selu_dropout" and settings.get("alpha") and settings.get("scale"):
            yield f"Layer {layer.name!r} drops with the usual alpha and scale of SELU, not with its own."
    elif layer.kind == "stop_gradient":
        _append(main, builder, stops_gradient=True)
    elif layer.kind == "batch_normalization":
        is_unbiased = not settings.get("no_bessel_correction")
        main.meta[TRAINING] = {"decay": settings.get("decay") or _DEFAULT_DECAY, "is_unbiased": is_unbiased}
    elif layer.kind == "entrywise_batch_normalization":
        _as_batch_normalization(layer, nodes, dtype, builder)
    elif layer.kind in ("embedding", "dist_embedding"):
        row = settings.get("padding_idx")
        main.meta[TRAINING] = {
            "padding_idx": row if row is not None and 0 <= row < settings["num_embeddings"] else None
        }
        if settings.get("sparse_sgd"):
            yield f"Layer {layer.name!r} is trained by the optimizer, not by its own sparse SGD."
    elif any(map(is_random, nodes)):
        return
    elif layer.kind in NOISE:
        _append(nodes[-1], builder, noise=(layer.kind, *distribution(params)))
    elif layer.kind in ("categorical_random", "discrete_random", "cutout"):
        yield f"Layer {layer.name!r} ({layer.kind}) draws no random numbers in training."


def _append(node: ir.Node, builder: Builder, **behaviour: object) -> None:
    """Puts an Identity with this behaviour after the node."""
    result = node.outputs[0]
    builder.restart(f"{node.name}.")
    after = builder.op("Identity", result)
    builder.nodes[-1].meta.update({TRAINING: behaviour, LAYER_NAME: node.meta[LAYER_NAME]})
    after.type, after.shape = result.type, result.shape
    put_after(result, after, builder.nodes)


def _as_batch_normalization(layer: Layer, nodes: list[ir.Node], dtype: np.dtype[Any], builder: Builder) -> None:
    """Each entry of a sample becomes a channel."""
    by_op = {node.op_type: node for node in nodes}
    (x, mean), (variance, _), last = by_op["Sub"].inputs, by_op["Add"].inputs, by_op["Div"]
    settings = layer.params.given()
    dims = next(value.shape.numpy() for value in (mean, variance) if value is not None and value.shape is not None)
    builder.restart(f"{layer.name}.")
    fixed = [builder.constant(np.full(math.prod(dims), number), dtype) for number in (1, 0)]
    statistics = [builder.op("Reshape", value, [-1]) for value in (mean, variance)]
    flat = builder.op("Reshape", x, [0, math.prod(dims)])
    y = builder.op("BatchNormalization", flat, *fixed, *statistics, epsilon=float(settings.get("epsilon", 0.0)))
    behaviour = {"decay": settings.get("decay", 0.0), "is_unbiased": True, "is_entrywise": True}
    builder.nodes[-1].meta.update({TRAINING: behaviour, LAYER_NAME: layer.name})
    drop_unused(replace_node(last, builder, [builder.op("Reshape", y, [0, *dims])]))


def _part(model: ir.Model, names: list[str]) -> ir.Model:
    """A copy with these outputs, and with only the inputs that they need."""
    part = copy_model(model)
    graph, outputs = part.graph, {value.name: value for value in part.graph.outputs}
    graph.outputs.clear()
    graph.outputs.extend(outputs[name] for name in dict.fromkeys(names))
    drop_unused(outputs.values())

    def is_data(value: ir.Value) -> bool:
        return value.is_graph_output() or any(node.op_type != "Shape" for node, _ in value.uses())

    # The batch size may have been taken from an input that nothing else reads now.
    if data := [value for value in graph.inputs if is_data(value)]:
        for value in [value for value in graph.inputs if not is_data(value)]:
            for node, place in list(value.uses()):
                if (node.name or "").startswith("batch_size."):
                    node.replace_input_with(place, data[0])
    for value in [value for value in graph.inputs if not scopes.is_used(value)]:
        graph.inputs.remove(value)
    return part


def _choose_rules(run: Run, trained: dict[str, LayerParameter], plan: TrainingPlan) -> None:
    experiment = run.found.experiment
    own = dict(
        zip(
            run.network.weights, (each.optimizer for each in (experiment.model or ModelMessage()).weights), strict=False
        )
    )
    optimizers = {name: own.get(each.names[0]) or experiment.optimizer for name, each in trained.items()}
    rules = {name: rule for name, optimizer in optimizers.items() if (rule := _rule(optimizer)) is not None}
    if lacking := [name for name in trained if name not in rules]:
        is_named = any(optimizer and optimizer.skipped for optimizer in optimizers.values())
        cause = (
            "PyTorch has no such optimizer as hypergradient Adam" if is_named else "the model file names no optimizer"
        )
        weights = listed(trained[name].names[0] for name in lacking)
        plan.left_out.append(f"There is no training step, since {cause} for {weights}.")
    else:
        plan.rules = rules


def _rule(optimizer: Optimizer | None) -> UpdateRule | None:
    if optimizer is None:
        return None
    if sgd := optimizer.sgd:
        return UpdateRule("sgd", sgd.learn_rate, sgd.momentum, is_nesterov=sgd.nesterov and bool(sgd.momentum))
    if adam := optimizer.adam:
        return UpdateRule("adam", adam.learn_rate, adam.beta1, adam.beta2, adam.eps, adam.adamw_weight_decay)
    if rmsprop := optimizer.rmsprop:
        return UpdateRule("rmsprop", rmsprop.learn_rate, rmsprop.decay_rate, epsilon=rmsprop.eps)
    adagrad = optimizer.adagrad
    return UpdateRule("adagrad", adagrad.learn_rate, epsilon=adagrad.eps) if adagrad else None


def _further_differences(run: Run) -> Iterator[str]:
    for name in STEP_CALLBACKS:
        if any(callback.has(name) for callback in run.training.callbacks):
            yield f"The {name} callback has no counterpart."
    if (run.found.experiment.model or ModelMessage()).amp is not None:
        yield "Automatic mixed precision is not turned on."
    if not run.training.is_plain_sgd:
        yield "The trainer's algorithm (such as K-FAC or LTFB) has no counterpart. The step is the optimizer's alone."
