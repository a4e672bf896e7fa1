"""Times each command beside another release, on the same files.

usage: python benchmarks/beside.py CHECKOUT [PATTERN]

Both do the same work: proofs and check's run of the model are off. benchmarks/minilm.py times the proof.
0.1.0 kept onnx-ir from importing SymPy, with a stand-in. So the other release is also timed with SymPy imported.
"""

import argparse
import compileall
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
from debugging import large_model, recurrence
from lbann_models import INPUT, OPERATORS, operator_layer
from measure import ONNXFERRY, Command, measure_in_turns, print_header, print_row, python
from minilm import prepare
from resnet50 import write_resnet50

MOST_RATIO = 1.1
LAYERS = 10_000
# A release that lacks one of these does not do what it turns off.
NEWER_FLAGS = ("--no-run",)
WITH_SYMPY = """
import gc, sys
gc.disable()
import onnx_ir
gc.freeze()
gc.enable()
from onnxferry.cli import main
sys.exit(main())
"""


def jobs(folder: Path) -> Iterator[tuple[str, Command]]:
    out = ["-o", folder / "out.onnx"]
    model, weights, resnet = write_resnet50(folder)
    flags = ["--weights", weights, "--input", "image=3,224,224", "--device", "cpu"]
    yield "from-lbann, ResNet-50", ["from-lbann", model, *flags, *out]
    operators = zip(range(1, LAYERS + 1), itertools.cycle(OPERATORS))
    layers = "".join(operator_layer(index, name, index == LAYERS) for index, name in operators)
    (chain := folder / "chain.prototext").write_text(f"model {{\n{INPUT}{layers}}}\n")
    yield f"from-lbann, {LAYERS:,} layers", ["from-lbann", chain, "--input", "layer0=16", *out]
    yield "to-tf, ResNet-50", ["to-tf", resnet, "--no-compare", "-o", folder / "saved"]
    for name, path in prepare(folder).items():
        yield f"adapt, {name} MiniLM", ["adapt", path, "--target", "onnx", "--no-compare", *out]
    yield "check, ResNet-50", ["check", resnet, "--no-run"]
    yield "check, 4-bit MiniLM", ["check", path, "--no-run"]
    onnx.save(large_model(tangled=False), large := folder / "large.onnx")
    yield "view, 10,000 nodes", ["view", large, "-o", folder / "large.html"]
    for command in ("run", "trace"):
        yield f"{command}, 100,000 iterations", [command, *recurrence(folder, 1, 8, 100_000)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("pattern", nargs="?", default="")
    options, met = parser.parse_args(), True
    compileall.compile_dir(options.checkout / "src", quiet=1)
    other = ["env", f"PYTHONPATH={options.checkout / 'src'}"]
    print_header()
    with tempfile.TemporaryDirectory() as folder:
        for work, arguments in jobs(Path(folder)):
            if not re.search(options.pattern, work):
                continue
            usage = subprocess.check_output([*other, ONNXFERRY, arguments[0], "--help"], text=True)
            known = [each for each in arguments if each not in NEWER_FLAGS or str(each) in usage]
            commands = [[ONNXFERRY, *arguments], [*other, ONNXFERRY, *known], [*other, *python(WITH_SYMPY, *known)]]
            ours, theirs, with_sympy = measure_in_turns(commands, repeats=5)
            ratio = ours.seconds / with_sympy.seconds
            baseline = f"{theirs.seconds:.2f} s; {with_sympy.seconds:.2f} s with SymPy"
            result = f"{ours.seconds / theirs.seconds:.2f}x; {ratio:.2f}x"
            met &= print_row(work, ours, baseline, result, f"{MOST_RATIO}x with SymPy", met=ratio <= MOST_RATIO)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
