"""Works out when a model file was written, for the few meanings that changed while the syntax stayed.

Files carry no version, and the changes of one release landed months apart, so markers bound a span of days.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date

from onnxferry.errors import UsageError
from onnxferry.lbann.model.experiment_messages import Experiment
from onnxferry.lbann.model.layer_messages import LayerMessage, OldConvolution
from onnxferry.lbann.model.operator_messages import KIND_BY_OLD_FIELD
from onnxferry.lbann.model.schema import Message

RELEASES = {
    "0.97": date(2018, 11, 30),
    "0.98": date(2019, 2, 8),
    "0.99": date(2019, 5, 14),
    "0.100": date(2020, 7, 30),
    "0.101": date(2020, 9, 29),
    "0.102": date(2021, 5, 27),
    "0.103": date(2023, 3, 25),
    "0.104": date(2023, 11, 7),
    "0.105": date(2024, 10, 17),
}

# The day from which builds report each number. Since 0.102 it is raised as soon as the release before is out.
_NUMBERED_FROM = {
    "0.97": date(2018, 11, 14),
    "0.98": date(2019, 2, 8),
    "0.99": date(2019, 2, 11),
    "0.100": date(2020, 7, 30),
    "0.101": date(2020, 9, 29),
    "0.102": date(2020, 10, 2),
    "0.103": date(2021, 5, 28),
    "0.104": date(2023, 3, 26),
    "0.105": date(2023, 11, 9),
}

# The day on which each meaning changed on LBANN's main line.
BATCH_NORM_EPSILON_DEFAULT = date(2019, 1, 17)
TRANSFORMS = date(2019, 6, 12)
FULLY_CONNECTED_IGNORES_READER = date(2019, 9, 20)
GPU_NOT_EQUAL_CORRECTED = date(2019, 10, 1)
LAYER_DATATYPES = date(2019, 12, 20)
NOISE_AT_INFERENCE = date(2020, 2, 6)
RELU_TAKES_HINTS = date(2020, 4, 15)
BARE_INPUT_HAS_ONE_OUTPUT = date(2020, 10, 21)
CPU_SOFTMAX_WITHOUT_FLOOR = date(2021, 2, 19)
BIASED_VARIANCE = date(2022, 1, 10)
IN_PLACE_LAYERS = date(2023, 5, 10)
DATATYPES_RENUMBERED = SPLITS_KEEP_TYPE = date(2023, 11, 9)

# The day on which each piece of syntax came or went.
_PROCS_PER_TRAINER = date(2019, 1, 28)
_AXIS_FIELDS = date(2019, 3, 4)
_NESTED_INITIALIZERS = date(2019, 8, 1)
_TRAINER = date(2019, 9, 7)
_MINI_BATCH_IN_TRAINER = date(2020, 5, 7)
_UNPOOLING_BY_HINT = date(2020, 11, 10)
_OPERATOR_LAYERS = date(2021, 7, 28)
_DATA_FIELDS = date(2021, 9, 14)
_NEW_DECONVOLUTION = date(2022, 3, 10)
_REPEATED_FIELDS = date(2022, 4, 25)
_NEW_CONVOLUTION = date(2022, 6, 21)
_BINARY_FILES = date(2023, 7, 17)
_FRACTIONS = date(2023, 8, 3)

_FIRST_RELEASES = {
    "0.99": "mini_batch_index mini_batch_size",
    "0.100": """embedding dist_embedding matmul argmax argmin one_hot layer_norm instance_norm channelwise_softmax
        entrywise_batch_normalization channelwise_scale_bias entrywise_scale_bias channelwise_fully_connected""",
    "0.101": "gru",
    "0.102": "gather scatter erf erf_inv dft_abs batchwise_reduce_sum uniform_hash rowwise_weights_norms",
    "0.103": """permute identity_zero rotation composite_image_transformation cutout external cross_grid_sum
        cross_grid_sum_slice add_constant constant_subtract equal_constant greater_constant greater_equal_constant
        less_constant less_equal_constant max_constant min_constant not_equal_constant scale subtract_constant""",
    "0.104": "select gelu",
    "0.105": "upsample multidim_reduction",
}
# The release that brought each layer type that 0.98 lacked.
FIRST_RELEASE = {kind: release for release, kinds in _FIRST_RELEASES.items() for kind in kinds.split()}

_NUMBER_LISTS = ("dims", "neuron_dims", "slice_points", "scaling_factors", "pool_dims")


@dataclass(frozen=True)
class Span:
    """Written on or after `start`, and before `end`. Mixed syntax can put the end first."""

    start: date = date.min
    end: date = date.max

    def __and__(self, other: "Span") -> "Span":
        return Span(max(self.start, other.start), min(self.end, other.end))

    def __str__(self) -> str:
        """The releases that lie in the span, or else the two that it lies between."""
        inside = [name for name, day in RELEASES.items() if self.start <= day < self.end]
        if not self.is_possible:
            return "unknown"
        if not inside:
            earlier = [name for name, day in RELEASES.items() if day < self.start]
            return f"a build after {earlier[-1]}" if earlier else "a build before 0.97"
        return inside[0] if len(inside) == 1 else f"{inside[0]} to {inside[-1]}"

    @property
    def is_possible(self) -> bool:
        return self.start < self.end

    def is_after(self, change: date) -> bool | None:
        """Whether the change had been made; None if the markers do not say, or say both."""
        after, before = self.start >= change, self.end <= change
        return after if after != before else None


def splits_keep_type(span: Span) -> bool:
    return span.is_after(SPLITS_KEEP_TYPE) is not False


def release_span(release: str) -> Span:
    match = re.fullmatch(r"v?(0\.\d+)(?:\.\d+)?", release.strip())
    if match is None or match[1] not in RELEASES:
        raise UsageError(f"unknown LBANN release {release!r}. Choose one of {', '.join(RELEASES)}.")
    day = RELEASES[match[1]]
    return Span(day, date.fromordinal(day.toordinal() + 1))


def span_of_releases(oldest: str, newest: str) -> Span:
    """What is known from something that these releases, and builds from their development, wrote."""
    names, days = list(RELEASES), [date.min, *RELEASES.values(), date.max]
    return Span(days[names.index(oldest)], days[names.index(newest) + 2])


def span_of_version(version: str) -> Span:
    """The builds that report this number as their version."""
    days = list(_NUMBERED_FROM.values())
    following = [day for day in days if day > _NUMBERED_FROM[version]]
    return Span(_NUMBERED_FROM[version], following[0] if following else date.max)


def span_of(experiment: Experiment) -> Span:
    """What the file's markers say of its age."""
    span = Span()
    for marker in set(_markers(experiment)):
        span &= marker
    return span


