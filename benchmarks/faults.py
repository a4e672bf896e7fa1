"""The faults that benchmarks/mutants.py plants. Each takes a node of an analysed model and changes it in place.

A fault returns False where it does not apply, or where it provably changes nothing.
"""

import numpy as np
import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.constants import constant_array
from onnxferry.graph.editing import hold_constants

FAULTS = {}

SIBLINGS = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Div",
    "Div": "Mul",
    "Max": "Min",
    "Min": "Max",
    "And": "Or",
    "Or": "And",
    "Less": "LessOrEqual",
    "Greater": "GreaterOrEqual",
    "LessOrEqual": "Less",
    "GreaterOrEqual": "Greater",
    "Relu": "LeakyRelu",
    "Sigmoid": "HardSigmoid",
    "Tanh": "Softsign",
    "Erf": "Tanh",
    "Round": "Floor",
    "ReduceMean": "ReduceMax",
    "ReduceSum": "ReduceMean",
    "Softmax": "Hardmax",
    "MaxPool": "AveragePool",
    "ArgMax": "ArgMin",
    "Floor": "Ceil",
    "Sqrt": "Abs",
    "Neg": "Abs",
    "Sin": "Cos",
    "Exp": "Softplus",
}
# Their results have no bound, so a fault that needs large or tiny values can be reached.
UNBOUNDED = ("MatMul", "Gemm", "Conv", "Add", "Sub", "Mul")
WITHIN_ONE = ("Cos", "Erf", "Sigmoid", "Sin", "Softmax", "Tanh")


def fault(function):
    FAULTS[function.__name__.replace("_", " ")] = function
    return function


def wrap(model, node, change):
    """Puts `change(builder, value)` in place of the node's first output, under its name."""
    y, graph, b = node.outputs[0], node.graph, Builder(scopes.taken_names(model))
    if y.dtype != ir.DataType.FLOAT or not isinstance(y.type, ir.TensorType):
        return False
    users = list(y.uses())
    changed = change(b, y)
    graph.insert_after(node, b.nodes)
    hold_constants(model.graph, b.constants)
    for user, place in users:
        user.replace_input_with(place, changed)
    for place, output in enumerate(graph.outputs):
        if output is y:
            graph.outputs[place] = changed
    y.name, changed.name, changed.shape = changed.name, y.name, y.shape
    return True


def replace_input(model, node, place, array):
    b = Builder(scopes.taken_names(model))
    node.replace_input_with(place, b.constant(array))
    hold_constants(model.graph, b.constants)
    return True


