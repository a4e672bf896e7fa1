"""What is known about how LBANN ran a model, and where each fact comes from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from onnxferry.errors import encodable
from onnxferry.lbann.model.folder import ASSUMED as ASSUMED
from onnxferry.lbann.model.network import Device
from onnxferry.lbann.model.releases import Span

T_co = TypeVar("T_co", covariant=True)

LBANN_DEFAULT = "LBANN's default"


@dataclass(frozen=True)
class Fact(Generic[T_co]):
    value: T_co
    # A flag, or the name of a file of the run. It names no folder of this machine, so it may go into a model.
    source: str

    @property
    def is_assumed(self) -> bool:
        return self.source == ASSUMED


@dataclass(frozen=True)
class RunFacts:
    device: Fact[Device]
    release: Fact[Span]
    # The type of the layers and weights that declare none.
    data_type: Fact[np.dtype[Any]]
    # Whether layers could overwrite their inputs.
    in_place: Fact[bool]
    model_file: Fact[Path]
    # The file that holds the data reader, if there is one.
    reader: Fact[Path] | None = None
    # The name of the saved weights that the run loaded, if it did not start from its initializers.
    started_from: Fact[str] | None = None

    def described(self) -> dict[str, Fact[str]]:
        """Each fact that there is, by its field's name, with its value as text. Files go by their names alone."""
        described = {
            "device": Fact[str](self.device.value, self.device.source),
            "release": Fact(str(self.release.value), self.release.source),
            "data_type": Fact(self.data_type.value.name, self.data_type.source),
            "in_place": Fact("yes" if self.in_place.value else "no", self.in_place.source),
            "model_file": Fact(self.model_file.value.name, self.model_file.source),
        }
        if self.reader is not None:
            described["reader"] = Fact(self.reader.value.name, self.reader.source)
        if self.started_from is not None:
            described["started_from"] = self.started_from
        return {name: Fact(encodable(fact.value), encodable(fact.source)) for name, fact in described.items()}
