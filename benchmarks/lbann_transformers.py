"""Times LBANN's RoBERTa and GPT in ONNX Runtime: converted, and exported from the same networks in PyTorch.

usage: python benchmarks/lbann_transformers.py ROBERTA_MODEL_FILE GPT_MODEL_FILE

The files, which may be gzipped, are what LBANN's applications nlp/RoBERTa and nlp/transformer write, at any size. Both
sides get the same random weights and must give the same results.
"""

import gzip
import math
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from measure import print_header, print_row
from torch.nn import functional

import onnxferry
from onnxferry.lbann.run import RunLocation, StatedFacts, open_run
from onnxferry.lbann.to_onnx.convert import ConversionSettings, Converter

TARGET = 1.1
ROUNDS = 60


class Run:
    """An LBANN model file, with a folder of random weights that is written here."""

    def __init__(self, file: Path, folder: Path) -> None:
        self.model, self.weights = folder / file.name.removesuffix(".gz"), folder / "weights"
        self.model.write_bytes(gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes())
        self.weights.mkdir()
        run = open_run(RunLocation(self.model), StatedFacts(), with_weights=False)
        self.network, draw = run.network, np.random.default_rng(0)
        context = Converter(run, ConversionSettings(no_weights=True)).translate(self.network.layers).context
        self.dims = {tensor.layer: context.dims(value) for tensor, value in context.values.items()}
        # By layer, in LBANN's order.
        self.matrices: dict[str, list[torch.Tensor]] = {}
        stored = {}
        for parameter in context.parameters:
            name, shape = parameter.names[0], (parameter.height, parameter.width)
            declared = self.network.weights.get(name)
            if declared is not None and not declared.has_optimizer:
                matrix = declared.initializer[1].values.reshape(shape, order="F")
            else:
                matrix = draw.normal(size=shape) / math.sqrt(shape[1])
            matrix = stored.setdefault(name, matrix.astype("<f4"))
            (self.weights / f"{name}.bin").write_bytes(np.array(matrix.shape, "<i8").tobytes() + matrix.tobytes("F"))
            self.matrices.setdefault(parameter.layer.name, []).append(torch.tensor(matrix))

    def layers(self, kind: str) -> list[str]:
        """In the file's order."""
        return [name for name, layer in self.network.layers.items() if layer.kind == kind]

    def linear(self, name: str) -> torch.nn.Linear:
        matrix, *bias = self.matrices[name]
        matrix = matrix.T if self.network.layers[name].params.transpose else matrix
        module = torch.nn.Linear(matrix.shape[1], matrix.shape[0], bias=bool(bias))
        module.load_state_dict({"weight": matrix} | ({"bias": bias[0].ravel()} if bias else {}))
        return module

    def embedding(self, name: str) -> torch.nn.Embedding:
        return torch.nn.Embedding.from_pretrained(self.matrices[name][0].T.contiguous())

    def norm(self, name: str) -> torch.nn.LayerNorm:
        scale, bias = torch.cat(self.matrices[name], dim=1).T
        module = torch.nn.LayerNorm(len(scale))
        module.load_state_dict({"weight": scale, "bias": bias})
        return module


