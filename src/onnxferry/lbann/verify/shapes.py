"""Tells the shapes of the tensors that a run dumped, for inputs whose shape nothing else states."""

import functools
from pathlib import Path

from onnxferry.errors import OnnxferryError
from onnxferry.lbann.model.network import Dims, Tensor
from onnxferry.lbann.verify.dumps import DumpedBatch, find_dumps


class DumpedShapes:
    """The folder is searched only when a shape is first asked for."""

    def __init__(self, folder: Path, trainer: str | None, model: str | None) -> None:
        self._folder, self._trainer, self._model = folder, trainer, model

    def __call__(self, tensor: Tensor) -> Dims | int | None:
        """The shape of one sample, or for a text dump its number of entries. None if it was not dumped."""
        if tensor not in self._batch.files:
            return None
        return self._batch.dims(*tensor) or int(self._batch.read(*tensor).shape[1])

    @functools.cached_property
    def _batch(self) -> DumpedBatch:
        try:
            return find_dumps(self._folder, trainer=self._trainer, model=self._model).batches[0]
        except OnnxferryError:
            # Most runs have no dumps.
            return DumpedBatch(0, {})
