"""Products of matrices, and their diagonals."""

import numpy as np
import onnx_ir as ir

from onnxferry.graph.expressions import END, reversed_along
from onnxferry.tensorflow.from_tf.builder import DOUBLE, INT64, TfBuilder, element_type
from onnxferry.tensorflow.from_tf.custom_nodes import custom_node
from onnxferry.tensorflow.from_tf.registry import converts


def _flipped(b: TfBuilder, x: ir.Value, wanted: bool) -> ir.Value:
    return b.move_axis(x, -1, -2) if wanted else x


@converts("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def multiply(
    b: TfBuilder,
    x: ir.Value,
    y: ir.Value,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adj_x: bool = False,
    adj_y: bool = False,
) -> ir.Value:
    x, y = (b.widened(b.cast(each, element_type(b.source.outputs[0].dtype))) for each in (x, y))
    return b.MatMul(_flipped(b, x, transpose_a or adj_x), _flipped(b, y, transpose_b or adj_y))


@converts("Einsum", widens=True)
def einsum(b: TfBuilder, operands: list[ir.Value], *, equation: str) -> ir.Value:
    terms, result = equation.split("->")
    if len(set(labels := result.replace("...", ""))) < len(labels):
        b.refuse("its result names an axis twice.")
    # In ONNX each ellipsis stands for the same number of axes.
    pairs = list(zip(terms.split(","), operands, strict=True))
    counts = [b.rank(x) - len(term) + 3 if "..." in term and len(pairs) > 1 else None for term, x in pairs]
    for place, count in enumerate(counts):
        if count is not None and (missing := max(each or 0 for each in counts) - count):
            first = pairs[place][0].index("...")
            operands[place] = b.Unsqueeze(operands[place], axes=list(range(first, first + missing)))
    return b.Einsum(*operands, equation=equation)


@converts("MatrixInverse")
def invert(b: TfBuilder, x: ir.Value, *, adjoint: bool) -> ir.Value:
    return custom_node(b, "com.microsoft", "Inverse", [_flipped(b, x, adjoint)])[0]


