"""The inputs on which a command runs a model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph.data import Data, unflatten
from onnxferry.io.arrays import read_arrays
from onnxferry.io.files import PathLike
from onnxferry.proof.sample_inputs import seeded_inputs
from onnxferry.runtime.feeds import checked_feeds

Arrays = PathLike | Mapping[str, Any]


def feeds_for(
    model: ir.Model, inputs: Arrays | None, seed: int = 0, sizes: Mapping[str, int] | None = None
) -> dict[str, Data]:
    """The given inputs, from an .npz file or a mapping and held to the model, or else seeded ones."""
    if inputs is None:
        return seeded_inputs(model, seed, sizes)
    given = arrays_from(inputs, {value.name for value in model.graph.inputs})
    try:
        return checked_feeds(model, given)
    except OnnxferryError as error:
        if isinstance(inputs, Mapping):
            raise
        raise OnnxferryError(f"{inputs}: {error}") from error


def arrays_from(source: Arrays, whole_names: set[str | None]) -> dict[str, Data]:
    if isinstance(source, Mapping):
        return unflatten(source, whole_names)
    if not isinstance(source, str | os.PathLike):
        raise OnnxferryError(f"give arrays by name, as a mapping or an .npz file, not as {type(source).__name__}.")
    return read_arrays(Path(source), whole_names)
