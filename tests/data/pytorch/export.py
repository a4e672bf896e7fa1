"""Exports the models in this folder. It needs PyTorch 2.13 and onnxscript, which the tests do not.

usage: python export.py FOLDER [all]

Each model is exported in one or two of the six ways, or with `all` in each: by the TorchScript or the dynamo exporter,
with a symbolic batch or a fixed one of 1 or 3.
"""

import sys
import warnings
from pathlib import Path

import onnx
import torch
from torch import nn
from torch.nn import functional as f


class Model(nn.Module):
    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.compute(self, *inputs)


def signal():
    return nn.Sequential(
        nn.Conv1d(2, 4, 4, padding="same"), nn.BatchNorm1d(4), nn.PReLU(4), nn.MaxPool1d(3, 2, 1),
        nn.Conv1d(4, 4, 3, dilation=2, padding=2, groups=2), nn.SiLU(), nn.AvgPool1d(2, ceil_mode=True),
        nn.ConvTranspose1d(4, 2, 3, 2, 1, 1), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(2, 3), nn.LogSoftmax(1),
    )  # fmt: skip


def volume():
    return nn.Sequential(
        nn.Conv3d(1, 4, 3, padding=1), nn.InstanceNorm3d(4, affine=True), nn.ELU(), nn.MaxPool3d(2),
        nn.ConvTranspose3d(4, 4, 2, 2, groups=2), nn.GroupNorm(2, 4), nn.Mish(),
        nn.AvgPool3d(3, 2, 1, count_include_pad=False), nn.Upsample(scale_factor=2, mode="trilinear"), nn.Softmax(1),
    )  # fmt: skip


def mobile():
    def compute(m, x):
        x = f.hardswish(m.stem(f.pad(x, (1, 1, 1, 1), mode="reflect")))
        y = f.relu6(m.norm(m.depthwise(x)))
        y = y * f.hardsigmoid(m.gate(f.adaptive_avg_pool2d(y, 1)))
        a, b = (x + y).chunk(2, 1)
        x = torch.cat([b, f.local_response_norm(a, 3)], 1)
        x = x.view(x.size(0), 2, 3, *x.shape[2:]).transpose(1, 2).reshape(x.size(0), 6, *x.shape[2:])
        return m.head(f.dropout(x.mean((2, 3)), 0.2, False))

    convolutions = {"stem": nn.Conv2d(3, 6, 3, 2), "depthwise": nn.Conv2d(6, 6, 3, 1, 1, groups=6)}
    return Model(compute, **convolutions, norm=nn.BatchNorm2d(6), gate=nn.Conv2d(6, 6, 1), head=nn.Linear(6, 4))


def unet():
    def compute(m, x):
        top = f.leaky_relu(m.down(x), 0.2)
        low = f.relu(m.bottom(f.max_pool2d(top, 2)))
        ups = [
            f.interpolate(low, size=top.shape[2:], mode="bilinear", align_corners=True),
            f.pad(f.interpolate(low, scale_factor=2), (0, 0, 0, 1)),
            f.interpolate(m.up(low), size=(9, 8), mode="bilinear"),
            f.interpolate(f.pixel_shuffle(low, 2), size=(9, 8), mode="bicubic"),
        ]
        return torch.sigmoid(m.out(torch.cat([top, *ups], 1)))

    down, bottom = nn.Conv2d(1, 2, 3, padding=1), nn.Conv2d(2, 4, 3, padding=1)
    return Model(compute, down=down, bottom=bottom, up=nn.ConvTranspose2d(4, 2, 2, 2), out=nn.Conv2d(13, 1, 1))


def encoder():
    def compute(m, x):
        mask = nn.Transformer.generate_square_subsequent_mask(5)
        x = m.second(m.first(x.transpose(0, 1), mask).permute(1, 0, 2))
        return m.head(x.mean(1)), x

    first = nn.TransformerEncoderLayer(8, 2, 12, norm_first=True)
    second = nn.TransformerEncoderLayer(8, 4, 12, activation="gelu", batch_first=True)
    return Model(compute, first=first, second=second, head=nn.Linear(8, 3))


