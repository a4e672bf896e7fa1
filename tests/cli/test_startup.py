import subprocess
import sys


def output_of(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


def test_help_loads_nothing_heavy():
    code = "import sys, onnxferry.cli as cli; cli.build_parser().format_help(); print(*sys.modules)"
    assert not {"numpy", "onnx", "onnx_ir", "onnxruntime", "rich", "tensorflow"} & set(output_of(code))


def test_sympy_loads_only_when_onnx_ir_computes_with_it():
    code = """
import sys
from onnxferry.cli.startup import import_onnx_ir
import_onnx_ir()
import onnx_ir as ir
print("sympy" in sys.modules, (ir.SymbolicDim("max(n, 3)") * 2).evaluate({"n": 5}))
import sympy
print(isinstance(sympy.Max, type))
"""
    assert output_of(code) == ["False", "10", "True"]
