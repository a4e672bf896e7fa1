"""Finds the values of a layer's weights: in a snapshot, or embedded in the model file. It never makes any up."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.errors import InputError, OnnxferryError, encodable
from onnxferry.lbann.model.experiment_messages import ConstantInitializer, NumpyInitializer, ValueInitializer
from onnxferry.lbann.model.layer_messages import Embedding
from onnxferry.lbann.model.network import Dims, Layer, Network, Weights
from onnxferry.lbann.model.owners import without_users_folders
from onnxferry.lbann.weights import Matrix, Snapshot, constant_matrix, numpy_matrix, values_matrix

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class LayerParameter:
    """One layer's use of a weights object, which LBANN keeps as a matrix."""

    value: ir.Value
    layer: Layer
    # The weights' name, then any other that some release gives them.
    names: list[str]
    shape: Dims
    # The dims that make up the matrix's rows. The rest of the entries make its columns.
    rows: Dims
    # Whether the tensor holds the matrix column by column, or else row by row.
    column_major: bool
    # Running statistics move in training even when they are frozen.
    changes_without_optimizer: bool
    # Whether the value is the transpose of that tensor.
    is_transposed: bool = False

    @property
    def height(self) -> int:
        return math.prod(self.rows)

    @property
    def width(self) -> int:
        return math.prod(self.shape) // self.height

    @property
    def dtype(self) -> np.dtype[Any]:
        assert self.value.dtype is not None
        return self.value.dtype.numpy()


def cleared_embedding(layer: Layer, parameter: LayerParameter) -> int | None:
    """The embedding that this layer sets to zero. LBANN compares the index with their width, not with their number."""
    index = layer.params.padding_idx if isinstance(layer.params, Embedding) else None
    return index if index is not None and 0 <= index < min(parameter.height, parameter.width) else None


