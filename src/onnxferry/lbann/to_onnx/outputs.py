"""Chooses the tensors at which the converted model starts and ends."""

from collections.abc import Sequence

from onnxferry.errors import InputError, did_you_mean, listed
from onnxferry.lbann.model.network import Network, Tensor
from onnxferry.lbann.model.topology import after
from onnxferry.lbann.to_onnx.predictions import Candidates, LayerRole


def choose_starts(network: Network, names: Sequence[str]) -> list[Tensor]:
    """The tensors that `--from` makes inputs."""
    return list(dict.fromkeys(tensor for name in names for tensor in _named(network, name, "--from")))


def choose_outputs(
    network: Network, names: Sequence[str], starts: Sequence[Tensor] = (), *, with_losses: bool
) -> list[Tensor]:
    chosen = [tensor for name in names for tensor in _named(network, name, "--output")] or _defaults(network, starts)
    return list(dict.fromkeys([*chosen, *(map(Tensor, network.terms) if with_losses else ())]))


def _defaults(network: Network, starts: Sequence[Tensor]) -> list[Tensor]:
    if not starts:
        return _stated(network) or Candidates(network).defaults
    readers = (layer.name for layer in network.order if not set(starts).isdisjoint(layer.inputs))
    later, candidates = after(network, readers), Candidates(network)
    others = [tensor for tensor, role in candidates.roles.items() if role is not LayerRole.LOSS]
    for choices in (_stated(network), candidates.defaults, others):
        if chosen := [tensor for tensor in choices if tensor.layer in later]:
            return chosen
    raise InputError(
        f"{network.place.file}: no prediction is computed from {listed(starts)}. Name the outputs with --output, "
        "or start at another layer. --list shows the candidates."
    )


def _stated(network: Network) -> list[Tensor]:
    """The outputs that `to-lbann` noted in the file, if they are all still there."""
    if not network.stated_outputs:
        return []
    tensors = {str(tensor): tensor for layer in network.order for tensor in layer.outputs()}
    return [tensors[name] for name in network.stated_outputs] if tensors.keys() >= set(network.stated_outputs) else []


def _named(network: Network, name: str, flag: str) -> list[Tensor]:
    """All outputs of a layer, or one by the name of its tensor."""
    if layer := network.layers.get(name):
        # An old input layer's targets are named on their own, since their shape is often unknown.
        return [Tensor(name)] if layer.kind == "input" else layer.outputs()
    layer = network.layers.get(name.rpartition("_")[0])
    if tensors := [tensor for tensor in layer.outputs() if str(tensor) == name] if layer else []:
        return tensors
    raise InputError(
        f"{network.place.file}: {flag} names {name!r}, which is neither a layer of this model nor a layer's "
        f"output.{did_you_mean(name, network.layers)}"
    )
