"""Opens a model, custom ops included, on ONNX Runtime or on onnx's reference evaluator."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.copying import copy_model
from onnxferry.graph.editing import sort_nodes
from onnxferry.graph.functions import inline_functions
from onnxferry.graph.labels import label
from onnxferry.ops.calls import bind
from onnxferry.ops.definition import FormError, Op
from onnxferry.ops.lowering import Refusal, describe_refusals, lower_ops, note_paths, original_path
from onnxferry.ops.registry import Registry, is_custom
from onnxferry.ops.schemas import forget_wrong_shapes, infer_shapes
from onnxferry.runtime import ort, reference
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
            return not ort.runs_custom_node(node)

        def prepared(kernels_first: bool) -> Session:
            own, kernels = _prepare(model, registry, lacks_kernel, kernels_first)
            if not kernels and observer is None:
                return load(own)
            if not kernels and has_custom_ops and not kernels_first:
                # Pieces load late. The whole tells now whether a plain run would take this way.
                load(own)
            # ONNX Runtime expands an op that it has no kernel for, which some ops allow only if shapes are known.
            return Interpreter(own, kernels, load, observer=observer, needs_shapes=lacks_kernel)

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
    own = copy_model(model)
    note_paths(own)
    inline_functions(own)
    own, kernels = _prepare(own, registry, lambda node: True, kernels_first=True)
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

        own, kernels = _prepare(model, registry, lambda node: True, kernels_first=False)
        yield Interpreter(own, kernels, load, observer=observer, needs_shapes=lambda node: True)


class _LoadError(OnnxferryError):
    pass


def _prepare(
    model: ir.Model, registry: Registry, lacking: Callable[[ir.Node], bool], kernels_first: bool
) -> tuple[ir.Model, dict[ir.Node, Op]]:
    """A typed copy. Each custom node that the runtime lacks is replaced by its body, or listed for its kernel."""
    model = copy_model(model)
    note_paths(model)
    inline_functions(model, lambda node: is_custom(model, node))
    sort_nodes(model)
    forget_wrong_shapes(model, registry)
    infer_shapes(model, registry)
    wanted = [node for node in scopes.nodes(model) if is_custom(model, node) and lacking(node)]
    kept = [node for node in wanted if kernels_first and (op := registry.find(model, node)) and op.kernel_function]
    refused = lower_ops(model, registry, (set(wanted) - set(kept)).__contains__, strict=False).refused
    kernels = _kernels(model, registry, [*refused, *(Refusal(node, original_path(node), None) for node in kept)])
    return model, kernels


def _kernels(model: ir.Model, registry: Registry, left: list[Refusal]) -> dict[ir.Node, Op]:
    """The op of each node that is left, which must have a kernel."""
    kernels, refused = {}, []
    for refusal in left:
        op = registry.find(model, refusal.node)
        if op is None or op.kernel_function is None:
            refused.append(refusal)
            continue
        try:
            bind(op, refusal.node)
        except FormError as error:
            refused.append(Refusal(refusal.node, refusal.path, str(error)))
        kernels[refusal.node] = op
    if refused:
        raise OnnxferryError(describe_refusals(model, registry, refused))
    return kernels
