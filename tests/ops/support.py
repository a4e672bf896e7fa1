"""Runs one node through an op's body, its NumPy kernel and ONNX Runtime's own kernel, and compares them."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from onnxferry.data import as_array
from onnxferry.graph.constants import constant_array
from onnxferry.ops import calls
from onnxferry.ops.body import Body, NewerOpsetNeededError, known_shape
from onnxferry.ops.calls import bind, build_body, run_kernel
from onnxferry.ops.definition import Example, Node, TensorInfo
from onnxferry.ops.samples import element_type, example_model, input_name

OPSETS = (13, 14, 17, 18, 20, 21, 23)


def one_node(op, inputs, attributes=None, *, outputs=None, constants=(), shapes="static", opset=13, name=None):
    """A model of one node, and its feeds.

    outputs: a count, or a bool for each output. constants: the names of the inputs that are initializers.
    shapes: "static", "symbolic" (ranks alone are known), or declared shapes by input name (None: no rank).
    name: the (domain, name) of an alias.
    """
    if shapes == "symbolic":
        named = [(input_name(op, place), np.ndim(array)) for place, array in enumerate(inputs) if array is not None]
        shapes = {label: [f"{label}_{axis}" for axis in range(rank)] for label, rank in named}
    wanted = [True] * outputs if isinstance(outputs, int) else outputs
    example = Example(inputs, attributes or {}, constants=constants)
    return example_model(op, example, opset, shapes=None if shapes == "static" else shapes, wanted=wanted, name=name)


def lowered(op, inputs, attributes=None, *, opset=13, **form):
    """The model with the body in the node's place, at the opset that the body needs, and its feeds."""
    while True:
        model, feeds = one_node(op, inputs, attributes, opset=opset, **form)
        (node,) = graph = model.graph
        b = Body(opset, {value.name for value in [*node.inputs, *node.outputs] if value is not None})
        try:
            made = build_body(op, bind(op, node), node.inputs, b)
            break
        except NewerOpsetNeededError as needed:
            opset = needed.opset
    graph.outputs.clear()
    graph.remove(node, safe=True)
    graph.extend(b.nodes)
    for constant in b.constants:
        graph.register_initializer(constant)
    for value in [value for value in graph.initializers.values() if not value.uses()]:
        del graph.initializers[value.name]
    graph.outputs.extend(value for value in made if value is not None)
    graph.opset_imports.clear()
    graph.opset_imports[""] = opset
    return model, feeds


def on_ort(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return session.run(None, feeds)


def run_body(op, inputs, attributes=None, **form):
    """The wanted outputs of the body, which must pass onnx's full check."""
    model, feeds = lowered(op, inputs, attributes, **form)
    got = on_ort(model, feeds)
    for value, array in zip(model.graph.outputs, got, strict=True):
        _assert_fits(TensorInfo(value.dtype, known_shape(value)), array, "onnx's inference on the body")
    proto = ir.to_proto(model)
    for value in [*proto.graph.input, *proto.graph.output]:
        if not value.type.tensor_type.HasField("shape"):
            break
    else:
        onnx.checker.check_model(proto, full_check=True)
    return got


def run_numpy(op, inputs, attributes=None, **form):
    """The wanted outputs of the NumPy kernel."""
    (node,) = one_node(op, inputs, attributes, **form)[0].graph
    arrays = [None if array is None else as_array(array).copy() for array in inputs]
    for array in arrays:
        if array is not None:
            array.flags.writeable = False
    return [array for array in run_kernel(op, bind(op, node), arrays) if array is not None]


def run_native(op, inputs, attributes=None, **form):
    """The wanted outputs of ONNX Runtime's own kernel."""
    return on_ort(*one_node(op, inputs, attributes, **form))


def check(op, inputs, attributes=None, *, native=True, expected=None, rtol=1e-4, atol=1e-5, **form):
    """Asserts that all that there is of body, kernel, ONNX Runtime's kernel, `expected` and shape inference agree.

    `form` is what `one_node` takes. Returns the outputs of the first of `expected`, ONNX Runtime and the kernel.
    """
    found = {}
    if expected is not None:
        found["expected"] = [as_array(array) for array in expected if array is not None]
    if native:
        found["ONNX Runtime"] = run_native(op, inputs, attributes, **form)
    if op.kernel_function:
        found["kernel"] = run_numpy(op, inputs, attributes, **form)
    if op.body_function:
        found["body"] = run_body(op, inputs, attributes, **form)
    assert len(found) > 1, "there is nothing to compare with"
    (judge, wanted), *others = found.items()
    for source, got in others:
        for place, (have, want) in enumerate(zip(got, wanted, strict=True)):
            label = f"{op} output {place}: {source} against {judge}"
            assert (have.dtype, have.shape) == (want.dtype, want.shape), label
            if want.dtype.kind in "Ob":
                np.testing.assert_array_equal(have, want, label)
            else:
                np.testing.assert_allclose(have.astype(float), want.astype(float), rtol, atol, err_msg=label)
    if op.shapes_function:
        (node,) = one_node(op, inputs, attributes, **form)[0].graph
        bound: Node = bind(op, node)
        infos = [v and TensorInfo(v.dtype, known_shape(v), constant_array(v, 64)) for v in node.inputs]
        inferred = calls.results(op, bound, op.shapes_function(bound, *calls.arguments(op, infos)), "shape inference")
        for info, array in zip([info for info in inferred if info is not None], wanted, strict=True):
            _assert_fits(info, array, "shape inference")
    return wanted


def check_example(op, example, *, native=True, **form):
    """`check` on one of the op's own examples."""
    given = isinstance(example.outputs, list | tuple)
    return check(
        op,
        example.inputs,
        example.attributes,
        native=native and not example.not_on_ort,
        expected=example.outputs if given else None,
        outputs=[array is not None for array in example.outputs] if given else example.outputs,
        constants=example.constants,
        rtol=example.rtol,
        atol=example.atol,
        **form,
    )


def _assert_fits(info, array, source):
    assert info.dtype in (None, element_type(array)), f"{source} gives {info.dtype}, not {array.dtype}"
    if info.shape is not None:
        fits = len(info.shape) == array.ndim and all(
            not isinstance(size, int) or size == real for size, real in zip(info.shape, array.shape, strict=True)
        )
        assert fits, f"{source} gives {info.shape}, not {array.shape}"
