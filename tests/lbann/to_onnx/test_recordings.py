import pytest

import onnxferry
from onnxferry.lbann.model.files import read_experiment
from onnxferry.lbann.model.interpret import interpret
from onnxferry.lbann.model.layer_messages import LAYER_TYPES
from onnxferry.lbann.model.operator_messages import KIND_BY_OLD_FIELD, OPERATORS
from onnxferry.lbann.model.releases import Span
from onnxferry.lbann.to_onnx.layers import CONVERTERS
from tests.arrays import assert_same_array
from tests.lbann.models import run
from tests.lbann.recordings import RECORDINGS


@pytest.mark.parametrize("name", RECORDINGS)
def test_computes_what_lbann_computed(name, tmp_path):
    recording = RECORDINGS[name]
    facts, inputs, expected = recording.facts, recording.arrays("inputs"), recording.arrays("expected")
    onnxferry.save(onnxferry.from_lbann(**recording.arguments(), outputs=list(expected)), tmp_path / "model.onnx")
    for batch in [slice(None)] if facts.get("mixes_samples") else [slice(None), slice(1)]:
        computed = run(tmp_path / "model.onnx", {key: array[batch] for key, array in inputs.items()})
        for key, array in expected.items():
            tolerances = {"rtol": facts.get("rtol", 1e-4), "atol": facts.get("atol", 1e-5)}
            assert_same_array(computed[key], array[batch], **tolerances, err_msg=key)


def test_every_layer_type_and_operator_has_a_converter():
    layers = LAYER_TYPES.keys() - KIND_BY_OLD_FIELD.keys()
    assert (len(layers - {"zero"}), len(OPERATORS)) == (82, 74)
    assert CONVERTERS.keys() == layers - {"operator_layer"} | OPERATORS.keys()


def test_the_layers_called_compared_are_those_in_recordings():
    networks = [interpret(read_experiment(recording.model), Span()) for recording in RECORDINGS.values()]
    recorded = {layer.kind for network in networks for layer in network.order}
    assert {kind for kind, declared in CONVERTERS.items() if declared.compared} == recorded
