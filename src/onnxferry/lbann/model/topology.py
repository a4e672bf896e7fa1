"""LBANN's graph rules: which output feeds which child, and the order in which layers can run."""

from collections.abc import Iterator, Sequence

from onnxferry.errors import InputError, did_you_mean, listed
from onnxferry.lbann.model.layer_messages import InputLayer, SliceLayer
from onnxferry.lbann.model.network import SINKS, Layer, Tensor

_ONE_OUTPUT_PER_CHILD = frozenset({"slice", "cross_grid_sum", "cross_grid_sum_slice"})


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
        if isinstance(layer.params, InputLayer):
            layer.output_count = len(layer.params.output_fields)
        elif isinstance(layer.params, SliceLayer) and not layer.children:
            layer.output_count = max(len(layer.params.slice_points) - 1, 1)
        elif layer.kind in _ONE_OUTPUT_PER_CHILD:
            layer.output_count = len(layer.children) or 1
        if layer.output_count > 1:
            read_by.update({(layer.name, child): index for index, child in enumerate(layer.children)})
    for layer in layers.values():
        layer.inputs = [Tensor(parent, read_by.get((parent, layer.name), 0)) for parent in layer.parents]


def prerequisites(layer: Layer) -> Sequence[str]:
    """The layers whose values or shapes this one needs."""
    if layer.hint is None and not layer.overwritten:
        return layer.parents
    writers = [tensor.layer for tensor in layer.overwritten.values() if tensor is not None]
    return [*layer.parents, *writers, *([] if layer.hint is None else [layer.hint])]


def execution_order(layers: dict[str, Layer]) -> list[Layer]:
    """The file's order, with each layer's prerequisites moved before it. It does not recurse: models can be deep."""
    order: list[Layer] = []
    done: set[str] = set()
    for start in layers.values():
        if start.name in done:
            continue
        if done.issuperset(prerequisites(start)):
            done.add(start.name)
            order.append(start)
            continue
        path: dict[str, Iterator[str]] = {start.name: iter(prerequisites(start))}
        names = [start.name]
        while names:
            waiting = next((name for name in path[names[-1]] if name not in done), None)
            if waiting is None:
                finished = names.pop()
                del path[finished]
                done.add(finished)
                order.append(layers[finished])
            elif waiting in path:
                raise _cycle(layers[waiting], names)
            else:
                path[waiting] = iter(prerequisites(layers[waiting]))
                names.append(waiting)
    return order


def _cycle(layer: Layer, path: list[str]) -> InputError:
    members = [layer.name, *reversed(path[path.index(layer.name) + 1 :])]
    return layer.error(f"it depends on itself, through the cycle {listed(members)}. Remove one of those edges.")
