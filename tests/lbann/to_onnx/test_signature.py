"""Inferred input shapes, and `--from`, `--rename` and `--list`."""

import shutil

import numpy as np
import onnx
import pytest

import onnxferry
from onnxferry import InputError, OnnxferryError
from tests.lbann.models import layer, normal, operator, run, sample_input, term, weights, write_model
from tests.lbann.recordings import RECORDINGS

FC = "fully_connected { num_neurons: 4 }"
ENCODE, DECODE = normal(2, 6), normal(6, 2)
AUTOENCODER = [
    term("loss"),
    sample_input(),
    layer("code", "x", 'weights: "encode" fully_connected { num_neurons: 2 }'),
    layer("noise", "", 'hint_layer: "code" gaussian { stdev: 1 }'),
    layer("z", "code noise", operator("Add")),
    layer("y", "z", 'weights: "decode" fully_connected { num_neurons: 6 }'),
    layer("loss", "y x", "mean_squared_error {}"),
    weights("encode", ENCODE),
    weights("decode", DECODE),
]


def signature(values):
    return {value.name: list(value.shape)[1:] for value in values}


def write_binary(folder, name, matrix):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.bin").write_bytes(np.array(matrix.shape, "<i8").tobytes() + matrix.tobytes("F"))


def sliced(points, *bodies):
    children = (layer(f"piece{index}", "s", body) for index, body in enumerate(bodies))
    return layer("s", "a", f"slice {{ slice_points: {points} }}") + "".join(children)


