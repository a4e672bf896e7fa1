"""Infers the shape of an input from the layers around it, from their stored weights, and from LBANN's dumps and log.

A wrong number of entries shows as soon as the model is fed, but the right number in a wrong shape need not. So a bare
number of entries counts only where every layer that sees the input's shape computes the same for any shape.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from onnxferry.lbann.facts import Fact
from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.experiment_messages import ValueInitializer
from onnxferry.lbann.model.launches import Launch
from onnxferry.lbann.model.network import Dims, Layer, Network, Tensor
from onnxferry.lbann.model.topology import readers_of
from onnxferry.lbann.to_onnx.layers import CONVERTERS
from onnxferry.lbann.to_onnx.layers.reader_sizes import asks_reader
from onnxferry.lbann.weights import Snapshot

# Gives the shape of a dumped tensor, or for a text dump its number of entries. None if it was not dumped.
DumpLookup = Callable[[Tensor], Dims | int | None]

_IMAGE_LAYERS = frozenset({"rotation", "composite_image_transformation", "cutout"})
# Layers whose parents and output have one shape, which does not affect their values.
_ANY_SHAPE = ({kind for kind, declared in CONVERTERS.items() if declared.hint == "shape"} - _IMAGE_LAYERS) | {
    *("identity", "split", "stop_gradient", "dropout", "selu_dropout", "identity_zero", "evaluation", "dummy"),
    *("leaky_relu", "elu", "softmax", "log_softmax", "sum", "weighted_sum", "hadamard"),
    *("entrywise_batch_normalization", "entrywise_scale_bias"),
}
# Layers that keep the shape too, and have weights for each channel.
_BY_CHANNEL = frozenset({"batch_normalization", "channelwise_scale_bias"})
# Layers that read their parents as one row of entries.
_FLATTENING = frozenset({"fully_connected", "reduction", "variance", "l1_norm", "l2_norm2", "one_hot"})
_EMBEDDINGS = frozenset({"embedding", "dist_embedding"})


class _Group(NamedTuple):
    """Tensors that must agree, and the layers that read them."""

    tensors: list[Tensor]
    readers: list[Layer]


class ShapeEvidence:
    def __init__(
        self, network: Network, snapshot: Snapshot | None, dumped: DumpLookup | None, launches: Sequence[Launch]
    ) -> None:
        self._network, self._snapshot, self._launches = network, snapshot, launches
        self._dumped = dumped or (lambda tensor: None)
        self._hinted: dict[str, list[Layer]] = {}
        for layer in network.order:
            if layer.hint is not None and CONVERTERS[layer.kind].hint == "size":
                self._hinted.setdefault(layer.hint, []).append(layer)

    def dims(self, tensor: Tensor) -> Fact[Dims] | None:
        """The shape of one sample and what shows it, or None if nothing does."""
        same_shape = self._group(tensor, through_reshapes=False)
        for each in same_shape.tensors:
            if isinstance(dims := self._dumped(each), tuple):
                return Fact(dims, f"the dump of {each.layer!r}")
        logged = {dims: each.source for each in self._launches for dims in each.input_dims.get(tensor, ())}
        if len(logged) == 1:
            return Fact(*logged.popitem())
        particular = [layer for layer in same_shape.readers if not self._takes_a_vector(layer)]
        for each in same_shape.tensors:
            declared = self._declared_dims(self._network.layers[each.layer])
            if declared and (each == tensor or len(declared) > 1 or not particular):
                return Fact(declared, f"layer {each.layer!r}")
        size = next(self._sizes(self._group(tensor, through_reshapes=True)), None)
        if size is not None and not particular:
            return Fact((size.value,), size.source)
        return self._from_slices(particular, size) or self._from_embeddings(particular)

    def output_size(self, layer: Layer) -> Fact[int] | None:
        """The number of neurons of a fully connected layer, as its stored weights show it."""
        if not isinstance(layer.params, messages.FullyConnected) or not (shape := self._linearity_shape(layer)):
            return None
        return Fact(shape[1] if layer.params.transpose else shape[0], f"the weights of {layer.name!r}")

    def _takes_a_vector(self, layer: Layer) -> bool:
        """Whether it is safe to give the layer a vector in place of a sample of unknown shape."""
        if layer.kind in _BY_CHANNEL:
            # If the sample had fewer channels than entries, the stored weights would not fit.
            return self._snapshot is not None
        return _passes_on(layer, through_reshapes=True) or _compares(layer) or layer.kind in _FLATTENING

    def _group(self, start: Tensor, *, through_reshapes: bool) -> _Group:
        """All tensors that have the shape of `start`, or else as many entries. The nearest come first."""
        tensors, seen, readers = [start], {start}, {}
        for tensor in tensors:
            layer = self._network.layers[tensor.layer]
            linked = [Tensor(each.name) for each in self._hinted.get(layer.name, ()) if not tensor.output]
            if layer.hint is not None and CONVERTERS[layer.kind].hint == "size":
                linked.append(Tensor(layer.hint))
            if _passes_on(layer, through_reshapes):
                linked += layer.inputs
            for reader in readers_of(self._network, tensor):
                if reader.name in readers:
                    continue
                readers[reader.name] = reader
                if _passes_on(reader, through_reshapes):
                    linked += [Tensor(reader.name), *reader.inputs]
                elif _compares(reader):
                    linked += reader.inputs
            tensors += [each for each in dict.fromkeys(linked) if each not in seen]
            seen.update(linked)
        return _Group(tensors, list(readers.values()))

    def _declared_dims(self, layer: Layer) -> Dims:
        """The shape that a layer states for its output. Empty if it states none."""
        params = layer.params
        if layer.hint is not None or layer.sized_by_reader:
            return ()
        dims: Dims = ()
        if isinstance(params, messages.FullyConnected):
            dims = () if asks_reader(params) else (params.num_neurons,)
        elif isinstance(params, messages.Constant):
            dims = params.num_neurons
        elif isinstance(params, messages.Gaussian | messages.Uniform | messages.Bernoulli):
            dims = params.neuron_dims
        elif isinstance(params, messages.OneHot):
            dims = (params.size,)
        elif layer.kind in ("reshape", "weights_layer", "tessellate"):
            dims = params.dims  # type: ignore[attr-defined]
        return tuple(dims) if min(dims, default=0) > 0 else ()

    def _sizes(self, group: _Group) -> Iterator[Fact[int]]:
        for tensor in group.tensors:
            layer = self._network.layers[tensor.layer]
            if dims := self._declared_dims(layer):
                yield Fact(math.prod(dims), f"layer {layer.name!r}")
            elif size := self.output_size(layer):
                yield size
        for layer in group.readers:
            if isinstance(layer.params, messages.FullyConnected) and (shape := self._linearity_shape(layer)):
                yield Fact(shape[0] if layer.params.transpose else shape[1], f"the weights of {layer.name!r}")
        for tensor in group.tensors:
            if dumped := self._dumped(tensor):
                yield Fact(dumped if isinstance(dumped, int) else math.prod(dumped), f"the dump of {tensor.layer!r}")

    def _linearity_shape(self, layer: Layer) -> tuple[int, int] | None:
        params = layer.params
        assert isinstance(params, messages.FullyConnected)
        name = layer.weights[0] if layer.weights else f"{layer.name}_linearity_weights"
        if self._snapshot is not None:
            return self._snapshot.shape(name)
        declared = self._network.weights.get(name)
        initializer = declared.initializer[1] if declared and declared.initializer else None
        if not isinstance(initializer, ValueInitializer) or not self._declared_dims(layer):
            return None
        inputs, rest = divmod(initializer.numbers.size, params.num_neurons)
        if rest or not inputs:
            return None
        return (inputs, params.num_neurons) if params.transpose else (params.num_neurons, inputs)

    def _from_slices(self, readers: list[Layer], size: Fact[int] | None) -> Fact[Dims] | None:
        """A sample that is sliced along its first axis is taken to be a vector that ends at the last slice point."""
        slices = [layer for layer in readers if layer.kind == "slice"]
        embeddings = [layer for layer in readers if layer.kind in _EMBEDDINGS]
        joins = [layer for layer in readers if layer.kind == "concatenation"]
        if len(slices) + len(embeddings) + len(joins) < len(readers) or not all(map(_last_point, slices)):
            return None
        # An embedding keeps the first axis.
        for layer in embeddings:
            slices += filter(_last_point, self._group(Tensor(layer.name), through_reshapes=False).readers)
        if not slices:
            return None
        last = max(slices, key=_last_point)
        if size is not None and size.value != _last_point(last):
            # Slices may leave out the end of a vector, but then the sample could also be rows of several entries.
            is_vector = _last_point(last) < size.value < 2 * _last_point(last)
            return Fact((size.value,), size.source) if is_vector else None
        return Fact((_last_point(last),), f"the slice points of {last.name!r}")

    def _from_embeddings(self, readers: list[Layer]) -> Fact[Dims] | None:
        """The number of tokens, where their embeddings are read as one vector of a known size."""
        if not readers or any(layer.kind not in _EMBEDDINGS for layer in readers):
            return None
        later = (each for layer in readers for each in self._group(Tensor(layer.name), through_reshapes=False).readers)
        size = next(self._sizes(self._group(Tensor(readers[0].name), through_reshapes=True)), None)
        width = readers[0].params.embedding_dim  # type: ignore[attr-defined]
        if size is None or width < 1 or size.value % width:
            return None
        if any(layer.kind in _BY_CHANNEL or not self._takes_a_vector(layer) for layer in later):
            return None
        return Fact((size.value // width,), size.source)


def _passes_on(layer: Layer, through_reshapes: bool) -> bool:
    """Whether the output is like the parents: in shape, or with `through_reshapes` in its number of entries."""
    if layer.kind == "reshape":
        return through_reshapes or not _gives_new_shape(layer)
    if isinstance(layer.params, messages.Softmax):
        return layer.params.softmax_mode != "channel"
    if isinstance(layer.params, messages.LayerNorm):
        return layer.params.start_dim == 0
    return (layer.kind in _ANY_SHAPE or layer.kind in _BY_CHANNEL) and (through_reshapes or layer.hint is None)


def _gives_new_shape(layer: Layer) -> bool:
    assert isinstance(layer.params, messages.Reshape)
    return bool(layer.params.dims or layer.hint or layer.sized_by_reader)


def _compares(layer: Layer) -> bool:
    """Whether its parents have one shape."""
    if isinstance(layer.params, messages.CrossEntropy):
        return not layer.params.use_labels
    return CONVERTERS[layer.kind].same_shapes or layer.kind == "mean_squared_error"


def _last_point(layer: Layer) -> int:
    """Of a slice along the first axis whose points are in the file; 0 for any other layer."""
    params = layer.params
    if not isinstance(params, messages.SliceLayer) or params.axis != 0:
        return 0
    return 0 if asks_reader(params) else max([0, *params.slice_points])
