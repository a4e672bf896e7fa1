"""The shapes of a model's inputs: given by the user, or else told by the data reader."""

import operator
from collections.abc import Mapping, Sequence

from onnxferry.errors import OnnxferryError, did_you_mean, listed
from onnxferry.lbann.data import DataSource, UnknownShapeError
from onnxferry.lbann.model.layer_messages import Input
from onnxferry.lbann.model.limits import MAX_RANK
from onnxferry.lbann.model.network import Dims, Network, Tensor


def input_flag(tensor: Tensor) -> str:
    return f"--input {tensor if tensor.output else tensor.layer}=D1,D2,..."


class InputShapes:
    def __init__(self, network: Network, source: DataSource, given: Mapping[str, Sequence[int]]) -> None:
        self.source = source
        self._network = network
        # The reader's field behind each input tensor, in the file's order.
        self.fields = {
            Tensor(layer.name, index): field
            for layer in network.layers.values()
            if isinstance(layer.params, Input)
            for index, field in enumerate(layer.params.output_fields)
        }
        self._given: dict[Tensor, Dims] = {}
        for name, dims in given.items():
            tensor, checked = self._named(name), _checked_dims(name, dims)
            if self._given.setdefault(tensor, checked) != checked:
                raise OnnxferryError(
                    f"--input gives {tensor} two shapes: {list(self._given[tensor])}, {list(checked)}."
                )

    def of(self, tensor: Tensor) -> Dims:
        if tensor in self._given:
            return self._given[tensor]
        try:
            return self.of_field(self.fields[tensor])
        except UnknownShapeError as error:
            raise OnnxferryError(
                f"{self._network.layers[tensor.layer]}: the shape of its {self.fields[tensor]} is unknown: {error}. "
                f"Add {input_flag(tensor)}, the dimensions of one sample without the batch."
            ) from error

    def of_field(self, field: str) -> Dims:
        """The dims of one of the reader's fields. What the user gives for an input that reads it counts too."""
        for tensor, dims in self._given.items():
            if self.fields[tensor] == field:
                return dims
        return self.source.dims(field)

    def _named(self, name: str) -> Tensor:
        """An input by its layer, its tensor, or a child that reads nothing else."""
        layer = self._network.layers.get(name)
        known = {str(tensor): tensor for tensor in self.fields} | {t.layer: t for t in self.fields if not t.output}
        if name in known:
            return known[name]
        read = [tensor for tensor in layer.inputs if tensor in self.fields] if layer else []
        if len(read) == 1:
            return read[0]
        inputs = listed(tensor if tensor.output else tensor.layer for tensor in self.fields) or "none"
        raise OnnxferryError(
            f"{self._network.place.file}: --input names {name!r}, which is not an input of this model. "
            f"Its inputs are: {inputs}.{did_you_mean(name, known)}"
        )


def _checked_dims(name: str, dims: Sequence[int]) -> Dims:
    try:
        checked = tuple(operator.index(size) for size in dims)
    except TypeError:
        checked = ()
    if not 1 <= len(checked) <= MAX_RANK or min(checked) < 1:
        raise OnnxferryError(f"the shape of {name!r} must be 1 to {MAX_RANK} positive whole numbers, not {dims!r}.")
    return checked
