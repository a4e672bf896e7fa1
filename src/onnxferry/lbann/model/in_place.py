"""Follows the memory of LBANN 0.104 and 0.105, where a layer can overwrite what another has yet to read.

Those releases run some layers in place. They overlook that a tensor with several children is one buffer, so a child
that runs after such a layer reads its output instead. A model trained that way has learned with it.
"""

from dataclasses import dataclass, field, replace

from onnxferry.lbann.model.network import SINKS, Device, Layer, Network, Tensor
from onnxferry.lbann.model.topology import ONE_OUTPUT_PER_CHILD

_OVERWRITING = frozenset(
    """relu leaky_relu softmax log_softmax channelwise_softmax weighted_sum
    negative sign round ceil floor logical_not add_constant subtract_constant constant_subtract scale
    equal_constant not_equal_constant less_constant less_equal_constant greater_constant greater_equal_constant
    """.split()  # noqa: SIM905
)
# These run in place too, but change nothing at inference.
_PASSING = frozenset({"dropout", "selu_dropout", "identity_zero"})
# With one parent, their output is that parent's buffer.
_VIEWS = frozenset({"split", "identity", "reshape", "stop_gradient", "concatenation", "hadamard"})
# LBANN runs nothing in place after the first kind, whose outputs training needs, or before the second.
_KEEP_OUTPUTS = frozenset({"relu", "leaky_relu", "softmax", "log_softmax", "channelwise_softmax"})
_NEED_OWN_INPUTS = frozenset({"identity", "reshape", "identity_zero"})
_NEVER_SPLIT = SINKS | ONE_OUTPUT_PER_CHILD | {"split"}


