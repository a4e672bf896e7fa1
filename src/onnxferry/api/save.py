"""The public `save`."""

import logging
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxferry.io.files import PathLike
from onnxferry.io.loading import load_model, lost_on_loading
from onnxferry.io.saving import save_model

logger = logging.getLogger(__name__)


def save(
    model: ir.Model | onnx.ModelProto, path: PathLike, *, check: bool = True, external_data: bool | None = None
) -> None:
    """Writes a model, whole or not at all. Weights stream from their source, so the model may exceed memory.

    Args:
        model: The model. It is left unchanged.
        path: The file to write. It may not be one that the model was made from. A suffix of one of ONNX's
            text formats, such as .onnxtxt, .txtpb or .json, chooses that format.
        check: Refuse a model that fails onnx's full check.
        external_data: Put the weights in `<path>.data`. By default that happens only past protobuf's 2 GiB limit.

    Raises:
        OnnxferryError: Nothing was written, and any earlier file is as it was.
    """
    if not isinstance(model, ir.Model):
        model = load_model(model)
        for warning in lost_on_loading(model):
            logger.warning(warning)
    save_model(model, Path(path), check=check, external_data=external_data)
