"""The facts of a run come from what it left, and one that changes a result is never guessed."""

import shutil

import numpy as np
import pytest

import onnxferry
from onnxferry import InputError
from tests.lbann.models import layer, operator, run, sample_input, write_model
from tests.lbann.recordings import DIGITS, RECORDINGS, ROOT
from tests.lbann.weights import writers
from tests.lbann.weights.writers import EPOCH_END, put

LAUNCHED = ROOT / "tests/data/lbann-launched"
POOL = 'pooling { num_dims: 1 pool_mode: "max" pool_dims_i: 2 pool_pads_i: 1 pool_strides_i: 2 }'
NEGATIVE = np.float32([[[-1, -2]]])
ON_CPU, ON_GPU = [[[0, 0]]], [[[-1, -2]]]
START = "STARTING lbann with this command line:\n/opt/lbann --prototext=/scratch/model.prototext {}\n"


def pooled(folder, *parts, **options):
    write_model(folder, sample_input(), layer("y", "x", POOL), *parts)
    return onnxferry.from_lbann(folder, inputs={"x": [1, 2]}, **options)


def result(model, x=NEGATIVE):
    return run(model, {"x_0": x})["y_0"].tolist()


def fact(model, name):
    return model.facts[name].value, model.facts[name].source


def dumped(name):
    return np.load(LAUNCHED / f"outputs/trainer0/model0/sgd.testing.epoch.0.step.0_{name}_output0.npy")


