"""The object that `view` returns."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

import onnx_ir as ir

from onnxferry.checks.findings import Finding
from onnxferry.collector import collector_paused
from onnxferry.debug.trace.result import Trace
from onnxferry.debug.view.document import document
from onnxferry.debug.view.grouping import add_counts, cut_into_sections, gather_ends, group_layers
from onnxferry.debug.view.modules import fold_modules
from onnxferry.debug.view.opening import unfold
from onnxferry.debug.view.picture import picture
from onnxferry.debug.view.privacy import PathRemover
from onnxferry.debug.view.scene import build_scene
from onnxferry.debug.view.sheets import Layout
from onnxferry.debug.view.tree import tree
from onnxferry.errors import UsageError
from onnxferry.io.files import PathLike, check_output, replacing
from onnxferry.io.lbann_metadata import feeding_instructions
from onnxferry.io.saving import sources_of
from onnxferry.ops.registry import Registry


def is_page(path: Path) -> bool:
    """Whether a view in this file is a page, and not a picture."""
    if path.suffix.lower() not in (".html", ".htm", ".svg"):
        raise UsageError(f"{path}: a view is written as an .html or .svg file.")
    return path.suffix.lower() != ".svg"


class View:
    """A drawing of a model. `str` gives it as an indented tree, and Jupyter shows it as a page."""

    def __init__(
        self,
        model: ir.Model,
        registry: Registry,
        title: str,
        findings: Sequence[Finding],
        trace: Trace | None,
        arguments: Sequence[str],
        files: Sequence[Path],
    ) -> None:
        """`arguments` name the model and its ops for `extract`, if that takes it. `files` are all that were named."""
        self._registry, self._arguments = registry, arguments
        #: The trace that the page steps through, if there is one.
        self.trace = trace
        #: For a model from LBANN, the sentences that tell how to make the data of each input.
        self.feeding = feeding_instructions(model.metadata_props)
        self._sources = [*sources_of(model), *(trace.sources if trace else ())]
        with collector_paused():
            self._scene = build_scene(model, registry, title, findings)
            for step in (group_layers, fold_modules, gather_ends, cut_into_sections, add_counts):
                step(self._scene)
        self._shareable = PathRemover(self._scene, [*self._sources, *files])
        for box in self._scene.root.walk():
            # A row can show a constant's text.
            box.rows = [self._shareable(row) if '"' in row else row for row in box.rows]

    def html(self) -> str:
        """One page that works offline. The weights are read for their statistics."""
        with collector_paused():
            layout = self._layout(self.trace is not None)
            return document(self._scene, layout, self._registry, self.trace, self._shareable, self._arguments)

    def svg(self) -> str:
        """A picture of what the page shows at first, without the trace."""
        with collector_paused():
            return picture(self._layout(traced=False), self._scene.root, self._shareable)

    def _layout(self, traced: bool) -> Layout:
        layout = Layout(self._scene, traced)
        unfold(layout, self._scene.root)
        return layout

    def save(self, path: PathLike) -> None:
        """Writes an .html or .svg file, whole or not at all."""
        path = Path(path)
        check_output(path, self._sources)
        text = self.html() if is_page(path) else self.svg()
        with replacing(path) as (draft,):
            draft.write_text(text, encoding="utf-8", newline="\n")

    def __str__(self) -> str:
        return tree(self._scene.root)

    def __repr__(self) -> str:
        return f"<View of {self._scene.root.title}>"

    def _repr_html_(self) -> str:
        # In a frame of its own, the page and the notebook cannot touch each other.
        return (
            f'<div><iframe sandbox="allow-scripts" srcdoc="{escape(self.html())}" title="onnxferry view" '
            'style="width:100%;height:640px;border:1px solid #d5dae3;border-radius:6px"></iframe></div>'
        )
