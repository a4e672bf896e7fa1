"""The refusal for a shape that a run's files do not tell."""

from onnxferry.errors import InputError


class UnknownShapeError(InputError):
    """The message is the reason alone, as one clause. The caller names the layer and what to do."""
