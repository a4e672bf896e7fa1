"""Serializes a LiteRT model, with the classes that LiteRT generates from its schema."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxferry.errors import UnsupportedError
from onnxferry.tensorflow.litert import litert_module
from onnxferry.tensorflow.signature import SIGNATURE
from onnxferry.tensorflow.to_tflite.graph import LiteOperator, LiteSubgraph, LiteTensor
from onnxferry.version import __version__

_schema = litert_module("schema_py_generated")
_SCHEMA_VERSION, _ALIGNMENT, _LAST_OLD_CODE = 3, 16, 127
# A flatbuffer ends at 2 GiB. The rest is room for the graph.
_MOST_WEIGHT_BYTES = 2**31 - 2**26
# The table of an op's options, where that is not the op's own name.
_TABLES = {
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "BATCH_MATMUL": "BatchMatMul",
    **dict.fromkeys(("CONV_3D", "CONV_3D_TRANSPOSE"), "Conv3D"),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"), "Random"),
    **dict.fromkeys(("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL"), "Reducer"),
}
# Version 1 of BROADCAST_TO does not exist.
_VERSIONS = {"BROADCAST_TO": 2}


class _AlignedBuffer:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def Pack(self, builder: Any) -> Any:  # noqa: N802
        builder.Prep(_ALIGNMENT, len(self._data))
        vector = builder.CreateByteVector(self._data)
        _schema.BufferStart(builder)
        _schema.BufferAddData(builder, vector)
        return _schema.BufferEnd(builder)


def serialize(main: LiteSubgraph, inputs: Mapping[str, LiteTensor], outputs: Mapping[str, LiteTensor]) -> bytes:
    """The file, with a signature of these keys."""
    import flatbuffers  # type: ignore[import-untyped]

    writer = _ModelWriter(list(main.nested()))
    tensors: list[dict[LiteTensor, int]] = [{} for _ in writer.graphs]
    model = _schema.ModelT()
    model.version, model.description = _SCHEMA_VERSION, f"onnxferry {__version__}"
    model.subgraphs = [writer.subgraph(*pair) for pair in zip(writer.graphs, tensors, strict=True)]
    model.operatorCodes = [_code(name) for name in writer.codes]
    model.buffers = [_schema.BufferT(), *map(_AlignedBuffer, writer.buffers)]
    signature = _schema.SignatureDefT()
    signature.signatureKey = SIGNATURE
    signature.inputs, signature.outputs = (
        [_tensor_map(key, tensors[0][x]) for key, x in side.items()] for side in (inputs, outputs)
    )
    model.signatureDefs = [signature]
    if (size := sum(map(len, writer.buffers))) > _MOST_WEIGHT_BYTES:
        raise UnsupportedError(f"the weights take {size / 2**30:.1f} GiB, and the file can hold less than 2 GiB.")
    builder = flatbuffers.Builder(size + _ALIGNMENT * len(model.buffers) + 200 * sum(map(len, tensors)) + 4096)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


def _tensor_map(key: str, place: int) -> Any:
    entry = _schema.TensorMapT()
    entry.name, entry.tensorIndex = key, place
    return entry


def _code(name: str) -> Any:
    code = _schema.OperatorCodeT()
    code.builtinCode, code.version = getattr(_schema.BuiltinOperator, name), _VERSIONS.get(name, 1)
    code.deprecatedBuiltinCode = min(code.builtinCode, _LAST_OLD_CODE)
    return code


def _type_code(dtype: np.dtype[Any]) -> int:
    return int(getattr(_schema.TensorType, dtype.name.upper()))


class _ModelWriter:
    def __init__(self, graphs: list[LiteSubgraph]) -> None:
        self.graphs = graphs
        self.codes: dict[str, int] = {}
        #: Equal constants share a buffer.
        self.buffers: dict[bytes, int] = {}

    def subgraph(self, graph: LiteSubgraph, places: dict[LiteTensor, int]) -> Any:
        def indices(tensors: list[LiteTensor]) -> list[int]:
            return [places.setdefault(x, len(places)) for x in tensors]

        made = _schema.SubGraphT()
        made.name, made.inputs, made.operators = f"graph_{self.graphs.index(graph)}", indices(graph.inputs), []
        for operator in graph.operators():
            made.operators.append(entry := self._operator(operator))
            entry.inputs, entry.outputs = indices(operator.inputs), indices(operator.outputs)
        made.outputs = indices(graph.outputs)
        made.tensors = [self._tensor(x, place) for x, place in places.items()]
        return made

    def _tensor(self, x: LiteTensor, place: int) -> Any:
        made = _schema.TensorT()
        made.name, made.type, made.hasRank = x.name or f"t{place}", _type_code(x.dtype), True
        made.shape = [1 if size is None else size for size in x.shape]
        if None in x.shape:
            made.shapeSignature = [-1 if size is None else size for size in x.shape]
        if x.data is not None and x.data.size:
            made.buffer = self.buffers.setdefault(x.data.tobytes(), len(self.buffers) + 1)
        if x.quantization is not None:
            made.quantization = _schema.QuantizationParametersT()
            made.quantization.scale = np.ascontiguousarray(x.quantization.scale, np.float32)
            made.quantization.zeroPoint = np.ascontiguousarray(x.quantization.zero_point, np.int64)
            made.quantization.quantizedDimension = x.quantization.axis if x.quantization.scale.size > 1 else 0
        return made

    def _operator(self, operator: LiteOperator) -> Any:
        made = _schema.OperatorT()
        made.opcodeIndex = self.codes.setdefault(operator.name, len(self.codes))
        table = _TABLES.get(operator.name, operator.name.title().replace("_", "")) + "Options"
        # Some kernels read their options even where all have their defaults.
        if operator.options or operator.name in ("ADD", "SUB", "MUL", "DIV", "GATHER", "GELU", "REDUCE_PROD"):
            made.builtinOptionsType = getattr(_schema.BuiltinOptions, table)
            made.builtinOptions = getattr(_schema, table + "T")()
            for name, value in operator.options.items():
                assert hasattr(made.builtinOptions, name), f"{table} has no {name}"
                setattr(made.builtinOptions, name, self._option(name, value))
        return made

    def _option(self, name: str, value: Any) -> Any:
        if isinstance(value, LiteSubgraph):
            return self.graphs.index(value)
        if isinstance(value, str):
            return getattr(_schema.Padding if name == "padding" else _schema.ActivationFunctionType, value)
        return _type_code(value) if isinstance(value, np.dtype) else value
