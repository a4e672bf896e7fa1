"""A model under examination, with all that is worked out about it for every target alike."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.walk import analyse
from onnxferry.checks.sanitize_proto import load_sanitized
from onnxferry.checks.weights import holds_nan
from onnxferry.collector import collector_paused
from onnxferry.graph import scopes
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.origins import source_of, tracked_copy
from onnxferry.graph.paths import Paths, Thing
from onnxferry.io.files import scratch_folder
from onnxferry.io.loading import ModelSource
from onnxferry.io.saving import TensorSlot, full_check, save_model, tensor_slots
from onnxferry.io.tensor_data import data_problem
from onnxferry.io.text_formats import is_text_model
from onnxferry.ops.registry import Registry
from onnxferry.proof.analysed import AnalysedModel


class CheckedModel:
    """The model stays as it is. `analysis` and `prepared` are about copies, and `original` leads back from those.

    Args:
        model: The model.
        registry: Gives the op library. It is slow to load, so that waits until a runtime is at work.
        load_faults: What had to be repaired before the model could be read.
        file: The file that it was read from, while it is unchanged.
    """

    def __init__(
        self,
        model: ir.Model,
        registry: Callable[[], Registry],
        load_faults: Sequence[Diagnostic] = (),
        file: Path | None = None,
    ) -> None:
        self.model, self.registry = model, functools.cache(registry)
        self.load_faults, self.file = load_faults, file

    @staticmethod
    def read(source: ModelSource, registry: Callable[[], Registry]) -> "CheckedModel":
        file = Path(source) if isinstance(source, str | os.PathLike) else None
        model, faults = load_sanitized(source)
        return CheckedModel(model, registry, faults, file)

    @functools.cached_property
    def nodes(self) -> list[ir.Node]:
        return list(scopes.nodes(self.model))

    @functools.cached_property
    def paths(self) -> Paths:
        return Paths(self.model)

    @functools.cached_property
    def analysis(self) -> Analysis:
        return analyse(self._typed, self.registry(), trust_declarations=True)

    @functools.cached_property
    def prepared(self) -> AnalysedModel:
        """As the proof sees it, with no trust in declarations. Only for a model that keeps the standard."""
        is_one_graph = len(list(scopes.graphs(self.model))) == 1
        is_sorted = list(self.analysis.opsets) == list(self._typed.graph)
        if is_one_graph and is_sorted and not self.analysis.trusted:
            return AnalysedModel(self._typed, self.registry(), self.analysis)
        with collector_paused():
            return AnalysedModel(self.model, self.registry())

    @functools.cached_property
    def _typed(self) -> ir.Model:
        with collector_paused():
            return tracked_copy(self.model)

    def original(self, thing: Thing) -> Thing:
        is_copy = isinstance(thing, ir.Node | ir.Value) and thing not in self._own
        return (is_copy and source_of(thing)) or thing  # type: ignore[type-var]

    @functools.cached_property
    def _own(self) -> set[Thing]:
        """These may have origins too, in a model that `adapt` is rewriting."""
        return {*self.nodes, *scopes.values(self.model)}

    @functools.cached_property
    def broken_tensors(self) -> list[tuple[TensorSlot, str]]:
        return [(slot, problem) for slot in tensor_slots(self.model) if (problem := data_problem(slot.tensor))]

    @functools.cached_property
    def nan_tensors(self) -> list[TensorSlot]:
        broken = {slot.holder for slot, _ in self.broken_tensors}
        return [slot for slot in tensor_slots(self.model) if slot.holder not in broken and holds_nan(slot.tensor)]

    @functools.cached_property
    def checker_error(self) -> str | None:
        return None if self.broken_tensors else full_check(self.model)

    @contextlib.contextmanager
    def loadable(self) -> Iterator[Path | None]:
        """A file for a runtime to load. None if there is none that is both true to the model and safe."""
        if self.file is not None and not is_text_model(self.file):
            yield None if any(fault.code == "outside-data" for fault in self.load_faults) else self.file
        elif self.load_faults or self.broken_tensors:
            yield None
        else:
            with scratch_folder() as folder:
                yield save_model(self.model, Path(folder, "model.onnx"), check=False)[0]
