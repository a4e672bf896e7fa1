"""`onnxferry adapt`."""

import argparse
from pathlib import Path

import onnxferry
from onnxferry.api.targets import TARGETS
from onnxferry.cli.options import Pairs, add_ops, dim, keywords
from onnxferry.cli.proof import add_proof, check_proof, print_proof
from onnxferry.cli.terminal import print_result, print_written

NAME = "adapt"
SUMMARY = "rewrite a model so that a target takes it"
EXAMPLES = """\
  onnxferry adapt model.onnx --target ort-cpu -o adapted.onnx
  onnxferry adapt model.onnx --target tensorrt --pin channels=1 --pin items=3 -o adapted.onnx
  onnxferry adapt model.onnx --target onnx --opset 13 -o opset13.onnx
  onnxferry adapt model.onnx --target onnx --shape image=1,3,224,224 --set training=false -o fixed.onnx
  onnxferry adapt model.onnx --target ort-cuda --precision float16 --inputs in.npz -o half.onnx
  onnxferry adapt optimized.onnx --target onnx --inputs in.npz -o standard.onnx
  onnxferry adapt model.onnx --target onnx --ops my_ops.py --as-functions -o portable.onnx"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL.onnx --target T -o OUT.onnx [options]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="the model")
    add("--target", required=True, choices=TARGETS, metavar="T", help=f"what must take it: {', '.join(TARGETS)}")
    add("-o", dest="out", type=Path, required=True, metavar="OUT.onnx", help="the file to write")
    add("--opset", type=int, metavar="N", help="the opset of the result, from 11 on (default: the nearest that serves)")
    pins = "fix a named dimension, or the length of a sequence input, in the result (repeatable)"
    add("--pin", type=dim, action=Pairs, metavar="NAME=N", help=pins)
    text = "make an input a constant: a number, true or false, a list, or a file (repeatable)"
    add("--set", type=_assignment, action=Pairs, metavar="NAME=VALUE", help=text)
    add("--fold-defaults", action="store_true", help="make a constant of every input that has an initializer")
    text = "compute in float16, but for the nodes that are measured to need float32 (implies --allow-lossy)"
    add("--precision", choices=["float16"], help=text)
    add("--allow-lossy", action="store_true", help="compute a node in a narrower type if it has no exact form")
    add("--as-functions", action="store_true", help="keep custom ops, defined by functions in the file")
    text = (
        "the block size of the machine that saved NCHWc ops, if the file does not tell: 16 with AVX-512 or ARM, else 8"
    )
    add("--nchwc-block", type=int, choices=[8, 16], metavar="N", help=text)
    add_ops(parser)
    add_proof(parser)


def execute(options: argparse.Namespace) -> int:
    # --precision measures on the inputs too.
    if options.compare or not options.precision:
        check_proof(options)
    adapted = onnxferry.adapt(**keywords(options))
    print_written(*adapted.written)
    for change in adapted.changes or ["nothing had to change"]:
        print_result(f"  {change}")
    print_result(adapted.accepted)
    print_proof(adapted.proof, options)
    return 0


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a value, as in sample_rate=16000")
    return name, value
