"""The text of `model.py`."""

import ast
import functools
import re
import textwrap
from collections.abc import Container, Iterable, Sequence
from importlib import resources

import onnx_ir as ir

from onnxferry.errors import printable
from onnxferry.graph.reachability import reached
from onnxferry.torch.builder import shape_note
from onnxferry.torch.dtypes import torch_name
from onnxferry.torch.program import StateEntry, TorchLayer
from onnxferry.torch.translation import ProgramTranslation
from onnxferry.torch.writing.classes import ROOT_CLASS, Classes
from onnxferry.torch.writing.grouping import group
from onnxferry.torch.writing.methods import LINE_LENGTH, settle_devices
from onnxferry.torch.writing.objective import OBJECTIVE_METHOD, root_methods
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


class ModelFile:
    """`forward` takes and gives these values of the translated model. A further method gives the objective's terms."""

    def __init__(
        self, translation: ProgramTranslation, inputs: list[ir.Value], outputs: list[ir.Value], terms: list[ir.Value]
    ) -> None:
        self._translation, self._inputs, self._outputs = translation, inputs, outputs
        graph, self._tree = translation.model.graph, Tree(translation.program)
        places = [{value: place for place, value in enumerate(side)} for side in (graph.outputs, graph.inputs)]
        given, summed = ([places[0][value] for value in values] for values in (outputs, terms))
        self._tree.root.methods = root_methods(translation.program, given, summed, [places[1][x] for x in inputs])
        group(self._tree)
        settle_devices(self._tree)
        self._classes = Classes(self._tree, helpers()).sources(self._docstring)

    def text(self, notes: Sequence[str]) -> str:
        """`notes` become comments at the top."""
        definitions = [*used_helpers(self._classes), *self._classes, _LOAD]
        head = f'"""A PyTorch model, written by onnxferry {__version__}. `load()` returns it with its weights."""'
        remarks = comments([*notes, self._translation.model.doc_string or ""])
        top = "\n\n".join(filter(None, [head, remarks, _imports("\n".join(definitions))]))
        return "\n\n\n".join([top, *definitions]) + "\n"

    def tensors(self) -> dict[str, StateEntry]:
        return dict(self._tree.root.state())

    def parameters(self, names: Container[str]) -> dict[str, str]:
        """The code for those of these initializers that the model holds."""
        found = {}
        for name, code in self._translation.held_weights().items():
            member, *rest = code.split(".")
            if name in names and (module := self._tree.modules.get(member)) is not None:
                own = rest[:1] if isinstance(module.member, TorchLayer) else []
                found[name] = ".".join([self._tree.root.code_for(module), *own])
        return found

    def _docstring(self, name: str, arguments: list[str]) -> list[str]:
        if name == OBJECTIVE_METHOD:
            return ['"""The layers that the objective function adds up, for each sample."""']
        if name != "forward":
            return ['"""The outputs, and then what else the objective function needs."""']
        lines = ['"""Runs the model.']
        outputs = [re.sub(r"[^\w./-]", "_", value.name or "", flags=re.ASCII)[:60] for value in self._outputs]
        for title, names, values in (("Args", arguments, self._inputs), ("Returns", outputs, self._outputs)):
            rows = [f"    {name}: {describe(self._translation, x)}" for name, x in zip(names, values, strict=True)]
            lines += ["", f"{title}:", *rows] if rows else []
        return [*lines, '"""']


def comments(texts: Iterable[str], most_lines: int | None = _MOST_NOTE_LINES) -> str:
    """The text as comments that no tool takes for an instruction, such as an encoding or a linter's."""
    lines = [
        line for text in texts for part in text.splitlines() for line in textwrap.wrap(printable(part), LINE_LENGTH - 4)
    ]
    return "\n".join(f"# > {line.replace('#', '[hash]')}" for line in lines[:most_lines])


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
    def called_in(source: str) -> set[str]:
        return _global_names(source) & helpers().keys()

    used = reached((name for source in sources for name in called_in(source)), lambda name: called_in(helpers()[name]))
    return [source for name, source in helpers().items() if name in used]


def _global_names(source: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}


def _imports(source: str) -> str:
    names = _global_names(source)
    standard = ["from collections.abc import Callable"] if "Callable" in names else []
    lines = [*standard, "from pathlib import Path", *(["from typing import Any"] if "Any" in names else []), ""]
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
    dtype = torch_name(kind.dtype) if kind and kind.dtype else "tensor"
    return f"{words}{dtype} {shape_note(translation.builder.named_shapes.get(value))}".strip()
