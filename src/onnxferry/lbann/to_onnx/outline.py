"""Lists a model's parts and candidate outputs, from which a user picks `--from` and `--output`."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxferry.lbann.model.network import Dims, Network, Tensor
from onnxferry.lbann.model.topology import after, before
from onnxferry.lbann.to_onnx.layers import CONVERTERS
from onnxferry.lbann.to_onnx.layers.noise import NOISE
from onnxferry.lbann.to_onnx.predictions import Candidates, LayerRole
from onnxferry.lbann.to_onnx.translate import Translation

_MOST_SOURCES = 100


@dataclass(frozen=True)
class ModelPart:
    """A tensor at which a converted model can start or end, with the layers that lead to it from earlier ones.

    Attributes:
        name: The tensor, as `--output` and `--from` take it.
        layer_type: The type of its layer.
        shape: That of one sample, or None if it is unknown.
        role: What it seems to be, such as "input (samples)", "noise", "latent code" or "prediction".
        is_default: Whether it is an output unless others are chosen.
        reads: The names of the earlier parts that this one is computed from, up to 100.
        layer_count: The number of its layers. One that several parts need counts for the first.
        parameter_count: The number of weights in those layers, as far as their shapes are known.
    """

    name: str
    layer_type: str
    shape: Dims | None
    role: str
    is_default: bool
    reads: tuple[str, ...]
    layer_count: int
    parameter_count: int


def outline(translation: Translation, defaults: Sequence[Tensor]) -> list[ModelPart]:
    """The parts in the order of execution. `translation` is of all layers."""
    c, network = translation.context, translation.context.network
    dims = {tensor: c.dims(value) for tensor, value in c.values.items()}
    found = Candidates(network).roles
    predicted = [tensor for tensor, role in found.items() if role is LayerRole.PREDICTION]
    roles = dict.fromkeys(defaults, LayerRole.PREDICTION.value)
    roles |= dict.fromkeys(_bottlenecks(network, predicted, dims), LayerRole.CODE.value)
    roles |= {tensor: role.value for tensor, role in found.items()}
    roles |= {Tensor(layer.name): "noise" for layer in network.order if layer.kind in NOISE}
    roles |= {tensor: f"input ({field})" for tensor, field in c.shapes.fields.items()}
    sizes: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for parameter in c.parameters:
        sizes[parameter.layer.name][parameter.names[0]] = math.prod(parameter.shape)
    parts, chosen, counted = [], set(defaults), set[str]()
    sources: dict[str, list[Tensor]] = {}
    for layer in network.order:
        nearest = (each for read in layer.inputs for each in ([read] if read in roles else sources[read.layer]))
        sources[layer.name] = list(dict.fromkeys(nearest))[:_MOST_SOURCES]
        for tensor in filter(roles.__contains__, layer.outputs()):
            members = before(network, [layer.name], stop_at=counted)
            counted |= members
            weights = {name: size for member in members for name, size in sizes[member].items()}
            part = ModelPart(
                name=str(tensor),
                layer_type=layer.kind,
                shape=dims.get(tensor),
                role=roles[tensor],
                is_default=tensor in chosen,
                reads=tuple(map(str, sources[layer.name])),
                layer_count=len(members),
                parameter_count=sum(weights.values()),
            )
            parts.append(part)
    return parts


def _bottlenecks(network: Network, predictions: Sequence[Tensor], dims: Mapping[Tensor, Dims]) -> list[Tensor]:
    """For each prediction, the last of the smallest tensors on the chain that leads to it, if a decoder follows it."""
    weighted = {layer.name for layer in network.order if CONVERTERS[layer.kind].uses_weights(layer.params)}
    learned, visited, found = after(network, weighted), set(), []
    for prediction in predictions:
        smallest, tensor, has_decoder = prediction, prediction, False
        while tensor in dims and tensor not in visited:
            visited.add(tensor)
            if has_decoder and math.prod(dims[tensor]) < math.prod(dims[smallest]):
                smallest = tensor
            has_decoder = has_decoder or tensor.layer in weighted
            sources = [source for source in network.layers[tensor.layer].inputs if source.layer in learned]
            if len(sources) == 1:
                tensor = sources[0]
        if smallest != prediction:
            found.append(smallest)
    return found
