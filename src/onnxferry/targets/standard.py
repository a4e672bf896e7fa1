"""The `onnx` target: the standard alone, as the installed onnx defines it."""

import onnx

from onnxferry.targets.base import Target


class Standard(Target):
    """What the standard asks of a node is asked for every target, so only custom ops are left to refuse."""

    name = "onnx"
    title = "the ONNX standard"
    strict = True

    @property
    def basis(self) -> str:
        return f"onnx {onnx.__version__}, asked"
