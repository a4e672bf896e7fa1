"""Reads the equation of an Einsum."""

import string
from collections.abc import Collection, Sequence
from typing import NamedTuple

_ELLIPSIS = "".join(map(chr, range(0x100, 0x140)))


def ellipsis_labels(count: int) -> str:
    """Labels that no equation has, for the axes of an ellipsis. Those that broadcast together get the same."""
    return _ELLIPSIS[len(_ELLIPSIS) - count :]


def einsum_terms(equation: str) -> tuple[list[str], str]:
    """The term of each operand, and that of the result, which an equation may leave implicit."""
    written, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(label for label in string.ascii_letters if written.count(label) == 1)
        result = ("..." if "..." in written else "") + "".join(once)
    return written.split(","), result


def spelled_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """One label for each axis of each operand, and of the result."""
    terms, result = einsum_terms(equation)
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    labels = [term.replace("...", ellipsis_labels(count)) for term, count in zip(terms, counts, strict=True)]
    return labels, result.replace("...", ellipsis_labels(max(counts)))


class Contraction(NamedTuple):
    """The labels of two operands, as the axes of a stack of products of matrices."""

    stack: list[str]
    rows: list[str]
    inner: list[str]
    columns: list[str]


def contraction(first: Collection[str], second: Collection[str], result: str) -> Contraction:
    """Each operand has been summed over the labels that it alone has."""
    shared = [label for label in first if label in second]
    stack, inner = ([label for label in shared if (label in result) == is_kept] for is_kept in (True, False))
    rows, columns = ([label for label in term if label not in shared] for term in (first, second))
    return Contraction(stack, rows, inner, columns)
