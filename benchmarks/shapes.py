"""Counts the values of each model whose shapes are known, and times that, beside onnx and onnx-shape-inference.

usage: python benchmarks/shapes.py MODEL.onnx ...

The shapes that a model declares for its nodes' outputs are dropped first, and each input size gets a plain name.
A shape is *ranked* if its number of axes is known, and *full* if each size is a number or follows from the inputs.
"""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
import onnx_shape_inference

from onnxferry.analysis.walk import analyse
from onnxferry.graph import scopes
from onnxferry.io.loading import load_model
from onnxferry.io.saving import skeleton
from onnxferry.ops.registry import load_registry

# The names that the two peers make up for sizes that they cannot tell.
MADE_UP = re.compile(r"\bunk__\d|\b_d\d")
Sizes = list[int | str | None]


def without_declarations(path: Path) -> ir.Model:
    model = load_model(path)
    for node in scopes.nodes(model):
        for value in node.outputs:
            value.shape = None
    names: dict[object, str] = {}
    for value in model.graph.inputs:
        if value.shape is not None:
            sizes = []
            for axis, size in enumerate(value.shape):
                key = (value, axis) if size in (-1, "?", None) else size
                sizes.append(key if isinstance(key, int) else names.setdefault(key, f"size{len(names)}"))
            value.shape = ir.Shape(sizes)
    return model


def shapes_in(model: ir.Model) -> list[Sizes]:
    shapes = (value.shape for node in scopes.nodes(model) for value in node.outputs if value.name)
    return [[size if isinstance(size, int) else size.value for size in shape] for shape in shapes if shape is not None]


def by_onnxferry(model: ir.Model) -> list[Sizes]:
    analyse(model, load_registry())
    return shapes_in(model)


def by_library(model: ir.Model) -> list[Sizes]:
    return shapes_in(onnx_shape_inference.infer_symbolic_shapes(model))


def by_onnx(model: ir.Model) -> list[Sizes]:
    """The time includes the way to protobuf, without the weights."""

    def shapes(graph: onnx.GraphProto) -> Iterator[Sizes]:
        types = {info.name: info.type.tensor_type for info in [*graph.value_info, *graph.output]}
        for node in graph.node:
            for name in node.output:
                if name in types and types[name].HasField("shape"):
                    yield [d.dim_value if d.HasField("dim_value") else d.dim_param for d in types[name].shape.dim]
            for attribute in node.attribute:
                for body in scopes.bodies_in(attribute):
                    yield from shapes(body)

    return list(shapes(onnx.shape_inference.infer_shapes(skeleton(model), data_prop=True).graph))


def measure(path: Path, infer: Callable[[ir.Model], list[Sizes]]) -> str:
    model = without_declarations(path)
    start = time.process_time()
    try:
        shapes = infer(model)
    except (ValueError, onnx.shape_inference.InferenceError):
        return "fails"
    seconds = time.process_time() - start
    full = sum(all(isinstance(size, int) or (size and not MADE_UP.search(size)) for size in shape) for shape in shapes)
    return f"{len(shapes):,} / {full:,} in {seconds:.2f} s"


def main() -> None:
    logging.disable(logging.WARNING)
    load_registry()
    print("| Model | Values | onnxferry: ranked / full | onnx | onnx-shape-inference |\n|---|---|---|---|---|")
    for path in map(Path, sys.argv[1:]):
        count = sum(bool(value.name) for node in scopes.nodes(load_model(path)) for value in node.outputs)
        cells = [measure(path, infer) for infer in (by_onnxferry, by_onnx, by_library)]
        print(f"| {path.parent.name if path.stem == 'model' else path.stem} | {count:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
