"""Compares an op's schema, examples, kernel and body with each other, and with a runtime's own kernel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.types import contradict
from onnxferry.comparison import compare_results
from onnxferry.data import Array, Data, as_array
from onnxferry.errors import InputError, OnnxferryError, UnsupportedError
from onnxferry.graph.schemas import parameter_at
from onnxferry.graph.tensors import element_type
from onnxferry.io.saving import full_check
from onnxferry.ops.body import OLDEST_OPSET
from onnxferry.ops.calls import bind, run_kernel
from onnxferry.ops.definition import DeclaredDim, Example, FormError, Op, TensorInfo
from onnxferry.ops.inference import infer_custom
from onnxferry.ops.lowering import lower_ops
from onnxferry.ops.registry import Registry
from onnxferry.ops.samples import example_model
from onnxferry.ops.schemas import registered
from onnxferry.ops.sizes import from_definition

# A body is tried at both ends of the range in which most standard ops changed their signatures.
_RECENT_OPSET = 23
_EXPECTED, _KERNEL, _BODY = "the example", "the kernel", "the body"

Results = dict[str, Array]


@dataclass(frozen=True)
class OpRunner:
    """A runtime to test on."""

    name: str
    run: Callable[[ir.Model, Mapping[str, Data]], Mapping[str, Data]]
    #: Whether it has a kernel of its own for a custom node.
    has_kernel: Callable[[ir.Node], bool]


@dataclass
class ExampleResult:
    """What one example showed."""

    example: Example
    #: What gave results, the most trusted first.
    sources: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    #: The results of the first source.
    results: Results = field(default_factory=dict)


@dataclass(frozen=True)
class OpTest:
    """What the examples of one op showed. It is true only if it is `ok`."""

    op: Op
    examples: list[ExampleResult] = field(repr=False)

    @property
    def problems(self) -> list[str]:
        if not self.examples:
            return ["it has no examples."]
        return [f"{result.example.name}: {problem}" for result in self.examples for problem in result.problems]

    @property
    def sources(self) -> list[str]:
        """All that computed an example, such as the kernel and the body."""
        return list(dict.fromkeys(source for result in self.examples for source in result.sources))

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def run_examples(op: Op, runner: OpRunner) -> OpTest:
    return OpTest(op, [_run_example(op, example, runner) for example in op.examples])


def _run_example(op: Op, example: Example, runner: OpRunner) -> ExampleResult:
    result = ExampleResult(example)
    try:
        model, feeds = example_model(op, example, OLDEST_OPSET)
        bind(op, model.graph[0])
    except (FormError, TypeError, ValueError, IndexError) as error:
        result.problems.append(f"the example breaks the declaration: {error}")
        return result
    for source, detail, compute in _sources(op, example, runner, model, feeds):
        try:
            results = compute()
        except OnnxferryError as error:
            result.problems.append(f"{source}{detail}: {error}")
            continue
        if results is None:
            continue
        if result.sources:
            problems = compare_results(results, result.results, example.rtol, example.atol).problems
            result.problems += [f"{source}{detail} differs from {result.sources[0]}: {item}" for item in problems]
        else:
            result.results = results
        if source not in result.sources:
            result.sources.append(source)
    if result.sources:
        result.problems += _schema_problems(op, example, result.results)
    if len(result.sources) < 2 and not result.problems:
        result.problems.append(
            "there is nothing to compare. Give the example its outputs, or the op a kernel and a body."
        )
    return result


def declared_model(op: Op, example: Example, results: Results) -> tuple[ir.Model, Results]:
    """The example's model with its outputs declared as they turned out, and its feeds."""
    model, feeds = example_model(op, example, OLDEST_OPSET)
    for value in model.graph.outputs:
        array = results[str(value.name)]
        value.type, value.shape = ir.TensorType(element_type(array)), ir.Shape(array.shape)
    return model, feeds


def contradiction(info: TensorInfo, array: Array) -> str | None:
    """How an array contradicts what was inferred of it."""
    if info.dtype not in (None, element_type(array)):
        return f"type {info.dtype}, but it is {element_type(array)}"
    if info.shape is not None and contradict(tuple(map(from_definition, info.shape)), array.shape):
        return f"shape {list(info.shape)}, but it is {list(array.shape)}"
    return None


def _sources(
    op: Op, example: Example, runner: OpRunner, model: ir.Model, feeds: Results
) -> Iterator[tuple[str, str, Callable[[], Results | None]]]:
    node, names = model.graph[0], [str(value.name) for value in model.graph.outputs]

    def named(arrays: Sequence[Array | None]) -> Results:
        return dict(zip(names, (as_array(array) for array in arrays if array is not None), strict=True))

    def body(opset: int, shapes: Mapping[str, Sequence[DeclaredDim]] | None = None) -> Results | None:
        lowered, _ = example_model(op, example, opset, shapes=shapes)
        if refused := lower_ops(lowered, _registry_of(op)).refused:
            if shapes is None:
                raise UnsupportedError(refused[0].message)
            # A body may need fixed sizes, as long as it says so.
            return None
        results = _tensors(runner.run(lowered, feeds))
        for value in lowered.graph.outputs:
            array = results[str(value.name)]
            value.shape = ir.Shape([None] * array.ndim) if value.shape is None else value.shape
        _full_check(lowered)
        return results

    if isinstance(expected := example.outputs, Sequence):
        yield _EXPECTED, "", lambda: named(expected)
    if runner.has_kernel(node) and not example.not_on_ort:
        yield runner.name, "", lambda: _tensors(runner.run(model, feeds))
    if op.kernel_function:
        inputs = [None if array is None else as_array(array) for array in example.inputs]
        yield _KERNEL, "", lambda: named(run_kernel(op, bind(op, node), inputs))
    if op.body_function:
        yield _BODY, "", lambda: body(OLDEST_OPSET)
        yield _BODY, f" at opset {_RECENT_OPSET}", lambda: body(_RECENT_OPSET)
        yield _BODY, " with unknown sizes", lambda: body(OLDEST_OPSET, _symbolic(feeds))


def _schema_problems(op: Op, example: Example, results: Results) -> list[str]:
    model, feeds = declared_model(op, example, results)
    problems = []
    try:
        for shapes in (None, _symbolic(feeds)):
            node = example_model(op, example, OLDEST_OPSET, shapes=shapes)[0].graph[0]
            for place, (value, info) in enumerate(zip(node.outputs, infer_custom(op, node), strict=True)):
                if info is None:
                    continue
                array = results[str(value.name)]
                if element_type(array) not in op.allowed_types(parameter_at(op.outputs, place)):
                    problems.append(f"{value.name} is of type {element_type(array)}, which its declaration excludes.")
                elif problem := contradiction(info, array):
                    problems.append(f"the declaration and shape inference give {value.name} the {problem}.")
        if not problems:
            with registered(model, _registry_of(op)):
                _full_check(model)
    except OnnxferryError as error:
        problems.append(f"the schema: {error}")
    return list(dict.fromkeys(problems))


def _full_check(model: ir.Model) -> None:
    if cause := full_check(model, custom_domains=True):
        raise InputError(f"it fails onnx's full check: {cause}")


def _registry_of(op: Op) -> Registry:
    registry = Registry()
    registry.add(op, "under test")
    return registry


def _symbolic(feeds: Results) -> dict[str, list[DeclaredDim]]:
    return {name: [f"{name}_{axis}" for axis in range(array.ndim)] for name, array in feeds.items()}


def _tensors(results: Mapping[str, Data]) -> Results:
    return {name: np.asarray(data) for name, data in results.items()}
