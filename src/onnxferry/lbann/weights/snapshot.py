"""One saved state of one model's weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from onnxferry.errors import InputError
from onnxferry.lbann.model.owners import EVALUATION_MODES
from onnxferry.lbann.weights.matrix import Matrix
from onnxferry.lbann.weights.stores import Store

logger = logging.getLogger(__name__)

#: Among equally late snapshots, the first format wins. Text has only 8 digits.
_FORMATS = ("binary", "shared", "distributed_binary", "distributed", "text", "empty")
_LABELS_SHOWN = 12


@dataclass(frozen=True)
class Moment:
    """When a snapshot was written, as its name says."""

    #: Such as "epoch_end" or "validation"; None in names that have none.
    hook: str | None = None
    epoch: int | None = None
    step: int | None = None

    @property
    def known(self) -> bool:
        return self.hook is not None or self.epoch is not None

    @property
    def in_evaluation(self) -> bool:
        """Whether it was written during an evaluation, whose own epochs and steps 0.100 to 0.102 count."""
        return self.hook is not None and self.hook.startswith(EVALUATION_MODES)

    @property
    def epochs_done(self) -> int:
        # Text dumps up to 0.99, the only names without a step, number the first epoch 0.
        return -1 if self.epoch is None else self.epoch + (self.step is None)


@dataclass(frozen=True, eq=False)
class Snapshot:
    store: Store
    #: The callback that wrote it, or "weights files" if the names do not tell.
    writer: str
    #: Its path from `root`.
    location: str
    #: The folder, or the start of the file names, that the callback was given.
    root: Path
    layout_releases: tuple[str, str]
    moment: Moment = Moment()
    trainer: str | None = None
    model: str | None = None
    trained: bool = True
    #: The nearest folder above it that holds a model file, within the folder searched.
    run: Path | None = None
    #: Whether the search started at this very snapshot.
    named_by_path: bool = False
    #: Whether it lies beside LBANN's own folders under another name, as a copy or a renamed one.
    renamed: bool = False
    #: If nobody asked for this one: the others, to offer should its values be NaN.
    alternatives: Sequence["Snapshot"] | None = None
    _with_nan: set[str] = field(default_factory=set, init=False)

    @property
    def order(self) -> tuple[int, int, int]:
        step = -1 if self.moment.step is None else self.moment.step
        return self.moment.epochs_done, step, -_FORMATS.index(self.store.format)

    @property
    def label(self) -> str:
        return f"{self.location} ({self.writer}, {self.store.format})"

    @property
    def releases(self) -> tuple[str, str]:
        """The oldest and the newest release of LBANN that write this layout."""
        return self.store.narrow_releases(self.layout_releases)

    def has(self, name: str) -> bool:
        return name in self.store.names()

    def shape(self, name: str) -> tuple[int, int] | None:
        """The height and width of the weights `name`, if they are here and the files tell."""
        return self.store.shape(name) if self.has(name) else None

    def matrix(self, name: str, height: int, width: int, declared: DTypeLike = np.float32) -> Matrix:
        """The weights `name`, which must be `height` x `width`.

        `declared` is the type that the model gives them. A binary file of narrower elements is refused, because it
        cannot be told from a file that was cut in half.
        """
        if not self.has(name):
            raise self.store.missing(name, height, width)
        matrix = self.store.open(name, height, width, np.dtype(declared))
        self._check_for_nan(name, matrix)
        return matrix

    def _check_for_nan(self, name: str, matrix: Matrix) -> None:
        """Divergence spreads to whole matrices within a step, so their start shows it. The rest is seen when read."""
        finding = f"{self.label}: the weights {name!r} hold NaN, so training has diverged."

        def warn() -> None:
            if not self._with_nan:
                logger.warning(finding)
            self._with_nan.add(name)

        is_nan, matrix.on_nan = np.isnan(matrix.first_values()), warn
        if is_nan.any() and is_nan.all() and self.alternatives is not None:
            raise InputError(
                f"{finding} Give --snapshot the label of an earlier one, or of this one to convert it anyway:"
                f"{labels(self.alternatives)}"
            )
        if is_nan.any():
            warn()


def labels(snapshots: Sequence[Snapshot]) -> str:
    """One label a line, the latest last, without the middle of a long list."""
    lines = [each.label for each in sorted(snapshots, key=lambda each: each.order)]
    if len(lines) > _LABELS_SHOWN:
        lines[2 : 3 - _LABELS_SHOWN] = [f"... and {len(lines) - _LABELS_SHOWN + 1} more"]
    return "".join(f"\n  {line}" for line in lines)