class TestInferredShapes:
    def inferred(self, folder, text):
        path = write_model(folder, sample_input(), layer("a", "x", "identity {}"), text)
        return signature(onnxferry.from_lbann(path, no_weights=True).graph.inputs)["x_0"]

    @pytest.mark.parametrize(
        ("text", "shape"),
        [
            (sliced([0, 5, 7], FC, FC), [7]),
            (sliced([0, 5], FC) + layer("late", "a", "slice { slice_points: [1, 9] }"), [9]),
            (layer("r", "a", "relu {}") + layer("y", "r", "reshape { dims: [2, 3, 4] }"), [24]),
            (layer("y", "a", FC) + layer("loss", "y a", "mean_squared_error {}"), [4]),
            (
                layer("e", "a", "embedding { num_embeddings: 9 embedding_dim: 2 }")
                + layer("y", "e", "reshape { dims: 10 }"),
                [5],
            ),
            (
                layer("e", "a", "embedding { num_embeddings: 9 embedding_dim: 2 }")
                + layer("y", "e", "slice { slice_points: [0, 1, 3] }"),
                [3],
            ),
        ],
    )
    def test_from_the_layers(self, text, shape, tmp_path):
        assert self.inferred(tmp_path, text) == shape

    @pytest.mark.parametrize(
        "text",
        [
            layer("y", "a", FC),
            layer("y", "a", "reshape { dims: [2, -1] }"),
            layer("y", "a", "slice { axis: 1 slice_points: [0, 2] }"),
            # The number of entries is known, but the result depends on how they form channels.
            layer("y", "a", "reshape { dims: [2, 3] }") + layer("mean", "a", "channelwise_mean {}"),
            layer("y", "a", "reshape { dims: 6 }") + sliced([0, 1, 2], FC, FC),
        ],
    )
    def test_nothing_is_guessed(self, text, tmp_path):
        with pytest.raises(InputError, match=r"is unknown.*--input x=D1"):
            self.inferred(tmp_path, text)

    @pytest.mark.parametrize("rank", ["", "0: ", "[1,0]<stdout>:"])
    def test_from_the_description_in_the_log(self, rank, tmp_path):
        lines = ["Layer topology:", "  xx (input): {} -> {b (7)}", "  x (input): {} -> {a (4x6x6x6)}"]
        lines.append("  a (identity): {x (4x6x6x6)} -> {y (4x6x6x6)}")
        (tmp_path / "out.log").write_text("".join(f"{rank}  {line}\n" for line in lines))
        assert self.inferred(tmp_path, layer("y", "a", "channelwise_mean {}")) == [4, 6, 6, 6]

    def test_a_log_with_two_shapes_shows_none(self, tmp_path):
        (tmp_path / "out.log").write_text("    x (input): {} -> {a (4x6)}\n    x (input): {} -> {a (6x4)}\n")
        with pytest.raises(InputError, match="is unknown"):
            self.inferred(tmp_path, layer("y", "a", "channelwise_mean {}"))

    def test_a_refusal_says_what_was_inferred(self, tmp_path):
        with pytest.raises(InputError, match=r"\[2\] of x_0 was inferred from the slice points of 's'.*--input x="):
            self.inferred(tmp_path, sliced([0, 2], "reshape { dims: [2, 5] }"))

    @pytest.mark.parametrize(
        "name",
        [
            "store-binary",
            "store-text",
            "store-checkpoint",
            "v098-store-save_model",
            "v098-store-distributed_checkpoint-4_ranks",
        ],
    )
    def test_each_store_tells_the_size_that_a_layer_reads(self, name, tmp_path):
        """The recorded model is cut so that its last fully connected layer reads the input."""
        arguments = RECORDINGS[name].arguments()
        whole = onnxferry.from_lbann(**arguments)
        gemm = [node for node in whole.graph if node.op_type == "Gemm" and node.attributes["transB"].value][-1]
        height, width = gemm.inputs[1].shape
        path = write_model(
            tmp_path, sample_input(), layer(gemm.name, "x", f"fully_connected {{ num_neurons: {height} }}")
        )
        model = onnxferry.from_lbann(path, weights=arguments["weights"])
        assert signature(model.graph.inputs) == {"x_0": [width]}

    @pytest.mark.parametrize(
        "sizing", ['hint_layer: "label" fully_connected {}', "fully_connected { num_neurons_is_num_labels: true }"]
    )
    def test_the_weights_tell_the_number_of_classes(self, sizing, tmp_path):
        write_binary(tmp_path / "weights", "fc_linearity_weights", matrix := normal(3, 5))
        parts = [
            'layer { name: "data" children: "image label" input { io_buffer: "partitioned" } }',
            'layer { name: "image" split {} } layer { name: "label" split {} }',
            layer("fc", "image", sizing),
            layer("loss", "fc label", "mean_squared_error {}"),
        ]
        model = onnxferry.from_lbann(write_model(tmp_path, term("loss"), *parts), weights=tmp_path / "weights")
        x = normal(2, 5)
        np.testing.assert_allclose(run(model, {"data_0": x})["fc_0"], x @ matrix.T, rtol=1e-5)

    def test_normalized_channels_must_be_the_entries_of_a_vector(self, tmp_path):
        path = write_model(tmp_path, sample_input(), layer("n", "x", "channelwise_scale_bias {}"), layer("y", "n", FC))
        write_binary(tmp_path / "weights", "y_linearity_weights", normal(4, 6))
        write_binary(tmp_path / "weights", "n_weights", normal(6, 2))
        assert signature(onnxferry.from_lbann(path, weights=tmp_path / "weights").graph.inputs) == {"x_0": [6]}
        write_binary(tmp_path / "weights", "n_weights", normal(3, 2))
        with pytest.raises(InputError, match="was inferred from the weights of 'y'"):
            onnxferry.from_lbann(path, weights=tmp_path / "weights")

    @pytest.mark.parametrize("name", ["verify-npy", "verify-npz"])
    def test_dumps_in_the_run_tell_the_whole_shape(self, name, tmp_path):
        recording = RECORDINGS[name]
        folder = shutil.copytree(recording.folder, tmp_path / "run")
        text = (folder / recording.model.name).read_text()
        (folder / recording.model.name).write_text(text.replace('"synthetic"', '"python"'))
        model = onnxferry.from_lbann(folder, device="cpu")
        assert signature(model.graph.inputs) == {"x_0": list(recording.arrays("inputs")["x_0"].shape[1:])}


