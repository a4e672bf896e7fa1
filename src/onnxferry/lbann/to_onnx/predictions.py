"""Finds a model's predictions from its graph and its objective. Nothing in an LBANN file marks them.

The network proper ends at the last layers that apply weights. What follows is activation up to some point, and loss
from there on. The predictions are the tensors that cross that point.
"""

import enum
import functools
from collections import defaultdict, deque
from collections.abc import Iterable

from onnxferry.lbann.model.layer_messages import CrossEntropy, WeightedSum
from onnxferry.lbann.model.network import SINKS, Layer, Network, Tensor
from onnxferry.lbann.model.schema import Message
from onnxferry.lbann.model.topology import after, before
from onnxferry.lbann.to_onnx.layers import CONVERTERS
from onnxferry.lbann.to_onnx.layers.noise import NOISE

_REDUCTIONS = frozenset({"reduction", "multidim_reduction", "batchwise_reduce_sum", "variance", "covariance"})
# Layers of which losses are built, and with which networks do not end.
_LOSS_ARITHMETIC = _REDUCTIONS | {
    *("log", "log1p", "log_sigmoid", "negative", "square", "abs", "pow"),
    *("add_constant", "subtract_constant", "constant_subtract", "clamp", "max_constant", "min_constant"),
}
# Layers by which a network mixes its input into its result, as in a skip connection or a graph convolution.
_MIXING = frozenset({"add", "sum", "concatenation", "matmul", "gather", "scatter"})
_RESCALING = frozenset({"scale", "add_constant", "subtract_constant", "weighted_sum"})
_COPIES = frozenset({"identity", "split", "reshape"})


class LayerRole(enum.Enum):
    PREDICTION = "prediction"
    SAMPLE = "generated sample"
    UNREAD = "read by no layer"
    SCORE = "discriminator's score"
    CODE = "latent code"
    PENALIZED = "penalized by the objective"
    LOSS = "loss or metric"


