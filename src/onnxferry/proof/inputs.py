"""The inputs on which a command runs a model."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxferry.errors import InputError, OnnxferryError
from onnxferry.graph.data import Data
from onnxferry.io.sources import Arrays as Arrays
from onnxferry.io.sources import files_in
from onnxferry.io.values import describe_sources, read_values
from onnxferry.proof.sample_inputs import seeded_inputs
from onnxferry.runtime.feeds import checked_feeds


def feeds_for(
    model: ir.Model, inputs: Arrays | None, seed: int = 0, sizes: Mapping[str, int] | None = None
) -> dict[str, Data]:
    """The given inputs, validated against the model, or else seeded ones."""
    if inputs is None:
        return seeded_inputs(model, seed, sizes)
    given = read_values(inputs, model)
    try:
        return checked_feeds(model, given)
    except OnnxferryError as error:
        if not files_in(inputs):
            raise
        raise InputError(f"{describe_sources(inputs)}: {error}") from error