def vision_transformer():
    def compute(m, x):
        x = m.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([m.token.expand(x.shape[0], -1, -1), x], 1) + m.places
        batch, tokens, width = x.shape
        q, k, v = m.qkv(m.norm(x)).reshape(batch, tokens, 3, 2, width // 2).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = f.scaled_dot_product_attention(q, k, v) + torch.einsum("bhqd,bhkd->bhqk", q, k) @ v
        x = x + m.scale * f.gelu(mixed.transpose(1, 2).reshape(batch, tokens, width), approximate="tanh")
        return m.head(f.normalize(x[:, 0], dim=-1))

    learned = {"token": torch.randn(1, 1, 6), "places": torch.randn(1, 5, 6), "scale": torch.randn(6)}
    layers = {"patches": nn.Conv2d(2, 6, 3, 3), "norm": nn.LayerNorm(6), "qkv": nn.Linear(6, 18)}
    return Model(compute, **learned, **layers, head=nn.Linear(6, 3))


def text():
    def compute(m, tokens, padding):
        x = m.layer(m.embedding(tokens), src_key_padding_mask=padding > 0.5)
        return m.head(x.max(1).values)

    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    return Model(compute, embedding=nn.Embedding(11, 8), layer=layer, head=nn.Linear(8, 2))


def video():
    def compute(m, x):
        batch, frames = x.shape[:2]
        features = f.max_pool2d(m.conv(x.flatten(0, 1)), 3, 2, 1).flatten(1)
        features = m.norm(m.dense(features)).view(batch, frames, -1)
        code = torch.tanh(features.sum(1))
        return f.linear(code * code, m.dense.weight.t()) / (1 + features.var(1).sum(1, keepdim=True))

    return Model(compute, conv=nn.Conv2d(1, 2, 3), dense=nn.Linear(8, 5), norm=nn.BatchNorm1d(5))


# Each model's inputs without the batch, and the ways in which it is kept.
MODELS = {
    signal: ([(2, 13)], ["script-any", "dynamo-1"]),
    volume: ([(1, 4, 6, 4)], ["script-3", "dynamo-any"]),
    mobile: ([(3, 8, 8)], ["script-any", "dynamo-3"]),
    unet: ([(1, 9, 8)], ["script-any", "dynamo-any"]),
    encoder: ([(5, 8)], ["script-any", "dynamo-3"]),
    vision_transformer: ([(2, 6, 6)], ["script-3", "dynamo-any"]),
    text: ([(5,), (5,)], ["script-1", "dynamo-any"]),
    video: ([(2, 1, 6, 6)], ["script-any"]),
}
WAYS = [f"{exporter}-{batch}" for exporter in ("script", "dynamo") for batch in ("any", 1, 3)]


def export(make, shapes, way, path):
    torch.manual_seed(0)
    model, (exporter, batch) = make().eval(), way.split("-")
    for name, values in model.state_dict().items():
        if values.is_floating_point():
            values += (torch.rand_like(values) if name.endswith("var") else torch.randn_like(values)) * 0.2
    inputs = [torch.randn(2 if batch == "any" else int(batch), *shape) for shape in shapes]
    if make is text:
        inputs[0] = inputs[0].abs().long()
    names, options = ["x", "z"][: len(inputs)], {}
    if batch == "any":
        options["dynamic_axes"] = {name: {0: "batch"} for name in names}
    if batch == "any" and exporter == "dynamo":
        size = torch.export.Dim("batch")
        by_input = tuple({0: size} for _ in names)
        options = {"dynamic_shapes": (by_input,) if isinstance(model, Model) else by_input}
    options |= {"external_data": False, "verbose": False} if exporter == "dynamo" else {}
    torch.onnx.export(model, tuple(inputs), path, input_names=names, dynamo=exporter == "dynamo", **options)
    # The dynamo exporter records stack traces, with the paths of the machine.
    saved = onnx.load(path)
    for part in [saved, saved.graph, *saved.graph.node, *saved.graph.value_info, *saved.graph.initializer]:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    onnx.save(saved, path)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for make, (shapes, kept) in MODELS.items():
        for way in WAYS if sys.argv[2:] else kept:
            export(make, shapes, way, Path(sys.argv[1], f"{make.__name__}-{way}.onnx"))