class Candidates:
    """The tensors that a user may want as outputs.

    Attributes:
        roles: Each candidate with what it seems to be.
        defaults: Those to serve, in the file's order, but with the steps of a recurrent network first to last.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._layers = network, network.layers
        self._after, self._before = functools.partial(after, network), functools.partial(before, network)
        self._mark_dependencies()
        self._mark_losses()
        self.roles = self._loss_operands()
        self._find_generators()
        main = self._having(LayerRole.PREDICTION, LayerRole.SAMPLE) or self._having(
            LayerRole.SCORE, LayerRole.PENALIZED
        )
        unread = self._unread(only_results=bool(main and network.terms))
        terms = [Tensor(name) for name in network.terms]
        self.roles = dict.fromkeys(terms, LayerRole.LOSS) | dict.fromkeys(unread, LayerRole.UNREAD) | self.roles
        into_sinks = [tensor for layer in network.order if layer.kind in SINKS for tensor in layer.inputs]
        self.defaults = (
            self._steps_in_order(self._in_file_order([*main, *unread]))
            or self._computed_operands()
            or list(dict.fromkeys(terms))
            or self._in_file_order(into_sinks)
            or [Tensor(name) for name in network.layers]
        )

    def _computed_operands(self) -> list[Tensor]:
        """In a model without weights: what the terms compare with a target, unless it is a mere piece of the data."""
        rearranging = _COPIES | {"input", "slice"}
        computed = self._after(layer.name for layer in self._network.order if layer.kind not in rearranging)
        losses = [self._layers[name] for name in self._network.terms if CONVERTERS[self._layers[name].kind].is_loss]
        operands = [layer.inputs[0] for layer in losses if len(layer.inputs) == 2]
        return self._in_file_order([tensor for tensor in operands if tensor.layer in computed])

    def _mark_dependencies(self) -> None:
        order = self._network.order
        weighted = {layer.name for layer in order if CONVERTERS[layer.kind].uses_weights(layer.params)}
        # A weights layer that is never trained is a constant, such as a mask.
        tables = {name for name in weighted if not self._layers[name].parents and self._is_fixed(self._layers[name])}
        weighted = weighted - tables or weighted
        self._learned = self._after(weighted)
        self._from_input = self._after(layer.name for layer in order if layer.kind == "input")
        self._from_noise = self._after(layer.name for layer in order if layer.kind in NOISE)
        varying = self._varying = self._from_input | self._from_noise
        reducing = (layer.name for layer in order if layer.kind in _REDUCTIONS or CONVERTERS[layer.kind].is_loss)
        reduced = self._after(reducing, stop_at=weighted)
        # The layers that apply weights: their own, or those of a weights layer. A weight on a loss does not count.
        fixed = self._learned - varying
        self._applying = {name for name in weighted if self._layers[name].parents} | {
            name for name in varying - reduced if not fixed.isdisjoint(self._layers[name].parents)
        }
        self._inner = self._strictly_before(self._applying)

    @functools.cached_property
    def _depth(self) -> dict[str, int]:
        """How many times weights were applied on the longest way to each layer."""
        depth: dict[str, int] = {}
        for layer in self._network.order:
            depth[layer.name] = max(map(depth.__getitem__, layer.parents), default=0) + (layer.name in self._applying)
        return depth

    def _mark_losses(self) -> None:
        body = self._inner | self._applying
        tail = [layer for layer in self._network.order if layer.name in self._learned and layer.name not in body]
        losses = [layer for layer in tail if CONVERTERS[layer.kind].is_loss]
        ends = {*self._network.terms, *(layer.name for layer in tail if layer.kind == "evaluation")}
        objective = self._before([*ends, *(layer.name for layer in losses)])
        tail = [layer for layer in tail if layer.name in objective]
        pairs = {layer.name for layer in losses if len(layer.parents) == 2}
        errors = {layer.name for layer in tail if _is_difference(layer) and self._targets(layer)}
        # Whatever is compared with a target is a prediction, however it was computed.
        compared = self._strictly_before(pairs | errors)
        measured = self._strictly_before(layer.name for layer in losses)
        self._comparisons = pairs | (errors - compared)
        self._loss: set[str] = set()
        for layer in tail:
            if layer.name in self._comparisons or not self._loss.isdisjoint(layer.parents):
                starts_loss = True
            elif layer.name in compared:
                starts_loss = False
            elif CONVERTERS[layer.kind].is_loss or (_is_difference(layer) and layer.name in self._varying):
                starts_loss = True
            else:
                starts_loss = layer.name not in measured and (layer.name in ends or self._looks_like_a_loss(layer))
            if starts_loss:
                self._loss.add(layer.name)
        # The layers that are trained towards a target in the data.
        self._supervised = self._before(name for name in self._loss if self._targets(self._layers[name]))

    def _looks_like_a_loss(self, layer: Layer) -> bool:
        is_similarity = layer.kind == "matmul" and self._learned.issuperset(layer.parents)
        meets_target = any(name not in self._inner or layer.kind not in _MIXING for name in self._targets(layer))
        return layer.kind in _LOSS_ARITHMETIC or is_similarity or meets_target

    def _targets(self, layer: Layer) -> list[str]:
        """The parents that come from the data without passing any weights."""
        return [name for name in layer.parents if name in self._from_input and name not in self._learned]

    def _loss_operands(self) -> dict[Tensor, LayerRole]:
        results = self._after(self._applying - self._inner)
        found = [
            (tensor, layer)
            for layer in self._network.order
            if layer.name in self._loss
            for tensor in layer.inputs
            if tensor.layer in self._learned and tensor.layer not in self._loss
        ]
        predicted = [
            (tensor, reader)
            for tensor, reader in found
            if tensor.layer in results or reader.name in self._comparisons or reader.name in self._supervised
        ]
        # Operators can read a prediction and also a function of it, such as its exponential.
        readers = (child for tensor, _ in predicted for child in self._layers[tensor.layer].children)
        derived = self._after(set(readers) - self._applying, stop_at=self._applying)
        roles = {tensor: LayerRole.PENALIZED for tensor, _ in found if tensor.layer not in results}
        for tensor, reader in predicted:
            is_stated = reader.name in self._comparisons or CONVERTERS[reader.kind].is_loss
            if is_stated or tensor.layer not in derived:
                roles.pop(tensor, None)
                roles[self._uncut(tensor, reader)] = LayerRole.PREDICTION
        return roles

    def _uncut(self, tensor: Tensor, reader: Layer) -> Tensor:
        """The prediction as it was before it was cut or transposed to suit the loss."""
        whole, layer = tensor, self._layers[tensor.layer]
        by_position = isinstance(reader.params, CrossEntropy) and reader.params.use_labels
        # A loss layer names what was trained, unless it takes a class for each position.
        may_be_cut = by_position or not CONVERTERS[reader.kind].is_loss
        while len(layer.inputs) == 1 and layer.kind in _COPIES | {"slice", "permute"}:
            by_position = by_position or layer.kind not in _COPIES
            if (
                layer.kind == "slice"
                and may_be_cut
                and (len(layer.children) == 1 or reader.name not in self._comparisons)
            ):
                whole = layer.inputs[0]
            layer = self._layers[layer.parents[0]]
        # A language model. Its users sample from the logits.
        if by_position and layer.kind == "channelwise_softmax" and layer.inputs:
            return layer.inputs[0]
        return whole

    def _find_generators(self) -> None:
        """A discriminator has no target in the data, and judges a real sample and a generated one alike."""
        unsupervised = (self._applying & self._before(self._loss)) - self._supervised
        on_real, on_generated = self._discriminator_layers(unsupervised)
        self._judging = self._after(on_real | on_generated) - self._supervised
        generating = (self._before(on_generated) & self._applying) - self._judging
        generating -= self._before(on_real)
        if not generating:
            self._judging = set()
            return
        last = generating - self._strictly_before(generating)
        # A second copy of the discriminator may have weights of its own.
        self._judging |= self._after((self._after(last) - generating) & unsupervised) - self._supervised
        rescalings = [
            (layer.kind, layer.params)
            for layer in map(self._layers.__getitem__, self._before(on_real) - self._learned)
            if layer.kind in _RESCALING
        ]
        for tensor in self.roles:
            if tensor.layer in self._judging:
                self.roles[tensor] = LayerRole.SCORE
        encoding = self._strictly_before(tensor.layer for tensor in self._having(LayerRole.PREDICTION))
        for name in sorted(last):
            sample = Tensor(self._last_activation(name, rescalings))
            if self.roles.get(sample) is not LayerRole.PREDICTION:
                self.roles[sample] = LayerRole.CODE if sample.layer in encoding else LayerRole.SAMPLE

    def _discriminator_layers(self, candidates: set[str]) -> tuple[set[str], set[str]]:
        """Those that see the real samples, and those that see the generated ones."""
        users: defaultdict[str, list[str]] = defaultdict(list)
        for layer in self._network.order:
            if layer.name in candidates and layer.weights:
                users[layer.weights[0]].append(layer.name)
        # The same weights stand deeper in the graph where a generator comes before them.
        shared = [names for names in users.values() if len({self._depth[name] for name in names}) > 1]
        on_real = {min(names, key=self._depth.__getitem__) for names in shared}
        deeper = {name for names in shared for name in names} - self._after(on_real)
        # Where only the generator is trained, the discriminator is the frozen end of the network.
        trained = {name for name in self._applying if not self._is_fixed(self._layers[name])}
        frozen = (candidates & self._from_noise & self._after(trained)) - self._before(trained)
        return on_real, deeper | frozen

    def _last_activation(self, name: str, rescalings: list[tuple[str, Message]]) -> str:
        """The rescalings that real samples go through too are the discriminator's first steps."""
        while len(children := self._layers[name].children) == 1:
            child = self._layers[children[0]]
            if child.name in self._judging or child.kind in ("concatenation", "slice", "stop_gradient", *SINKS):
                break
            if (child.kind, child.params) in rescalings:
                break
            name = child.name
        return name

    def _unread(self, *, only_results: bool) -> list[Tensor]:
        terms = set(self._network.terms)
        leaves = [
            layer
            for layer in self._network.order
            if not layer.children and layer.kind not in SINKS and layer.kind != "input" and layer.name not in terms
        ]
        if only_results:
            results = self._learned - self._after(self._loss) - self._judging
            leaves = [layer for layer in leaves if layer.name in results and not self._is_spare_piece(layer)]
            return [tensor for layer in leaves for tensor in self._without_echo(layer)]
        return [tensor for layer in leaves for tensor in layer.outputs()]

    def _without_echo(self, layer: Layer) -> list[Tensor]:
        """A result may be joined to the input, so that both are dumped into one file."""
        if layer.kind == "concatenation" and self._targets(layer):
            return [tensor for tensor in layer.inputs if tensor.layer in self._learned]
        return layer.outputs()

    def _is_spare_piece(self, layer: Layer) -> bool:
        """A slice needs a child for each piece, wanted or not."""
        while layer.kind in _COPIES and layer.parents:
            layer = self._layers[layer.parents[0]]
        return layer.kind == "slice" and layer.name in self._inner

    def _is_fixed(self, layer: Layer) -> bool:
        declared = [self._network.weights[name] for name in layer.weights]
        return layer.frozen or (bool(declared) and not any(weights.has_optimizer for weights in declared))

    def _strictly_before(self, names: Iterable[str]) -> set[str]:
        return self._before(parent for name in names for parent in self._layers[name].parents)

    def _having(self, *roles: LayerRole) -> list[Tensor]:
        return [tensor for tensor, role in self.roles.items() if role in roles]

    def _in_file_order(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        position = {name: index for index, name in enumerate(self._layers)}
        return sorted(set(tensors), key=lambda tensor: (position[tensor.layer], tensor.output))

    def _steps_in_order(self, tensors: list[Tensor]) -> list[Tensor]:
        """LBANN's Python front end writes the last step first. Steps are results of the same last weights."""
        if len(tensors) < 2:
            return tensors
        head: dict[str, str] = {}
        for layer in self._network.order:
            if layer.name in self._applying or not layer.parents:
                head[layer.name] = layer.weights[0] if layer.weights else layer.name
            else:
                head[layer.name] = head[max(layer.parents, key=self._depth.__getitem__)]
        steps: defaultdict[str, deque[Tensor]] = defaultdict(deque)
        for tensor in sorted(tensors, key=lambda tensor: self._depth[tensor.layer]):
            steps[head[tensor.layer]].append(tensor)
        return [steps[head[tensor.layer]].popleft() for tensor in tensors]


def _is_difference(layer: Layer) -> bool:
    if isinstance(layer.params, WeightedSum):
        factors = layer.params.scaling_factors
        return min(factors, default=0) < 0 < max(factors, default=0)
    return layer.kind in ("subtract", "squared_difference")
