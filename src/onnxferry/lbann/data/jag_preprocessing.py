"""What the jag_conduit reader does to a simulation's values: it parts the channels and maps each value linearly."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxferry.lbann.data import steps
from onnxferry.lbann.data.image_dims import enabled
from onnxferry.lbann.data.jag import Jag, Piece
from onnxferry.lbann.data.preprocessing import Emit, PreprocessingStep, StepKind
from onnxferry.lbann.model.reader_messages import ImagePreprocessor, JagLinear, JagNormalization, Reader

_NOUNS = {Piece.JAG_Image: "image", Piece.JAG_Scalar: "scalar", Piece.JAG_Input: "input"}
_STAGES = ("cropper", "resizer", "augmenter", "decolorizer", "colorizer", "subtractor", "normalizer")


@dataclass(frozen=True)
class _Part:
    """A piece of the sample as [views, pixels, channels]. Scalars are the channels of one pixel."""

    noun: str
    views: int
    pixels: int
    channels: int
    maps: tuple[JagLinear, ...]

    @property
    def size(self) -> int:
        return self.views * self.pixels * self.channels

    @property
    def scales(self) -> list[float]:
        return [linear.scale for linear in self.maps]

    @property
    def biases(self) -> list[float]:
        return [linear.bias for linear in self.maps]


def jag_sample(jag: Jag) -> str:
    return "one vector of the simulation's own values: " + "; then ".join(_told(jag, piece) for piece in _pieces(jag))


def jag_steps(jag: Jag, reader: Reader, normalization: JagNormalization | None) -> Iterator[PreprocessingStep]:
    parts = [_part(jag, piece, normalization or JagNormalization()) for piece in _pieces(jag)]
    distinct = list({part.noun: part for part in parts}.values())
    preprocessor = enabled(reader.image_preprocessor) or ImagePreprocessor()
    for stage in _STAGES:
        if Piece.JAG_Image in _pieces(jag) and enabled(getattr(preprocessor, stage)):
            yield steps.unknown(stage, f"the {stage} also works on the JAG images, which is not supported")
    for part in distinct:
        if len(part.maps) not in (0, part.channels) or not all(map(math.isfinite, part.scales + part.biases)):
            name = f"jag_{part.noun}_normalization_params"
            yield steps.unknown(name, f"{name} is not {part.channels} pairs of numbers")
            return
    if texts := [text for part in distinct for text in _instructions(part)]:
        parameters = {part.noun: {"scales": part.scales, "biases": part.biases} for part in distinct if part.maps}
        text = "; ".join(texts)
        yield PreprocessingStep(
            "jag_normalization", StepKind.ARITHMETIC, text, parameters, lambda emit, x: _build(emit, x, parts)
        )


def _pieces(jag: Jag) -> list[Piece]:
    return [piece for group in jag.groups("independent") for piece in group]


def _told(jag: Jag, piece: Piece) -> str:
    text = f"the {_NOUNS[piece]}s {', '.join(map(repr, jag.keys(piece)))}"
    if piece is not Piece.JAG_Image:
        return text
    channels, height, width = jag.image_dims()
    return f"{text}, each as stored, [height, width, channel] = {[height, width, channels]}"


def _part(jag: Jag, piece: Piece, normalization: JagNormalization) -> _Part:
    noun, count = _NOUNS[piece], len(jag.keys(piece))
    maps = getattr(normalization, f"jag_{noun}_normalization_params")
    if piece is not Piece.JAG_Image:
        return _Part(noun, 1, 1, count, maps)
    image = jag.image_dims()
    return _Part(noun, count, image.height * image.width, image.channels, maps)


def _instructions(part: _Part) -> Iterator[str]:
    if part.maps:
        what = "each image's channels" if part.noun == "image" else f"the {part.noun}s"
        yield f"multiply {what} by {part.scales} and add {part.biases}"
    if part.pixels > 1 and part.channels > 1:
        yield "reorder each image to [channel, height, width]"


def _build(emit: Emit, x: ir.Value, parts: list[_Part]) -> ir.Value:
    results, start = [], 0
    for part in parts:
        y = emit("Slice", x, *(np.array([number], np.int64) for number in (start, start + part.size, 1)))
        y = steps.reshaped(emit, y, (part.views, part.pixels, part.channels))
        if part.maps:
            y = emit("Add", emit("Mul", y, np.array(part.scales)), np.array(part.biases))
        if part.pixels > 1 and part.channels > 1:
            y = emit("Transpose", y, perm=[0, 1, 3, 2])
        results.append(steps.reshaped(emit, y, (part.size,)))
        start += part.size
    return emit("Concat", *results, axis=1)
