"""The shapes of a model's inputs: given by the user, told by the data reader, or inferred."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from onnxferry.errors import InputError, UsageError, did_you_mean, listed
from onnxferry.lbann.data import DataSource, UnknownShapeError
from onnxferry.lbann.facts import Fact
from onnxferry.lbann.model.layer_messages import InputLayer
from onnxferry.lbann.model.limits import MAX_RANK
from onnxferry.lbann.model.network import Dims, Layer, Network, Tensor

GIVEN, FROM_READER = "--input", "the data reader"


class Evidence(Protocol):
    """What the model itself, its weights and its dumps show."""

    def dims(self, tensor: Tensor) -> Fact[Dims] | None: ...

    def output_size(self, layer: Layer) -> Fact[int] | None: ...


def input_flag(tensor: Tensor) -> str:
    return f"--input {tensor if tensor.output else tensor.layer}=D1,D2,..."


class InputShapes:
    """The shape of one sample for each input.

    Args:
        network: The model.
        source: Its data readers.
        given: The user's shapes, by the names that `--input` takes.
        starts: The tensors that `--from` makes inputs.
        evidence: Asked where neither the user nor a reader tells a shape.
        wanted: The tensors to ask it about. The shapes of others are never inferred, so they cannot cause a refusal.
    """

    def __init__(
        self,
        network: Network,
        source: DataSource,
        given: Mapping[str, Sequence[int]],
        starts: Collection[Tensor] = (),
        evidence: Evidence | None = None,
        wanted: Collection[Tensor] = (),
    ) -> None:
        self.source, self.evidence = source, evidence
        self._network, self._starts, self._wanted = network, starts, wanted
        # The reader's field behind each input tensor, in the file's order.
        self.fields = {
            Tensor(layer.name, index): field
            for layer in network.layers.values()
            if isinstance(layer.params, InputLayer)
            for index, field in enumerate(layer.params.output_fields)
        }
        self.given: dict[Tensor, Dims] = {}
        self.inferred: dict[Tensor, Fact[Dims]] = {}
        for name, dims in given.items():
            tensor, checked = self._named(name), _checked_dims(name, dims)
            if self.given.setdefault(tensor, checked) != checked:
                raise UsageError(f"--input gives {tensor} two shapes: {list(self.given[tensor])}, {list(checked)}.")

    def of(self, tensor: Tensor) -> Dims:
        return self.with_source(tensor).value

    def with_source(self, tensor: Tensor) -> Fact[Dims]:
        if tensor in self.given:
            return Fact(self.given[tensor], GIVEN)
        what, reason = "output", "the layers before it cannot be converted"
        if tensor in self.fields:
            try:
                return self._stated(self.fields[tensor])
            except UnknownShapeError as error:
                what, reason = self.fields[tensor], str(error)
        if tensor in self._wanted and (inferred := self._infer(tensor)):
            return inferred
        raise InputError(
            f"{self._network.layers[tensor.layer]}: the shape of its {what} is unknown: {reason}. "
            f"Add {input_flag(tensor)}, the dimensions of one sample without the batch."
        )

    def of_field(self, field: str) -> Dims:
        """The dims of one of the reader's fields. What is known of an input that reads it counts too."""
        try:
            return self._stated(field).value
        except UnknownShapeError:
            readers = (tensor for tensor, read in self.fields.items() if read == field)
            if inferred := next(filter(None, map(self._infer, readers)), None):
                return inferred.value
            raise

    def _stated(self, field: str) -> Fact[Dims]:
        for tensor, dims in self.given.items():
            if self.fields.get(tensor) == field:
                return Fact(dims, GIVEN)
        return Fact(self.source.dims(field), FROM_READER)

    def _infer(self, tensor: Tensor) -> Fact[Dims] | None:
        if tensor not in self.inferred and self.evidence and (found := self.evidence.dims(tensor)):
            self.inferred[tensor] = found
        return self.inferred.get(tensor)

    def _named(self, name: str) -> Tensor:
        """An input by its layer, its tensor, or a child that reads nothing else."""
        layer, tensors = self._network.layers.get(name), [*self.fields, *self._starts]
        known = {str(tensor): tensor for tensor in tensors} | {t.layer: t for t in tensors if not t.output}
        if name in known:
            return known[name]
        read = [tensor for tensor in layer.inputs if tensor in self.fields] if layer else []
        if len(read) == 1:
            return read[0]
        inputs = listed(tensor if tensor.output else tensor.layer for tensor in tensors) or "none"
        raise InputError(
            f"{self._network.place.file}: --input names {name!r}, which is not an input of this model. "
            f"Its inputs are: {inputs}.{did_you_mean(name, known)}"
        )


def _checked_dims(name: str, dims: Sequence[int]) -> Dims:
    try:
        checked = tuple(operator.index(size) for size in dims)
    except TypeError:
        checked = ()
    if not 1 <= len(checked) <= MAX_RANK or min(checked) < 1:
        raise UsageError(f"the shape of {name!r} must be 1 to {MAX_RANK} positive whole numbers, not {dims!r}.")
    return checked