@converts("Cross", widens=True)
def cross(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    def term(first: list[int], second: list[int]) -> ir.Value:
        return b.Mul(b.Gather(x, first, axis=-1), b.Gather(y, second, axis=-1))

    return b.Sub(term([1, 2, 0], [2, 0, 1]), term([2, 0, 1], [1, 2, 0]))


def _grid(b: TfBuilder, rows: ir.Value, columns: ir.Value) -> tuple[ir.Value, ir.Value]:
    return b.Unsqueeze(b.count_to(rows), axes=[1]), b.count_to(columns)


@converts("MatrixBandPart", linear=True)
def band(b: TfBuilder, x: ir.Value, lower: ir.Value, upper: ir.Value) -> ir.Value:
    row, column = _grid(b, b.dim(x, -2), b.dim(x, -1))

    def within(distance: ir.Value, limit: ir.Value) -> ir.Value:
        return b.Or(b.Less(limit, 0), b.LessOrEqual(distance, b.cast(limit, INT64)))

    is_kept = b.And(within(b.Sub(row, column), lower), within(b.Sub(column, row), upper))
    return b.select(is_kept, x, b.zero(b.dtype(x)))


def _offset(b: TfBuilder, k: ir.Value | None) -> int:
    offsets = {0} if k is None else set(np.ravel(b.fixed(k, "k")).tolist())
    if len(offsets) > 1:
        b.refuse("it is converted only for one diagonal.")
    return offsets.pop()


@converts("MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3", linear=True)
def diagonal(
    b: TfBuilder, x: ir.Value, k: ir.Value | None = None, filler: ir.Value | None = None, *, align: str = ""
) -> ir.Value:
    offset, rows, columns = _offset(b, k), b.dim(x, -2), b.dim(x, -1)
    length = b.Max(b.Min(b.Add(rows, min(offset, 0)), b.Sub(columns, max(offset, 0))), 0)
    places = b.Add(b.Mul(b.count_to(length), b.Add(columns, 1)), b.Sub(max(offset, 0), b.Mul(columns, min(offset, 0))))
    return b.Gather(b.reshape(x, b.sizes(x, range(b.rank(x) - 2)), b.Mul(rows, columns)), places, axis=-1)


def _with_diagonal(
    b: TfBuilder, x: ir.Value, values: ir.Value, offset: int, rows: ir.Value, columns: ir.Value
) -> ir.Value:
    row, column = _grid(b, rows, columns)
    places = b.Min(b.Min(row, column), b.Sub(b.dim(values, -1), 1))
    return b.select(b.Equal(b.Sub(column, row), offset), b.Gather(values, places, axis=-1), x)


@converts("MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3", linear=True)
def set_diagonal(
    b: TfBuilder, x: ir.Value, values: ir.Value, k: ir.Value | None = None, *, align: str = ""
) -> ir.Value:
    return _with_diagonal(b, x, values, _offset(b, k), b.dim(x, -2), b.dim(x, -1))


@converts("MatrixDiag MatrixDiagV2 MatrixDiagV3", linear=True)
def from_diagonal(b: TfBuilder, values: ir.Value, *options: ir.Value, align: str = "") -> ir.Value:
    k, rows, columns, filler = options or (b.constant(0), b.constant(-1), b.constant(-1), b.zero(b.dtype(values)))
    offset, length = _offset(b, k), b.dim(values, -1)
    least = b.Sub(length, min(offset, 0)), b.Add(length, max(offset, 0))
    given = b.vector(rows), b.vector(columns)
    # If neither size is given, the matrix is square.
    square = b.Where(b.Less(b.Max(*given), 0), b.Max(*least), -END)
    rows, columns = (b.Max(b.Max(size, fewest), square) for size, fewest in zip(given, least, strict=True))
    return _with_diagonal(b, filler, values, offset, rows, columns)


@converts("Diag", linear=True)
def tensor_from_diagonal(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.reshape(from_diagonal(b, b.reshape(x, b.product(b.sizes(x)))), b.sizes(x), b.sizes(x))


@converts("DiagPart", linear=True)
def tensor_diagonal(b: TfBuilder, x: ir.Value) -> ir.Value:
    half = b.sizes(x, range(b.rank(x) // 2))
    return b.reshape(diagonal(b, b.reshape(x, b.product(half), b.product(half))), half)


def _lower_rows(b: TfBuilder, x: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The lower triangle of square matrices, and the index of each row and of each column."""
    row, column = _grid(b, b.dim(x, -1), b.dim(x, -1))
    return b.Where(b.GreaterOrEqual(row, column), x, 0), row, column


def _line(b: TfBuilder, x: ir.Value, index: ir.Value, axis: int) -> ir.Value:
    return b.Gather(x, b.Unsqueeze(index, axes=[0]), axis=axis)


@converts("MatrixSolve")
def solve(b: TfBuilder, x: ir.Value, y: ir.Value, *, adjoint: bool) -> ir.Value:
    # In double, the inverse is as accurate as TensorFlow's elimination is in float.
    if x.dtype == DOUBLE:
        b.refuse("it is not converted for double.")
    (inverse,) = custom_node(b, "com.microsoft", "Inverse", [b.cast(_flipped(b, x, adjoint), DOUBLE)])
    inverse.type, inverse.shape = ir.TensorType(DOUBLE), x.shape
    return b.MatMul(inverse, b.cast(y, DOUBLE))


@converts("MatrixTriangularSolve")
def substitute(b: TfBuilder, x: ir.Value, y: ir.Value, *, lower: bool, adjoint: bool) -> ir.Value:
    def backward(value: ir.Value, axes: list[int]) -> ir.Value:
        return value if lower != adjoint else reversed_along(b, value, axes)

    x, row, _ = _lower_rows(b, backward(_flipped(b, x, adjoint), [-2, -1]))

    def step(index: ir.Value, rest: ir.Value) -> list[ir.Value]:
        column = _line(b, x, index, -1)
        solved = b.Div(_line(b, rest, index, -2), _line(b, column, index, -2))
        return [
            b.Where(b.Equal(row, index), solved, b.Where(b.Less(row, index), rest, b.Sub(rest, b.Mul(column, solved))))
        ]

    start = b.Expand(backward(y, [-2]), b.ints(b.sizes(x, range(b.rank(x) - 1)), 1))
    return backward(b.loop(b.scalar(b.dim(row, 0)), [start], step)[0], [-2])


@converts("Cholesky")
def cholesky(b: TfBuilder, x: ir.Value) -> ir.Value:
    x, row, column = _lower_rows(b, x)

    def step(index: ir.Value, rest: ir.Value) -> list[ir.Value]:
        line = _line(b, rest, index, -1)
        line = b.Div(line, b.Sqrt(_line(b, line, index, -2)))
        is_later = b.And(b.Greater(column, index), b.GreaterOrEqual(row, column))
        reduced = b.Where(is_later, b.Sub(rest, b.Mul(line, b.move_axis(line, -1, -2))), rest)
        return [b.Where(b.Equal(column, index), line, reduced)]

    return b.loop(b.scalar(b.dim(row, 0)), [x], step)[0]
