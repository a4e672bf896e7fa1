"""Gets a model from where it was trained to where it must run, through ONNX.

The names in `__all__` are the public interface. Everything else may change.
"""

from typing import TYPE_CHECKING, Any

from onnxferry.collector import import_unscanned
from onnxferry.errors import (
    InputError,
    MismatchError,
    OnnxferryError,
    OutputError,
    RunError,
    UnsupportedError,
    UsageError,
)
from onnxferry.version import __version__

if TYPE_CHECKING:
    from onnxferry.api.adapt import adapt
    from onnxferry.api.check import check, explain
    from onnxferry.api.converted import ConvertedModel
    from onnxferry.api.extract import extract
    from onnxferry.api.from_lbann import LbannModel, from_lbann
    from onnxferry.api.from_tensorflow import from_tensorflow
    from onnxferry.api.ops import list_ops, new_op, verify_ops
    from onnxferry.api.run import Outputs, run
    from onnxferry.api.save import save
    from onnxferry.api.to_lbann import to_lbann
    from onnxferry.api.to_tensorflow import SavedModel, to_tensorflow
    from onnxferry.api.to_tflite import TfliteFile, to_tflite
    from onnxferry.api.to_torch import TorchFolder, to_torch
    from onnxferry.api.trace import trace
    from onnxferry.api.view import view
    from onnxferry.checks.findings import Finding, Report, Verdict
    from onnxferry.debug.extract.part import Part
    from onnxferry.debug.trace.profile import Deviation
    from onnxferry.debug.trace.result import Trace
    from onnxferry.debug.view.views import View
    from onnxferry.debug.watcher import Stop
    from onnxferry.lbann.to_onnx.outline import ModelPart
    from onnxferry.proof.result import Proof

__all__ = [
    "ConvertedModel",
    "Deviation",
    "Finding",
    "InputError",
    "LbannModel",
    "MismatchError",
    "ModelPart",
    "OnnxferryError",
    "OutputError",
    "Outputs",
    "Part",
    "Proof",
    "Report",
    "RunError",
    "SavedModel",
    "Stop",
    "TfliteFile",
    "TorchFolder",
    "Trace",
    "UnsupportedError",
    "UsageError",
    "Verdict",
    "View",
    "__version__",
    "adapt",
    "check",
    "explain",
    "extract",
    "from_lbann",
    "from_tensorflow",
    "list_ops",
    "new_op",
    "run",
    "save",
    "to_lbann",
    "to_tensorflow",
    "to_tflite",
    "to_torch",
    "trace",
    "verify_ops",
    "view",
]

# Where a name is defined, unless that is the module of the same name in `api/`.
_MODULE_OF_TYPE = {
    "ConvertedModel": "api.converted",
    "Deviation": "debug.trace.profile",
    "Finding": "checks.findings",
    "Outputs": "api.run",
    "LbannModel": "api.from_lbann",
    "ModelPart": "lbann.to_onnx.outline",
    "Part": "debug.extract.part",
    "Proof": "proof.result",
    "Report": "checks.findings",
    "SavedModel": "api.to_tensorflow",
    "Stop": "debug.watcher",
    "TfliteFile": "api.to_tflite",
    "TorchFolder": "api.to_torch",
    "Trace": "debug.trace.result",
    "Verdict": "checks.findings",
    "View": "debug.view.views",
    "explain": "api.check",
    "list_ops": "api.ops",
    "new_op": "api.ops",
    "verify_ops": "api.ops",
}


def __getattr__(name: str) -> Any:
    """Imports a name on first use, so that the command starts without loading onnx."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULE_OF_TYPE.get(name, f"api.{name}")
    return getattr(import_unscanned(f"onnxferry.{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)
