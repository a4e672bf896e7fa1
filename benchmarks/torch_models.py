"""`to-torch`: a converted ResNet-50 beside a handwritten one, `torch.export`, and the memory that writing takes.

usage: python benchmarks/torch_models.py

It downloads all-MiniLM-L6-v2 (90 MB) from Hugging Face, and exits with 1 if a target is missed.
"""

import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from measure import ONNXFERRY, measure, print_header, print_row
from minilm import REPOSITORY
from resnet50 import write_resnet50
from torch import nn

import onnxferry

ROUNDS, BATCH = 12, 4
MATRICES, WIDTH = 16, 4096


def conv_bn(channels: int, out: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, out, size, stride, size // 2, bias=False), nn.BatchNorm2d(out))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv_bn(channels, width, 1, stride),
            nn.ReLU(inplace=True),
            conv_bn(width, width, 3),
            nn.ReLU(inplace=True),
            conv_bn(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if channels == 4 * width else conv_bn(channels, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.body(x)
        y += self.shortcut(x)
        return y.relu_()


def handwritten() -> nn.Module:
    layers, channels = [conv_bn(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, 64 << stage, 2 if stage and not block else 1))
            channels = 256 << stage
    return nn.Sequential(*layers, nn.AvgPool2d(7), nn.Flatten(), nn.Linear(channels, 1000, bias=False), nn.Softmax(1))


def converted(model: Path, folder: Path, **options: object) -> nn.Module:
    onnxferry.to_torch(model, folder, **options)
    return runpy.run_path(str(folder / "model.py"))["load"]()


def medians(models: list[nn.Module], *, trains: bool) -> list[float]:
    """The processor's seconds for one batch, on one thread. The models take turns, and the first round warms up."""
    images, seconds = torch.randn(BATCH, 3, 224, 224), [[] for _ in models]
    for _ in range(1 + ROUNDS):
        for model, times in zip(models, seconds, strict=True):
            model.train(trains).zero_grad()
            start = time.process_time()
            with torch.set_grad_enabled(trains):
                result = model(images)
            if trains:
                result[:, 0].sum().backward()
            times.append(time.process_time() - start)
    return [statistics.median(times[1:]) for times in seconds]


def exports(name: str, model: nn.Module, example: tuple, other: tuple, dynamic_axes: int) -> bool:
    shapes = [dict.fromkeys(range(dynamic_axes), torch.export.Dim.AUTO) for _ in example]
    exported = torch.export.export(model.eval(), example, dynamic_shapes=shapes).module()
    with torch.no_grad():
        error = (exported(*other) - model(*other)).abs().max().item()
    return print_row(
        f"`torch.export` of {name}, run on other sizes",
        f"off by {error:.0e}",
        "the module",
        "",
        "1e-5",
        met=error <= 1e-5,
    )


def write_large_model(path: Path, count: int) -> None:
    """A chain of products, whose matrices each have to be transposed."""
    matrix, weights = np.eye(WIDTH, dtype=np.float32), []
    with path.with_suffix(".data").open("wb") as data:
        for place in range(count):
            weight = onnx.TensorProto(name=f"w{place}", dims=matrix.shape, data_type=1, data_location=1)
            for key, value in (("location", Path(data.name).name), ("offset", data.tell()), ("length", matrix.nbytes)):
                weight.external_data.add(key=key, value=str(value))
            data.write(matrix.data)
            weights.append(weight)
    nodes = [onnx.helper.make_node("MatMul", [f"x{place}", f"w{place}"], [f"x{place + 1}"]) for place in range(count)]
    first, last = (onnx.helper.make_tensor_value_info(f"x{place}", 1, ["batch", WIDTH]) for place in (0, count))
    graph = onnx.helper.make_graph(nodes, "large", [first], [last], weights)
    path.write_bytes(onnx.helper.make_model(graph).SerializeToString())


def main() -> int:
    torch.set_num_threads(1)
    met = []
    print_header()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run, weights, plain = write_resnet50(folder)
        options = {"weights": weights, "input_shapes": {"image": (3, 224, 224)}, "device": "cpu"}
        models = {"ONNX": converted(plain, folder / "onnx"), "LBANN": converted(run, folder / "lbann", **options)}
        for trains, work in ((False, "forward"), (True, "forward and backward")):
            *ours, theirs = medians([*models.values(), handwritten()], trains=trains)
            for source, seconds in zip(models, ours, strict=True):
                row = f"{seconds:.2f} s", f"handwritten: {theirs:.2f} s", f"{seconds / theirs:.2f}x", "1.1x"
                met.append(print_row(f"ResNet-50 from {source}, {work}", *row, met=seconds <= 1.1 * theirs))
        images = [(torch.randn(count, 3, 224, 224),) for count in (2, 3)]
        met.append(exports("ResNet-50", models["ONNX"], *images, dynamic_axes=1))
        minilm = converted(Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")), folder / "minilm")
        tokens = [(ids := torch.randint(1000, shape), torch.ones_like(ids), 0 * ids) for shape in ((2, 8), (3, 20))]
        met.append(exports("all-MiniLM-L6-v2", minilm, *tokens, dynamic_axes=2))
        costs = []
        for count in (1, MATRICES):
            write_large_model(path := folder / f"large{count}.onnx", count)
            costs.append(measure([ONNXFERRY, "to-torch", path, "--no-compare", "-o", folder / path.stem], repeats=1))
        ratio = costs[1].peak_mb / costs[0].peak_mb
        work = f"Write {MATRICES} matrices of {4 * WIDTH**2 / 1e6:.0f} MB"
        met.append(print_row(work, costs[1], f"one: {costs[0]}", f"{ratio:.2f}x the memory", "1.1x", met=ratio <= 1.1))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
