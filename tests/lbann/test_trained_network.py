"""Of all that a folder holds, the conversion takes the network and the weights that were trained."""

import numpy as np
import pytest

import onnxferry
from onnxferry import InputError, OnnxferryError
from tests.lbann.models import layer, run, sample_input, weights, write_model
from tests.lbann.weights.writers import binary, put, text

FC = layer("fc", "x", "fully_connected { num_neurons: 1 }")
DUMP = 'callback { dump_weights { directory: "weights" format: "binary" } }'
SAVED_COPY = "# cmd line for original experiment:\n#  $ lbann --model=a --reader=b\n"
LTFB = """trainer { training_algorithm { parameters { [type.googleapis.com/lbann_data.LTFB] {
    meta_learning_strategy { [type.googleapis.com/lbann_data.RandomPairwiseExchange] { %s } } } } } }"""


def model_text(activation="relu", *parts, around=""):
    return f"model {{ {sample_input()}{FC}{layer('y', 'fc', f'{activation} {{}}')}{' '.join(parts)} }}\n{around}"


def snapshot(folder, epoch, value, *, step=None, trainer=0, last=True, name=None):
    """The model's one weight is `value`, so its output tells which snapshot was taken."""
    step, hook = 10 * epoch if step is None else step, "epoch_end" if epoch else "training_begin"
    root = folder / f"weights/trainer{trainer}"
    own = root / (name or f"sgd.shared.{hook}.epoch.{epoch}.step.{step}") / "model0"
    put(own / "fc_linearity_weights.bin", binary(np.float32([[value]])))
    if last:
        (root / "sgd.last.shared.checkpoint").write_text(f"hook={hook} epoch={epoch} step={step}\n")
    return own


def saved_model(folder, value):
    put(folder / "trainer0/model0/model_weights_fc_linearity_weights_1x1.bin", binary(np.float32([[value]])))


def computed(path, **options):
    model = onnxferry.from_lbann(path, inputs={"x": [1]}, **options)
    return run(model, {"x_0": np.float32([[1]])})[model.graph.outputs[0].name].item()


def experiment(folder, *parts, around=""):
    (folder / "experiment.prototext").write_text(model_text("relu", *parts, around=around))


class TestWhichModelFile:
    @pytest.fixture
    def folder(self, tmp_path):
        experiment(tmp_path)
        (tmp_path / "second.prototext").write_text(model_text("identity"))
        snapshot(tmp_path, 1, -2)
        return tmp_path

    def test_the_script_names_it(self, folder):
        assert computed(folder) == 0
        (folder / "batch.sh").write_text("mpiexec lbann --prototext=/scratch/second.prototext\n")
        assert computed(folder) == -2

    def test_a_log_of_another_file_contradicts_the_script(self, folder):
        (folder / "batch.sh").write_text("lbann --prototext=second.prototext\n")
        (folder / "out.log").write_text(
            "STARTING lbann with this command line:\nlbann --prototext=experiment.prototext"
        )
        with pytest.raises(InputError, match=r"batch\.sh ran second\.prototext and out\.log ran experiment\.prototext"):
            computed(folder)

    def test_one_that_is_gone_is_not_replaced(self, folder):
        (folder / "batch.sh").write_text("lbann --prototext=third.prototext\n")
        with pytest.raises(InputError, match=r"third\.prototext, which is not here"):
            computed(folder)

    def test_the_script_of_another_file_tells_nothing(self, folder):
        (folder / "batch.sh").write_text("lbann --disable_cuda --prototext=second.prototext\n")
        model = onnxferry.from_lbann(folder / "experiment.prototext", weights=folder, inputs={"x": [1]})
        assert model.facts["device"].is_assumed


def test_a_rerun_with_another_reader_is_refused_unless_the_log_names_its_copy(tmp_path):
    for name, reader in (("model", "mnist"), ("model_2", "numpy")):
        around = f'data_reader {{ reader {{ name: "{reader}" }} }}'
        (tmp_path / f"{name}.prototext").write_text(SAVED_COPY + model_text(around=around))
    snapshot(tmp_path, 1, 2)
    with pytest.raises(InputError, match=r"the last ran model_2\.prototext"):
        computed(tmp_path)
    (tmp_path / "out.log").write_text("writing options and prototext to file: model_2.prototext\n")
    assert onnxferry.from_lbann(tmp_path, inputs={"x": [1]}).facts["reader"].value == "model_2.prototext"