class TestALaunchedRun:
    """A shorter rerun with another activation, on two ranks. It needs the device, the release and in-place mode."""

    def test_converts_with_no_flag(self):
        model = onnxferry.from_lbann(LAUNCHED)
        # Rank 0, whose batch statistics are saved, had every other sample.
        np.testing.assert_allclose(run(model, {"data_0": dumped("data")})["y_0"][::2], dumped("y")[::2], atol=1e-5)
        assert [fact(model, name) for name in ("device", "release")] == [("cpu", "out.log"), ("0.105", "out.log")]

    @pytest.mark.parametrize("has_log", [True, False])
    def test_verify_says_what_other_ranks_kept_to_themselves(self, has_log, tmp_path):
        folder = shutil.copytree(LAUNCHED, tmp_path / "run", ignore=None if has_log else lambda *_: ["out.log"])
        model = onnxferry.from_lbann(folder, verify=folder / "outputs")
        (gap,) = model.verification.gaps
        assert "2 ranks" in gap
        assert "bn_0 could not be compared" in gap
        assert fact(model, "device") == ("cpu", "out.log" if has_log else "the test dumps")

    @pytest.mark.parametrize("options", [{"snapshot": 2}, {"device": "gpu"}])
    def test_verify_still_refuses_a_wrong_model(self, options):
        with pytest.raises(onnxferry.MismatchError, match="first layer that differs"):
            onnxferry.from_lbann(LAUNCHED, verify=LAUNCHED / "outputs", **options)

    def test_dumps_that_contradict_the_log_are_named(self, tmp_path):
        folder = shutil.copytree(LAUNCHED, tmp_path / "run")
        (folder / "out.log").write_text("  cuda:   enabled\n")
        with pytest.raises(InputError, match=r"test dumps .* agree only with --device cpu, but out\.log"):
            onnxferry.from_lbann(folder)

    @pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
    def test_as_an_archive_it_must_be_unpacked(self, kind, tmp_path):
        archive = shutil.make_archive(str(tmp_path / "run"), kind, LAUNCHED)
        for model, options in ((archive, {}), (LAUNCHED, {"weights": archive}), (LAUNCHED, {"verify": archive})):
            with pytest.raises(InputError, match="Unpack it with"):
                onnxferry.from_lbann(model, **options)
        for command in (onnxferry.view, onnxferry.check):
            with pytest.raises(InputError, match="Unpack it with"):
                command(archive)

    def test_suffixes_may_be_capitals(self, tmp_path):
        folder = shutil.copytree(LAUNCHED, tmp_path / "run")
        for path in [path for path in folder.rglob("*") if path.is_file() and path.name != "test.npy"]:
            path.rename(path.with_suffix(path.suffix.upper()))
        feeds = {"data_0": dumped("data")}
        model = onnxferry.from_lbann(folder, verify=folder / "outputs")
        np.testing.assert_array_equal(run(model, feeds)["y_0"], run(onnxferry.from_lbann(LAUNCHED), feeds)["y_0"])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("out.log", "  GPU     : NOT detected\n", ON_CPU),
        ("out.log", "  CUDA     : detected\n  CUDA         : disabled\n", ON_CPU),
        ("out.log", "  GPU     : detected\n  cuda:      disabled\n", ON_CPU),
        ("out.log", "0:   GPU     : detected\r\n0:   cuda:      enabled\r\n", ON_GPU),
        ("out.log", START.format("--disable_cuda"), ON_CPU),
        ("batch.sh", "srun lbann \\\n  --disable_cuda=1 \\\n  --prototext model.prototext", ON_CPU),
        ("batch.sh", 'FLAGS="--verbose --disable_cuda"\nsrun lbann $FLAGS --prototext="$PWD/model.prototext"', ON_CPU),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_device_is_read(name, text, expected, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    model = pooled(tmp_path)
    assert (result(model), model.facts["device"].source) == (expected, name)


@pytest.mark.parametrize("script", ["", "# lbann --disable_cuda", "echo --disable_cuda", "lbann --disable_cuda=0"])
def test_an_unknown_device_is_refused(script, tmp_path):
    (tmp_path / "batch.sh").write_text(script)
    with pytest.raises(InputError, match=r"layer 'y' \(pooling\).*--device cpu"):
        pooled(tmp_path)


def test_the_structure_and_a_drawing_go_on_and_record_the_assumption(tmp_path):
    assert fact(pooled(tmp_path, no_weights=True), "device") == ("gpu", "assumed")
    onnxferry.view(tmp_path, input_shapes={"x": [1, 2]}, out=tmp_path / "graph.svg")
    assert "MaxPool" in (tmp_path / "graph.svg").read_text()


def test_sources_that_contradict_each_other_are_named_until_a_flag_decides(tmp_path):
    (tmp_path / "batch.sh").write_text("lbann --disable_cuda --prototext=model.prototext")
    (tmp_path / "out.log").write_text("  cuda:   enabled")
    with pytest.raises(InputError, match=r"batch\.sh:1 has --disable_cuda, but out\.log shows a GPU"):
        pooled(tmp_path)
    assert result(pooled(tmp_path, device="gpu")) == ON_GPU
    assert onnxferry.view(tmp_path, input_shapes={"x": [1, 2]}, out=tmp_path / "graph.svg")


def test_two_jobs_in_one_log_must_agree(tmp_path):
    (tmp_path / "out.log").write_text("".join(f"{START.format('')}  cuda: {x}\n" for x in ("enabled", "disabled")))
    with pytest.raises(InputError, match=r"out\.log:1 shows a GPU run, but out\.log:4 shows a CPU"):
        pooled(tmp_path)


def test_a_layer_that_one_device_lacks_shows_the_other(tmp_path):
    argmax = layer("flat", "x", "reshape { dims: 2 }") + layer("best", "flat", "%s argmax {}")
    assert result(pooled(tmp_path, argmax % "", outputs=["y"])) == ON_CPU
    with pytest.raises(InputError, match="--device"):
        pooled(tmp_path, argmax % 'device_allocation: "cpu"', outputs=["y"])


@pytest.mark.parametrize(("device", "expected"), [(b"CPU", ON_CPU), (b"GPU", ON_GPU)])
def test_a_checkpoint_shows_its_device(device, expected, tmp_path):
    archive = writers.whole_archive({"fc_linearity_weights": np.ones((1, 2), "f4")}).replace(b"CPU", device)
    put(tmp_path / EPOCH_END / "model.bin", archive)
    assert result(pooled(tmp_path, layer("fc", "x", "fully_connected { num_neurons: 1 }"), outputs=["y"])) == expected


@pytest.mark.parametrize(
    "bodies",
    [["relu {}", POOL], ["relu {}", "dropout {}", POOL, POOL], [POOL, "relu {}"], ["softmax {}"]],
)
def test_nothing_is_asked_where_devices_agree(bodies, tmp_path):
    names = ["x", *(f"step{index}" for index in range(len(bodies) - 1)), "y"]
    write_model(tmp_path, sample_input(), *map(layer, names[1:], names, bodies))
    x = np.float32([[[-1, 2, 3, -4]], [[-1, -2, -3, -4]]])
    first, *others = (
        result(onnxferry.from_lbann(tmp_path, inputs={"x": [1, 4]}, device=device), x)
        for device in (None, "cpu", "gpu")
    )
    assert others == [first, first]


def test_the_floor_of_softmax_matters_in_half_precision(tmp_path):
    write_model(tmp_path, sample_input(), layer("y", "x", "datatype: FP16 softmax {}"))
    with pytest.raises(InputError, match=r"half precision.*--device"):
        onnxferry.from_lbann(tmp_path, inputs={"x": [2]})


def normalized(folder, log, marker=""):
    (folder / "out.log").write_text(log)
    write_model(folder, layer("x", "", "input {}"), layer("y", "x", f"{marker} layer_norm {{ epsilon {{}} }}"))
    return onnxferry.from_lbann(folder, inputs={"x": [2]})


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("Running: LLNL LBANN version: 0.102.0 (v0.102)", 0.5**0.5),
        ("Running: LLNL LBANN version: 0.103.0", 1),
        ("Training with LLNL LBANN version 0.104.0", 1),
    ],
)
def test_the_release_is_read(log, expected, tmp_path):
    np.testing.assert_allclose(result(normalized(tmp_path, log), np.float32([[1, -1]])), [[expected, -expected]], 1e-6)


