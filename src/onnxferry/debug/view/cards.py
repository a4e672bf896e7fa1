"""The text and size of a box, from widths that hold for the usual fonts."""

import math
import re
import unicodedata
from dataclasses import dataclass

from onnxferry.debug.view.boxes import Box, Wire

#: A box with more outputs than this has no room to label them.
MOST_LABELS = 6
_LONGEST_TITLE, _LONGEST_LINE = 32, 38
# In pixels: a character of the 10 px monospace font, and of the bold 12.5 px title font.
_MONO, _NARROW, _USUAL, _CAPITAL, _WIDE = 6.05, 4.3, 7.5, 9.1, 12.0
_PADDING, _BUTTON, _LINE, _NARROWEST, _FOR_A_RANGE = 24, 22, 13, 72, 150
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

_FAMILIES = {
    "layer": "Conv ConvTranspose Gemm MatMul MatMulInteger Einsum LSTM GRU RNN Attention ConvInteger DeformConv "
    "QLinearConv QLinearMatMul",
    "activation": "Relu LeakyRelu PRelu Elu Selu Celu Gelu Sigmoid HardSigmoid HardSwish Tanh Softmax LogSoftmax "
    "Softplus Softsign Mish Swish Clip",
    "pooling": "MaxPool AveragePool GlobalAveragePool GlobalMaxPool LpPool BatchNormalization LayerNormalization "
    "InstanceNormalization GroupNormalization RMSNormalization LRN",
    "shaping": "Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Gather Shape Expand Tile Pad Cast "
    "Identity ConstantOfShape Size",
}
_FAMILY_OF = {op: family for family, ops in _FAMILIES.items() for op in ops.split()}


@dataclass(frozen=True)
class Card:
    title: str
    #: The first is the subtitle, if there is one.
    lines: list[str]
    width: int
    height: int
    #: Of the title, the subtitle and the button, which is all that an unfolded box shows.
    heading_width: int
    #: The CSS classes.
    style: str


def card_of(box: Box, outputs: list[Wire], traced: bool) -> Card:
    title = clipped(box.title, _LONGEST_TITLE)
    lines = [clipped(line, _LONGEST_LINE) for line in (box.subtitle, *box.rows) if line]
    button = _BUTTON if box.children else 0
    heading = max(sum(map(_title_width, title)), _mono_width(lines[0]) if box.subtitle else 0) + _PADDING + button
    has_range = traced and box.kind in ("node", "custom", "input", "output", "carried")
    labels = sum(map(label_width, outputs)) if len(outputs) <= MOST_LABELS else 0
    widths = [heading, labels, _FOR_A_RANGE if has_range else _NARROWEST, *(_mono_width(t) + _PADDING for t in lines)]
    height = 25 + _LINE * (len(lines) + has_range)
    main = box.node or next((each.node for each in box.children if each.subtitle == box.subtitle), None)
    family = _FAMILY_OF.get(main.op_type) if main is not None and box.kind in ("node", "layer") else None
    style = f"{box.kind} family-{family}" if family else box.kind
    return Card(title, lines, 2 * math.ceil(max(widths) / 2), height, math.ceil(heading), style)


def label_of(wire: Wire) -> str:
    return "" if wire.type == "?" else clipped(wire.type.replace(", ", ","), _LONGEST_LINE)


def label_width(wire: Wire) -> float:
    return 0.9 * _mono_width(label_of(wire)) + 14


def clipped(text: str, longest: int) -> str:
    """On one line. The end of a long name tells more than its middle."""
    text = _UNPRINTABLE.sub("\ufffd", str(text))
    return text if len(text) <= longest else f"{text[: longest // 3]}…{text[longest // 3 + 1 - longest :]}"


def _mono_width(text: str) -> float:
    return _MONO * (len(text) if text.isascii() else sum(1 + _is_wide(character) for character in text))


def _title_width(character: str) -> float:
    if character in "mwMW@%…" or _is_wide(character):
        return _WIDE
    return _NARROW if character in "iljI.,:/ ft" else _CAPITAL if character.isupper() else _USUAL


def _is_wide(character: str) -> bool:
    return character > "\u1000" and unicodedata.east_asian_width(character) in "WF"