class TestAFileForEachTrainer:
    def folder(self, tmp_path, around=""):
        for trainer, activation in enumerate(["relu", "identity"]):
            (tmp_path / f"experiment.prototext.trainer{trainer}").write_text(model_text(activation, around=around))
            snapshot(tmp_path, 1, -2 - trainer, trainer=trainer)
        return tmp_path

    def test_is_paired_with_that_trainers_weights(self, tmp_path):
        folder = self.folder(tmp_path)
        assert [computed(folder, trainer=name) for name in ("trainer0", "1")] == [0, -3]
        assert computed(folder / "experiment.prototext.trainer1", weights=folder) == -3
        with pytest.raises(InputError, match="--trainer"):
            computed(folder)
        assert onnxferry.from_lbann(folder, inputs={"x": [1]}, no_weights=True).facts["model_file"].is_assumed

    def test_is_refused_where_tournaments_exchange_whole_models(self, tmp_path):
        assert computed(self.folder(tmp_path, LTFB % "exchange_strategy { sendrecv_weights {} }"), trainer="1") == -3
        with pytest.raises(OnnxferryError, match=r"take over the layers of experiment\.prototext\.trainer0"):
            computed(self.folder(tmp_path, LTFB % "exchange_strategy { checkpoint_binary {} }"), trainer="1")


def test_mutated_layers_are_refused_unless_dumps_prove_the_file(tmp_path):
    experiment(tmp_path, around=LTFB % "mutation_strategy { replace_activation {} }")
    snapshot(tmp_path, 1, -2)
    with pytest.raises(OnnxferryError, match="LTFB mutates layers"):
        computed(tmp_path)
    for name, value in (("x", b"1\n"), ("y", b"0\n")):
        put(tmp_path / f"dumps/trainer0/model0/sgd.testing.epoch.0.step.0_{name}_output0.csv", value)
    assert computed(tmp_path, verify=tmp_path / "dumps") == 0


def test_ltfbs_last_snapshot_need_not_have_the_highest_epoch(tmp_path):
    experiment(tmp_path, around=LTFB % "mutation_strategy { null_mutation {} }")
    snapshot(tmp_path, 2, 1, step=3)
    snapshot(tmp_path, 1, 2, step=3)
    assert computed(tmp_path) == 2
    next(tmp_path.rglob("*.checkpoint")).unlink()
    with pytest.raises(InputError, match="counts from zero in each round"):
        computed(tmp_path)


def test_a_rerun_in_another_format_wins(tmp_path):
    experiment(tmp_path, DUMP.replace("binary", "text"))
    put(snapshot(tmp_path, 1, 1) / "fc_linearity_weights.txt", text(np.float32([[2]])))
    assert computed(tmp_path) == 2


def test_without_a_note_the_log_tells_which_epochs_are_of_an_earlier_run(tmp_path):
    experiment(tmp_path)
    snapshot(tmp_path, 3, 1, last=False)
    snapshot(tmp_path, 1, 2, last=False)
    (tmp_path / "out.log").write_text("model0 (instance 0) training epoch 0 objective function : 1")
    assert computed(tmp_path) == 2


def test_a_rerun_that_saved_nothing_does_not_get_the_earlier_weights(tmp_path):
    experiment(tmp_path)
    snapshot(tmp_path, 3, 1)
    snapshot(tmp_path, 0, 2)
    with pytest.raises(InputError, match="of an earlier run"):
        computed(tmp_path)


@pytest.mark.parametrize("directory", ["pretrained/trainer0/model0", "/scratch/run/pretrained/trainer0/model0/"])
def test_weights_that_the_run_started_from_are_not_its_result(directory, tmp_path):
    load = f'callback {{ load_model {{ dirs: "{directory}" }} }}'
    experiment(tmp_path, "num_epochs: 1", load)
    saved_model(tmp_path / "pretrained", 1)
    with pytest.raises(InputError, match="starts training from"):
        computed(tmp_path)
    snapshot(tmp_path, 1, 2)
    assert computed(tmp_path) == 2
    experiment(tmp_path, load)
    assert computed(tmp_path) == 1
    assert onnxferry.from_lbann(tmp_path, inputs={"x": [1]}).facts["started_from"].value == "trainer0/model0"


