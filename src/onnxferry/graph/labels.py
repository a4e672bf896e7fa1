"""What messages call a model."""

import onnx_ir as ir

_LABEL = "onnxferry.label"


def label(model: ir.Model) -> str:
    """What messages call the model: its file, if it has one."""
    return str(model.meta.get(_LABEL, "the model"))


def set_label(model: ir.Model, text: str) -> None:
    model.meta[_LABEL] = text
