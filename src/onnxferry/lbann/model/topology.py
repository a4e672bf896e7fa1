"""LBANN's graph rules: which output feeds which child, and the order in which layers can run."""

from collections.abc import Iterator

from onnxferry.errors import OnnxferryError, did_you_mean, listed
from onnxferry.lbann.model.layer_messages import Input, Slice
from onnxferry.lbann.model.network import SINKS, Layer, Tensor

_ONE_OUTPUT_PER_CHILD = frozenset({"slice", "cross_grid_sum", "cross_grid_sum_slice"})


def complete_edges(layers: dict[str, Layer]) -> None:
    """Lists every edge at both ends: a layer's own entries first, then those that others declare, in file order."""
    parents: dict[str, dict[str, None]] = {}
    children: dict[str, dict[str, None]] = {}
    for name, layer in layers.items():
        for role, others in (("parent", layer.parents), ("child", layer.children), ("hint layer", [layer.hint])):
            for other in others:
                if other is not None and other not in layers:
                    raise layer.error(f"its {role} {other!r} does not exist.{did_you_mean(other, layers)}")
                if other == name:
                    raise layer.error(f"it is its own {role}, which makes a cycle. Remove that entry.")
        # As in LBANN, a repeated name counts once.
        parents[name], children[name] = dict.fromkeys(layer.parents), dict.fromkeys(layer.children)
    for name, layer in layers.items():
        for parent in layer.parents:
            children[parent].setdefault(name)
        for child in layer.children:
            parents[child].setdefault(name)
    for name, layer in layers.items():
        layer.parents, layer.children = list(parents[name]), list(children[name])


def assign_tensors(layers: dict[str, Layer]) -> None:
    """Gives each layer its outputs, and its parents' tensors as inputs."""
    read_by: dict[tuple[str, str], int] = {}
    for layer in layers.values():
        if layer.kind in SINKS and layer.children:
            raise layer.error(f"it has no output, so it cannot be the parent of {layer.children[0]!r}.")
        if isinstance(layer.params, Input):
            layer.output_count = len(layer.params.output_fields)
        elif isinstance(layer.params, Slice) and not layer.children:
            layer.output_count = max(len(layer.params.slice_points) - 1, 1)
        elif layer.kind in _ONE_OUTPUT_PER_CHILD:
            layer.output_count = len(layer.children) or 1
        if layer.output_count > 1:
            read_by.update({(layer.name, child): index for index, child in enumerate(layer.children)})
    for layer in layers.values():
        layer.inputs = [Tensor(parent, read_by.get((parent, layer.name), 0)) for parent in layer.parents]


def prerequisites(layer: Layer) -> list[str]:
    """The layers whose values or shapes this one needs."""
    writers = [tensor.layer for tensor in layer.overwritten.values() if tensor is not None]
    return [*layer.parents, *writers, *([] if layer.hint is None else [layer.hint])]


def execution_order(layers: dict[str, Layer]) -> list[Layer]:
    """The file's order, with each layer's prerequisites moved before it. It does not recurse: models can be deep."""
    order: list[Layer] = []
    done: set[str] = set()
    for start in layers.values():
        if start.name in done:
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


def _cycle(layer: Layer, path: list[str]) -> OnnxferryError:
    members = [layer.name, *reversed(path[path.index(layer.name) + 1 :])]
    return layer.error(f"it depends on itself, through the cycle {listed(members)}. Remove one of those edges.")
