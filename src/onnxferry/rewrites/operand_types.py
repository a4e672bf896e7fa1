"""Repairs nodes whose operands have types that the standard does not allow together. No float is rounded.

Such a node has no meaning in ONNX. It gets the one that the frameworks give it: it computes in a type that holds all
of its operands, and a whole number beside a float becomes a float.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir
from onnx.defs import OpSchema

from onnxferry.analysis.forms import by_parameter, form_problems, type_problem
from onnxferry.analysis.nodes import infer_node
from onnxferry.analysis.result import Analysis
from onnxferry.analysis.types import TypeAndShape, type_name, type_string
from onnxferry.data import Array, changed_by_cast
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.constants import constant_array, fill_of
from onnxferry.graph.editing import drop_unused, put_before
from onnxferry.graph.number_types import is_exact
from onnxferry.graph.op_families import QUANTIZED
from onnxferry.graph.origins import origin_path
from onnxferry.graph.schemas import parameter_at, standard_schema
from onnxferry.graph.tensors import FLOAT_TYPES, tensor_of
from onnxferry.rewrites.context import RewriteContext, restart
from onnxferry.rewrites.retyping import Caster

_T = ir.DataType
_INTEGERS = (_T.BOOL, _T.UINT8, _T.INT8, _T.UINT16, _T.INT16, _T.UINT32, _T.INT32, _T.UINT64, _T.INT64)
_LARGEST_NARROWED = 2**20


def common_types(node: ir.Node, opset: int, analysis: Analysis) -> dict[str, ir.DataType] | None:
    """The type that each of the schema's type variables must take, where that differs. None if there is none."""
    schema = standard_schema(node.op_type, opset, node.domain)
    if schema is None or any(form_problems(node, schema)) or any(scopes.bodies(node)):
        return None
    results, chosen = {parameter.type_str for parameter in schema.outputs}, {}
    for variable, (allowed, values) in _groups(node, schema).items():
        dtypes = {value.dtype for value in values if value.dtype}
        if len(dtypes) == 1 and type_string(values[0].type) in allowed:
            continue
        is_tensors = all(type(value.type) is ir.TensorType for value in values)
        # The bits of a quantized tensor mean other numbers in another type.
        is_quantized = node.op_type in QUANTIZED and not dtypes <= set(FLOAT_TYPES)
        if not is_tensors or is_quantized or not dtypes <= {*FLOAT_TYPES, *_INTEGERS}:
            return None
        family = FLOAT_TYPES if dtypes & set(FLOAT_TYPES) else _INTEGERS
        fitting = [each for each in family if all(_holds(each, value, analysis) for value in values)]
        # Only an operand that is no data may take a type that none has, or a float16 beside a whole number.
        is_free = variable not in results or len(dtypes) > 1
        # Whole numbers would wrap in a narrower type. A result that is declared tells the type that was meant.
        options = [each for each in (fitting if family is FLOAT_TYPES else reversed(fitting)) if each in dtypes]
        outputs = (
            value for parameter, value in by_parameter(schema.outputs, node.outputs) if parameter.type_str == variable
        )
        stated = {kind.dtype for value in outputs if (kind := analysis.declared[value].type)}
        options = sorted(options, key=lambda each: each not in stated) + [each for each in fitting if is_free]
        if (found := next((each for each in options if type_string(each) in allowed), None)) is None:
            return None
        chosen[variable] = found
    return chosen or None


def unify_types(context: RewriteContext) -> bool:
    """Casts the operands to a type that holds them all, or corrects the Cast that gives one."""
    inlined = context.inline()
    outputs = {str(value.name): value.dtype for value in context.model.graph.outputs}
    b, repaired, touched = context.builder(), [], set[ir.Value]()
    caster = Caster(b)
    with context.analysed() as analysis:
        for node, opset in list(analysis.opsets.items()):
            schema = standard_schema(node.op_type, opset or 0, node.domain)
            if schema is None or node in analysis.in_calls or node.graph is None or any(scopes.bodies(node)):
                continue
            if node not in analysis.problems and touched.isdisjoint(node.inputs):
                continue
            assert opset is not None
            if type_problem(node, schema) and (chosen := common_types(node, opset, analysis)):
                repaired.append(node)
                touched.update(_repair(b, caster, node, schema, chosen, analysis, outputs))
            elif not touched.isdisjoint(node.inputs):
                touched.update(node.outputs)
                # The analysis has stopped at the fault, and what follows may have faults of its own.
                inferred = infer_node(node, opset, [None] * len(node.inputs)).outputs
                for value, typing in zip(node.outputs, inferred, strict=False):
                    value.type = typing.type or value.type
        for value in dict.fromkeys(filter(touched.__contains__, context.model.graph.outputs)):
            if (dtype := outputs.get(str(value.name))) and value.dtype != dtype and (last := value.producer()):
                caster.cast_back(value, value.dtype or dtype, dtype, last)
    if repaired:
        context.warnings.append(
            "mixed types have no meaning in ONNX. They now compute in a type that holds each operand."
        )
    return context.note("operands of mixed types cast to one", map(origin_path, repaired)) or inlined


