"""The `tensorrt` target: its parser where that is installed, and NVIDIA's published table for where and why."""

import functools
import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from onnxferry.analysis.forms import by_parameter
from onnxferry.analysis.result import Analysis
from onnxferry.graph.schemas import STANDARD_OPS, op_names, standard_schema
from onnxferry.runtime import isolation
from onnxferry.targets.base import Failure, Signature, Target
from onnxferry.targets.tables import table, types_in
from onnxferry.targets.tensorrt_limits import LIMITS

# Plug-ins that ship with it. Its parser finds an op by name, in any domain, and its own begin with TRT_.
_PLUGINS = ("EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT")
# The table gives one list of types for an op. It is for the first input, but for the first output of these.
_TYPED_BY_OUTPUT = op_names(
    "BlackmanWindow ConstantOfShape HammingWindow HannWindow If Loop OneHot RandomNormal RandomNormalLike "
    "RandomUniform RandomUniformLike Where"
)
# What indices, conditions, quantized results and constants may be.
_ANYWHERE = types_in("float float16 bfloat16 int32 int64 bool int8 int4 float8e4m3fn float4e2m1")


class TensorRt(Target):
    name = "tensorrt"
    title = "TensorRT"
    has_sequences = False
    builds_both_branches = True
    rounds_doubles = True

    @property
    def basis(self) -> str:
        published = f"the table of TensorRT {table(self.name)['version']}"
        version = installed_version()
        return f"not run: {published}" if version is None else f"the parser of TensorRT {version}, asked; {published}"

    @property
    def can_load(self) -> bool:
        return installed_version() is not None

    @property
    def opsets(self) -> Mapping[str, range]:
        first, last = table(self.name)["opsets"]
        return {"": range(first, last + 1)}

    def has_op(self, domain: str, op_type: str, opset: int) -> bool:
        if (domain, op_type) not in STANDARD_OPS and (op_type in _PLUGINS or op_type.startswith("TRT_")):
            return True
        return not domain and op_type in table(self.name)["ops"]

    def takes_types(self, node: ir.Node, opset: int, signature: Signature) -> bool:
        if (schema := standard_schema(node.op_type, opset, node.domain)) is None:
            return True
        listed = types_in(table(self.name)["ops"][node.op_type])
        main = {
            parameter.type_str
            for parameter in (schema.outputs if node.op_type in _TYPED_BY_OUTPUT else schema.inputs)[:1]
        }
        if node.op_type in ("Cast", "CastLike"):
            main = {"T1", "T2"}
        given = [*by_parameter(schema.inputs, signature.inputs), *by_parameter(schema.outputs, signature.outputs)]
        anywhere = _ANYWHERE | (types_in("uint8") if node.op_type == "Constant" else frozenset())
        return all(
            kind.replace("double", "float") in (listed if parameter.type_str in main else anywhere)
            for parameter, kind in given
        )

    def restrictions(self, node: ir.Node, analysis: Analysis) -> Iterator[str]:
        for limit in LIMITS.get(node.op_type, ()):
            if not node.domain and limit.broken(node, analysis):
                yield limit.text

    def load(self, model: Path | bytes, *, optimize: bool = True) -> Failure | None:
        failure: Failure | None = isolation.ask(
            "tensorrt_parse", model if isinstance(model, bytes) else str(model.absolute())
        )
        return failure


@functools.cache
def installed_version() -> str | None:
    """None if TensorRT is not installed, or has no GPU to use."""
    if importlib.util.find_spec("tensorrt") is None:
        return None
    with isolation.time_limit(isolation.DEFAULT_SECONDS):
        version = isolation.ask("tensorrt_version")
    return None if isinstance(version, Failure) else str(version)
