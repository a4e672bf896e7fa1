"""The text of `model.py`."""

import ast
import functools
import re
import textwrap
from collections.abc import Iterable, Sequence
from importlib import resources

import onnx_ir as ir

from onnxferry.analysis.result import innermost
from onnxferry.graph.diagnostics import printable
from onnxferry.torch.builder import shape_note
from onnxferry.torch.dtypes import torch_name
from onnxferry.torch.program import StateEntry
from onnxferry.torch.translation import ProgramTranslation
from onnxferry.torch.writing.classes import ROOT_CLASS, Classes
from onnxferry.torch.writing.grouping import group
from onnxferry.torch.writing.methods import LINE_LENGTH, Method, settle_devices
from onnxferry.torch.writing.tree import Tree
from onnxferry.version import __version__

WEIGHTS_FILE = "weights.safetensors"
_MOST_NOTE_LINES = 20
_LOAD = f'''\
def load(path: str | Path | None = None) -> {ROOT_CLASS}:
    """Returns the model with its weights, in eval mode."""
    model = {ROOT_CLASS}()
    model.load_state_dict(load_file(path or Path(__file__).with_name("{WEIGHTS_FILE}")))
    return model.eval()'''


def model_source(translation: ProgramTranslation, notes: Sequence[str] = ()) -> tuple[str, dict[str, StateEntry]]:
    """The source, and the tensors of its state dict. `notes` become comments at the top."""
    tree = Tree(translation.program)
    group(tree)
    settle_devices(tree)
    classes = Classes(tree, helpers()).sources(functools.partial(_docstring, translation))
    definitions = [*used_helpers(classes), *classes, _LOAD]
    head = f'"""A PyTorch model, written by onnxferry {__version__}. `load()` returns it with its weights."""'
    top = [head, comments([*notes, translation.model.doc_string or ""]), _imports("\n".join(definitions))]
    return "\n\n".join(filter(None, top)) + "\n\n\n" + "\n\n\n".join(definitions) + "\n", dict(tree.root.state())


def comments(texts: Iterable[str]) -> str:
    """The text as comments that no tool takes for an instruction, such as an encoding or a linter's."""
    lines = [
        line for text in texts for part in text.splitlines() for line in textwrap.wrap(printable(part), LINE_LENGTH - 4)
    ]
    return "\n".join(f"# > {line.replace('#', '[hash]')}" for line in lines[:_MOST_NOTE_LINES])


@functools.cache
def helpers() -> dict[str, str]:
    """The source of each function and class in `helpers/`, by name. They are read, since importing needs torch."""
    found = {}
    for file in sorted(resources.files("onnxferry.torch.helpers").iterdir(), key=lambda file: file.name):
        if file.name.endswith(".py"):
            lines = (text := file.read_text(encoding="utf-8")).splitlines()
            for node in ast.parse(text).body:
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    found[node.name] = "\n".join(lines[node.lineno - 1 : node.end_lineno])
    return found


def used_helpers(sources: Iterable[str]) -> list[str]:
    used, pending = set(), list(sources)
    while pending:
        for name in (_global_names(pending.pop()) & helpers().keys()) - used:
            used.add(name)
            pending.append(helpers()[name])
    return [source for name, source in helpers().items() if name in used]


def _global_names(source: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}


def _imports(source: str) -> str:
    names = _global_names(source)
    standard = ["from collections.abc import Callable"] if "Callable" in names else []
    lines = [*standard, "from pathlib import Path", ""]
    lines += ["import torch"] if "torch" in names else []
    lines += ["import torch.nn.functional as F"] if "F" in names else []
    lines += ["from safetensors.torch import load_file"]
    return "\n".join([*lines, "from torch import Tensor, nn" if "Tensor" in names else "from torch import nn"])


def describe(translation: ProgramTranslation, value: ir.Value) -> str:
    """Such as `float32 [batch, 3]` or `list of int64`."""
    words, kind = "", value.type
    while isinstance(kind, ir.SequenceType | ir.OptionalType):
        words += "list of " if isinstance(kind, ir.SequenceType) else "optional "
        kind = kind.elem_type
    dtype = torch_name(kind.dtype) if innermost(kind) is not None and kind and kind.dtype else "tensor"
    return f"{words}{dtype} {shape_note(translation.builder.named_shapes.get(value))}".strip()


def _docstring(translation: ProgramTranslation, method: Method) -> list[str]:
    graph, lines = translation.model.graph, ['"""Runs the model.']
    inputs = [method.name_of(name) for name in translation.program.inputs]
    outputs = [re.sub(r"[^\w./-]", "_", value.name or "", flags=re.ASCII)[:60] for value in graph.outputs]
    for title, names, values in (("Args", inputs, graph.inputs), ("Returns", outputs, graph.outputs)):
        rows = [f"    {name}: {describe(translation, value)}" for name, value in zip(names, values, strict=True)]
        lines += ["", f"{title}:", *rows] if rows else []
    return [*lines, '"""']
