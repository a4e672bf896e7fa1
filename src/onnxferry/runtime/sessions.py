"""Opens a model, custom ops included, on ONNX Runtime or on onnx's reference evaluator."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import onnx_ir as ir

from onnxferry.analysis.walk import analyse
from onnxferry.errors import OnnxferryError, RunError, UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.cutting import forget_untyped_shapes
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.labels import label
from onnxferry.graph.schemas import is_standard
from onnxferry.ops.calls import bind
from onnxferry.ops.definition import FormError, Op
from onnxferry.ops.imports import require_imports
from onnxferry.ops.lowering import describe_refusals
from onnxferry.ops.ort_kernels import runs_custom_node
from onnxferry.ops.registry import Registry, is_custom
from onnxferry.prepare import prepare
from onnxferry.runtime import ort, reference
from onnxferry.runtime.control import note_stacked_shapes
from onnxferry.runtime.interpreter import Interpreter, Observer, Session

__all__ = ["Runtime", "Session", "observed_session", "ort_session", "reference_session"]

#: Opens a model, which it leaves unchanged.
Runtime = Callable[[ir.Model, Registry], AbstractContextManager[Session]]


@contextmanager
def ort_session(
    model: ir.Model, registry: Registry, observer: Observer | None = None, *, kernels_first: bool = False
) -> Iterator[Session]:
    """A custom op runs on ONNX Runtime's own kernel if there is one, else through its body, else its NumPy kernel.

    `kernels_first` puts the NumPy kernel before the body, for results that a body can be held to.
    """
    with ExitStack() as stack:

        def load(piece: ir.Model) -> Session:
            try:
                return stack.enter_context(ort.exact_session(piece))
            except OnnxferryError as error:
                advice = "`onnxferry check` tells all that it objects to; --runtime reference may run it as it is."
                raise _LoadError(f"{label(model)}: {error}\n{advice}") from error

        def lacks_kernel(node: ir.Node) -> bool:
            return not runs_custom_node(node)

        def prepared(kernels_first: bool) -> Session:
            own, kernels = prepare_to_run(model, registry, lacks_kernel, kernels_first)
            if not kernels and observer is None:
                return load(own)
            if not kernels and has_custom_ops and not kernels_first:
                # Pieces load late. The whole tells now whether a plain run would take this way.
                load(own)
            # ONNX Runtime expands an op that it has no kernel for, which some ops allow only if shapes are known.
            return Interpreter(own, kernels, load, observer=observer, needs_shapes=lacks_kernel, batches_loops=True)

        has_custom_ops = any(is_custom(model, node) for node in scopes.nodes(model))
        if not has_custom_ops and observer is None:
            yield load(model)
            return
        try:
            session = prepared(kernels_first)
        except _LoadError:
            # A body may hold a standard op for which ONNX Runtime has no kernel of that type.
            session = prepared(kernels_first=True)
        yield session


@contextmanager
def reference_session(model: ir.Model, registry: Registry, observer: Observer | None = None) -> Iterator[Session]:
    """A custom op runs on its NumPy kernel if it has one, else through its body."""
    own, kernels = prepare_to_run(model, registry, lambda node: True, kernels_first=True)
    # The evaluator's own Loop and Scan get the shapes of their stacked outputs wrong.
    yield Interpreter(own, kernels, reference.load, step_control_flow=True, observer=observer)


@contextmanager
def observed_session(runtime: Runtime, model: ir.Model, registry: Registry, observer: Observer) -> Iterator[Session]:
    """Opens a model that has no functions on any runtime, which gets the stretches between control flow as models."""
    with ExitStack() as stack:
        for own_runtime in (ort_session, reference_session):
            if runtime is own_runtime:
                yield stack.enter_context(own_runtime(model, registry, observer))
                return

        def load(piece: ir.Model) -> Session:
            return stack.enter_context(runtime(piece, registry))

        own, kernels = prepare_to_run(model, registry, lambda node: True, kernels_first=False)
        yield Interpreter(own, kernels, load, observer=observer, needs_shapes=lambda node: True)


class _LoadError(RunError):
    pass


def prepare_to_run(
    model: ir.Model, registry: Registry, lacking: Callable[[ir.Node], bool], kernels_first: bool
) -> tuple[ir.Model, dict[ir.Node, Op]]:
    """A typed copy. Each custom node that the runtime lacks is replaced by its body, or listed for its kernel."""

    def has_kernel(node: ir.Node) -> bool:
        op = registry.find(model, node)
        return op is not None and op.kernel_function is not None

    def accepts(node: ir.Node) -> bool:
        return is_standard(node) or not lacking(node) or (kernels_first and has_kernel(node))

    prepared = prepare(model, registry, accepts=accepts)
    own, kernels = prepared.model, {}
    require_imports(own, registry)
    note_stacked_shapes(analyse(own, registry, trust_declarations=True))
    forget_untyped_shapes(own)
    refused = [item for node, item in prepared.refused.items() if not has_kernel(node)]
    for node in scopes.nodes(own):
        if (op := registry.find(own, node)) and op.kernel_function and (node in prepared.refused or lacking(node)):
            kernels[node] = op
            try:
                bind(op, node)
            except FormError as error:
                refused.append(Diagnostic(node, str(error)))
    if refused:
        raise UnsupportedError(describe_refusals(own, refused))
    return own, kernels
