"""The lists of the ops that `from-tf` converts, from the converters' declarations."""

import textwrap
from collections.abc import Iterable

from onnxferry.tensorflow.from_tf import control_flow, walking
from onnxferry.tensorflow.from_tf.registry import COMPLEX_CONVERTERS, CONVERTERS
from onnxferry.tensorflow.from_tf.tflite.builtins import BUILTINS

INTRODUCTION = """\
# The ops of `from-tf`

[`from-tf`](from-tf.md) converts these ops. Some have forms that it refuses, such as an axis that is not constant. Any
other op is accepted where all its inputs are constant, since TensorFlow then computes it, unless it has state or reads
files.
"""


def pages() -> dict[str, str]:
    linear = [name for name, converter in CONVERTERS.items() if converter.linear]
    sections = {
        "TensorFlow": [*CONVERTERS, *COMPLEX_CONVERTERS, *control_flow.CONVERTERS, *walking.WITHOUT_CONVERTER],
        "Of those, on complex numbers": [*linear, *COMPLEX_CONVERTERS],
        "LiteRT": [*BUILTINS, "IF", "WHILE"],
    }
    return {"from-tf-ops.md": "\n".join([INTRODUCTION, *(_section(*each) for each in sections.items())])}


def _section(title: str, names: Iterable[str]) -> str:
    names = sorted(set(names))
    return f"## {title}: {len(names)} ops\n\n{textwrap.fill(', '.join(names), 120)}\n"
