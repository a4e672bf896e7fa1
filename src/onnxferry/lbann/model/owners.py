"""LBANN names its folders and files for the trainer and the model that they belong to. This picks by those names."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from onnxferry.errors import InputError, did_you_mean, listed

TRAINER = re.compile(r"trainer\d+")
EVALUATION_MODES = ("validation", "testing", "tournament", "prediction", "inference")
_FLAGS: dict[Literal["trainer", "model"], str] = {"trainer": "--trainer", "model": "--model-name"}


class Owned(Protocol):
    """Either is None where the names do not tell."""

    @property
    def trainer(self) -> str | None: ...

    @property
    def model(self) -> str | None: ...


T = TypeVar("T", bound=Owned)


def trainer_name(given: str, known: Collection[str | None]) -> str:
    """`--trainer` also takes a trainer's number."""
    return f"trainer{given}" if given.isdecimal() and given not in known else given


def owned_by(items: Sequence[T], trainer: str | None, model: str | None, what: str) -> Sequence[T]:
    """Those of this trainer and model, and those whose names do not say. `what` they are goes into a refusal."""
    trainer = trainer and trainer_name(trainer, _names(items, "trainer"))
    for kind, wanted in zip(_FLAGS, (trainer, model), strict=True):
        if wanted is not None and (names := _names(items, kind)):
            if wanted not in names:
                raise InputError(
                    f"There are no {what} of a {kind} named {wanted!r}, only of {listed(names)}."
                    f"{did_you_mean(wanted, names)}"
                )
            items = [each for each in items if getattr(each, kind) in (wanted, None)]
    return items


def require_one_owner(items: Sequence[Owned], folder: Path, what: str) -> None:
    if choices := {kind: names for kind in _FLAGS if len(names := _names(items, kind)) > 1}:
        found = " and ".join(f"{len(names)} {kind}s ({listed(names, 32)})" for kind, names in choices.items())
        flags = " ".join(f"{_FLAGS[kind]} {names[0]}" for kind, names in choices.items())
        raise InputError(f"{folder}: holds the {what} of {found}. Pick one, as in: {flags}")


def without_users_folders(parts: Sequence[str]) -> str:
    """The end of a path, which LBANN chose: from the trainer's folder on, or else from the snapshot's."""
    trainers = [index for index, part in enumerate(parts) if TRAINER.fullmatch(part)]
    snapshots = (index for index, part in enumerate(parts) if re.search(r"\.epoch\.\d", part))
    return "/".join(parts[trainers[-1] if trainers else next(snapshots, -1) :])


def _names(items: Sequence[Owned], kind: str) -> list[str]:
    return sorted({getattr(each, kind) for each in items} - {None}, key=lambda name: (len(name), name))
