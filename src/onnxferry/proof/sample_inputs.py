"""Makes up the values of a model's inputs: the same for the same seed, and within the domains that their uses allow."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.symbolic import Dim, evaluate
from onnxferry.data import Data
from onnxferry.errors import UnsupportedError
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.domains import Domain, Domains
from onnxferry.proof.sizes import InputSizes, Sizes

Kind = Literal["plain", "wide", "large", "huge", "tiny", "vanishing", "tied", "negative", "positive", "borderline"]

_SEQUENCE_LENGTH = 3
_WORDS = ["ferry", "Harbour", "tide 7", "a b c", "fjørd"]
# The standard deviation of each kind of floats, and that in a model that computes in 16 bits or fewer.
_SPREADS: dict[Kind, tuple[float, float]] = {
    "wide": (4, 2),
    "large": (100, 6),
    "huge": (3e4, 10),
    "tiny": (1e-4, 0.02),
    "vanishing": (1e-6, 0.02),
    "negative": (3, 2),
}
# The bounds of whole numbers that nothing restricts. Huge ones are beyond what float32 or int32 can hold.
_WHOLE_NUMBERS: dict[Kind, tuple[int, int]] = {
    "plain": (0, 9),
    "wide": (-20, 20),
    "large": (-1000, 1000),
    "tiny": (0, 1),
    "vanishing": (0, 1),
    "tied": (-2, 2),
    "negative": (-9, -1),
    "positive": (1, 300),
    "borderline": (-9, 9),
}
# What all flags are in these draws. So both sides of a branch get values beyond the plain ones, even in a few draws.
_FLAGS = {0: True, 1: False, 3: True}
_BEYOND_FLOAT32, _BEYOND_INT32 = 2**26, 2**34


@dataclass(frozen=True)
class Style:
    """What the values of one draw are like."""

    kind: Kind = "plain"
    #: Tells draws apart. In the first, masks are all ones and flags are true.
    number: int = 0
    #: A single whole number, such as a trip count.
    count: int = 3
    #: What all whole numbers are that steer the model in an unknown way, if they are not random.
    steering: int | None = None


class Sampler:
    """Makes up inputs for one model.

    Args:
        analysed: The model.
        seed: For the values.
        dims: The sizes of named dimensions, and the lengths of sequence inputs.
        shapes: The whole shapes of inputs.
        thresholds: Numbers at which the model or its conversion changes its behaviour.
        is_narrowed: Whether a narrower type computes the model, so that extreme values would overflow.
        largest_integer: A bound on the whole numbers that nothing else restricts.
    """

    def __init__(
        self,
        analysed: AnalysedModel,
        seed: int = 0,
        dims: Mapping[str, int] | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        thresholds: Sequence[float] = (),
        is_narrowed: bool = False,
        largest_integer: int | None = None,
    ) -> None:
        self.analysed, self.sizes = analysed, InputSizes(analysed, dims or {}, shapes or {})
        self._seed, self.thresholds, self._largest_integer = seed, thresholds, largest_integer
        domains = Domains(analysed)
        self.domains = {str(value.name): domains.of(value) for value in analysed.inputs}
        types = {value.type.dtype for value in analysed.values.values() if isinstance(value.type, ir.TensorType)}
        self._is_narrow = is_narrowed or any(dtype.is_floating_point() and dtype.bitwidth <= 16 for dtype in types)

    def feeds(self, sizes: Sizes, style: Style) -> dict[str, Data]:
        feeds = {}
        for value in self.analysed.inputs:
            name = str(value.name)
            if not value.dtype:
                raise UnsupportedError(f"input {name!r} has no tensor type, so none can be made up. Give the inputs.")
            feeds[name] = self._data(name, value.type, sizes, style, self._generator(name, style))
        return feeds

    @property
    def guesses_integers(self) -> bool:
        """Whether a whole number steers the model in a way that is not understood, and so may be out of range."""
        return any(
            (domain.is_restricted or domain.span or domain.fixed) and not domain.tables and not domain.lengths
            for name, domain in self.domains.items()
            if (dtype := self.analysed.values[name].dtype) and dtype.is_integer()
        )

    def like(self, name: str, array: Data, style: Style) -> Data:
        """Other values for an input that has held this array. Whole numbers stay, unless their use is understood."""
        domain, dtype = self.domains[name], self.analysed.values[name].dtype
        if not dtype or not isinstance(array, np.ndarray) or domain.span or domain.fixed or domain.decides_sizes:
            return array
        if dtype.is_integer() and not domain.is_opaque and not (domain.is_fragile and dtype.bitwidth <= 8 < array.size):
            return array
        return self._tensor(domain, dtype, list(array.shape), {}, style, self._generator(name, style))

    def _generator(self, name: str, style: Style) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(name.encode(errors="replace")), style.number])

    def _data(self, name: str, kind: Any, sizes: Sizes, style: Style, random: np.random.Generator) -> Data:
        if isinstance(kind, ir.OptionalType):
            return None if style.kind == "tiny" else self._data(name, kind.elem_type, sizes, style, random)
        if isinstance(kind, ir.SequenceType):
            length = self.sizes.fixed.get(name, min(max(style.count, 1), 2 * _SEQUENCE_LENGTH))
            return [self._data(name, kind.elem_type, sizes, style, random) for _ in range(length)]
        return self._tensor(self.domains[name], kind.dtype, self.sizes.shape(name, sizes), sizes, style, random)

    def _tensor(
        self,
        domain: Domain,
        dtype: ir.DataType,
        shape: list[int],
        sizes: Sizes,
        style: Style,
        random: np.random.Generator,
    ) -> NDArray[Any]:
        array: Any
        if dtype == ir.DataType.STRING:
            return _texts(domain, shape, style, random)
        if domain.fixed is not None and [len(domain.fixed)] == shape and style.steering is None:
            array = domain.fixed
        elif domain.span is not None and style.steering is None:
            array = random.integers(domain.span[0], domain.span[1] + 1, shape)
        elif domain.is_mask and shape and not domain.lengths:
            array = _mask(domain, shape, style, random)
        elif dtype == ir.DataType.BOOL:
            is_flag = math.prod(shape) == 1 and style.number in _FLAGS
            array = np.full(shape, _FLAGS[style.number]) if is_flag else random.integers(0, 2, shape)
        elif dtype.is_integer():
            array = np.clip(self._integers(domain, dtype, shape, sizes, style, random), *_limits(dtype))
        elif dtype.is_floating_point():
            array = np.clip(self._floats(domain, shape, style, random), dtype.min, dtype.max)
        else:
            array = self._floats(domain, shape, style, random) + 1j * self._floats(domain, shape, style, random)
        return np.asarray(array).astype(dtype.numpy())

    def _integers(
        self,
        domain: Domain,
        dtype: ir.DataType,
        shape: list[int],
        sizes: Sizes,
        style: Style,
        random: np.random.Generator,
    ) -> Any:
        is_single = math.prod(shape) == 1
        largest = self._largest_integer or 2**62 - 1
        notable = [number for number in domain.notable if isinstance(number, int | float) and abs(number) <= largest]
        if domain.lengths:
            longest = max(_smallest(domain.lengths, sizes), 1)
            return random.integers(1 if style.number else longest, longest + 1, shape)
        if domain.tables:
            rows = 1 if style.steering is not None else max(_smallest(domain.tables, sizes), 1)
            notable = [number for number in [0, rows - 1, *notable] if 0 <= number < rows]
            return _sprinkled(random.integers(0, rows, shape), notable if style.number else [], random)
        if is_single and style.number % (len(notable) + 1) < len(notable):
            # Each number that a branch tests for gets its turn, and then another.
            return np.full(shape, notable[style.number % (len(notable) + 1)])
        if style.steering is not None:
            return np.full(shape, style.steering)
        if dtype.bitwidth <= 8 and not domain.decides_sizes and style.kind != "tied":
            numbers = random.integers(int(dtype.min), int(dtype.max) + 1, shape)
        elif domain.is_restricted or domain.is_fragile or (is_single and style.kind == "plain"):
            is_count = not shape or (is_single and not domain.is_fragile)
            return np.full(shape, style.count) if is_count else random.integers(0, 2, shape)
        else:
            low, high = _WHOLE_NUMBERS.get(style.kind, _WHOLE_NUMBERS["large"])
            if style.kind == "huge" and not self._is_narrow and not (is_single and domain.is_opaque):
                low, high = 0, _BEYOND_INT32 if dtype.bitwidth == 64 else _BEYOND_FLOAT32
            numbers = random.integers(low, min(high, largest) + 1, shape)
            numbers = numbers if dtype.is_signed() and domain.low < 0 else np.abs(numbers)
        if style.kind == "borderline":
            notable += [number + step for number in self.thresholds if abs(number) < 2**31 for step in (-1, 0, 1)]
        numbers = _sprinkled(numbers, [number for number in notable if abs(number) <= largest], random)
        return np.where(numbers == 0, 1, numbers) if domain.is_divisor else numbers

    def _floats(self, domain: Domain, shape: list[int], style: Style, random: np.random.Generator) -> Any:
        if domain.decides_sizes and math.prod(shape) <= 4:
            # Such as the speed of a speech synthesizer.
            return random.uniform(0.8, 1.25, shape)
        is_mild = domain.is_restricted or domain.fan_in > 1
        spread = _SPREADS.get(style.kind, (1, 1))[self._is_narrow]
        spread = min(max(spread, 1), 2) if is_mild else spread
        numbers = random.standard_normal(shape) * spread
        if domain.is_inverted:
            # Ties and zeros would make it singular.
            return numbers
        if style.kind == "tied":
            numbers = np.round(numbers * 2) / 2 + 0.0
            numbers = np.clip(numbers, -0.5, 0.5) if domain.is_ranked else numbers
            if domain.is_opaque and numbers.size > 1 and not style.number % 2:
                # As padding is, which a body may divide by its norm.
                numbers[(0,) * (numbers.ndim - 1)] = 0
        elif style.kind == "negative" and domain.fan_in == 1:
            numbers = -np.abs(numbers)
        elif style.kind == "positive" and domain.fan_in == 1:
            numbers = random.uniform(0, 1, shape)
        elif style.kind == "borderline" and not is_mild:
            limit = 30 if self._is_narrow else 1e7
            edges = [edge for edge in dict.fromkeys([*domain.notable, *self.thresholds]) if abs(edge) < limit]
            near = [0, *(edge * factor for edge in edges for factor in (1, 0.9, 1.1, 2))]
            numbers = np.array(_sprinkled(numbers, near, random))
            if edges:
                # Chance would hardly give a single number each of them.
                numbers.flat[:1] = edges[style.number % len(edges)]
        if domain.is_divisor:
            numbers = np.where(numbers == 0, 1, numbers)
        if math.isfinite(domain.high):
            return domain.low + (domain.high - domain.low) * (0.5 + 0.49 * np.tanh(numbers))
        if math.isfinite(domain.low):
            return domain.low + np.abs(numbers) + spread / 8
        return numbers / math.sqrt(max(domain.fan_in, 1))


def _limits(dtype: ir.DataType) -> tuple[int, int]:
    return int(dtype.min), min(int(dtype.max), 2**63 - 1)


def _smallest(limits: list[Dim], sizes: Sizes) -> int:
    """Of an unknown size it is assumed that it is at least 2."""
    known = [size for limit in limits if (size := evaluate(limit, sizes)) is not None]
    return min(known, default=2)


def _sprinkled(numbers: Any, others: Sequence[Any], random: np.random.Generator) -> Any:
    """With some of the numbers replaced by some of the others."""
    if not others:
        return numbers
    shape = np.shape(numbers)
    chosen = np.asarray(random.choice(others, shape)).astype(np.asarray(numbers).dtype)
    return np.where(random.random(shape) < 1 / 3, chosen, numbers)


def _mask(domain: Domain, shape: list[int], style: Style, random: np.random.Generator) -> Any:
    """Each row starts with a one, since what attention gives without any is not defined."""
    if not style.number or not math.prod(shape):
        return np.ones(shape)
    places = np.arange(shape[-1])
    if style.number % 2 or domain.is_fragile or domain.is_restricted:
        return places < random.integers(1, shape[-1] + 1, [*shape[:-1], 1])
    return (random.random(shape) < 0.6) | (places == 0)


def _texts(domain: Domain, shape: list[int], style: Style, random: np.random.Generator) -> NDArray[Any]:
    """Single words, or sentences of them, that the model knows and that it does not."""

    def word() -> str:
        words = domain.notable if domain.notable and random.random() < 0.8 else _WORDS
        return str(words[random.integers(len(words))])

    length = 6 if style.number % 3 == 1 else 1
    texts = [" ".join(word() for _ in range(length)) for _ in range(math.prod(shape))]
    return np.array(texts, object).reshape(shape)
