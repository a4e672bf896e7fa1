"""What a run's data readers say about its inputs: their shapes, and what was done to them outside the model."""

from onnxferry.lbann.data.jag import JagSizes
from onnxferry.lbann.data.preprocessing import Emit, Preprocessing
from onnxferry.lbann.data.source import DataSource
from onnxferry.lbann.data.unknown import UnknownShapeError

__all__ = ["DataSource", "Emit", "JagSizes", "Preprocessing", "UnknownShapeError"]