def test_the_reader_dates_the_whole_run(tmp_path):
    write_model(tmp_path, layer("x", "", "input {}"), layer("y", "x", "relu {}"))
    (tmp_path / "out.log").write_text("LBANN version: 0.98.1")
    (tmp_path / "reader.prototext").write_text('data_reader { reader { name: "mnist" transforms { grayscale {} } } }')
    with pytest.raises(InputError, match=r"shows LBANN 0\.98, but .* 0\.100 to 0\.105"):
        onnxferry.from_lbann(tmp_path, inputs={"x": [2]})


def test_a_build_from_between_two_releases_may_have_either_meaning(tmp_path):
    with pytest.raises(InputError, match=r"layer 'y'.*--lbann-version"):
        normalized(tmp_path, "Running: LLNL LBANN version: 0.103.0 (v0.102-250-g0123abc)")


def test_a_log_of_a_release_that_cannot_read_the_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"out\.log shows LBANN 0\.102, but model\.prototext has the syntax of 0\.105"):
        normalized(tmp_path, "LBANN version: 0.102.0", "grid_tag { value: 0 }")


@pytest.mark.parametrize(("version", "dtype"), [("0.105", "DOUBLE"), ("0.104", "FLOAT")])
def test_the_builds_data_type_is_the_default_where_lbann_made_it_so(version, dtype, tmp_path):
    model = normalized(tmp_path, f"LBANN version: {version}.0\n  datatype size:   8\n")
    assert model.graph.outputs[0].dtype.name == dtype