def test_weights_that_no_callback_of_the_run_wrote_yield_to_its_own(tmp_path):
    experiment(tmp_path, DUMP)
    saved_model(tmp_path / "older", 1)
    snapshot(tmp_path, 1, 2)
    assert computed(tmp_path) == 2


def test_a_renamed_snapshot_is_offered_where_the_last_is_missing(tmp_path):
    experiment(tmp_path)
    snapshot(tmp_path, 1, 1)
    snapshot(tmp_path, 2, 2, name="best")
    with pytest.raises(InputError, match="trainer0/best/model0"):
        computed(tmp_path)
    assert computed(tmp_path, snapshot="best") == 2
    snapshot(tmp_path, 3, 3)
    assert computed(tmp_path) == 3


def test_a_diverged_snapshot_must_be_asked_for(tmp_path, caplog):
    (tmp_path / "model.prototext").write_text(model_text("identity"))
    snapshot(tmp_path, 1, 1)
    snapshot(tmp_path, 2, np.nan)
    with pytest.raises(InputError, match=r"(?s)hold NaN.*epoch\.1\.step\.10"):
        computed(tmp_path)
    assert np.isnan(computed(tmp_path, snapshot=2))
    assert "hold NaN" in caplog.text


@pytest.mark.parametrize(("suffix", "writer"), [("bin", binary), ("txt", text)])
def test_nan_is_found_anywhere_in_a_matrix(suffix, writer, tmp_path, caplog):
    (tmp_path / "model.prototext").write_text(model_text())
    put(tmp_path / f"saved/fc_linearity_weights.{suffix}", writer(np.float32([[1] * 999 + [np.nan]])))
    onnxferry.from_lbann(tmp_path, inputs={"x": [1000]}, weights=tmp_path / "saved", out=tmp_path / "out.onnx")
    assert caplog.text.count("hold NaN") == 1


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("batch.sh", "", "was set to go on to epoch 5 (experiment.prototext)"),
        ("batch.sh", "lbann --num_epochs=7 --prototext=experiment.prototext", "to epoch 7 (batch.sh)"),
        ("out.log", "model0 (instance 0) training epoch 3 objective function : 1", "went on to epoch 4 (out.log)"),
        ("out.log", "model0 (instance 0) training epoch 2 objective function : 1", None),
    ],
)
def test_training_that_went_on_is_said(name, content, warning, tmp_path, caplog):
    experiment(tmp_path, "num_epochs: 5")
    (tmp_path / name).write_text(content)
    snapshot(tmp_path, 3, 2)
    assert computed(tmp_path) == 2
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(("step", "expected"), [(5, 2), (10, 2), (15, 0)])
def test_alternate_updates_leaves_the_state_of_the_last_step(step, expected, tmp_path):
    """LBANN 0.105 gives these after one, two and three epochs of five steps."""
    callback = 'callback { alternate_updates { layers_1: "y" layers_2: "fc" iters_1: 2 iters_2: 2 } }'
    (tmp_path / "model.prototext").write_text(model_text("identity_zero", "num_epochs: 1", callback))
    snapshot(tmp_path, 1, 2, step=step)
    assert computed(tmp_path) == expected
    saved_model(tmp_path / "saved", 2)
    with pytest.raises(InputError, match="alternate_updates"):
        computed(tmp_path, snapshot="save_model")


@pytest.mark.parametrize(
    ("flag", "cause"), [("--num_epochs=1", "the model trains them"), ("--load_model_weights_dir=/a", "batch.sh loads")]
)
def test_the_command_line_can_make_embedded_values_a_starting_point(flag, cause, tmp_path):
    fc = layer("y", "x", 'weights: "w" fully_connected { num_neurons: 1 }')
    path = write_model(tmp_path, sample_input(), fc, weights("w", [2]))
    assert computed(path) == 2
    (tmp_path / "batch.sh").write_text(f"lbann {flag} --prototext=model.prototext")
    with pytest.raises(InputError, match=cause):
        computed(path)


def test_sparse_sgd_trains_without_an_optimizer(tmp_path):
    def converted(sparse):
        body = f'weights: "w" dist_embedding {{ num_embeddings: 2 embedding_dim: 1 sparse_sgd: {sparse} }}'
        table = weights("w", [3, 4], "optimizer { no_optimizer {} }")
        return computed(write_model(tmp_path, "num_epochs: 1\n", sample_input(), layer("y", "x", body), table))

    assert converted("false") == 4
    with pytest.raises(InputError, match="only a starting point"):
        converted("true")