def _markers(experiment: Experiment) -> Iterator[Span]:
    if experiment.place.line is None:
        yield Span(start=_BINARY_FILES)
    if experiment.trainer is not None:
        yield Span(start=_TRAINER)
    for reader in experiment.data_reader.reader if experiment.data_reader else ():
        if reader.has("image_preprocessor"):
            yield Span(end=TRANSFORMS)
        if any(map(reader.has, ("transforms", "sample_list", "tournament_percent", "tournament_fraction"))):
            yield Span(start=TRANSFORMS)
        if reader.has("fraction_of_data_to_use") or reader.has("validation_fraction"):
            yield Span(start=_FRACTIONS)
        if reader.has("percent_of_data_to_use") or reader.has("validation_percent"):
            yield Span(end=_FRACTIONS)
        if reader.has("python_dataset"):
            yield Span(start=DATATYPES_RENUMBERED)
    if (metadata := experiment.data_set_metadata) and metadata.schema and metadata.schema.has("image_height"):
        yield Span(start=TRANSFORMS)
    if (model := experiment.model) is None:
        return
    if model.has("procs_per_model"):
        yield Span(end=_PROCS_PER_TRAINER)
    if model.has("procs_per_trainer"):
        yield Span(start=_PROCS_PER_TRAINER)
    if any(model.has(name) for name in ("procs_per_trainer", "block_size", "num_parallel_readers")):
        yield Span(end=_TRAINER)
    if model.has("mini_batch_size"):
        yield Span(end=_MINI_BATCH_IN_TRAINER)
    if model.amp is not None:
        yield Span(start=DATATYPES_RENUMBERED)
    for weights in model.weights:
        if weights.initializer is not None:
            yield Span(start=_NESTED_INITIALIZERS)
        elif any(name.endswith("_initializer") for name in weights.given()):
            yield Span(end=_NESTED_INITIALIZERS)
        if weights.has("sharding_strategy") or weights.datatype == "DEFAULT_DATATYPE":
            yield Span(start=DATATYPES_RENUMBERED)
    # Layers that differ in their names alone have the same markers.
    yield from (
        marker for layer in {_form(each): each for each in model.layer}.values() for marker in _layer_markers(layer)
    )


