"""The `ort-cpu` target: the installed ONNX Runtime, asked about everything."""

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxferry.errors import RunError
from onnxferry.graph import scopes
from onnxferry.graph.editing import detach
from onnxferry.graph.schemas import has_function
from onnxferry.onnx_runtime import CPU, runs
from onnxferry.ops.ort_kernels import installed_kernels, newest_version, runtime_schema
from onnxferry.runtime import isolation, probes
from onnxferry.targets import ort_calls
from onnxferry.targets.base import Failure, Signature, Target

_LIMITED_DOMAINS = ("", "ai.onnx.ml")
# Its exceptions for a kernel that it lacks, and for a type that an op's schema excludes.
_LACKING = ("NotImplemented", "InvalidGraph")


class OrtCpu(Target):
    name = "ort-cpu"
    title = "ONNX Runtime"
    needs_unique_node_names = True
    external_data_keys = "location|offset|length|checksum|prepacked.*"
    refuses_late = probes.TRIED_OPS
    can_run = True
    reduces_in_floats = True

    @property
    def basis(self) -> str:
        import onnxruntime

        return f"ONNX Runtime {onnxruntime.__version__}, asked"

    @property
    def can_load(self) -> bool:
        return True

    @property
    def provider(self) -> str:
        return CPU

    @property
    def opsets(self) -> Mapping[str, range]:
        return _opsets()

    @property
    def ir_versions(self) -> range:
        return _ir_versions()

    def has_op(self, domain: str, op_type: str, opset: int) -> bool:
        if (domain, op_type) == ("", "Constant") or installed_kernels(CPU).of(domain, op_type, opset):
            return True
        return runtime_schema(domain, op_type, opset) is not None and has_function(op_type, opset, domain)

    def takes_types(self, node: ir.Node, opset: int, signature: Signature) -> bool:
        kernels = installed_kernels(CPU)
        if not _runs(probes.trial_run(node, opset, next(iter(signature.inputs), None))):
            return False
        if (node.domain, node.op_type) == ("", "Constant") or kernels.match(node, opset, *signature):
            return True
        # Without a kernel it may still expand the op's function, or compute float16 in float32.
        widens = "tensor(float16)" in (*signature.inputs, *signature.outputs)
        if not (widens or has_function(node.op_type, opset, node.domain)) or any(scopes.bodies(node)):
            return not kernels.of(node.domain, node.op_type, opset)
        if any(attribute.is_ref() for attribute in node.attributes.values()):
            return True
        return self._loads_alone(node, opset, signature)

    def _loads_alone(self, node: ir.Node, opset: int, signature: Signature) -> bool:
        """False only if the types are the cause. Any other fault of the node is found when the model is loaded."""
        failure = self._probe(node, opset, signature)
        if failure is None:
            return True
        if failure.kind != "refused" or failure.code in _LACKING:
            return False
        in_float32 = [kind and re.sub(r"double|b?float16", "float", kind) for kind in signature.inputs]
        return self._probe(node, opset, signature._replace(inputs=tuple(in_float32))) is not None

    def _probe(self, node: ir.Node, opset: int, signature: Signature) -> Failure | None:
        if (alone := probes.retyped(node, signature.inputs)) is None:
            return None
        probe = probes.serialized_part([alone], {"": self.opsets[""][-1], node.domain: opset}, self.ir_versions[-1])
        detach([alone])
        return _load_failure(probe)

    def load(self, model: Path | bytes, *, optimize: bool = True) -> Failure | None:
        source = model if isinstance(model, bytes) else str(model.absolute())
        return isolation.ask(ort_calls.load, source, self.provider, optimize)

    def session(self, model: Path, *, optimize: bool = True) -> isolation.WorkerSession:
        return isolation.WorkerSession(self.title, ort_calls.session, str(model.absolute()), self.provider, optimize)

    def takes_import(self, domain: str, version: int) -> bool:
        return _load_failure(probes.empty_model(domain=domain, opset=version)) is None


@functools.lru_cache(maxsize=4096)
def _load_failure(probe: bytes) -> Failure | None:
    return isolation.ask(ort_calls.load, probe, CPU, False)


@functools.lru_cache(maxsize=256)
def _runs(probe: bytes | None) -> bool:
    """Some kernels are listed for a type, and load, but only to refuse it when they run: a float64 LSTM does."""
    return probe is None or isolation.ask(runs, probe) is True


@functools.cache
def _ir_versions() -> range:
    return range(3, _newest(onnx.IR_VERSION, probes.empty_model) + 1)


@functools.cache
def _opsets() -> dict[str, range]:
    def newest(domain: str) -> int:
        return _newest(newest_version(domain), lambda opset: probes.empty_model(domain=domain, opset=opset))

    return {domain: range(1, newest(domain) + 1) for domain in _LIMITED_DOMAINS}


def _newest(guess: int, probe: Callable[[int], bytes]) -> int:
    """No API gives the newest version that ONNX Runtime takes, so those around a guess are tried."""
    failure = None
    with isolation.time_limit(isolation.DEFAULT_SECONDS):
        for version in range(guess + 3, 0, -1):
            if (failure := isolation.ask(ort_calls.load, probe(version), CPU, False)) is None:
                return version
            if failure.kind != "refused":
                break
    raise RunError(f"the installed ONNX Runtime loads no model at all: {failure and failure.message}")