@dataclass(eq=False, slots=True)
class _Step:
    """A layer as LBANN runs it. One that LBANN inserts has the layer that it follows."""

    index: int
    layer: Layer
    kind: str
    inserted: bool = False
    parents: list["_Step"] = field(default_factory=list)
    children: list["_Step"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _Buffer:
    # The layer that last overwrote it.
    writer: Layer | None = None
    # For a piece of a model-parallel slice, which shares part of another buffer.
    whole: "_Buffer | None" = None
    whole_writer: Layer | None = None
    partly_written: bool = False

    @property
    def stale_piece(self) -> bool:
        """Whether the buffer that this is a piece of has been overwritten since it was cut."""
        return self.whole is not None and not self.whole.partly_written and self.whole.writer is not self.whole_writer

    def content(self) -> Tensor | None:
        return None if self.writer is None or self.partly_written or self.stale_piece else Tensor(self.writer.name)


def may_overwrite(kind: str, parent_kind: str) -> bool:
    """Whether a layer may write into its only parent's output, in training or at inference."""
    return (kind in _OVERWRITING or kind in _PASSING) and parent_kind not in _KEEP_OUTPUTS


def prevents_in_place(child_kind: str) -> bool:
    return child_kind in _NEED_OWN_INPUTS


def keeps_output(kind: str) -> bool:
    """Whether a layer's backward pass reads its output."""
    return kind in _KEEP_OUTPUTS


def is_view(kind: str, data_layout: str) -> bool:
    """Whether the output of a layer with one parent is that parent's memory."""
    return kind in _VIEWS or (kind == "slice" and data_layout == "model_parallel")


def as_run_in_place(network: Network, device: Device) -> Network:
    """The network with `overwritten` set where a layer reads what another left in its input, or else unchanged."""
    if all(len(layer.children) < 2 for layer in network.order):
        return network
    order = _lbann_order(_steps(network))
    buffers: dict[tuple[_Step, _Step], _Buffer] = {}
    # What each buffer held when a layer of the model handed it on.
    handed_on: dict[tuple[str, str], Layer | None] = {}
    changed: dict[str, Layer] = {}
    for step in order:
        layer, inputs = step.layer, [buffers.pop((parent, step)) for parent in step.parents]
        if not step.inserted:
            for index, (name, buffer) in enumerate(zip(layer.parents, inputs, strict=True)):
                rewritten = buffer.writer is not None and buffer.writer is not handed_on[name, layer.name]
                if rewritten or buffer.stale_piece:
                    reader = changed.setdefault(layer.name, replace(layer, overwritten={}))
                    reader.overwritten[index] = buffer.content()
        shared = _shared_buffer(step, inputs, device)
        if shared is None and step.kind == "split":
            # It copied its input, but its children still share that one copy.
            shared = _Buffer()
        whole = _sliced_buffer(step, inputs, device)
        for child in step.children:
            buffers[step, child] = shared or _Buffer(whole=whole, whole_writer=whole.writer if whole else None)
        if not step.inserted:
            writer = shared.writer if shared else None
            handed_on.update({(layer.name, child): writer for child in layer.children})
    if not changed:
        return network
    layers = network.layers | changed
    return replace(network, layers=layers, order=[layers[step.layer.name] for step in order if not step.inserted])


def setup_order(network: Network) -> list[Layer]:
    """The order in which LBANN sets the layers up and runs them."""
    return [step.layer for step in _lbann_order(_steps(network)) if not step.inserted]


def _shared_buffer(step: _Step, inputs: list[_Buffer], device: Device) -> _Buffer | None:
    """The input's buffer, if the step's output is in it too. An overwriting step signs it."""
    if len(inputs) != 1 or not _same_memory(step.parents[0].layer, step.layer, device):
        return None
    buffer: _Buffer | None = inputs[0]
    if step.kind in _VIEWS:
        return buffer
    in_place = (
        may_overwrite(step.kind, step.parents[0].kind)
        and not step.layer.split_over_ranks
        and not any(prevents_in_place(child.kind) for child in step.children)
    )
    if not in_place:
        return None
    if step.kind in _OVERWRITING or (step.kind == "identity_zero" and step.layer.frozen):
        while buffer is not None:
            buffer.writer, buffer.partly_written = step.layer, buffer is not inputs[0]
            buffer = buffer.whole
    return inputs[0]


def _sliced_buffer(step: _Step, inputs: list[_Buffer], device: Device) -> _Buffer | None:
    is_piece = step.kind == "slice" and is_view(step.kind, step.layer.data_layout) and len(inputs) == 1
    return inputs[0] if is_piece and _same_memory(step.parents[0].layer, step.layer, device) else None


def _same_memory(parent: Layer, child: Layer, device: Device) -> bool:
    """Between layouts, devices, types or grids, LBANN copies."""

    def home(layer: Layer) -> tuple[object, ...]:
        on_cpu = device == "cpu" or layer.pinned_to_cpu or layer.kind == "input"
        return layer.data_layout, on_cpu, str(layer.dtype or "float32"), layer.grid

    return home(parent) == home(child)


def _steps(network: Network) -> list[_Step]:
    """The layers, then the evaluation, dummy and split layers that LBANN's setup appends, in its order."""
    steps = [_Step(index, layer, layer.kind) for index, layer in enumerate(network.layers.values())]
    by_name = {step.layer.name: step for step in steps}
    for step in steps:
        step.parents = [by_name[name] for name in step.layer.parents]
        step.children = [by_name[name] for name in step.layer.children]

    def append_after(parent: _Step, kind: str) -> _Step:
        # A split of another type than its neighbours makes LBANN copy.
        layer = parent.layer if network.splits_keep_type else replace(parent.layer, dtype=None)
        steps.append(_Step(len(steps), layer, kind, inserted=True, parents=[parent]))
        parent.children.append(steps[-1])
        return steps[-1]

    for name in network.terms:
        if by_name[name].kind != "evaluation":
            append_after(by_name[name], "evaluation")
    single = [step for step in by_name.values() if step.kind not in _NEVER_SPLIT]
    for step in single:
        if not step.children:
            append_after(step, "dummy")
    for step in single:
        if len(step.children) > 1 and step.layer.output_count == 1:
            readers, step.children = step.children, []
            split = append_after(step, "split")
            split.children = readers
            for reader in readers:
                reader.parents[reader.parents.index(step)] = split
    return steps


def _lbann_order(steps: list[_Step]) -> list[_Step]:
    """The given order if it is valid; else depth first from each step in turn, reversed. Inputs come first."""
    followers = [{child.index for child in step.children} for step in steps]
    indices = {step.layer.name: step.index for step in steps if not step.inserted}
    for step in steps:
        if step.layer.hint is not None and not step.inserted:
            followers[indices[step.layer.hint]].add(step.index)
    order = steps
    if any(min(after, default=len(steps)) <= index for index, after in enumerate(followers)):
        finished: dict[int, None] = {}
        visited: set[int] = set()
        stack = list(reversed(range(len(steps))))
        while stack:
            index = stack.pop()
            if index in visited:
                finished.setdefault(index)
            else:
                visited.add(index)
                stack += [index, *sorted(each for each in followers[index] if each not in visited)]
        order = [steps[index] for index in reversed(finished)]
    return sorted(order, key=lambda step: step.kind != "input")