class TestFrom:
    def test_noise_becomes_an_input(self, tmp_path, caplog):
        model = onnxferry.from_lbann(write_model(tmp_path, *AUTOENCODER), start="noise")
        x, noise = normal(3, 6), normal(3, 2)
        expected = (x @ ENCODE.T + noise) @ DECODE.T
        np.testing.assert_allclose(run(model, {"x_0": x, "noise_0": noise})["y_0"], expected, rtol=1e-4)
        assert "random" not in caplog.text

    def test_a_decoder_needs_neither_the_shape_nor_the_weights_of_its_encoder(self, tmp_path):
        convolution = "convolution { num_dims: 2 out_channels: 1 kernel_size: 3 stride: 1 padding: 0 }"
        parts = [sample_input(), layer("c", "x", convolution), layer("code", "c", "fully_connected { num_neurons: 2 }")]
        parts += [layer("y", "code", 'weights: "decode" fully_connected { num_neurons: 6 }'), weights("decode", DECODE)]
        model = onnxferry.from_lbann(write_model(tmp_path, *parts), start=["code"])
        assert signature(model.graph.inputs) == {"code_0": [2]}
        np.testing.assert_allclose(run(model, {"code_0": normal(3, 2)})["y_0"], normal(3, 2) @ DECODE.T, rtol=1e-5)

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({"start": "zz"}, "--from names 'zz'.*Did you mean 'z'"),
            ({"start": "y"}, "no prediction is computed from y_0"),
            ({"start": "z", "outputs": ["code"]}, "are not computed from it"),
            ({"start": "z", "inputs": {"z": [3]}}, r"has the shape \[2\], but --input gives \[3\]"),
        ],
    )
    def test_refusals(self, options, cause, tmp_path):
        with pytest.raises(InputError, match=cause):
            onnxferry.from_lbann(write_model(tmp_path, *AUTOENCODER), **options)


class TestRename:
    def test_the_command_names_a_decoder(self, tmp_path, ferry):
        flags = ["--from", "z", "--rename", "z_0=latent", "--rename", "y=image"]
        outcome = ferry("from-lbann", write_model(tmp_path, *AUTOENCODER), *flags, "-o", tmp_path / "out.onnx")
        assert outcome.status == 0
        assert "latent" in outcome.out
        assert [value.name for value in onnx.load(tmp_path / "out.onnx").graph.input] == ["latent"]
        computed = run(tmp_path / "out.onnx", {"latent": normal(3, 2)})
        np.testing.assert_allclose(computed["image"], normal(3, 2) @ DECODE.T, rtol=1e-5)

    def test_names_can_be_swapped(self, tmp_path):
        graph = onnxferry.from_lbann(write_model(tmp_path, *AUTOENCODER), rename={"x_0": "y_0", "y_0": "x_0"}).graph
        assert (graph.inputs[0].name, graph.outputs[0].name) == ("y_0", "x_0")

    @pytest.mark.parametrize(
        ("rename", "cause"),
        [
            ({"code_0": "a"}, "not an input or output"),
            ({"x_0": "a", "y_0": "a"}, "another value has"),
            ({"x_0": "code_0"}, "another value has"),
            ({"x_0": "a", "x": "b"}, "two names"),
            ({"x_0": ""}, "not empty"),
        ],
    )
    def test_refusals(self, rename, cause, tmp_path):
        with pytest.raises(OnnxferryError, match=cause):
            onnxferry.from_lbann(write_model(tmp_path, *AUTOENCODER), rename=rename)


class TestList:
    def test_the_parts_of_an_autoencoder(self, tmp_path):
        parts = onnxferry.from_lbann(write_model(tmp_path, *AUTOENCODER), list=True)
        assert [(part.name, part.role, part.shape, part.reads, part.parameter_count) for part in parts] == [
            ("x_0", "input (samples)", (6,), (), 0),
            ("noise_0", "noise", (2,), (), 0),
            ("z_0", "latent code", (2,), ("x_0", "noise_0"), 12),
            ("y_0", "prediction", (6,), ("z_0",), 12),
            ("loss_0", "loss or metric", (1,), ("y_0", "x_0"), 0),
        ]
        assert [part.name for part in parts if part.is_default] == ["y_0"]

    def test_it_needs_no_shape_and_no_weights_and_writes_nothing(self, tmp_path, ferry):
        path = write_model(tmp_path, sample_input(), layer("y", "x", FC))
        outcome = ferry("from-lbann", path, "--list")
        assert outcome.status == 0
        assert outcome.out.splitlines()[2].split()[:4] == ["*", "y_0", "fully_connected", "?"]
        assert list(tmp_path.iterdir()) == [path]
        assert (
            ferry("from-lbann", path).status
            == ferry("from-lbann", path, "--list", "-o", tmp_path / "m.onnx").status
            == 2
        )
