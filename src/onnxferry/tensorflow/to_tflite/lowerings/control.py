"""If and While, and the places where a converter has named a built-in op."""

import numpy as np

from onnxferry.errors import UnsupportedError
from onnxferry.tensorflow.library import TfTensor
from onnxferry.tensorflow.to_tflite.graph import LiteQuantization, LiteTensor, constant, emit, emit_all, widened
from onnxferry.tensorflow.to_tflite.kernels import checked, reshaped
from onnxferry.tensorflow.to_tflite.walking import NO_LISTS, TfOp, blank_like, held_dtype, lowers


@lowers("If StatelessIf")
def branch(op: TfOp, condition: LiteTensor, *given: LiteTensor) -> list[LiteTensor]:
    graphs = op.raw._true_graph, op.raw._false_graph
    if condition.number is not None:
        graph = graphs[not condition.number]
        return op.walker.walk(graph, zip(graph.inputs, given, strict=True), graph.outputs, op.node)
    yes, no = (
        op.body(
            graph,
            [x if x.is_fixed else blank_like(y, x) for x, y in zip(given, graph.inputs, strict=True)],
            graph.outputs,
        )
        for graph in graphs
    )
    inputs = [reshaped(condition, [1]), *(x for x in given if not x.is_fixed)]
    return emit_all("IF", inputs, [*map(blank_like, op.raw.outputs)], thenSubgraphIndex=yes, elseSubgraphIndex=no)


@lowers("While StatelessWhile")
def loop(op: TfOp, *given: LiteTensor) -> list[LiteTensor]:
    condition, body = op.raw._cond_graph, op.raw._body_graph
    # A constant that the body only reads is no value of the loop.
    carried = [i for i, x in enumerate(given) if not (x.is_fixed and _source(body.outputs[i]) is body.inputs[i])]

    def blanks() -> list[LiteTensor]:
        return [blank_like(body.inputs[i], x) if i in carried else x for i, x in enumerate(given)]

    bodies = {
        "condSubgraphIndex": op.body(condition, blanks(), condition.outputs),
        "bodySubgraphIndex": op.body(body, blanks(), [body.outputs[place] for place in carried]),
    }
    results = blanks()
    emit_all("WHILE", [given[place] for place in carried], [results[place] for place in carried], **bodies)
    return results


def _source(x: TfTensor) -> TfTensor:
    return _source(x.op.inputs[0]) if x.op.type == "Identity" else x


@lowers("EmptyTensorList")
def empty_list(op: TfOp, *_: LiteTensor) -> LiteTensor:
    """A list is one vector with the numbers of all its elements, so it can only grow and be read as a whole."""
    return constant(np.zeros(0, held_dtype(op.attr("element_dtype"))))


@lowers("TensorListPushBack")
def append(op: TfOp, joined: LiteTensor, x: LiteTensor) -> LiteTensor:
    return checked("CONCATENATION", [joined, reshaped(x, [x.count])], [], (None,), axis=0)


@lowers("TensorListConcatV2")
def concat_list(op: TfOp, joined: LiteTensor, shape: LiteTensor, _: LiteTensor) -> LiteTensor:
    if shape.rank == 0 or op.raw.outputs[1].consumers():
        raise UnsupportedError(NO_LISTS)
    return reshaped(joined, [None, *op.known(shape, "the shape of a list's elements")[1:]])


@lowers("IdentityN")
def hinted(op: TfOp, *inputs: LiteTensor) -> list[LiteTensor]:
    if op.raw not in op.walker.profile.hints:
        return list(inputs)
    (name, options), (general, x, *rest) = op.walker.profile.hints[op.raw], inputs
    if x.is_fixed or (name in ("GELU", "HARD_SWISH") and x.dtype != np.float32):
        return [general]
    if name == "FULLY_CONNECTED":
        assert rest[0].data is not None
        whole = LiteQuantization(np.ones(1, np.float32), np.zeros(1, np.int64))
        rest = [constant(rest[0].data, quantization=whole), constant(np.zeros(len(rest[0].data), np.float32))]
    if name not in ("QUANTIZE", "DEQUANTIZE"):
        return [emit(name, [x, *rest], op.shape, **options)]
    scale, zero, shift = options["scale"], options["zero_point"], 128 * options["unsigned"]
    # LiteRT's integer kernels are for int8, where the same numbers have another zero point.
    quantization = LiteQuantization(np.array([scale], np.float32), np.array([zero - shift]))
    if name == "QUANTIZE" and x.dtype == np.float32:
        general.as_quantized = emit(name, [x], op.shape, np.int8)
        general.as_quantized.quantization = quantization
    elif name == "DEQUANTIZE" and x.as_quantized is not None and (found := x.as_quantized.quantization) is not None:
        return [widened(x.as_quantized) if found.equals(quantization) else general]
    return [general]