def is_stale_cast(value: ir.Value, analysis: Analysis) -> bool:
    """Whether a Cast gives another type than is declared, and all that reads it goes with the declaration.

    A converter to float16 that changes all declarations and weights, and overlooks a Cast, leaves that.
    """
    node, declared = value.producer(), analysis.declared[value].type
    if node is None or node.op_identifier()[:2] != ("", "Cast") or node in analysis.in_calls:
        return False
    to = node.attributes.get("to")
    if to is None or to.value not in FLOAT_TYPES or type(declared) is not ir.TensorType:
        return False
    beside: set[object] = {declared.dtype} if value.is_graph_output() else set()
    for reader, place in value.uses():
        schema = standard_schema(reader.op_type, analysis.opsets.get(reader) or 0, reader.domain)
        if schema is None or not schema.inputs:
            continue
        variable = parameter_at(schema.inputs, place).type_str
        for parameter, other in [
            *by_parameter(schema.inputs, reader.inputs),
            *by_parameter(schema.outputs, reader.outputs),
        ]:
            kind = analysis.declared.get(other, TypeAndShape()).type or other.type
            if other is not value and parameter.type_str == variable and parameter.is_homogeneous and kind:
                beside.add(kind.dtype)
    return declared.dtype in FLOAT_TYPES and declared.dtype != to.value and beside == {declared.dtype}


def correct_casts(context: RewriteContext) -> bool:
    """Makes the Cast give the declared type, which its readers need."""
    nodes = [node for node in scopes.nodes(context.model.graph) if context.is_marked(node) and node.outputs[0].dtype]
    for node in nodes:
        node.attributes.add(ir.AttrInt64("to", int(node.outputs[0].dtype or 0)))
        context.narrow_to(node.outputs[0].dtype or _T.FLOAT)
        context.has_corrected_casts = True
    return context.note(
        "stale casts corrected", (f"{origin_path(node)} to {type_name(node.outputs[0].type)}" for node in nodes)
    )


def cast_outputs(model: ir.Model) -> None:
    """Makes a model with stale casts give the types that it declares, so that it can be compared with its repair."""
    caster = Caster(Builder(scopes.taken_names(model)))
    for value in list(dict.fromkeys(model.graph.outputs)):
        if (dtype := value.dtype) in FLOAT_TYPES and type(value.type) is ir.TensorType and (node := value.producer()):
            caster.cast_back(value, dtype, dtype, node)
            value.type = None


def _groups(node: ir.Node, schema: OpSchema) -> dict[str, tuple[Sequence[str], list[ir.Value]]]:
    """The inputs that must have one type, with the types that they may have."""
    values, allowed = defaultdict(list), {}
    for parameter, value in by_parameter(schema.inputs, node.inputs):
        if parameter.is_homogeneous and type_string(value.type):
            # Inputs of one fixed type, such as `tensor(int64)`, have nothing to do with each other.
            variable = parameter.name if "(" in parameter.type_str else parameter.type_str
            values[variable].append(value)
            allowed[variable] = list(parameter.types)
    return {variable: (allowed[variable], group) for variable, group in values.items()}


def _holds(dtype: ir.DataType, value: ir.Value, analysis: Analysis) -> bool:
    """Whether the type holds each number that the operand can have. Whole numbers count as held by float32."""
    assert value.dtype is not None
    if is_exact(value.dtype, dtype) or (value.dtype.is_integer() and is_exact(_T.FLOAT, dtype)):
        return True
    array = None if dtype == _T.BOOL else _known_elements(value, analysis)
    return array is not None and not changed_by_cast(array, dtype.numpy()).any()


def _known_elements(value: ir.Value, analysis: Analysis) -> Array | None:
    if (fill := fill_of(value.producer())) is not None:
        return fill.numpy()
    known = analysis.array(value)
    return constant_array(value, _LARGEST_NARROWED) if known is None else known


def _repair(
    b: Builder,
    caster: Caster,
    node: ir.Node,
    schema: OpSchema,
    chosen: dict[str, ir.DataType],
    analysis: Analysis,
    public: dict[str, ir.DataType | None],
) -> Iterator[ir.Value]:
    """Yields the values that its readers now read."""
    groups, read = _groups(node, schema), list(node.inputs)
    meant = {variable: _meant_type(groups[variable][1], dtype, analysis) for variable, dtype in chosen.items()}
    for place, value in enumerate(read):
        parameter = parameter_at(schema.inputs, place)
        dtype = chosen.get(parameter.type_str) or chosen.get(parameter.name)
        if dtype and value is not None and value.dtype not in (None, dtype):
            node.replace_input_with(place, _refilled(b, value, dtype, node) or caster.as_type(value, dtype, node))
    drop_unused(read)
    inferred = infer_node(node, analysis.opsets[node] or 1, [None] * len(node.inputs)).outputs
    for (parameter, value), typing in zip(by_parameter(schema.outputs, node.outputs), inferred, strict=False):
        declared = public.get(str(value.name)) or ((kind := analysis.declared[value].type) and kind.dtype)
        value.type = typing.type
        dtype = chosen.get(parameter.type_str)
        if dtype and value.name and (wanted := declared or meant[parameter.type_str]) != dtype:
            yield caster.cast_back(value, dtype, wanted, node)
        else:
            yield value


def _meant_type(values: Sequence[ir.Value], common: ir.DataType, analysis: Analysis) -> ir.DataType:
    """The result has the type of the floats that are data, as a framework's has beside constants and whole numbers."""
    data = {value.dtype for value in values if value.dtype in FLOAT_TYPES and _known_elements(value, analysis) is None}
    return (len(data) == 1 and data.pop()) or common


def _refilled(b: Builder, value: ir.Value, dtype: ir.DataType, reader: ir.Node) -> ir.Value | None:
    """A ConstantOfShape needs no cast. Before opset 20 it has no bfloat16."""
    node = value.producer()
    if node is None or (fill := fill_of(node)) is None or dtype == _T.BFLOAT16:
        return None
    restart(b, reader)
    made = b.ConstantOfShape(node.inputs[0], value=tensor_of(fill.numpy().astype(dtype.numpy()), "value"))
    made.dtype = dtype
    put_before(reader, b)
    return made
