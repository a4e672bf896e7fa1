"""The messages around the layers: the file's root, the model, its weights and its objective."""

from onnxferry.lbann.model.layer_messages import LayerMessage
from onnxferry.lbann.model.reader_messages import DataReader, DataSetMetadata
from onnxferry.lbann.model.schema import Choice, Ignored, Message, NumberArray, message_field, wire
from onnxferry.lbann.model.training_messages import Callback, Trainer


class ConstantInitializer(Message):
    value: float = wire(1)


class ValueInitializer(Message):
    values: NumberArray = wire(1, single_precision=True)
    values_d: NumberArray = wire(2)

    @property
    def numbers(self) -> NumberArray:
        return self.values_d if self.values_d.size else self.values


class NumpyInitializer(Message):
    file: str = wire(1)


class Initializer(Message):
    constant_initializer: ConstantInitializer | None = wire(20)
    value_initializer: ValueInitializer | None = wire(21)
    numpy_initializer: NumpyInitializer | None = wire(22)


_RANDOM_INITIALIZERS = {
    "uniform_initializer": 23,
    "normal_initializer": 24,
    "glorot_normal_initializer": 25,
    "glorot_uniform_initializer": 26,
    "he_normal_initializer": 27,
    "he_uniform_initializer": 28,
    "lecun_normal_initializer": 29,
    "lecun_uniform_initializer": 30,
}
Initializer.FIELDS.update({name: message_field(name, Ignored, number) for name, number in _RANDOM_INITIALIZERS.items()})


class SgdOptimizer(Message, lenient=True):
    learn_rate: float = wire(1)
    momentum: float = wire(2)
    nesterov: bool = wire(4)


class AdamOptimizer(Message, lenient=True):
    learn_rate: float = wire(1)
    beta1: float = wire(6)
    beta2: float = wire(7)
    eps: float = wire(8)
    adamw_weight_decay: float = wire(9)


class AdagradOptimizer(Message, lenient=True):
    learn_rate: float = wire(1)
    eps: float = wire(2)


class RmspropOptimizer(Message, lenient=True):
    learn_rate: float = wire(1)
    decay_rate: float = wire(2)
    eps: float = wire(3)


class Optimizer(Message, lenient=True):
    no_optimizer: Ignored | None = wire(1)
    adagrad: AdagradOptimizer | None = wire(2)
    adam: AdamOptimizer | None = wire(3)
    rmsprop: RmspropOptimizer | None = wire(5)
    sgd: SgdOptimizer | None = wire(6)


class WeightsMessage(Initializer):
    """Up to 0.99 the initializer stood directly in the weights, hence the base class."""

    NOUN = "weights"

    name: str = wire(1)
    optimizer: Optimizer | None = wire(2)
    initializer: Initializer | None = wire(3)
    datatype: Choice = wire(4)
    sharded: bool = wire(5)
    sharding_strategy: Choice = wire(6)


class L2Term(Message, lenient=True):
    scale_factor: float = wire(1)
    weights: tuple[str, ...] = wire(2, spaced=True)


class LayerTerm(Message, lenient=True):
    scale_factor: float = wire(1)
    layer: str = wire(2)


class ObjectiveFunction(Message, lenient=True):
    layer_term: tuple[LayerTerm, ...] = wire(1)
    l2_weight_regularization: tuple[L2Term, ...] = wire(2)


class LayerMetric(Message, lenient=True):
    layer: str = wire(1)


class Metric(Message, lenient=True):
    layer_metric: LayerMetric | None = wire(11)


class ModelMessage(Message, lenient=True):
    objective_function: ObjectiveFunction | None = wire(2)
    name: str = wire(3)
    num_epochs: int = wire(4)
    metric: tuple[Metric, ...] = wire(5)
    disable_cuda: bool = wire(8)
    layer: tuple[LayerMessage, ...] = wire(10)
    weights: tuple[WeightsMessage, ...] = wire(11)
    callback: tuple[Callback, ...] = wire(20)
    amp: Ignored | None = wire(60)
    super_steps: int = wire(121)
    num_batches: int = wire(122)
    type: str = wire()


class Experiment(Message, lenient=True):
    data_reader: DataReader | None = wire(1)
    model: ModelMessage | None = wire(2)
    optimizer: Optimizer | None = wire(3)
    data_set_metadata: DataSetMetadata | None = wire(5)
    trainer: Trainer | None = wire(6)

    # What the comments say with which LBANN starts the copy that it saves.
    stated_release: str | None = None
    stated_command: str | None = None
    written_by_to_lbann: bool = False
    # What the comments of `to-lbann` name: layers that unpack inputs, output tensors, and inputs' types.
    stated_inputs: tuple[str, ...] = ()
    stated_outputs: tuple[str, ...] = ()
    stated_types: tuple[str, ...] = ()
    stated_preprocessing: str = ""
