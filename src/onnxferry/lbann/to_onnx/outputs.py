"""Chooses a model's outputs. Nothing in an LBANN file marks its predictions."""

from collections.abc import Iterable, Sequence

from onnxferry.errors import OnnxferryError, did_you_mean
from onnxferry.lbann.model.network import SINKS, Network, Tensor
from onnxferry.lbann.to_onnx.layers import CONVERTERS


def choose_outputs(network: Network, names: Sequence[str], *, with_losses: bool) -> list[Tensor]:
    chosen = [tensor for name in names for tensor in _named(network, name)] or _stated(network) or predictions(network)
    return list(dict.fromkeys([*chosen, *(map(Tensor, network.terms) if with_losses else ())]))


def _stated(network: Network) -> list[Tensor]:
    """The outputs that `to-lbann` noted in the file, if they are all still there."""
    if not network.stated_outputs:
        return []
    tensors = {str(tensor): tensor for layer in network.order for tensor in layer.outputs()}
    return [tensors[name] for name in network.stated_outputs] if tensors.keys() >= set(network.stated_outputs) else []


def predictions(network: Network) -> list[Tensor]:
    """The learned operands of the losses, and the layers that nothing reads; failing those, the losses."""
    learned: set[str] = set()
    after_loss: set[str] = set()
    terms = set(network.terms)
    found: list[Tensor] = []
    for layer in network.order:
        layer_type = CONVERTERS[layer.kind]
        if layer_type.is_loss:
            found += [tensor for tensor in layer.inputs if tensor.layer in learned and tensor.layer not in after_loss]
        if layer_type.uses_weights(layer.params) or not learned.isdisjoint(layer.parents):
            learned.add(layer.name)
        if layer_type.is_loss or not after_loss.isdisjoint(layer.parents):
            after_loss.add(layer.name)
        if not layer.children and layer.kind not in SINKS and layer.kind != "input" and layer.name not in terms:
            found += layer.outputs()
    if found:
        return _in_file_order(network, found)
    if network.terms:
        return [Tensor(name) for name in network.terms]
    into_sinks = [tensor for layer in network.order if layer.kind in SINKS for tensor in layer.inputs]
    return _in_file_order(network, into_sinks) or [Tensor(name) for name in network.layers]


def _in_file_order(network: Network, tensors: Iterable[Tensor]) -> list[Tensor]:
    position = {name: index for index, name in enumerate(network.layers)}
    return sorted(set(tensors), key=lambda tensor: (position[tensor.layer], tensor.output))


def _named(network: Network, name: str) -> list[Tensor]:
    """All outputs of a layer, or one by the name of its tensor."""
    if layer := network.layers.get(name):
        # An old input layer's targets are named on their own, since their shape is often unknown.
        return [Tensor(name)] if layer.kind == "input" else layer.outputs()
    layer = network.layers.get(name.rpartition("_")[0])
    if tensors := [tensor for tensor in layer.outputs() if str(tensor) == name] if layer else []:
        return tensors
    raise OnnxferryError(
        f"{network.place.file}: --output names {name!r}, which is neither a layer of this model nor a layer's "
        f"output.{did_you_mean(name, network.layers)}"
    )