@fault
def a_changed_attribute(model, node, random):
    for name, attribute in node.attributes.items():
        value = attribute.value
        if attribute.type == ir.AttributeType.FLOAT and value and name != "momentum":
            changed = value * (10 if name == "epsilon" else 1.05)
        elif name == "axis" and node.op_type == "Softmax" and len(node.inputs[0].shape or ()) > 1:
            changed = -2 if value in (-1, len(node.inputs[0].shape) - 1) else -1
        elif name == "pads" and any(value):
            changed = [
                value[0] + 1,
                *value[1 : len(value) // 2],
                value[len(value) // 2] - 1,
                *value[len(value) // 2 + 1 :],
            ]
        elif name in ("transA", "transB", "select_last_index", "linear_before_reset", "count_include_pad", "largest"):
            changed = 1 - value
        else:
            continue
        node.attributes[name] = ir.Attr(name, attribute.type, changed)
        return True
    return False


def float_constants(node):
    arrays = [(place, constant_array(value)) for place, value in enumerate(node.inputs)]
    return [
        (place, a) for place, a in arrays if a is not None and a.dtype.kind == "f" and np.isfinite(a).all() and a.any()
    ]


@fault
def a_constant_off_by_1_percent(model, node, random):
    constants = [(place, array) for place, array in float_constants(node) if np.abs(array).max() < 1e3]
    return any(replace_input(model, node, place, np.asarray(array * 1.01, array.dtype)) for place, array in constants)


@fault
def one_wrong_weight(model, node, random):
    for place, array in float_constants(node):
        if array.size > 1 and node.op_type != "Gather":
            array = array.copy()
            array.flat[random.integers(array.size)] += np.abs(array).max()
            return replace_input(model, node, place, array)
    return False


@fault
def another_op(model, node, random):
    if node.op_type not in SIBLINGS:
        return False
    other = constant_array(node.inputs[-1])
    if other is not None and (other == {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(node.op_type)).all():
        return False
    node.op_type = SIBLINGS[node.op_type]
    return True


@fault
def swapped_operands(model, node, random):
    if node.op_type not in ("Sub", "Div", "Pow", "Less", "Greater", "Concat", "Where") or len(set(node.inputs)) < 2:
        return False
    first, second = node.inputs[-2:]
    node.replace_input_with(len(node.inputs) - 2, second)
    node.replace_input_with(len(node.inputs) - 1, first)
    return first is not second


@fault
def a_dropped_mask_or_term(model, node, random):
    if node.op_type not in ("Add", "Where", "Mul"):
        return False
    kept = [x for x in node.inputs[-2:] if x.shape is not None and x.shape == node.outputs[0].shape]
    others = [constant_array(x) for x in node.inputs[-2:] if x not in kept[:1]]
    neutral = {"Add": 0, "Mul": 1}.get(node.op_type)
    if not kept or any(array is not None and (array == neutral).all() for array in others):
        return False
    return wrap(model, node, lambda b, y: b.Identity(kept[0]))


@fault
def one_channel(model, node, random):
    shape = node.outputs[0].shape or ()
    axes = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size > 1]
    if not axes:
        return False
    axis = random.choice(axes)
    factors = np.ones([shape[axis], *[1] * (len(shape) - axis - 1)], np.float32)
    factors[random.integers(len(factors))] = 1.02
    return wrap(model, node, lambda b, y: b.Mul(y, factors))


@fault
def at_one_size(model, node, random):
    named = {str(size) for value in model.graph.inputs for size in value.shape or () if not isinstance(size, int)}
    axes = [axis for axis, size in enumerate(node.outputs[0].shape or ()) if str(size) in named - {"None"}]
    if not axes:
        return False
    axis, size = np.int64(random.choice(axes)), int(random.choice([1, 1, 4, 11, 16]))
    return wrap(model, node, lambda b, y: b.Where(b.Equal(b.Gather(b.Shape(y), axis), size), b.Mul(y, 1.05), y))


@fault
def in_a_late_iteration(model, node, random):
    loops = [n for n in scopes.nodes(model) if n.op_type == "Loop" and n.attributes["body"].value is node.graph]
    if not loops or (constant_array(loops[0].inputs[0]) is not None and constant_array(loops[0].inputs[0]) < 50):
        return False
    counter, first = node.graph.inputs[0], int(random.choice([4, 9, 40]))
    return wrap(model, node, lambda b, y: b.Where(b.Greater(counter, first), b.Mul(y, 1.05), y))


@fault
def in_one_branch(model, node, random):
    branches = [body for n in scopes.nodes(model) if n.op_type == "If" for _, body in scopes.bodies(n)]
    return node.graph in branches and wrap(model, node, lambda b, y: b.Mul(y, 1.01))


def scales_an_input(node):
    return node.op_type in UNBOUNDED and any(value is not None and value.is_graph_input() for value in node.inputs)


@fault
def at_large_values(model, node, random):
    saturates = any(user.op_type in ("Tanh", "Sigmoid") for user in node.outputs[0].consumers())
    return scales_an_input(node) and not saturates and wrap(model, node, lambda b, y: b.Clip(y, -50.0, 50.0))


def is_whole(value):
    if (array := constant_array(value)) is not None:
        return bool((array == np.round(array)).all())
    node = value.producer()
    if node is not None and node.op_type in ("Cast", "Add", "Sub", "Mul"):
        return all(map(is_whole, node.inputs))
    return value.dtype is not None and (value.dtype.is_integer() or value.dtype == ir.DataType.BOOL)


def least_size(value):
    """A proven bound below the magnitude of its elements other than zero."""
    if (array := constant_array(value)) is not None:
        return float(np.abs(array[array != 0]).min(initial=np.inf))
    if is_whole(value):
        return 1.0
    node = value.producer()
    if node is not None and node.op_type == "Mul":
        return least_size(node.inputs[0]) * least_size(node.inputs[1])
    if node is not None and node.op_type in ("Add", "Sub"):
        for term, offset in (node.inputs, node.inputs[::-1]):
            source, array = term.producer(), constant_array(offset)
            if array is not None and source is not None and source.op_type in WITHIN_ONE:
                return max(float(np.abs(array).min()) - 1, 0.0)
    return 0.0


@fault
def at_tiny_values(model, node, random):
    def flushed(b, y):
        return b.Where(b.Less(b.Abs(y), 1e-3), 0.0, y)

    return node.op_type in UNBOUNDED and least_size(node.outputs[0]) < 1e-3 and wrap(model, node, flushed)


@fault
def through_float16(model, node, random):
    def rounded(b, y):
        return b.cast(b.cast(y, ir.DataType.FLOAT16), ir.DataType.FLOAT)

    return node.op_type in UNBOUNDED and wrap(model, node, rounded)


@fault
def a_whole_number_off_by_one(model, node, random):
    place = {"Gather": 1, "Trilu": 1, "Slice": 1, "Mod": 1, "Equal": 1, "Pow": 1}.get(node.op_type, len(node.inputs))
    array = constant_array(node.inputs[place]) if place < len(node.inputs) else None
    if array is None or array.dtype.kind != "i" or np.abs(array).max(initial=0) > 1000:
        return False
    return replace_input(model, node, place, np.asarray(array + 1))


@fault
def samples_that_mix(model, node, random):
    batch = {str(value.shape[0]) for value in model.graph.inputs if value.shape and not isinstance(value.shape[0], int)}
    if not node.outputs[0].shape or str(node.outputs[0].shape[0]) not in batch - {"None"}:
        return False

    def mixed(b, y):
        first = b.Gather(y, np.int64([0]))
        return b.Add(y, b.Mul(b.Sub(first, y), 0.02))

    return wrap(model, node, mixed)


@fault
def a_stray_nan(model, node, random):
    def spoiled(b, y):
        return b.Add(y, b.Mul(b.Sqrt(b.Add(y, 3.0)), 0.0))

    return scales_an_input(node) and wrap(model, node, spoiled)