def second_reader(folder, *parts):
    readers = layer("a", "x", operator("Negative")), layer("y", "x", "elu {}")
    write_model(folder, sample_input(), *readers, *parts)
    model = onnxferry.from_lbann(folder, inputs={"x": [1]}, outputs=["y"], device="cpu", lbann_version="0.105")
    return "overwritten" if result(model, np.float32([[2]]))[0][0] < 0 else "intact"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("batch.sh", "export LBANN_NO_INPLACE=tRuE\nlbann --prototext=model.prototext", "intact"),
        ("batch.sh", "LBANN_NO_INPLACE='1' lbann --prototext=model.prototext", "intact"),
        ("batch.sh", "srun --export=ALL,LBANN_NO_INPLACE=1 lbann --prototext=model.prototext", "intact"),
        ("batch.sh", "lbann --no_inplace --prototext=model.prototext # why not", "intact"),
        ("batch.sh", "export LBANN_NO_INPLACE=False\nlbann --prototext=model.prototext", "overwritten"),
        ("batch.sh", "export LBANN_NO_INPLACE=1; unset LBANN_NO_INPLACE\nlbann --prototext=a", "overwritten"),
        ("batch.sh", "lbann --prototext=model.prototext\nexport LBANN_NO_INPLACE=1", "overwritten"),
        ("batch.sh", "LBANN_NO_INPLACE=1\nlbann --prototext=model.prototext", "overwritten"),
        ("batch.sh", "declare -x LBANN_NO_INPLACE=1\nlbann --prototext=model.prototext", "intact"),
        ("batch.sh", "LBANN_NO_INPLACE=1\nmpirun -x LBANN_NO_INPLACE lbann --prototext=model.prototext", "intact"),
        ("batch.sh", "#SBATCH -J no_inplace\n# --no_inplace\nlbann --prototext=/no_inplace/a", "overwritten"),
        ("out.log", START.format("--no_inplace"), "intact"),
        ("out.log", "      Data layout: data-parallel\n", "intact"),
        ("out.log", "      Data layout: data-parallel\n      In-place\n", "overwritten"),
    ],
)
def test_in_place_mode_is_read(name, text, expected, tmp_path):
    (tmp_path / name).write_text(text)
    assert second_reader(tmp_path) == expected


@pytest.mark.parametrize(
    "script",
    [
        "#SBATCH --export=ALL,LBANN_NO_INPLACE=1\nsrun lbann --prototext=model.prototext",
        "export LBANN_NO_INPLACE=${SAFE:-1}\nlbann --prototext=model.prototext",
        "mpiexec -genv LBANN_NO_INPLACE 1 lbann --prototext=model.prototext",
        'FLAGS=(--no_inplace)\nlbann "${FLAGS[@]}" --prototext=model.prototext',
        'bash -c "lbann --prototext=model.prototext --no_inplace"',
    ],
)
def test_a_script_that_may_turn_in_place_mode_off_is_refused_where_that_matters(script, tmp_path):
    (tmp_path / "batch.sh").write_text(script)
    with pytest.raises(InputError, match=r"unless batch\.sh:1 .* --no-inplace"):
        second_reader(tmp_path)
    assert result(pooled(tmp_path, device="cpu", lbann_version="0.105")) == ON_CPU


def test_the_runs_own_dumps_overrule_the_default_of_in_place(tmp_path):
    for name in "xy":
        path = put(tmp_path / f"dumps/trainer0/model0/sgd.testing.epoch.0.step.0_{name}_output0.csv", b"3\n")
    callback = 'callback { dump_outputs { directory: "dumps" } }'
    assert second_reader(tmp_path, callback) == "intact"
    path.write_text("-0.950213\n")
    assert second_reader(tmp_path, callback) == "overwritten"


def test_the_example_needs_no_fact():
    assert onnxferry.from_lbann(DIGITS).facts["device"].is_assumed


def test_a_recording_is_refused_or_right_without_its_device():
    recording = RECORDINGS["pooling-max-padded"]
    with pytest.raises(InputError, match="--device"):
        onnxferry.from_lbann(recording.model, inputs=recording.facts["input_shapes"])


def test_unpooling_reads_what_its_pooling_layer_read_even_if_that_is_a_start(tmp_path):
    window = 'pool_mode: "max" num_dims: 2 pool_dims_i: 2 pool_strides_i: 2'
    lrn = "local_response_normalization { window_width: 3 lrn_alpha: 1 lrn_beta: 1 lrn_k: 1 }"
    parts = [
        layer("norm", "x", lrn),
        layer("pool", "norm", f"pooling {{ {window} }}"),
        layer("y", "pool", 'hint_layer: "pool" device_allocation: "cpu" unpooling { num_dims: 2 }'),
    ]
    model = write_model(tmp_path, sample_input(), *parts)
    with pytest.raises(onnxferry.InputError, match=r"'norm'.*a CPU or a GPU"):
        onnxferry.from_lbann(model, inputs={"x": [3, 4, 4]}, start="pool", outputs=["y"])
    with pytest.raises(onnxferry.InputError, match="the shape of its samples is unknown"):
        onnxferry.from_lbann(model, inputs={"pool": [3, 2, 2]}, start="pool", outputs=["y"], device="cpu")