def _form(layer: LayerMessage) -> tuple[object, ...]:
    several = len(layer.parents) > 1 or len(layer.children) > 1 or len(layer.weights) > 1
    blocks = [id(value) for value in vars(layer).values() if isinstance(value, Message)]
    return several, layer.quoted, layer.grid_tag, layer.datatype, *vars(layer), *blocks


def _layer_markers(layer: LayerMessage) -> Iterator[Span]:
    if layer.quoted:
        yield Span(end=_REPEATED_FIELDS)
    elif len(layer.parents) > 1 or len(layer.children) > 1 or len(layer.weights) > 1:
        yield Span(start=_REPEATED_FIELDS)
    if layer.grid_tag is not None or layer.datatype == "DEFAULT_DATATYPE":
        yield Span(start=DATATYPES_RENUMBERED)
    for name, params in vars(layer).items():
        if name == "operator_layer":
            yield Span(start=_OPERATOR_LAYERS)
            # Before the renumbering, an operator's type had to have the same number as its layer's.
            if any(op.input_datatype in ("1", "FLOAT") for op in params.ops) and not layer.datatype:
                yield Span(start=DATATYPES_RENUMBERED)
        elif name in KIND_BY_OLD_FIELD:
            yield Span(end=_DATA_FIELDS)
        elif isinstance(params, Message):
            yield from _parameter_markers(name, params)


def _parameter_markers(kind: str, params: Message) -> Iterator[Span]:
    if FIRST_RELEASE.get(kind) == "0.105" or params.has("start_dim"):
        yield Span(start=DATATYPES_RENUMBERED)
    if kind == "layer_norm" and (params.has("scale") or params.has("bias")):
        yield Span(start=RELEASES["0.103"])
    if kind in FIRST_RELEASE:
        yield Span(start=span_of_releases(FIRST_RELEASE[kind], "0.105").start)
    if kind == "zero" or params.has("slice_axis") or params.has("concatenation_axis"):
        yield Span(end=_AXIS_FIELDS)
    if params.has("training_only"):
        yield Span(start=NOISE_AT_INFERENCE)
    if params.has("io_buffer"):
        yield Span(end=BARE_INPUT_HAS_ONE_OUTPUT)
    if params.has("pooling_layer"):
        yield Span(end=_UNPOOLING_BY_HINT)
    if params.has("target_mode"):
        yield Span(end=_DATA_FIELDS)
    if params.has("data_field"):
        yield Span(start=_DATA_FIELDS)
    if isinstance(params, OldConvolution):
        changed = _NEW_DECONVOLUTION if kind == "deconvolution" else _NEW_CONVOLUTION
        yield Span(start=changed) if params.has("out_channels") else Span(end=changed)
    elif params.quoted:
        yield Span(end=_REPEATED_FIELDS)
    elif any(params.has(name) for name in _NUMBER_LISTS):
        yield Span(start=_REPEATED_FIELDS)
