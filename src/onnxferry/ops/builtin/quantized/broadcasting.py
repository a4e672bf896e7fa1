"""The shapes that broadcasting gives."""

from collections.abc import Sequence

from onnxferry.ops.definition import DeclaredDim


def broadcast_shape(*shapes: Sequence[DeclaredDim] | None) -> list[DeclaredDim] | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    result: list[DeclaredDim] = []
    for axis in range(-max(map(len, known)), 0):
        sizes = {shape[axis] for shape in known if len(shape) >= -axis} - {1} or {1}
        numbers = [size for size in sizes if isinstance(size, int)]
        result.append(numbers[0] if numbers else sizes.pop() if len(sizes) == 1 else None)
    return result


def matmul_shape(left: Sequence[DeclaredDim] | None, right: Sequence[DeclaredDim] | None) -> list[DeclaredDim] | None:
    if left is None or right is None:
        return None
    batch = broadcast_shape(left[:-2], right[:-2]) or []
    return [*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else [])]
