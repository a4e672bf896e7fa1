"""The steps between a sample as its owner has it and the input layer: told in words, or put into the graph."""

import enum
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.lbann.model.schema import Place


class Emit(Protocol):
    """Adds one node of opset 17 and returns its output.

    An input is a value, a float or a NumPy array. Floats and float arrays take the float type of the data.
    """

    def __call__(self, op_type: str, /, *inputs: Any, **attributes: Any) -> ir.Value: ...


Build = Callable[[Emit, ir.Value], ir.Value]


class StepKind(enum.Enum):
    ARITHMETIC = "arithmetic"
    # Work on images of any size or on 8-bit pixels, which a graph cannot repeat exactly.
    MANUAL = "manual"
    AUGMENTATION = "augmentation"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class PreprocessingStep:
    name: str
    kind: StepKind
    # An instruction, or for an unknown step the reason; without a capital or a full stop.
    text: str
    parameters: Mapping[str, object] = field(default_factory=dict)
    # Only arithmetic has one.
    build: Build | None = None


@dataclass(frozen=True)
class Preprocessing:
    place: Place
    reader: str
    role: str
    # What the first step starts from.
    sample: str
    steps: tuple[PreprocessingStep, ...]
    # One sample once the manual steps are done, which is the graph's input when the others are folded.
    raw_dims: tuple[int, ...]
    dims: tuple[int, ...]

    def to_json(self, folded: bool) -> str:
        """The form in which a model stores this. `lbann_metadata.preprocessing_in_words` reads it."""
        steps = [
            {
                "name": step.name,
                "kind": step.kind.value,
                "in_graph": folded and step.build is not None,
                "description": step.text,
                "parameters": dict(step.parameters),
            }
            for step in self.steps
        ]
        return json.dumps(
            {
                "version": 1,
                "reader": self.reader,
                "role": self.role,
                "folded": folded,
                "input_shape": self._input_dims(folded),
                "sample": self.sample,
                "steps": steps,
            }
        )

    def fold(self, emit: Emit, x: ir.Value) -> ir.Value:
        """Takes a batch of `raw_dims` to a batch of `dims`. A refusal comes before anything is emitted."""
        if obstacle := self._obstacle():
            raise UnsupportedError(
                f"{self.place}: the {self.reader} reader's preprocessing cannot be put into the graph: {obstacle}. "
                "Convert without --fold-preprocessing, and prepare the input yourself."
            )
        for step in self.steps:
            if step.build:
                x = step.build(emit, x)
        return x

    def _input_dims(self, folded: bool) -> tuple[int, ...]:
        return self.raw_dims if folded else self.dims

    def _obstacle(self) -> str | None:
        arithmetic = None
        for step in self.steps:
            if step.kind is StepKind.UNKNOWN:
                return step.text
            if step.kind is StepKind.MANUAL and arithmetic:
                return f"its {step.name} has no exact form in ONNX, and comes after its {arithmetic.name}"
            if step.kind is StepKind.ARITHMETIC:
                arithmetic = arithmetic or step
        return None
