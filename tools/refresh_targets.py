"""Rewrites a target's table by asking the installed package. No GPU is needed.

usage: python -m tools.refresh_targets ort-cpu
       python -m tools.refresh_targets ort-cuda    with onnxruntime-gpu, and the libraries of CUDA and TensorRT 10
       python -m tools.refresh_targets tensorrt    with the extra `tensorrt` installed
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnxferry.graph.schemas import qualified
from onnxferry.ops.ort_kernels import TABLES, lists_kernels
from onnxferry.targets import tensorrt_builder
from tools.tensorrt_probes import TYPES, is_built, probes, tests_by_op

DATA = Path(__file__).resolve().parent.parent / "src/onnxferry/ops/data"
# ONNX Runtime's optimizer makes these nodes for one session alone.
INTERNAL_DOMAIN = "com.ms.internal.nhwc"
OPEN_ENDED = 2**31 - 1

_FLOATS = "bfloat16 float float16"
_CARRIED = f"bool {_FLOATS} int32 int64"
#: The ops whose type no probe can change, since an attribute or a body sets it, or whose node tests it refuses.
TENSORRT_STATED = {
    **dict.fromkeys(["Attention", "TensorScatter"], _FLOATS),
    "Constant": f"{_CARRIED} float4e2m1 float8e4m3fn int4 int8 uint8",
    **dict.fromkeys(["Cast", "CastLike"], f"{_CARRIED} int8 uint8"),
    **dict.fromkeys(["ConstantOfShape", "If", "Loop", "Scan"], _CARRIED),
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow"], "float float16"),
    **dict.fromkeys(["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"], "float float16"),
    # Their types are in targets/tensorrt_limits.py.
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], ""),
}


def ort_data(kernels: Iterable[Any], provider: str, version: str) -> dict[str, Any]:
    """Each kernel is the first and last version of the op that it serves, and what its type variables stand for."""
    ops = defaultdict(list)
    for kernel in kernels:
        if kernel.provider == provider and kernel.domain != INTERNAL_DOMAIN:
            first, last = kernel.version_range
            types = {
                variable: {re.sub(r"\btensor\((\w+)\)", r"\1", kind) for kind in kinds}
                for variable, kinds in sorted(kernel.type_constraints.items())
            }
            # An open-ended kernel serves only the version that it was written for.
            ops[qualified(kernel.domain, kernel.op_name)].append([first, first if last == OPEN_ENDED else last, types])
    return {"version": version, "ops": {name: joined(merged(each)) for name, each in ops.items()}}


def merged(kernels: list[list[Any]]) -> list[list[Any]]:
    """Makes one of kernels that differ in a single type variable."""
    result: list[list[Any]] = []
    for first, last, types in sorted(kernels, key=lambda kernel: (kernel[:2], str(spelled(kernel[2])))):
        for other in result:
            if other[:2] == [first, last] and other[2].keys() == types.keys():
                differing = [variable for variable in types if types[variable] != other[2][variable]]
                if len(differing) <= 1:
                    other[2] = {variable: kinds | other[2][variable] for variable, kinds in types.items()}
                    break
        else:
            result.append([first, last, types])
    return [[first, last, spelled(types)] for first, last, types in result]


def spelled(types: dict[str, set[str]]) -> dict[str, str]:
    return {variable: " ".join(sorted(kinds)) for variable, kinds in types.items()}


def joined(kernels: list[list[Any]]) -> list[list[Any]]:
    """Makes one of kernels that serve the same types in adjoining versions."""
    result: list[list[Any]] = []
    for first, last, types in kernels:
        if earlier := next((other for other in result if other[1] + 1 == first and other[2] == types), None):
            earlier[1] = last
        else:
            result.append([first, last, types])
    return result


def installed_ort_data(provider: str) -> dict[str, Any]:
    import onnxruntime
    from onnxruntime.capi import _pybind_state

    return ort_data(_pybind_state.get_all_opkernel_def() if lists_kernels() else [], provider, onnxruntime.__version__)


def installed_tensorrt_data() -> dict[str, Any]:
    """For each op, the types for which TensorRT for RTX builds an engine of some node test."""
    version, ops = tensorrt_builder.version_of(tensorrt_builder.RTX), dict(TENSORRT_STATED)
    for op_type in tests_by_op().keys() - ops.keys():
        if built := [name for name in TYPES if any(map(is_built, probes(op_type, name)))]:
            ops[op_type] = " ".join(built)
    return {"version": version, "ops": {op_type: " ".join(sorted(names.split())) for op_type, names in ops.items()}}


def as_text(data: dict[str, Any]) -> str:
    """JSON with a line for each op, so that a refresh gives a readable diff."""
    head = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in data.items() if key != "ops")
    ops = ",\n".join(f"  {json.dumps(name)}: {json.dumps(facts)}" for name, facts in sorted(data["ops"].items()))
    return f'{{\n{head} "ops": {{\n{ops}\n }}\n}}\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=[*TABLES.values(), "tensorrt"])
    target = parser.parse_args().target
    try:
        providers = {name: provider for provider, name in TABLES.items()}
        data = installed_ort_data(providers[target]) if target in providers else installed_tensorrt_data()
    except ImportError as error:
        sys.exit(f"{error}. Install it, as --help says.")
    if not data["ops"]:
        sys.exit("The installed ONNX Runtime lists no such kernels. Install what --help says.")
    (DATA / f"{target}.json").write_text(as_text(data), encoding="utf-8")
    print(f"{target}: {len(data['ops'])} ops, for version {data['version']}")


if __name__ == "__main__":
    main()
