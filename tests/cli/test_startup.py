import subprocess
import sys


def output_of(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


def test_help_loads_nothing_heavy():
    code = "import sys, onnxferry.cli as cli; cli.build_parser().format_help(); print(*sys.modules)"
    assert not {"numpy", "onnx", "onnx_ir", "onnxruntime", "rich", "tensorflow"} & set(output_of(code))