class WeightSource:
    def __init__(
        self, network: Network, snapshot: Snapshot | OnnxferryError, folder: Path, *, initial_values: bool
    ) -> None:
        """`snapshot` is the one chosen, or the reason that there is none. `folder` holds the model file."""
        self._network, self._snapshot, self._folder = network, snapshot, folder
        self._initial_values = initial_values
        self._matrices: dict[tuple[str, int, int], tuple[Matrix, bool]] = {}
        self._users: defaultdict[str, list[Layer]] = defaultdict(list)
        for layer in network.layers.values():
            for name in layer.weights:
                self._users[name].append(layer)

    @property
    def files(self) -> list[Path]:
        return [file for matrix, _ in self._matrices.values() for file in matrix.files]

    @property
    def description(self) -> str:
        """Where the values that were asked for came from."""
        embedded = {embedded for _, embedded in self._matrices.values()}
        origins = (
            [_without_folders(self._snapshot, self._folder)]
            if False in embedded and isinstance(self._snapshot, Snapshot)
            else []
        )
        origins += ["the model file's initializers"] if True in embedded else []
        return encodable(" and ".join(origins)) or "none needed"

    def stored_dtype(self, parameter: LayerParameter) -> np.dtype[Any] | None:
        """The type in which LBANN wrote these weights, if a snapshot tells."""
        matrix, embedded = self._matrix(parameter)
        return None if embedded else matrix.dtype

    def tensor(self, parameter: LayerParameter) -> ir.TensorProtocol:
        matrix, embedded = self._matrix(parameter)
        if embedded and (padding := self._padding_columns(parameter)):
            values = matrix.read(parameter.dtype)
            values[:, padding] = 0
            matrix = values_matrix(values.ravel("F"), parameter.height, parameter.width)
        tensor = matrix.tensor(parameter.shape, parameter.dtype, column_major=parameter.column_major)
        if parameter.is_transposed:
            read, shape = tensor.numpy, ir.Shape(parameter.shape[::-1])
            tensor = ir.LazyTensor(lambda: ir.Tensor(np.ascontiguousarray(read().T)), tensor.dtype, shape)
        return _Attributed(tensor, parameter.layer)

    def _padding_columns(self, parameter: LayerParameter) -> list[int]:
        """Embedding layers clear these after the initializer has run, and so for every layer that shares them."""
        indices = (cleared_embedding(layer, parameter) for layer in self._users[parameter.names[0]])
        return [index for index in indices if index is not None]

    def _matrix(self, parameter: LayerParameter) -> tuple[Matrix, bool]:
        key = parameter.names[0], parameter.height, parameter.width
        if key not in self._matrices:
            try:
                self._matrices[key] = self._find(parameter)
            except OnnxferryError as error:
                raise parameter.layer.error(str(error)) from error
        return self._matrices[key]

    def _find(self, parameter: LayerParameter) -> tuple[Matrix, bool]:
        snapshot, declared = self._snapshot, self._network.weights.get(parameter.names[0])
        if isinstance(snapshot, Snapshot):
            name = next(filter(snapshot.has, parameter.names), parameter.names[0])
            # A snapshot holds every weights object of its model, so a gap in one is damage.
            return snapshot.matrix(name, parameter.height, parameter.width, parameter.dtype), False
        if declared is None or not _is_reproducible(declared):
            raise InputError(f"there are no values for its weights {parameter.names[0]!r}. {snapshot}")
        if (reason := self._why_not_final(parameter, declared)) and not self._initial_values:
            raise InputError(
                f"the values of {declared.name!r} in the model file are only a starting point, because {reason}. "
                f"To convert those anyway, add --initial-weights. {snapshot}"
            )
        return self._embedded(declared, parameter.height, parameter.width), True

    def _why_not_final(self, parameter: LayerParameter, weights: Weights) -> str | None:
        if reason := self._network.weights_changed_by:
            return reason
        fixed = not weights.has_optimizer or all(layer.frozen for layer in self._users[weights.name])
        if self._network.trains and (parameter.changes_without_optimizer or not fixed):
            return "the model trains them"
        return None

    def _embedded(self, weights: Weights, height: int, width: int) -> Matrix:
        initializer = weights.initializer[1] if weights.initializer else ConstantInitializer()
        if isinstance(initializer, NumpyInitializer):
            return numpy_matrix(self._numpy_file(initializer.file), height, width)
        if isinstance(initializer, ConstantInitializer):
            return constant_matrix(initializer.value, height, width)
        assert isinstance(initializer, ValueInitializer)
        where = f"{weights.place}: weights {weights.name!r}"
        if initializer.values.size and initializer.values_d.size:
            raise InputError(f"{where} have both values and values_d. Remove one.")
        try:
            return values_matrix(initializer.numbers, height, width)
        except InputError as error:
            raise InputError(f"{where} {error}") from error

    def _numpy_file(self, name: str) -> Path:
        if not name or not name.isprintable():
            raise InputError(f"{name!r} is not the name of a file.")
        path, beside = self._folder / name, self._folder / Path(name).name
        # The path is usually one of the cluster where the model was trained.
        if not os.path.isfile(path) and os.path.isfile(beside):  # noqa: PTH113 (pathlib's raises if out of reach)
            logger.warning(f"{path} does not exist, so {beside} is used.")
            return beside
        return path


def _without_folders(snapshot: Snapshot, run_folder: Path) -> str:
    """Its label, less the user's own folders around the run, or around a snapshot that lies elsewhere."""
    location = snapshot.location.removeprefix(f"{snapshot.root}/")
    if not snapshot.root.is_relative_to(run_folder.resolve()):
        location = without_users_folders(location.split("/"))
        if "/" not in location and snapshot.store.folder == run_folder.resolve() and not snapshot.moment.known:
            location = "."
    return replace(snapshot, location=location).label


def _is_reproducible(weights: Weights) -> bool:
    exact = ConstantInitializer | ValueInitializer | NumpyInitializer
    return weights.initializer is None or isinstance(weights.initializer[1], exact)


class _Attributed(ir.LazyTensor):
    """Adds the layer's name to the errors that only show when the values are read."""

    def __init__(self, tensor: Any, layer: Layer) -> None:
        super().__init__(lambda: ir.Tensor(self._attempt(tensor.numpy)), tensor.dtype, tensor.shape)
        self._inner, self._layer = tensor, layer

    def tofile(self, file: Any) -> None:
        self._attempt(lambda: self._inner.tofile(file))

    def _attempt(self, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except OnnxferryError as error:
            raise self._layer.error(str(error)) from error
