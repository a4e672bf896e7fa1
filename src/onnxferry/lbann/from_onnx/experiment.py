"""An LBANN experiment, and the text of its model file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxferry.errors import printable
from onnxferry.lbann.from_onnx.net import Sample, Step, Stored, plain_name
from onnxferry.lbann.from_onnx.objective import Objective
from onnxferry.lbann.from_onnx.wiring import readers_of
from onnxferry.lbann.model import experiment_messages as messages
from onnxferry.lbann.model import releases
from onnxferry.lbann.model.files import STATED_INPUTS, STATED_OUTPUTS, STATED_PREPROCESSING, STATED_TYPES
from onnxferry.lbann.model.interpret import interpret
from onnxferry.lbann.model.layer_messages import LayerMessage
from onnxferry.lbann.model.network import Device, Dims, Network, Tensor
from onnxferry.lbann.model.operator_messages import (
    KIND_BY_TYPE_NAME,
    OPERATORS,
    Operator,
    OperatorLayer,
    OperatorParameters,
)
from onnxferry.lbann.model.schema import Ignored
from onnxferry.lbann.model.writing import block_text
from onnxferry.lbann.to_onnx.predictions import Candidates

WEIGHTS_FOLDER = "weights"
MINI_BATCH_SIZE = 8
_TYPE_NAMES = {kind: name for name, kind in KIND_BY_TYPE_NAME.items()}


@dataclass
class ExperimentPlan:
    name: str
    device: Device | None
    steps: list[Step]
    # By their names in the ONNX model.
    inputs: Mapping[str, Sample]
    outputs: Mapping[str, Sample]
    # The dims of each field that the data reader must deliver.
    fields: Mapping[str, Dims]
    # Whether the inputs lie one after another in the samples.
    packed: bool
    # The type of each input that is not a tensor of floats with axes beside the batch, by its name in the ONNX model.
    input_types: Mapping[str, str]
    # For a model that came from LBANN, by input: the record of its preprocessing, and how to make its data in words.
    preprocessing: Mapping[str, object]
    feeding: Mapping[str, Sequence[str]]
    objective: Objective | None

    @property
    def input_notes(self) -> dict[str, Sequence[str]]:
        """The model's metadata may still tell of inputs that an edit has removed."""
        return {name: lines for name, lines in self.feeding.items() if name in self.inputs}

    @property
    def terms(self) -> list[Step]:
        return [step for step in (self.objective.loss, self.objective.accuracy) if step] if self.objective else []

    @property
    def weights(self) -> list[Stored]:
        return list(dict.fromkeys(each for step in self.steps for each in step.weights))

    def weights_files(self) -> dict[Stored, str]:
        """The number keeps names apart that differ only in case, or in characters that no file name has."""
        width = len(str(len(weights := self.weights)))
        return {each: f"{WEIGHTS_FOLDER}/{at:0{width}}_{plain_name(each.name)}.npy" for at, each in enumerate(weights)}

    def network(self) -> Network:
        """The model as `from-lbann` will understand it."""
        terms = tuple(messages.LayerTerm(layer=step.name) for step in self.terms)
        model = messages.ModelMessage(
            layer=tuple(self._layers()),
            weights=tuple(self._weights()),
            objective_function=messages.ObjectiveFunction(layer_term=terms),
        )
        return interpret(messages.Experiment(model=model), releases.release_span("0.105"))

    def text(self) -> str:
        return "".join([*self._notes(), *self._frame(), *self._model()])

    def _notes(self) -> Iterator[str]:
        """For `from-lbann`, where it would not find the ONNX model's inputs and outputs by itself."""
        if self.packed:
            yield f"{STATED_INPUTS} {' '.join(x.step.name for x in self.inputs.values())}\n"
        if types := [f"{self.inputs[name].step.name}={text}" for name, text in self.input_types.items()]:
            yield f"{STATED_TYPES} {' '.join(types)}\n"
        outputs = [Tensor(y.step.name, y.output) for y in self.outputs.values()]
        if Candidates(self.network()).defaults != outputs:
            yield f"{STATED_OUTPUTS} {' '.join(map(str, outputs))}\n"
        records = {
            x.step.name: self.preprocessing[name] for name, x in self.inputs.items() if name in self.preprocessing
        }
        if records:
            yield f"{STATED_PREPROCESSING} {json.dumps(records)}\n"

    def _frame(self) -> Iterator[str]:
        fields = dict(self.fields) | ({self.objective.field: (self.objective.size,)} if self.objective else {})
        shapes = [f'synth_dimensions: "{" ".join(map(str, fields["samples"]))}"']
        shapes += [f"num_labels: {fields['labels'][0]}"] if "labels" in fields else []
        shapes += [f'synth_response_dimensions: "{fields["responses"][0]}"'] if "responses" in fields else []
        yield "\n# Random data of the right shapes. Replace these readers by those of your data.\n"
        for name, lines in self.input_notes.items():
            yield f"# The data for layer {printable(self.inputs[name].step.name)}:\n"
            yield from (f"#   {printable(line)}\n" for line in lines)
        yield "data_reader {\n"
        for role in ("train", "test"):
            entries = ['name: "synthetic"', f'role: "{role}"', f"num_samples: {2 * MINI_BATCH_SIZE}", *shapes]
            yield "".join(["  reader {\n", *(f"    {entry}\n" for entry in entries)])
            yield "    fraction_of_data_to_use: 1.0\n  }\n"
        yield f"}}\ntrainer {{\n  mini_batch_size: {MINI_BATCH_SIZE}\n}}\n"
        yield "optimizer {\n  sgd { learn_rate: 0.001 momentum: 0.9 }\n}\n"

    def _model(self) -> Iterator[str]:
        yield f'model {{\n  name: "{self.name}"\n  num_epochs: {1 if self.objective else 0}\n'
        if self.device == "cpu":
            yield "  disable_cuda: true\n"
        if self.objective is None:
            yield "  objective_function {}\n"
        else:
            yield f'  objective_function {{ layer_term {{ scale_factor: 1.0 layer: "{self.objective.loss.name}" }} }}\n'
            if (accuracy := self.objective.accuracy) is not None:
                yield f'  metric {{ layer_metric {{ name: "accuracy" layer: "{accuracy.name}" unit: "%" }} }}\n'
            yield '  callback { dump_weights { directory: "trained" format: "binary" } }\n'
            yield "  callback { print {} }\n"
        yield from (block_text("layer", layer, "  ") for layer in self._layers())
        yield from (block_text("weights", weights, "  ") for weights in self._weights())
        yield "}\n"

    def _layers(self) -> Iterator[LayerMessage]:
        readers = readers_of(self.steps)
        for step in self.steps:
            pieces = range(len(step.shapes)) if step.kind == "slice" else ()
            yield LayerMessage(
                name=step.name,
                parents=tuple(x.step.name for x in step.inputs),
                children=tuple(readers[step, piece][0].name for piece in pieces),
                weights=tuple(each.name for each in step.weights),
                hint_layer=step.hint.name if step.hint else "",
                data_layout="" if step.data_layout == "data_parallel" else step.data_layout,
                device_allocation="cpu" if step.pinned_to_cpu else "",
                datatype=step.datatype,
                freeze=step.frozen,
                **({"operator_layer": self._operator(step)} if step.kind in OPERATORS else {step.kind: step.params}),
            )

    def _operator(self, step: Step) -> OperatorLayer:
        """LBANN stops unless an operator states the same type and device as its layer has."""
        operator = Operator(
            input_datatype=step.datatype,
            output_datatype=step.datatype,
            device_allocation="CPU" if step.pinned_to_cpu or self.device == "cpu" else "",
            parameters=OperatorParameters(type_name=_TYPE_NAMES[step.kind], content=step.params),
        )
        return OperatorLayer(ops=(operator,))

    def _weights(self) -> Iterator[messages.WeightsMessage]:
        for each, file in self.weights_files().items():
            yield messages.WeightsMessage(
                name=each.name,
                optimizer=None if each.trained else messages.Optimizer(no_optimizer=Ignored()),
                initializer=messages.Initializer(numpy_initializer=messages.NumpyInitializer(file=file)),
                datatype=each.datatype,
            )
