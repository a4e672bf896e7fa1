"""How a model is trained, which ONNX cannot say. A model's source notes it, and a framework that trains reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

#: A frozen weight is a parameter that needs no gradient.
WeightRole = Literal["parameter", "frozen", "buffer"]

#: The key in an initializer's `meta` for its `WeightRole`.
ROLE = "onnxferry.role"
#: The key in a node's `meta` for the name of its layer.
LAYER_NAME = "onnxferry.layer"
#: The key in a node's `meta` for a mapping that says what it does in training:
#:
#: - Identity: `dropout` (the rate) with `is_alpha`; `stops_gradient`; or `noise` (a distribution and its parameters).
#: - BatchNormalization: `decay`, `is_unbiased`, and `is_entrywise` for one without a scale and a bias.
#: - Gather: `padding_idx`, a row that gets no gradient.
TRAINING = "onnxferry.training"


@dataclass(frozen=True)
class UpdateRule:
    """An optimizer. Adam adds its epsilon before it corrects the bias of its moments."""

    kind: Literal["sgd", "adam", "adagrad", "rmsprop"]
    learning_rate: float
    #: SGD's momentum, Adam's first beta, or the decay of RMSprop's average.
    decay: float = 0.0
    second_decay: float = 0.0
    epsilon: float = 0.0
    #: Adam's decay of the weights, which does not pass through the moments.
    weight_decay: float = 0.0
    is_nesterov: bool = False


@dataclass
class TrainingPlan:
    """Weights go by the names of their initializers."""

    #: The model, with the terms of the objective as further outputs. None if there is no objective.
    with_terms: ir.Model | None = None
    #: Each term's output with its factor. The objective adds up their elements, and divides by the batch size.
    terms: list[tuple[str, float]] = field(default_factory=list)
    #: The objective also has half of each factor times the sum of the squares of those weights.
    penalties: list[tuple[float, list[str]]] = field(default_factory=list)
    #: For each weight that is trained. Empty if no training step can be written.
    rules: Mapping[str, UpdateRule] = field(default_factory=dict)
    #: What the training had that this plan has not, each as a sentence.
    left_out: list[str] = field(default_factory=list)
