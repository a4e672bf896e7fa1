"""Which layers lie before or after others."""

from collections.abc import Callable, Collection, Iterable

from onnxferry.lbann.model.network import Network


def after(network: Network, names: Iterable[str], *, stop_at: Collection[str] = ()) -> set[str]:
    """These layers and all that read their values. The search enters no layer of `stop_at`."""
    return _reached(names, lambda name: network.layers[name].children, stop_at)


def before(network: Network, names: Iterable[str], *, stop_at: Collection[str] = ()) -> set[str]:
    """These layers and all whose values they read. The search enters no layer of `stop_at`."""
    return _reached(names, lambda name: network.layers[name].parents, stop_at)


def _reached(names: Iterable[str], neighbours: Callable[[str], list[str]], stop_at: Collection[str]) -> set[str]:
    reached = set(names)
    pending = list(reached)
    while pending:
        for name in neighbours(pending.pop()):
            if name not in reached and name not in stop_at:
                reached.add(name)
                pending.append(name)
    return reached
