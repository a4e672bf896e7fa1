"""The runs that a real LBANN recorded."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxferry.lbann.model.files import read_experiment

ROOT = Path(__file__).resolve().parents[2]
DIGITS = ROOT / "examples/digits"


@dataclass
class Recording:
    folder: Path
    facts: dict

    @property
    def model(self):
        return self.folder / self.facts["model"]

    def arrays(self, name):
        return dict(np.load(self.folder / f"{name}.npz"))

    def arguments(self):
        weights, reader = (
            self.folder / self.facts[key] if key in self.facts else None for key in ("weights", "reader")
        )
        arguments = {"model": self.model, "weights": weights, "inputs": self.facts.get("input_shapes"), "device": "cpu"}
        return arguments | {"reader": reader, "trainer": self.facts.get("trainer")}

    def structure_arguments(self):
        """For every layer, without weights."""
        layers = [layer.name for layer in read_experiment(self.model).model.layer]
        return self.arguments() | {"weights": None, "no_weights": True, "outputs": layers}


def recordings_in(*folders):
    paths = sorted(path for folder in folders for path in folder.glob("*/case.json"))
    return {path.parent.name: Recording(path.parent, json.loads(path.read_text())) for path in paths}


RECORDINGS = recordings_in(DIGITS.parent, ROOT / "tests/data/lbann")
