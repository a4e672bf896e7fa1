"""The model that a converting function returns."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx_ir as ir

from onnxferry.graph.copying import model_header
from onnxferry.io.files import PathLike
from onnxferry.io.saving import note_sources, save_model
from onnxferry.proof.result import Proof


class ResultModel(ir.Model):
    """Takes over a model's parts, so that a subclass can add what a function has to tell about it."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model.graph, functions=list(model.functions.values()), **model_header(model))
        self.meta.update(model.meta)
        self.written: list[Path] = []


class ConvertedModel(ResultModel):
    """An `onnx_ir.Model` that tells how it came about.

    Attributes:
        changes: Each change, in words.
        proof: How it compares with the original.
        accepted: That it is valid and that its target takes it, in words. Empty without a target.
        written: The files that it was written to, if `out` was given.
    """

    def __init__(self, model: ir.Model, changes: Sequence[str], proof: Proof, accepted: str = "") -> None:
        super().__init__(model)
        self.changes, self.proof, self.accepted = list(changes), proof, accepted


def write(model: ConvertedModel, out: PathLike | None, sources: Iterable[Path]) -> ConvertedModel:
    """Saves it if there is an `out`, and never over one of `sources`."""
    if out is not None:
        note_sources(model, sources)
        model.written = save_model(model, Path(out))
    return model
