"""A LiteRT model while it is built. Each tensor knows its producer, so what no output needs is never written."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxferry.data import Array
from onnxferry.graph.reachability import post_order, reached

LiteShape = tuple[int | None, ...]

_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class LiteQuantization:
    """An element q stands for (q - zero_point) * scale. Both are vectors: of one number, or along `axis`."""

    scale: Array
    zero_point: Array
    axis: int = 0

    def equals(self, other: "LiteQuantization") -> bool:
        return np.array_equal(self.scale, other.scale) and np.array_equal(self.zero_point, other.zero_point)


@dataclass(eq=False)
class LiteTensor:
    dtype: np.dtype[Any]
    shape: LiteShape
    #: The contents of a constant.
    data: Array | None = None
    quantization: LiteQuantization | None = None
    producer: "LiteOperator | None" = None
    name: str = ""
    #: The same integers in a tensor that carries their scale and zero point.
    as_quantized: "LiteTensor | None" = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int | None:
        return None if None in self.shape else math.prod(size or 0 for size in self.shape)

    def made_by(self, *names: str) -> "LiteOperator | None":
        return self.producer if self.producer is not None and self.producer.name in names else None

    @property
    def stored(self) -> "LiteTensor | None":
        """The quantized or float16 tensor that this is widened from."""
        return None if (producer := self.made_by("DEQUANTIZE")) is None else producer.inputs[0]

    @property
    def is_fixed(self) -> bool:
        """Whether it is a constant, or widened from one."""
        return (self.stored or self).data is not None

    @property
    def number(self) -> Any:
        """The only element of a constant, or else None."""
        return self.data.item() if self.data is not None and self.data.size == 1 else None


@dataclass(eq=False)
class LiteSubgraph:
    inputs: list[LiteTensor]
    outputs: list[LiteTensor]

    def operators(self) -> list["LiteOperator"]:
        """Those that the outputs need, each after the ones that it reads."""
        found = reached(_producers(self.outputs), lambda operator: _producers(operator.inputs))
        # A fusion may give an early operator an input that was made later.
        as_made = sorted(found, key=lambda operator: operator.number)
        return post_order(as_made, lambda operator: _producers(operator.inputs[::-1]))

    def nested(self) -> Iterator["LiteSubgraph"]:
        """It, and the bodies within it at any depth."""
        yield self
        for operator in self.operators():
            for option in operator.options.values():
                if isinstance(option, LiteSubgraph):
                    yield from option.nested()


@dataclass(eq=False)
class LiteOperator:
    #: That of a built-in op, as in CONV_2D.
    name: str
    inputs: list[LiteTensor]
    outputs: list[LiteTensor]
    #: By the names of the fields in LiteRT's schema.
    options: dict[str, Any] = field(default_factory=dict)
    number: int = field(default_factory=lambda: next(_numbers))


def _producers(tensors: Sequence[LiteTensor]) -> list[LiteOperator]:
    return [x.producer for x in tensors if x.producer is not None]


def constant(data: Any, dtype: Any = None, quantization: LiteQuantization | None = None) -> LiteTensor:
    array = np.asarray(data, dtype)
    return LiteTensor(array.dtype, array.shape, array, quantization)


def emit_all(name: str, inputs: Sequence[LiteTensor], outputs: list[LiteTensor], **options: Any) -> list[LiteTensor]:
    operator = LiteOperator(name, list(inputs), outputs, options)
    for output in outputs:
        output.producer = operator
    return outputs


def emit(
    name: str, inputs: Sequence[LiteTensor], shape: Sequence[int | None], dtype: Any = None, **options: Any
) -> LiteTensor:
    """An operator with one output, whose type is by default the first input's."""
    return emit_all(name, inputs, [LiteTensor(np.dtype(dtype or inputs[0].dtype), tuple(shape))], **options)[0]


def widened(stored: LiteTensor) -> LiteTensor:
    return emit("DEQUANTIZE", [stored], stored.shape, np.float32)
