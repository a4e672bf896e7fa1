"""The shapes that broadcasting gives."""

from collections.abc import Sequence

from onnxferry.analysis.symbolic import broadcast_shapes, matmul_result
from onnxferry.ops.definition import DeclaredDim
from onnxferry.ops.sizes import from_definition, to_definition


def broadcast_shape(*shapes: Sequence[DeclaredDim] | None) -> list[DeclaredDim] | None:
    known = [list(map(from_definition, shape)) for shape in shapes if shape is not None]
    return list(map(to_definition, broadcast_shapes(known))) if len(known) == len(shapes) else None


def matmul_shape(left: Sequence[DeclaredDim] | None, right: Sequence[DeclaredDim] | None) -> list[DeclaredDim] | None:
    if left is None or right is None:
        return None
    a, b = (list(map(from_definition, shape)) for shape in (left, right))
    return list(map(to_definition, matmul_result(a, b, broadcast_shapes([a[:-2], b[:-2]]))))
