"""How fast `view` opens a large model, and what `trace` costs. It needs chromium on PATH.

Run it with `python benchmarks/debugging.py`.
"""

import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from measure import ONNXFERRY, measure, measure_in_turns, print_header, print_row, python
from onnx import helper, numpy_helper
from playwright.sync_api import sync_playwright

NODES, OPENING_SECONDS = 10_000, 1.5
ITERATIONS, IFS, APPENDS = 1_000_000, 300, 10_000
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
LOAD_AND_INFER = "import onnx, sys; onnx.shape_inference.infer_shapes(onnx.load(sys.argv[1]))"

RECURRENCE = """
<ir_version: 9, opset_import: ["": 18]>
recurrence (float[{rows}, {width}] x, int64 count) => (float[{rows}, {width}] y) {{
    y = Loop (count, , x) <body = step (int64 i, bool go, float[{rows}, {width}] state)
            => (bool again, float[{rows}, {width}] next) {{
        mixed = MatMul (state, weight)
        next = Tanh (mixed)
        again = Identity (go)
    }}>
}}"""


GROWING = """
<ir_version: 9, opset_import: ["": 18]>
growing (float[8] x, int64 count) => (float[n, 8] y) {
    empty = SequenceEmpty ()
    last, items = Loop (count, , x, empty) <body = step (int64 i, bool go, float[8] state, seq(float[8]) before)
            => (bool again, float[8] next, seq(float[8]) after) {
        next = Sin (state)
        after = SequenceInsert (before, next)
        again = Identity (go)
    }>
    y = ConcatFromSequence <axis = 0, new_axis = 1> (items)
}"""

BRANCH = """
    sum{at} = ReduceSum <keepdims = 0> (v{at})
    high{at} = Greater (sum{at}, zero)
    v{next} = If (high{at}) <
        then_branch = then{at} () => (float[8] cos{at}) {{ cos{at} = Cos (v{at}) }},
        else_branch = else{at} () => (float[8] neg{at}) {{ neg{at} = Neg (v{at}) }}>"""


def large_model(tangled):
    """Residual blocks that all read one mask; or nodes that read any earlier ones, which is the hardest to lay out."""
    chance, names, nodes, weights = random.Random(0), ["x"], [], []
    for index in range(NODES):
        op = "Add" if tangled else chance.choice(["MatMul", "Relu", "Add", "Mul", "Tanh"])
        second = {"MatMul": [f"w{index}"], "Mul": ["mask"], "Add": [chance.choice(names[-8:])]}.get(op, [])
        inputs = [chance.choice(names), chance.choice(names)] if tangled else [names[-1], *second]
        if op == "MatMul":
            weights.append(numpy_helper.from_array(np.eye(8, dtype=np.float32), second[0]))
        nodes.append(helper.make_node(op, inputs, [f"v{index}"], f"/block.{index // 50}/{op}_{index}"))
        names.append(f"v{index}")
    x, mask, y = (helper.make_tensor_value_info(name, 1, ["batch", 8]) for name in ("x", "mask", names[-1]))
    graph = helper.make_graph(nodes, "large", [x, mask], [y], weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])


def seconds_to_open(page):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS)
        tab = browser.new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_selector("body[data-ready] .box")
        tab.screenshot()
        return time.perf_counter() - start


def viewing(folder):
    for tangled, kind in ((False, "residual blocks"), (True, "random edges")):
        model, page = folder / "large.onnx", folder / "large.html"
        onnx.save(large_model(tangled), model)
        written, baseline = (
            measure([ONNXFERRY, "view", model, "-o", page], repeats=1),
            measure(python(LOAD_AND_INFER, model)),
        )
        opened = seconds_to_open(page)
        yield print_row(
            f"View {NODES:,} nodes, {kind}",
            f"written in {written}; {page.stat().st_size / 1e6:.1f} MB",
            f"onnx loads it and infers shapes: {baseline}",
            f"Chromium opens it in {opened:.2f} s",
            f"under {OPENING_SECONDS:g} s",
            met=opened < OPENING_SECONDS,
        )


def recurrence(folder, rows, width, count):
    """The arguments that run or trace a loop of one matrix product."""
    model = onnx.parser.parse_model(RECURRENCE.format(rows=rows, width=width))
    numbers = np.random.default_rng(0)
    weight = numbers.standard_normal((width, width), np.float32) * np.float32(2 / width**0.5)
    model.graph.initializer.append(numpy_helper.from_array(weight, "weight"))
    onnx.save(model, folder / "loop.onnx")
    np.savez(folder / "loop.npz", x=numbers.standard_normal((rows, width), np.float32), count=np.int64(count))
    return [folder / "loop.onnx", "--inputs", folder / "loop.npz"]


def branches(folder):
    nodes = "".join(BRANCH.format(at=at, next=at + 1) for at in range(IFS))
    head = f'<ir_version: 9, opset_import: ["": 18]> g (float[8] v0) => (float[8] v{IFS}) <float zero = {{0}}>'
    onnx.save(onnx.parser.parse_model(f"{head} {{ {nodes} }}"), folder / "ifs.onnx")
    np.savez(folder / "ifs.npz", v0=np.linspace(-2, 1, 8, dtype=np.float32))
    return [folder / "ifs.onnx", "--inputs", folder / "ifs.npz"]


def growing(folder, count):
    onnx.save(onnx.parser.parse_model(GROWING), folder / "growing.onnx")
    np.savez(folder / f"{count}.npz", x=np.ones(8, np.float32), count=np.int64(count))
    return [folder / "growing.onnx", "--inputs", folder / f"{count}.npz"]


def against_run(work, arguments, most):
    traced, plain = measure_in_turns([[ONNXFERRY, command, *arguments] for command in ("trace", "run")], repeats=2)
    ratio = traced.seconds / plain.seconds
    return print_row(work, traced, f"`run`: {plain}", f"{ratio:.1f} x the time", f"under {most} x", met=ratio < most)


def tracing(folder):
    few = measure([ONNXFERRY, "trace", *recurrence(folder, 1, 8, ITERATIONS // 100)], repeats=1)
    arguments = recurrence(folder, 1, 8, ITERATIONS)
    many = measure([ONNXFERRY, "trace", *arguments], repeats=1)
    growth = many.peak_mb / few.peak_mb
    work = f"Trace {ITERATIONS:,} iterations of 3 tiny nodes"
    yield print_row(
        work, many, f"a hundredth of them: {few}", f"{growth:.2f} x the memory", "under 1.2 x", met=growth < 1.2
    )
    yield against_run(work, arguments, 5)
    yield against_run("Trace 1,000 iterations of a 64 x 1024 x 1024 product", recurrence(folder, 64, 1024, 1000), 2)
    yield against_run(f"Trace {IFS} Ifs in a row", branches(folder), 5)
    commands = [[ONNXFERRY, "trace", *growing(folder, count)] for count in (1, APPENDS // 10, APPENDS)]
    one, few, many = measure_in_turns(commands, repeats=2)
    ratio = many.seconds / few.seconds
    baseline = f"a tenth of them: {few}; one: {one}"
    work = f"Trace {APPENDS:,} appends to a sequence"
    yield print_row(work, many, baseline, f"{ratio:.1f} x the time", "under 10 x", met=ratio < 10)


def main():
    print_header()
    with tempfile.TemporaryDirectory() as folder:
        return not all([*viewing(Path(folder)), *tracing(Path(folder))])


if __name__ == "__main__":
    sys.exit(main())
