"""Runs a model, or a copy that is made to tell more, on the target's runtime, and keeps a record of each run."""

import bisect
import re
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxferry import ort_messages
from onnxferry.analysis.types import without_symbols
from onnxferry.errors import OnnxferryError, RunError
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.copying import copy_model
from onnxferry.graph.editing import detach
from onnxferry.graph.widening import Widened
from onnxferry.io.files import scratch_folder
from onnxferry.io.saving import save_model
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.runtime.isolation import Failure, WorkerLostError, WorkerSession, or_failure
from onnxferry.runtime.remote import Values
from onnxferry.targets.base import Target

_NUMBERED = re.compile(r"onnxferry\.node(\d+)")
_LONGEST_CAUSE = 500


@dataclass(frozen=True)
class Attempt:
    feeds: Values
    #: None if the run succeeded.
    failure: Failure | None = None

    @property
    def cause(self) -> str:
        """The runtime's own words, as a sentence."""
        assert self.failure is not None
        text = ort_messages.kernel_message(self.failure.message)[:_LONGEST_CAUSE].rstrip(". ")
        return f"{text}." if self.failure.kind == "refused" else f"the runtime {self.failure.kind}: {text}."


class RecordedSession:
    """A `Run` for the search for inputs. It is open until `stack` closes.

    Args:
        model: The model.
        target: Whose runtime runs it.
        stack: Holds the session and its file.
        optimize: Whether the optimizer is on, as it is by default.
        session: One that has the model open already.
    """

    def __init__(
        self, model: ir.Model, target: Target, stack: ExitStack, *, optimize: bool, session: WorkerSession | None = None
    ) -> None:
        self._wide, self._names = Widened(model), [str(value.name) for value in model.graph.outputs]
        if session is None or self._wide.model is not model:
            folder = stack.enter_context(scratch_folder())
            file = save_model(self._wide.model, Path(folder, "model.onnx"), check=False, external_data=True)[0]
            session = stack.enter_context(target.session(file, optimize=optimize))
        self._session = session
        self.attempts: list[Attempt] = []
        #: The time that the runs have taken.
        self.seconds = 0.0

    def open(self) -> None:
        if failure := or_failure(self._session.open):
            raise RunError(failure.message)

    def __call__(self, feeds: Values) -> Values:
        start = time.monotonic()
        wide = self._wide.feeds(feeds)
        answer = or_failure(lambda: self._session.ask(wide))
        self.seconds += time.monotonic() - start
        self.attempts.append(Attempt(feeds, answer if isinstance(answer, Failure) else None))
        if isinstance(answer, Failure):
            raise RunError(answer.message) if answer.kind == "refused" else WorkerLostError(answer)
        return self._wide.results(dict(zip(self._names, answer, strict=True)))

    def attempt(self, feeds: Values) -> Attempt:
        with suppress(RunError):
            self(feeds)
        return self.attempts[-1]


def bare_copy(analysed: AnalysedModel) -> ir.Model:
    """A copy that declares no size that a runtime could rely on in error. Each node is named by its number."""
    model = copy_model(analysed.model)
    for number, node in enumerate(scopes.nodes(model)):
        node.name = f"onnxferry.node{number}"
    for value in scopes.values(model):
        if value.shape is None or value.is_initializer():
            continue
        if value.is_graph_input():
            # The analysis has written these, so the numbers among them hold.
            value.shape = ir.Shape(without_symbols(value.shape))
        else:
            value.shape = ir.Shape([None] * len(value.shape))
    return model


class Locator:
    """Tells at which node of the model a run of its `bare_copy` has failed."""

    def __init__(self, analysed: AnalysedModel, target: Target) -> None:
        self._analysed, self._target = analysed, target
        self._bisected: dict[str, ir.Node | None] = {}

    def node_of(self, attempt: Attempt) -> ir.Node | None:
        if attempt.failure is None or attempt.failure.kind == "hung":
            return None
        if numbers := _NUMBERED.findall(attempt.failure.message):
            return self._analysed.nodes[int(numbers[-1])]
        # A crash names no node, and an op that the runtime has expanded names one of its own.
        if (wording := ort_messages.wording(attempt.failure.message)) not in self._bisected:
            self._bisected[wording] = self._bisect(attempt.feeds)
        return self._bisected[wording]

    def _bisect(self, feeds: Values) -> ir.Node | None:
        nodes = list(self._analysed.model.graph)
        try:
            count = bisect.bisect_left(range(len(nodes) + 1), True, key=lambda count: self._fails(count, feeds))
        except OnnxferryError:
            return None
        # If it fails without any node, or runs with all, the inputs or outputs could not be passed.
        return nodes[count - 1] if 0 < count <= len(nodes) else None

    def _fails(self, count: int, feeds: Values) -> bool:
        """Whether the first `count` nodes fail. Without its optimizer, a runtime runs nodes that nothing reads too."""
        model = bare_copy(self._analysed)
        b, rest = Builder(scopes.taken_names(model)), list(model.graph)[count:]
        model.graph.outputs.clear()
        model.graph.remove(rest)
        detach(rest)
        model.graph.outputs.append(b.Constant(value=ir.tensor([0.0], ir.DataType.FLOAT)))
        model.graph.extend(b.nodes)
        with ExitStack() as stack:
            session = RecordedSession(model, self._target, stack, optimize=False)
            session.open()
            return session.attempt(feeds).failure is not None
