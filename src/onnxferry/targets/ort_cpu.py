"""The `ort-cpu` target: the installed ONNX Runtime, asked about everything."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.opsets import standard_schema
from onnxferry.targets import isolation, probes
from onnxferry.targets.base import Failure, Signature, Target
from onnxferry.targets.kernels import installed_kernels, newest_versions, runtime_schema

CPU = "CPUExecutionProvider"
_LIMITED_DOMAINS = ("", "ai.onnx.ml")


class OrtCpu(Target):
    name = "ort-cpu"
    title = "ONNX Runtime"
    can_load = True
    provider = CPU

    @property
    def basis(self) -> str:
        import onnxruntime

        return f"ONNX Runtime {onnxruntime.__version__}, asked"

    @property
    def opsets(self) -> Mapping[str, range]:
        return _opsets()

    @property
    def ir_versions(self) -> range:
        return _ir_versions()

    def has_op(self, domain: str, op_type: str, opset: int) -> bool:
        if (domain, op_type) == ("", "Constant") or installed_kernels(CPU).of(domain, op_type, opset):
            return True
        return runtime_schema(domain, op_type, opset) is not None and _expands(domain, op_type, opset)

    def takes_types(self, node: ir.Node, opset: int, signature: Signature) -> bool:
        if (node.domain, node.op_type) == ("", "Constant") or installed_kernels(CPU).match(node, opset, signature):
            return True
        # Without a kernel it may still expand the op's function, or compute float16 in float32.
        widens = "tensor(float16)" in (*signature.inputs, *signature.outputs)
        if not (widens or _expands(node.domain, node.op_type, opset)) or any(scopes.bodies(node)):
            return not installed_kernels(CPU).of(node.domain, node.op_type, opset)
        if any(attribute.is_ref() for attribute in node.attributes.values()):
            return True
        probe = probes.node_model(node, opset, signature, (self.ir_versions[-1], self.opsets[""][-1]))
        return probe is None or _loads(probe)

    def load(self, model: Path | bytes, *, optimize: bool = True) -> Failure | None:
        source = model if isinstance(model, bytes) else str(model.absolute())
        failure: Failure | None = isolation.ask("ort_load", source, self.provider, optimize)
        return failure


def _expands(domain: str, op_type: str, opset: int) -> bool:
    schema = standard_schema(op_type, opset, domain)
    if schema is None:
        return False
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]
    return any(version <= opset for version in versions)


@functools.lru_cache(maxsize=4096)
def _loads(probe: bytes) -> bool:
    return isolation.ask("ort_load", probe, CPU, False) is None


@functools.cache
def _ir_versions() -> range:
    return range(3, _newest(onnx.IR_VERSION, probes.empty_model) + 1)


@functools.cache
def _opsets() -> dict[str, range]:
    def newest(domain: str) -> int:
        return _newest(newest_versions()[domain], lambda opset: probes.empty_model(domain=domain, opset=opset))

    return {domain: range(1, newest(domain) + 1) for domain in _LIMITED_DOMAINS}


def _newest(guess: int, probe: Callable[[int], bytes]) -> int:
    """No API gives the newest version that ONNX Runtime takes, so those around a guess are tried."""
    failure = None
    with isolation.time_limit(isolation.DEFAULT_SECONDS):
        for version in range(guess + 3, 0, -1):
            if (failure := isolation.ask("ort_load", probe(version), CPU, False)) is None:
                return version
            if failure.kind != "refused":
                break
    raise OnnxferryError(f"the installed ONNX Runtime loads no model at all: {failure and failure.message}")
