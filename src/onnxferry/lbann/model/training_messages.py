"""The callbacks and training algorithms that tell which weights and layers a run ended with. Others are skipped."""

from collections.abc import Mapping
from typing import ClassVar

from onnxferry.lbann.model.schema import Ignored, Message, Packed, message_field, wire


class DumpWeights(Message, lenient=True):
    directory: str = wire(1)
    format: str = wire(3)
    basename: str = wire()


class DumpOutputs(Message, lenient=True):
    directory: str = wire(4)


class LtfbCallback(Message, lenient=True):
    communication_algorithm: str = wire(5)


class Checkpoint(Message, lenient=True):
    checkpoint_dir: str = wire(1)
    per_rank_dir: str = wire(5)
    restart_dir: str = wire(8)


class SaveModel(Message, lenient=True):
    dir: str = wire(1)


class LoadModel(Message, lenient=True):
    dirs: str = wire(1)


class AlternateUpdates(Message, lenient=True):
    layers_1: str = wire(1)
    layers_2: str = wire(2)
    iters_1: int = wire(3)
    iters_2: int = wire(4)


# The callbacks that change what a step does, with their numbers in a binary file.
STEP_CALLBACKS = {
    "adaptive_learning_rate": 12,
    "step_learning_rate": 13,
    "custom_learning_rate": 14,
    "drop_fixed_learning_rate": 19,
    "linear_growth_learning_rate": 20,
    "poly_learning_rate": 30,
    "optimizerwise_adaptive_learning_rate": 27,
    "set_learning_rate": 55,
    "cosine_decay_learning_rate": 57,
    "step_minibatch": 22,
    "minibatch_schedule": 26,
    "ltfb": 24,
    "replace_weights": 31,
    "mixup": 41,
    "perturb_adam": 38,
    "perturb_dropout": 39,
    "perturb_learning_rate": 50,
    "perturb_weights": 52,
    "early_stopping": 43,
    "set_weights_value": 47,
    "alternate_updates": 54,
    "clip_gradient_norm": 59,
}


class Callback(Message, lenient=True):
    dump_weights: DumpWeights | None = wire(4)
    dump_outputs: DumpOutputs | None = wire(5)
    ltfb: LtfbCallback | None = wire(STEP_CALLBACKS["ltfb"])
    checkpoint: Checkpoint | None = wire(28)
    save_model: SaveModel | None = wire(29)
    save_topk_models: SaveModel | None = wire(40)
    load_model: LoadModel | None = wire(46)
    alternate_updates: AlternateUpdates | None = wire(STEP_CALLBACKS["alternate_updates"])


Callback.FIELDS = {
    name: message_field(name, Ignored, number) for name, number in STEP_CALLBACKS.items()
} | Callback.FIELDS


class MutationStrategy(Message, lenient=True):
    null_mutation: Ignored | None = wire(1)
    replace_activation: Ignored | None = wire(2)
    replace_convolution: Ignored | None = wire(3)
    hybrid_mutation: Ignored | None = wire(4)


class ExchangeStrategy(Message, lenient=True):
    sendrecv_weights: Ignored | None = wire(2)


class RandomPairwiseExchange(Message, lenient=True):
    exchange_strategy: ExchangeStrategy | None = wire(2)
    mutation_strategy: MutationStrategy | None = wire(3)


class RegularizedEvolution(Message, lenient=True):
    mutation_strategy: MutationStrategy | None = wire(3)


class PackedStrategy(Packed, lenient=True):
    TYPES: ClassVar[Mapping[str, type[Message]]] = {
        "RandomPairwiseExchange": RandomPairwiseExchange,
        "RegularizedEvolution": RegularizedEvolution,
    }


class StoppingCriteria(Message, lenient=True):
    max_batches: int = wire(1)
    max_epochs: int = wire(2)


class Sgd(Message, lenient=True):
    stopping_criteria: StoppingCriteria | None = wire(1)


class Kfac(Message, lenient=True):
    sgd: Sgd | None = wire(1)


class PackedLocalAlgorithm(Packed, lenient=True):
    TYPES: ClassVar[Mapping[str, type[Message]]] = {"SGD": Sgd, "KFAC": Kfac}


class LocalAlgorithm(Message, lenient=True):
    parameters: PackedLocalAlgorithm | None = wire(2)


class Ltfb(Message, lenient=True):
    local_training_algorithm: LocalAlgorithm | None = wire(1)
    meta_learning_strategy: PackedStrategy | None = wire(2)


class PackedAlgorithm(Packed, lenient=True):
    TYPES: ClassVar[Mapping[str, type[Message]]] = {**PackedLocalAlgorithm.TYPES, "LTFB": Ltfb}


class TrainingAlgorithm(Message, lenient=True):
    parameters: PackedAlgorithm | None = wire(2)


class Trainer(Message, lenient=True):
    callback: tuple[Callback, ...] = wire(20)
    training_algorithm: TrainingAlgorithm | None = wire(300)
