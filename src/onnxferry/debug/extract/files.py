"""Writes an extracted part, and beside it the inputs that replay it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from onnxferry.debug.extract.part import Part
from onnxferry.errors import OutputError
from onnxferry.io.arrays import comment_of, write_arrays
from onnxferry.io.files import check_output
from onnxferry.io.saving import save_model, sources_of

# In the archive's comment, it tells our own file from one that the user saved under the same name.
_MARK = b"Written by onnxferry extract, which may replace it."


def check_part_files(out: Path, sources: Sequence[Path], *, with_inputs: bool) -> None:
    check_output(out, sources)
    if with_inputs:
        beside = _inputs_file(out)
        check_output(beside, sources)
        if beside.exists() and comment_of(beside) != _MARK:
            raise OutputError(
                f"{beside}: the part's inputs would replace this file, which `extract` did not write. "
                "Move it away, or choose another name with -o."
            )


def save_part(part: Part, out: Path, sources: Sequence[Path]) -> Part:
    check_part_files(out, [*sources, *sources_of(part.model)], with_inputs=part.inputs is not None)
    written = save_model(part.model, out, check=not part.faults)
    if part.inputs is not None:
        written.append(_inputs_file(out))
        write_arrays(written[-1], part.inputs, comment=_MARK)
    return dataclasses.replace(part, written=tuple(written))


def _inputs_file(out: Path) -> Path:
    return out.with_name(f"{out.stem}.inputs.npz")
