"""The text and size of a box, from widths that hold for the usual fonts."""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

from onnxferry.debug.view.boxes import Box, Wire

#: In pixels. A box whose labels need more lists the types of its outputs instead.
_WIDEST_LABELS, _MOST_TYPES = 480, 3
_LONGEST_TITLE, _LONGEST_LINE, _LONGEST_LABEL = 32, 38, 52
# In pixels: a character of the 10 px monospace font, and of the bold 12.5 px title font.
_MONO, _NARROW, _USUAL, _CAPITAL, _WIDE = 6.05, 4.3, 7.5, 9.1, 12.0
_PADDING, _BUTTON, _LINE, _NARROWEST, _FOR_A_RANGE, _FOR_A_STEP = 24, 22, 13, 72, 150, 154
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

_FAMILIES = {
    "layer": "Conv ConvTranspose Gemm MatMul MatMulInteger Einsum LSTM GRU RNN Attention ConvInteger DeformConv "
    "QLinearConv QLinearMatMul MatMulNBits MultiHeadAttention GroupQueryAttention",
    "activation": "Relu LeakyRelu PRelu Elu Selu Celu Gelu Sigmoid HardSigmoid HardSwish Tanh Softmax LogSoftmax "
    "Softplus Softsign Mish Swish Clip",
    "pooling": "MaxPool AveragePool GlobalAveragePool GlobalMaxPool LpPool BatchNormalization LayerNormalization "
    "InstanceNormalization GroupNormalization RMSNormalization LRN",
    "shaping": "Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Gather Shape Expand Tile Pad Cast "
    "Identity Constant ConstantOfShape Size",
}
FAMILY_OF = {op: family for family, ops in _FAMILIES.items() for op in ops.split()}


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
    #: Whether there is room below it for the type of each output.
    has_labels: bool


def card_of(box: Box, outputs: list[Wire], traced: bool) -> Card:
    title = clipped(box.title, _LONGEST_TITLE)
    lines = [clipped(line, _LONGEST_LINE) for line in (_subtitle(box), *box.rows) if line]
    labels = sum(map(label_width, outputs))
    if not (has_labels := labels <= _WIDEST_LABELS):
        labels, lines = 0, [*lines, *_output_types(outputs)]
    button = _BUTTON if box.children else 0
    heading = max(sum(map(_title_width, title)), _mono_width(lines[0]) if box.subtitle else 0) + _PADDING + button
    # Beside its title, control flow names its iteration or the branch that it took.
    heading = max(heading, _FOR_A_STEP + sum(map(_title_width, title))) if traced and box.bodies else heading
    has_range = traced and box.kind in ("node", "custom", "input", "output", "carried")
    widths = [heading, labels, _FOR_A_RANGE if has_range else _NARROWEST, *(_mono_width(t) + _PADDING for t in lines)]
    height = 25 + _LINE * (len(lines) + has_range)
    main = box.node or next((each.node for each in box.children if each.subtitle == box.subtitle), None)
    family = FAMILY_OF.get(main.op_type) if main is not None and box.kind in ("node", "layer") else None
    style = f"{box.kind} family-{family}" if family else box.kind
    return Card(title, lines, 2 * math.ceil(max(widths) / 2), height, math.ceil(heading), style, has_labels)


def _subtitle(box: Box) -> str:
    """Without the module that the boxes around it name."""
    module = next((holder.module for holder in reversed(box.lineage()) if holder.module), "")
    is_within = module and box.node is not None and box.subtitle.lstrip("/").startswith(f"{module}/")
    return box.subtitle.lstrip("/")[len(module) + 1 :] or box.subtitle if is_within else box.subtitle


def _output_types(outputs: list[Wire]) -> list[str]:
    types = Counter(label_of(wire) or "?" for wire in outputs)
    rows = [f"→ {count} of {label}" if count > 1 else f"→ {label}" for label, count in types.items()]
    return rows if len(rows) <= _MOST_TYPES + 1 else [*rows[:_MOST_TYPES], f"→ {len(outputs):,} values in all"]


def label_of(wire: Wire) -> str:
    """The longest sizes are shortened first, so that each axis stays in sight."""
    text = "" if wire.type == "?" else re.sub(r", | ([-+]|//) ", lambda gap: gap[0].strip(), wire.type)
    for longest in (24, 18, 14, 10):
        if len(text) > _LONGEST_LABEL:
            text = "".join(clipped(part, longest) for part in re.split(r"([\[,\]])", text))
    return clipped(text, _LONGEST_LABEL)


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
