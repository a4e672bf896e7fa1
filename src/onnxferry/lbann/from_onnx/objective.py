"""Adds the layers that make a model trainable: its targets, its loss and its metric."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from onnxferry.errors import UnsupportedError
from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.net import Net, Sample, Step

Task = Literal["classification", "regression"]
_UNCHANGING = ("identity", "reshape")


@dataclass(frozen=True)
class Objective:
    loss: Step
    accuracy: Step | None
    # The reader's field that holds the targets, their number, and what they mean.
    field: str
    size: int
    targets: str


def add_objective(net: Net, task: Task, outputs: Sequence[Sample]) -> Objective:
    net.prefix = "loss"
    if task == "regression":
        y = moves.join(net, [each.view(each.size) for each in outputs], 0)
        loss = _named(net.add("mean_squared_error", [y, _targets(net, "responses", y)], (1,)), "loss")
        order = ", one after another" if len(outputs) > 1 else ""
        return Objective(loss, None, "responses", y.size, f"the wanted outputs, flattened{order}")
    y, last = outputs[0].view(outputs[0].size), outputs[0].step
    while last.kind in _UNCHANGING:
        last = last.inputs[0].step
    # Where its tails matter, a Sigmoid has become these two layers.
    if is_sigmoid := last.kind == "exp" and last.inputs[0].step.kind == "log_sigmoid":
        last = last.inputs[0].step
    is_sigmoid |= last.kind == "sigmoid"
    if is_sigmoid or y.size == 1:
        # The loss on the logits is the one that cannot overflow.
        logits = last.inputs[0].view(y.size) if is_sigmoid else y
        losses = net.entrywise("sigmoid_binary_cross_entropy", logits, _targets(net, "responses", y))
        loss = _named(net.add("reduction", [losses.as_made], (1,), mode="mean"), "loss")
        return Objective(loss, None, "responses", y.size, "0 or 1 for each entry of the output")
    if max(outputs[0].dims) != y.size:
        raise UnsupportedError(
            f"classification needs a score for each class, but the first output is {list(outputs[0].dims)} for one "
            "sample. Choose --objective regression, or add a loss to the model file."
        )
    if last.kind == "log_softmax":
        y = net.entrywise("exp", y)
    elif last.kind not in ("softmax", "channelwise_softmax"):
        y = net.entrywise("softmax", y)
    labels = _targets(net, "labels", y)
    loss = _named(net.add("cross_entropy", [y, labels], (1,)), "loss")
    accuracy = _named(net.add("categorical_accuracy", [y, labels], (1,)), "accuracy")
    return Objective(loss, accuracy, "labels", y.size, "the class, one-hot")


def _targets(net: Net, field: str, y: Sample) -> Sample:
    return Sample(_named(net.add("input", [], (y.size,), data_field=field), field), (y.size,))


def _named(x: Sample, name: str) -> Step:
    x.step.name = name
    return x.step
