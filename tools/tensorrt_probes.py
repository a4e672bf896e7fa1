"""Models of one node, made from ONNX's node tests, that ask whether TensorRT has an op for a type."""

import functools
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

from onnxferry.graph.schemas import standard_schema
from onnxferry.runtime import isolation
from onnxferry.targets import tensorrt_builder
from onnxferry.targets.tensorrt import TYPED_BY_OUTPUT

FLOATS = ("float", "float16", "bfloat16")
TYPES = (*FLOATS, "int32", "int64", "int8", "uint8", "bool")
KNOWN_OPSET = 24
MOST_TESTS = 8


@functools.cache
def node_tests() -> dict[str, TestCase]:
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node") if "_expanded" not in case.name}


@functools.cache
def tests_by_op() -> dict[str, list[TestCase]]:
    """Those of one standard node on tensors of numbers, the plainest first."""
    found = defaultdict(list)
    for case in node_tests().values():
        node, *others = case.model.graph.node
        is_numeric = all(isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OUS" for x in _inputs(case))
        # With one operand these compute nothing, and so take any type.
        is_idle = node.op_type in ("Max", "Mean", "Min", "Sum") and len(node.input) == 1
        if is_numeric and not others and not node.domain and not is_idle:
            found[node.op_type].append(case)
    return {op_type: _unlike(sorted(cases, key=_intricacy))[:MOST_TESTS] for op_type, cases in found.items()}


def probes(op_type: str, type_name: str) -> Iterator[onnx.ModelProto]:
    """Each has the op's main type changed.

    Beside its first input, only a grid and integers of that type stay inputs.
    """
    for case in tests_by_op().get(op_type, ()):
        # The standard both gains and loses types, and TensorRT takes its own at any opset.
        opset = case.model.opset_import[0].version
        if model := _retyped(case, type_name, min(opset, KNOWN_OPSET)) or _retyped(case, type_name, opset):
            yield model


def is_built(model: onnx.ModelProto) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        try:
            return isolation.call(tensorrt_builder.build, tensorrt_builder.RTX, str(path)) is None
        except isolation.WorkerLostError:
            return False


def _inputs(case: TestCase) -> list[Any]:
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in case.data_sets[0][0]]


def _unlike(cases: list[TestCase]) -> list[TestCase]:
    """The first of those that have the same attributes and ranks."""
    firsts: dict[str, TestCase] = {}
    for case in cases:
        firsts.setdefault(f"{case.model.graph.node[0].attribute} {[np.ndim(x) for x in _inputs(case)]}", case)
    return list(firsts.values())


def _intricacy(case: TestCase) -> tuple[int, int, str]:
    node = case.model.graph.node[0]
    return len(node.output), len(node.attribute), case.name


def _retyped(case: TestCase, type_name: str, opset: int) -> onnx.ModelProto | None:
    node = case.model.graph.node[0]
    if (schema := standard_schema(node.op_type, opset)) is None or len(node.input) > schema.max_input:
        return None
    main = (schema.outputs if node.op_type in TYPED_BY_OUTPUT else schema.inputs)[0]
    if f"tensor({type_name})" not in main.types:
        return None
    dtype = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(type_name.upper()))
    given = dict(zip((value.name for value in case.model.graph.input), _inputs(case), strict=True))
    inputs, weights = [], []
    for place, name in enumerate(node.input):
        if not name:
            continue
        array, parameter = np.asarray(given[name]), schema.inputs[min(place, len(schema.inputs) - 1)]
        is_main = parameter.type_str == main.type_str
        # Floats of another type variable, such as a grid, must be of the same type too.
        if is_main or (array.dtype.kind == "f" and type_name in FLOATS and f"tensor({type_name})" in parameter.types):
            with np.errstate(all="ignore"):
                array = array.astype(dtype)
        if node.op_type != "Range" and (not place or parameter.name == "grid" or (is_main and type_name not in FLOATS)):
            inputs.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            )
        else:
            weights.append(numpy_helper.from_array(array, name))
    outputs = node.output[:1] if node.op_type == "LayerNormalization" else node.output
    alone = helper.make_node(node.op_type, node.input, outputs)
    alone.attribute.extend(attribute for attribute in node.attribute if attribute.name in schema.attributes)
    results = [helper.make_empty_tensor_value_info(name) for name in alone.output if name]
    graph = helper.make_graph([alone], "probe", inputs, results, weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    return onnx.shape_inference.infer_shapes(model)
