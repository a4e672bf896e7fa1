"""The `ort-cuda` target. A node that the CUDA provider lacks runs on the CPU, so either kernel will do.

Without a GPU, the CUDA kernels come from a table of onnxruntime-gpu's, and the CPU provider loads the model.
"""

import functools

import onnx_ir as ir

from onnxferry.onnx_runtime import CPU, CUDA
from onnxferry.ops.ort_kernels import Kernels, installed_kernels, recorded_kernels
from onnxferry.ops.tables import table
from onnxferry.runtime import isolation, probes
from onnxferry.targets import ort_calls
from onnxferry.targets.base import Signature
from onnxferry.targets.ort_cpu import OrtCpu


class OrtCuda(OrtCpu):
    name = "ort-cuda"
    title = "ONNX Runtime with CUDA"

    @property
    def basis(self) -> str:
        if self.provider == CUDA:
            return f"{super().basis} with its CUDA provider"
        return f"not run on a GPU: the CUDA table of {table(self.name)['version']}; {super().basis} on the CPU"

    @property
    def provider(self) -> str:
        return CUDA if cuda_starts() else CPU

    @property
    def has_stand_in(self) -> bool:
        return self.provider != CUDA

    def has_op(self, domain: str, op_type: str, opset: int) -> bool:
        return bool(self._kernels.of(domain, op_type, opset)) or super().has_op(domain, op_type, opset)

    def takes_types(self, node: ir.Node, opset: int, signature: Signature) -> bool:
        if self._kernels.match(node, opset, *signature):
            return True
        return super().has_op(node.domain, node.op_type, opset) and super().takes_types(node, opset, signature)

    def falls_back(self, node: ir.Node, opset: int) -> bool:
        signature = Signature.of(node)
        return installed_kernels(CPU).match(node, opset, *signature) and not self._kernels.match(
            node, opset, *signature
        )

    def load_applies_to(self, node: ir.Node, opset: int) -> bool:
        return self.provider == CUDA or OrtCpu().takes(node, opset)

    @property
    def _kernels(self) -> Kernels:
        return (self.provider == CUDA and installed_kernels(CUDA)) or recorded_kernels(CUDA)


@functools.cache
def cuda_starts() -> bool:
    import onnxruntime

    with isolation.time_limit(isolation.DEFAULT_SECONDS):
        built_in = CUDA in onnxruntime.get_available_providers()
        return built_in and isolation.ask(ort_calls.load, probes.empty_model(), CUDA, False) is None
