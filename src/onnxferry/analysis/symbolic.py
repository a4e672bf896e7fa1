"""Sizes that only a run tells, as exact expressions such as `past + new` or `(height + 31) // 32`.

An expression is a polynomial with integer coefficients. Its factors are symbols, and the results of `//`, `min`, `max`
and `broadcast`. Arithmetic keeps it in a normal form, and gives an int whenever no symbol is left. So `==` is true only
of sizes that are always equal, though two that are always equal may still be written differently.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

Size: TypeAlias = "int | Expr"
#: None is a size of which nothing is known.
Dim: TypeAlias = "int | Expr | None"

#: The name of a symbol starts with this if the model has no name for the size.
UNNAMED = "?"
# A product of n sums has up to 2**n terms.
_MOST_TERMS = 1024
_PLAIN_NAME = re.compile(r"[A-Za-z_?][\w.:\[\]]*")


class _Factor(NamedTuple):
    text: str
    #: "symbol", "//", "min", "max" or "broadcast".
    kind: str
    operands: tuple[Size, ...]
    low: float
    high: float
    symbols: frozenset[str]


_Terms = Mapping[tuple[_Factor, ...], int]


class Expr:
    """A size that depends on symbols. Start from `symbol`, and use `+`, `-`, `*`, `//` and `%` as on ints."""

    __slots__ = ("high", "low", "symbols", "terms", "text")

    def __init__(self, terms: _Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        self.text = _sum_text(self.terms)
        #: The names of the symbols that it depends on.
        self.symbols: frozenset[str] = frozenset().union(*(factor.symbols for term in terms for factor in term))
        ranges = [_term_range(term, coefficient) for term, coefficient in terms.items()]
        #: Bounds on its value, given that no symbol is negative. They may be infinite.
        self.low, self.high = sum(low for low, _ in ranges), sum(high for _, high in ranges)

    @property
    def name(self) -> str | None:
        """The symbol's name, if the expression is just a symbol."""
        factor = _sole_factor(self)
        return next(iter(self.symbols)) if factor and factor.kind == "symbol" else None

    @property
    def is_named(self) -> bool:
        """Whether the model has a name for each of its symbols."""
        return not any(name.startswith(UNNAMED) for name in self.symbols)

    def __str__(self) -> str:
        return self.name or self.text

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __add__(self, other: Size) -> Size:
        return _from_terms([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        theirs = _terms(other).items()
        if len(self.terms) * len(theirs) > _MOST_TERMS:
            raise OverflowError("the product of these sizes has too many terms")
        return _from_terms((tuple(sorted(a + b)), m * n) for a, m in self.terms.items() for b, n in theirs)

    def __radd__(self, other: int) -> Size:
        return self + other

    def __rmul__(self, other: int) -> Size:
        return self * other

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self


@functools.lru_cache(maxsize=4096)
def symbol(name: str, low: int = 0, high: float = math.inf) -> Expr:
    """A size of this name. The name is never parsed: exporters write `past + 1` on axes of any length."""
    text = name if _PLAIN_NAME.fullmatch(name) else repr(name)
    return Expr({(_Factor(text, "symbol", (), low, high, frozenset([name])),): 1})


def numbered_symbol(number: int) -> Expr:
    """For a size that only a run tells."""
    return symbol(f"{UNNAMED}{number}")


def is_numbered(name: str) -> bool:
    return name.startswith(UNNAMED) and name[1:].isdecimal()


def lowest(size: Size) -> float:
    return size.low if isinstance(size, Expr) else size


def highest(size: Size) -> float:
    return size.high if isinstance(size, Expr) else size


def never_negative(size: Size) -> Size:
    """The same expression, for a value that is known not to be negative because a tensor has it as a size."""
    if not isinstance(size, Expr) or size.low >= 0:
        return size
    bounded = Expr(size.terms)
    bounded.low = 0
    return bounded


def always_at_least(first: Size, second: Size) -> bool:
    """Whether `first >= second` can be shown for all values of the symbols."""
    if lowest(first) >= highest(second) or lowest(first - second) >= 0:
        return True
    return any(always_at_least(item, second) for item in _operands(first, "max") if item is not first) or any(
        always_at_least(first, item) for item in _operands(second, "min") if item is not second
    )


def minimum(first: Size, second: Size) -> Size:
    if always_at_least(first, second):
        return second
    if always_at_least(second, first):
        return first
    pair = first, second
    return _applied("min", pair, min(map(lowest, pair)), min(map(highest, pair)))


def maximum(first: Size, second: Size) -> Size:
    if always_at_least(first, second):
        return first
    if always_at_least(second, first):
        return second
    pair = first, second
    return _applied("max", pair, max(map(lowest, pair)), max(map(highest, pair)))


def broadcast(first: Size, second: Size) -> Size:
    """The size that two sizes broadcast to, if they do. Of two symbols, either may be the one that is 1."""
    if first == second or second == 1:
        return first
    if first == 1:
        return second
    for one, other in ((first, second), (second, first)):
        if isinstance(one, int):
            return one
        # A slice `[:n]` of a longer table has the size 1 only if n is 1.
        limits = _operands(other, "min")
        if one in limits and all(limit == one or lowest(limit) > 1 for limit in limits):
            return one
    for one in (first, second):
        if lowest(one) > 1 or math.gcd(*_terms(one).values()) > 1:
            return one
    return _applied("broadcast", (first, second), 0, math.inf)


def broadcast_shapes(
    shapes: Sequence[Sequence[Dim]], require: Callable[[Size, Size], object] = lambda first, second: None
) -> tuple[Dim, ...]:
    """`require` is told of each two sizes that must broadcast."""
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            other = result[axis]
            if size is None or other is None:
                result[axis] = next((each for each in (size, other) if isinstance(each, int) and each != 1), None)
            elif size not in (1, other):
                require(other, size)
                result[axis] = broadcast(other, size)
    return tuple(result)


def matmul_result(a: Sequence[Dim], b: Sequence[Dim], batch: Sequence[Dim]) -> tuple[Dim, ...]:
    """The shape of NumPy's matmul, given what the leading axes broadcast to."""
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def exact_quotient(dividend: Size, divisor: Size) -> Dim:
    """The expression that gives `dividend` when it is multiplied by `divisor`. None if there is none."""
    if divisor == 0:
        return None
    quotient: Size = 0
    divisor_factors, divisor_coefficient = next(iter(_terms(divisor).items()))
    while dividend != 0:
        factors, coefficient = next(iter(_terms(dividend).items()))
        left = list(factors)
        for factor in divisor_factors:
            if factor not in left:
                return None
            left.remove(factor)
        if coefficient % divisor_coefficient:
            return None
        step = _from_terms([(tuple(left), coefficient // divisor_coefficient)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def evaluate(size: Dim, sizes: Mapping[str, int]) -> int | None:
    """The value, given those of the symbols by name. None if a symbol is missing, or if it divides by zero."""
    if not isinstance(size, Expr):
        return size
    if not size.symbols <= sizes.keys():
        return None
    try:
        return _value(size, sizes)
    except ZeroDivisionError:
        return None


_FUNCTIONS: dict[str, Callable[[list[int]], int]] = {
    "//": lambda values: values[0] // values[1],
    "min": min,
    "max": max,
    "broadcast": lambda values: next((value for value in values if value != 1), 1),
}


def _value(size: Size, sizes: Mapping[str, int]) -> int:
    def factor_value(factor: _Factor) -> int:
        if factor.kind == "symbol":
            return sizes[next(iter(factor.symbols))]
        return _FUNCTIONS[factor.kind]([_value(operand, sizes) for operand in factor.operands])

    return sum(coefficient * math.prod(map(factor_value, term)) for term, coefficient in _terms(size).items())


def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(divisor, Expr):
        if (quotient := exact_quotient(dividend, divisor)) is not None:
            return quotient
        low = 0 if lowest(dividend) >= 0 and divisor.low >= 0 else -math.inf
        return _applied("//", (dividend, divisor), low, math.inf)
    if divisor < 0:
        return -dividend // -divisor
    whole = _from_terms((term, coefficient // divisor) for term, coefficient in _terms(dividend).items())
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    constant = rest.terms.get((), 0)
    common = math.gcd(divisor, *(coefficient for term, coefficient in rest.terms.items() if term))
    rest, divisor = _from_terms((term, each // common) for term, each in rest.terms.items()), divisor // common
    constant //= common
    inner = _sole_factor(rest - constant)
    if inner and inner.kind == "//" and isinstance(step := inner.operands[1], int):
        return whole + (inner.operands[0] + constant * step) // (step * divisor)
    low, high = (bound // divisor if math.isfinite(bound) else bound for bound in (lowest(rest), highest(rest)))
    return whole + _applied("//", (rest, divisor), low, high)


def _applied(kind: str, operands: tuple[Size, ...], low: float, high: float) -> Expr:
    if kind == "//":
        text = " // ".join(f"({item!r})" if " " in repr(item) or "*" in repr(item) else repr(item) for item in operands)
    else:
        operands = tuple(sorted({inner for item in operands for inner in _operands(item, kind)}, key=repr))
        text = f"{kind}({', '.join(map(repr, operands))})"
    symbols = frozenset().union(*(item.symbols for item in operands if isinstance(item, Expr)))
    return Expr({(_Factor(text, kind, operands, low, high, symbols),): 1})


def _operands(size: Size, kind: str) -> tuple[Size, ...]:
    """The operands of a `min`, `max` or `broadcast`. Any other size is its own only operand."""
    factor = _sole_factor(size)
    return factor.operands if factor and factor.kind == kind else (size,)


def _sole_factor(size: Size) -> _Factor | None:
    (term, coefficient), *others = _terms(size).items()
    return term[0] if not others and coefficient == 1 and len(term) == 1 else None


def _terms(size: Size) -> _Terms:
    return size.terms if isinstance(size, Expr) else {(): int(size)}


def _from_terms(terms: Iterable[tuple[tuple[_Factor, ...], int]]) -> Size:
    summed: dict[tuple[_Factor, ...], int] = {}
    for term, coefficient in terms:
        summed[term] = summed.get(term, 0) + coefficient
    summed = {term: coefficient for term, coefficient in summed.items() if coefficient}
    return Expr(summed) if any(summed) else summed.get((), 0)


def _term_range(term: tuple[_Factor, ...], coefficient: int) -> tuple[float, float]:
    if len(term) > 1 and any(factor.low < 0 for factor in term):
        return -math.inf, math.inf
    low = math.prod(factor.low for factor in term)
    high = math.prod(factor.high for factor in term) if all(factor.high for factor in term) else 0
    return (coefficient * low, coefficient * high) if coefficient > 0 else (coefficient * high, coefficient * low)


def _sum_text(terms: _Terms) -> str:
    text = ""
    for term, coefficient in terms.items():
        is_alone = len(term) == 1 and coefficient == 1
        parts = [f"({factor.text})" if factor.kind == "//" and not is_alone else factor.text for factor in term]
        if abs(coefficient) != 1 or not term:
            parts.insert(0, str(abs(coefficient)))
        sign = (" + " if coefficient > 0 else " - ") if text else ("" if coefficient > 0 else "-")
        text += sign + "*".join(parts)
    return text
