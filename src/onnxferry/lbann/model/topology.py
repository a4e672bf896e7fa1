"""LBANN's graph rules: which output feeds which child, what a layer reads, and the order in which layers can run."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from graphlib import CycleError

from onnxferry.errors import InputError, did_you_mean, listed
from onnxferry.graph.reachability import post_order, reached
from onnxferry.lbann.model.layer_messages import InputLayer, SliceLayer
from onnxferry.lbann.model.network import SINKS, Layer, Network, Tensor

ONE_OUTPUT_PER_CHILD = frozenset({"slice", "cross_grid_sum", "cross_grid_sum_slice"})


def complete_edges(layers: dict[str, Layer]) -> None:
    """Lists every edge at both ends: a layer's own entries first, then those that others declare, in file order."""
    for name, layer in layers.items():
        for other in (*layer.parents, *layer.children, layer.hint):
            if other is not None and (other == name or other not in layers):
                raise _bad_edge(layer, other, layers)
    declared = [(layer, len(layer.parents), len(layer.children)) for layer in layers.values()]
    for layer, parent_count, child_count in declared:
        for parent in layer.parents[:parent_count]:
            layers[parent].children.append(layer.name)
        for child in layer.children[:child_count]:
            layers[child].parents.append(layer.name)
    for layer in layers.values():
        # As in LBANN, a repeated name counts once.
        layer.parents, layer.children = [*dict.fromkeys(layer.parents)], [*dict.fromkeys(layer.children)]


def _bad_edge(layer: Layer, other: str, layers: dict[str, Layer]) -> InputError:
    role = "parent" if other in layer.parents else "child" if other in layer.children else "hint layer"
    if other == layer.name:
        return layer.error(f"it is its own {role}, which makes a cycle. Remove that entry.")
    return layer.error(f"its {role} {other!r} does not exist.{did_you_mean(other, layers)}")


def assign_tensors(layers: dict[str, Layer]) -> None:
    """Gives each layer its outputs, and its parents' tensors as inputs."""
    read_by: dict[tuple[str, str], int] = {}
    for layer in layers.values():
        if layer.kind in SINKS and layer.children:
            raise layer.error(f"it has no output, so it cannot be the parent of {layer.children[0]!r}.")
        layer.output_count = count_outputs(layer)
        if layer.output_count > 1:
            read_by.update({(layer.name, child): index for index, child in enumerate(layer.children)})
    for layer in layers.values():
        layer.inputs = [Tensor(parent, read_by.get((parent, layer.name), 0)) for parent in layer.parents]


def count_outputs(layer: Layer) -> int:
    if isinstance(layer.params, InputLayer):
        return len(layer.params.output_fields)
    if isinstance(layer.params, SliceLayer) and not layer.children:
        return max(len(layer.params.slice_points) - 1, 1)
    return max(len(layer.children), 1) if layer.kind in ONE_OUTPUT_PER_CHILD else 1


def readers_of(network: Network, tensor: Tensor) -> list[Layer]:
    layer = network.layers[tensor.layer]
    names = layer.children[tensor.output : tensor.output + 1] if layer.output_count > 1 else layer.children
    return [network.layers[name] for name in names]


def values_read(layer: Layer, layers: Mapping[str, Layer]) -> list[Tensor]:
    """Its parents' tensors, those that overwrote them, and for unpooling the same of its pooling layer."""
    if layer.hint is None and not layer.overwritten:
        return layer.inputs
    readers = _with_pooling(layer, layers)
    return [tensor for each in readers for tensor in (*each.inputs, *each.overwritten.values()) if tensor]


def _with_pooling(layer: Layer, layers: Mapping[str, Layer]) -> list[Layer]:
    """Unpooling finds the maxima again in what its pooling layer read, and takes only the shape of what that gave."""
    return [layer, layers[layer.hint]] if layer.kind == "unpooling" and layer.hint else [layer]


def tensors_needed(layer: Layer, layers: Mapping[str, Layer]) -> list[Tensor]:
    """Those whose values or shapes it reads."""
    values = values_read(layer, layers)
    return values if layer.hint is None else [*values, Tensor(layer.hint)]


def _prerequisites(layers: Mapping[str, Layer]) -> Callable[[str], Sequence[str]]:
    """Gives the layers of `tensors_needed`, by name."""

    def of(name: str) -> Sequence[str]:
        layer = layers[name]
        if layer.hint is None and not layer.overwritten:
            return layer.parents
        return [tensor.layer for tensor in tensors_needed(layer, layers)]

    return of


def needed_layers(network: Network, outputs: Iterable[Tensor]) -> set[str]:
    """The layers whose values or shapes the outputs need."""
    return reached((tensor.layer for tensor in outputs), _prerequisites(network.layers))


def computed_layers(network: Network, outputs: Iterable[Tensor], starts: Collection[Tensor]) -> list[Layer]:
    """The layers that the outputs' values are computed by, in order, if those of `starts` are given."""
    layers = network.layers
    wanted = reached(set(outputs).difference(starts), lambda each: values_read(layers[each.layer], layers), starts)
    computed = {each for tensor in wanted for each in _with_pooling(layers[tensor.layer], layers)}
    return [layer for layer in network.order if layer in computed]


def after(network: Network, names: Iterable[str], *, stop_at: Collection[str] = ()) -> set[str]:
    """These layers, their children, and so on."""
    return reached(names, lambda name: network.layers[name].children, stop_at)


def before(network: Network, names: Iterable[str], *, stop_at: Collection[str] = ()) -> set[str]:
    """These layers, their parents, and so on."""
    return reached(names, lambda name: network.layers[name].parents, stop_at)


def execution_order(layers: dict[str, Layer]) -> list[Layer]:
    """The file's order, with each layer's prerequisites moved before it."""
    try:
        return list(map(layers.__getitem__, post_order(layers, _prerequisites(layers))))
    except CycleError as error:
        first, *others = error.args[1]
        cause = f"it depends on itself, through the cycle {listed([first, *reversed(others)])}."
        raise layers[first].error(f"{cause} Remove one of those edges.") from None
