"""Opens a model, custom ops included, on ONNX Runtime or on onnx's reference evaluator."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.copying import copy_model
from onnxferry.graph.editing import sort_nodes
from onnxferry.graph.functions import inline_functions
from onnxferry.ops.calls import bind
from onnxferry.ops.definition import FormError, Op
from onnxferry.ops.lowering import Refusal, describe_refusals, lower_ops, note_paths, original_path
from onnxferry.ops.registry import Registry, is_custom
from onnxferry.ops.schemas import infer_shapes
from onnxferry.runtime import ort, reference
from onnxferry.runtime.interpreter import Interpreter, Session

__all__ = ["Runtime", "Session", "ort_session", "reference_session"]

#: Opens a model, which it leaves unchanged.
Runtime = Callable[[ir.Model, Registry], AbstractContextManager[Session]]


@contextmanager
def ort_session(model: ir.Model, registry: Registry) -> Iterator[Session]:
    """A custom op runs on ONNX Runtime's own kernel if there is one, else through its body, else its NumPy kernel."""

    def lacking(node: ir.Node) -> bool:
        return is_custom(model, node) and not ort.runs_custom_node(node)

    with ExitStack() as stack:

        def load(piece: ir.Model) -> Session:
            return stack.enter_context(ort.exact_session(piece))

        kernels: dict[ir.Node, Op] = {}
        if any(is_custom(model, node) for node in scopes.nodes(model)):
            model = _typed_copy(model, registry, lambda node: is_custom(model, node))
            kernels = _kernels(model, registry, lower_ops(model, registry, lacking, strict=False).refused)
        if kernels:
            infer_shapes(model, registry)
        yield Interpreter(model, kernels, load) if kernels else load(model)


@contextmanager
def reference_session(model: ir.Model, registry: Registry) -> Iterator[Session]:
    """A custom op runs on its NumPy kernel if it has one, else through its body."""

    def lacks_kernel(node: ir.Node) -> bool:
        op = registry.find(model, node)
        return op is None or op.kernel_function is None

    model = _typed_copy(model, registry, None)
    refused = lower_ops(model, registry, lacks_kernel, strict=False).refused
    rest = [node for node in scopes.nodes(model) if is_custom(model, node) and not lacks_kernel(node)]
    kernels = _kernels(model, registry, [*refused, *(Refusal(node, original_path(node), None) for node in rest)])
    # The evaluator's own Loop and Scan get the shapes of their stacked outputs wrong.
    yield Interpreter(model, kernels, reference.load, step_control_flow=True)


def _typed_copy(model: ir.Model, registry: Registry, inline: Callable[[ir.Node], bool] | None) -> ir.Model:
    model = copy_model(model)
    note_paths(model)
    inline_functions(model, inline)
    sort_nodes(model)
    infer_shapes(model, registry)
    return model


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
