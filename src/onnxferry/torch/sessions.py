"""Runs a folder that `to-torch` wrote, or an ONNX model through the source that it would get."""

import functools
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Data
from onnxferry.errors import failing_to
from onnxferry.graph.tensors import element_type
from onnxferry.io.files import scratch_folder
from onnxferry.ops.registry import Registry
from onnxferry.runtime.defaults import converted_as_needed, refuse_weights
from onnxferry.runtime.remote import Side, Values
from onnxferry.runtime.sessions import Session
from onnxferry.targets.base import Target
from onnxferry.targets.converted import Converted
from onnxferry.torch.dtypes import carrier, torch_name
from onnxferry.torch.folder import MODEL_FILE, MethodSignature, convert, require_torch, unsupported
from onnxferry.torch.writing.source import WEIGHTS_FILE
from onnxferry.torch.writing.weights import write_weights

_RUNTIME, _LONGEST_CAUSE = "PyTorch", 300


def target() -> Target:
    return Converted("torch", "the PyTorch converter", unsupported)


@contextmanager
def runtime(model: ir.Model, registry: Registry) -> Iterator[Session]:
    require_torch()

    def session(overridden: frozenset[str]) -> Session:
        conversion = convert(model, registry, overridden)
        with scratch_folder() as scratch:
            folder = Path(scratch)
            (folder / MODEL_FILE).write_text(conversion.files[MODEL_FILE], encoding="utf-8")
            write_weights(folder / WEIGHTS_FILE, conversion.tensors, {})
            return functools.partial(_run, _load(folder), [conversion.forward])

    yield converted_as_needed(model, session)


def written_side(forward: MethodSignature, folder: Path, objective: MethodSignature | None = None) -> Side:
    """With `objective`, it gives the results of both methods."""
    methods = [forward] if objective is None else [forward, objective]
    own_inputs = functools.partial(refuse_weights, methods[-1].inputs)
    return Side(_RUNTIME, folder, functools.partial(_open, methods), own_inputs)


def _open(methods: Sequence[MethodSignature], folder: Path, registry: Registry) -> nullcontext[Session]:
    return nullcontext(functools.partial(_run, _load(folder), methods))


def _load(folder: Path) -> Any:
    """Imports the file without leaving bytecode in the folder."""
    module, path = types.ModuleType("model"), folder / MODEL_FILE
    module.__file__ = str(path)
    with failing_to(_RUNTIME, "load", _LONGEST_CAUSE):
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
        return module.load()


def _run(module: Any, methods: Sequence[MethodSignature], feeds: Mapping[str, Data]) -> Values:
    import torch

    outputs = {}
    with failing_to(_RUNTIME, "run", _LONGEST_CAUSE), torch.no_grad():
        for method in methods:
            results = getattr(module, method.name)(*(_to_torch(feeds.get(name)) for name in method.inputs))
            results = results if isinstance(results, tuple) else (results,)
            for (name, dtype), result in zip(method.results, results, strict=True):
                outputs[name] = _to_numpy(result, dtype)
    return outputs


def _to_torch(data: Data) -> Any:
    import torch

    if not isinstance(data, np.ndarray):
        return None if data is None else [_to_torch(item) for item in data]
    dtype = carrier(element_type(data))
    array = np.array(data, dtype.numpy(), order="C")
    # PyTorch does not know NumPy's bfloat16 and 8-bit floats, but takes their bits.
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, torch_name(dtype)))


def _to_numpy(result: Any, dtype: ir.DataType | None) -> Data:
    import torch

    if result is None or isinstance(result, list):
        return None if result is None else [_to_numpy(item, dtype) for item in result]
    if not dtype or result.dtype != getattr(torch, torch_name(dtype)):
        return np.array(result.detach().numpy())
    bits = result.detach().view(getattr(torch, f"int{8 * result.element_size()}")).numpy()
    return np.array(bits.view(carrier(dtype).numpy()), dtype.numpy())