def attention(query, key, value, heads, mask=None):
    length, width = query.shape[1:]
    query, key, value = (x.reshape(-1, int(length), heads, int(width) // heads) for x in (query, key, value))
    scores = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) / math.sqrt(int(width) // heads)
    mixed = (scores if mask is None else scores + mask).softmax(-1) @ value.transpose(1, 2)
    return mixed.transpose(1, 2).reshape(-1, int(length), int(width))


class Roberta(torch.nn.Module):
    """One sample of LBANN's model is a label and several sequences."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        tables = [f"embeddings.{name}_embeddings" for name in ("word", "token_type", "position")]
        self.words, self.types, self.positions = map(run.embedding, tables)
        self.sequences, self.length, _ = run.dims[tables[0]]
        self.heads = run.dims[run.layers("channelwise_softmax")[0]][0] // (self.sequences * self.length)
        self.norms = torch.nn.ModuleList(map(run.norm, run.layers("channelwise_scale_bias")))
        parts = [f"attention.self.{name}" for name in ("query", "key", "value")]
        parts += ["attention.output.dense", "intermediate.dense", "output.dense"]
        self.blocks = torch.nn.ModuleList(
            torch.nn.ModuleList(run.linear(f"encoder.layer.{index}.{part}") for part in parts)
            for index in range(len(self.norms) // 2)
        )
        last = [*run.layers("channelwise_fully_connected")[-2:], *run.layers("fully_connected")]
        self.pooler, self.head, self.classifier = map(run.linear, last)

    def forward(self, sample):
        tokens = sample[:, 1:].reshape(-1, self.length).long()
        is_token = (tokens != 1).long()
        x = self.norms[0](self.words(tokens) + self.types.weight[0] + self.positions(is_token.cumsum(1) * is_token + 1))
        for index, (query, key, value, output, up, down) in enumerate(self.blocks):
            x = self.norms[2 * index + 1](x + output(attention(query(x), key(x), value(x), self.heads)))
            x = self.norms[2 * index + 2](x + down(functional.gelu(up(x))))
        pooled = self.head(self.pooler(x[:, 0]).tanh())
        return self.classifier(pooled.reshape(-1, self.classifier.in_features)).log_softmax(-1)


class Gpt(torch.nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        by_parent = {
            run.network.layers[run.network.layers[name].parents[0]].kind: name for name in run.layers("embedding")
        }
        self.words, self.positions = run.embedding(by_parent["input"]), run.embedding(by_parent["weights_layer"])
        self.heads, length, _ = run.dims[run.layers("channelwise_softmax")[0]]
        self.register_buffer("mask", torch.full((length, length), -1e9).triu(1))
        self.norms = torch.nn.ModuleList(map(run.norm, run.layers("layer_norm")))
        self.linears = torch.nn.ModuleList(map(run.linear, run.layers("channelwise_fully_connected")))

    def forward(self, sample):
        x = self.words(sample.long()) * math.sqrt(self.words.embedding_dim) + self.positions.weight
        for index in range(len(self.norms) // 2):
            joined, output, up, down = self.linears[4 * index : 4 * index + 4]
            pieces = joined(self.norms[2 * index](x)).split(self.words.embedding_dim, -1)
            x = x + output(attention(*pieces, self.heads, self.mask))
            x = x + down(functional.gelu(up(self.norms[2 * index + 1](x)), approximate="tanh"))
        return self.linears[-1](self.norms[-1](x))


def write_both(file: Path, network: type[Roberta | Gpt], folder: Path) -> np.ndarray:
    """Writes converted.onnx and native.onnx, and returns a sample for them."""
    run = Run(file, folder)
    # In place, LBANN would overwrite an operand of RoBERTa's GELU, and so compute another network.
    converted = onnxferry.from_lbann(run.model, weights=run.weights, device="gpu", no_inplace=True)
    onnxferry.save(converted, folder / "converted.onnx")
    module, (size,) = network(run).eval(), run.dims[run.layers("input")[0]]
    sample = np.random.default_rng(1).integers(module.words.num_embeddings, size=(1, size)).astype(np.float32)
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 17, "dynamo": False}
        torch.onnx.export(module, (torch.tensor(sample),), folder / "native.onnx", **options)
    return sample


def median_seconds(files: list[Path], sample: np.ndarray) -> list[float]:
    """The models take turns, on one thread. Its processor time is less disturbed by other work than the clock."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(file, options) for file in files]
    seconds, results = [[] for _ in files], {}
    for _ in range(ROUNDS):
        for index, session in enumerate(sessions):
            feeds, start = {session.get_inputs()[0].name: sample}, time.thread_time()
            (results[index],) = session.run(None, feeds)
            seconds[index].append(time.thread_time() - start)
    for result in results.values():
        np.testing.assert_allclose(result, results[0], atol=1e-4 * np.abs(results[0]).max())
    return [statistics.median(times) for times in seconds]


def main(files: list[str]) -> int:
    if len(files) != 2:
        sys.exit(__doc__)
    print_header()
    met = True
    for name, network, file in zip(("RoBERTa", "GPT"), (Roberta, Gpt), files, strict=True):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            sample = write_both(Path(file), network, folder)
            ours, native = median_seconds([folder / "converted.onnx", folder / "native.onnx"], sample)
        row = f"{name} in ONNX Runtime", f"{ours * 1000:.1f} ms", f"PyTorch's export: {native * 1000:.1f} ms"
        met &= print_row(*row, f"{ours / native:.2f}x", f"at most {TARGET}x", met=ours / native <= TARGET)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
