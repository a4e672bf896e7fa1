"""ResNet-50 with random weights, twice: as an LBANN run, and as a plain ONNX graph built without onnxferry."""

import math
import statistics
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import onnxferry


class Twins:
    def __init__(self, folder: Path) -> None:
        self.folder, self.draw = folder, np.random.default_rng(0)
        self.layers = ['name: "image" input { data_field: "samples" }']
        self.nodes, self.initializers = [], []

    def add(self, parents, layer, op_type, weights=None, **attributes):
        name = f"{op_type.lower()}{len(self.layers)}"
        self.layers.append(f'name: "{name}" parents: {parents} {layer}')
        for suffix, values in (weights or {}).items():
            matrix = values if op_type == "Gemm" and values.ndim == 2 else values.reshape(-1, 1)
            header = np.array(matrix.shape, "<i8").tobytes()
            (self.folder / f"{name}_{suffix}.bin").write_bytes(header + matrix.astype("<f4").tobytes("F"))
            self.initializers.append(onnx.numpy_helper.from_array(values.astype(np.float32), f"{name}_{suffix}"))
        inputs = [*parents, *(f"{name}_{suffix}" for suffix in weights or ())]
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def conv_bn(self, x, channels, out, size, stride):
        layer = (
            f"num_dims: 2 out_channels: {out} kernel_size: {size} stride: {stride} padding: {size // 2} has_bias {{}}"
        )
        kernel = {"kernel": self.draw.normal(size=(out, channels, size, size)) / math.sqrt(channels * size * size)}
        x = self.add([x], f"convolution {{ {layer} }}", "Conv", kernel, strides=[stride] * 2, pads=[size // 2] * 4)
        ranges = {"scale": 1, "bias": 0, "running_mean": 0, "running_variance": 1}
        weights = {name: self.draw.uniform(middle - 0.1, middle + 0.1, out) for name, middle in ranges.items()}
        return self.add([x], "batch_normalization {}", "BatchNormalization", weights)

    def relu(self, x):
        return self.add([x], "relu {}", "Relu")

    def pool(self, x, mode, op_type, size, stride, pad):
        layer = f'pool_mode: "{mode}" num_dims: 2 pool_dims_i: {size} pool_strides_i: {stride} pool_pads_i: {pad}'
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        return self.add([x], f"pooling {{ {layer} }}", op_type, **window)


def write_resnet50(folder: Path) -> tuple[Path, Path, Path]:
    """Returns the LBANN model, the folder of its weights, and the plain graph."""
    (weights := folder / "resnet_weights").mkdir()
    net, channels = Twins(weights), 64
    x = net.pool(net.relu(net.conv_bn("image", 3, 64, 7, 2)), "max", "MaxPool", 3, 2, 1)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            width, stride = 64 << stage, 2 if stage and not block else 1
            y = net.relu(net.conv_bn(net.relu(net.conv_bn(x, channels, width, 1, stride)), width, width, 3, 1))
            y = net.conv_bn(y, width, 4 * width, 1, 1)
            shortcut = x if block else net.conv_bn(x, channels, 4 * width, 1, stride)
            x, channels = net.relu(net.add([y, shortcut], "sum {}", "Add")), 4 * width
    x = net.add([net.pool(x, "average", "AveragePool", 7, 1, 0)], "reshape { dims: -1 }", "Flatten")
    matrix = {"linearity_weights": net.draw.normal(size=(1000, channels)) / channels}
    x = net.add([x], "fully_connected { num_neurons: 1000 }", "Gemm", matrix, transB=1)
    x = net.add([x], "softmax {}", "Softmax")
    model, plain = folder / "resnet50.prototext", folder / "plain.onnx"
    model.write_text("model {\n" + "".join(f"  layer {{ {layer} }}\n" for layer in net.layers) + "}\n")
    image = onnx.helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])
    result = onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, ["batch", 1000])
    graph = onnx.helper.make_graph(net.nodes, "plain", [image], [result], net.initializers)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 13)], ir_version=7), plain)
    return model, weights, plain


def compare_latency(folder: Path, rounds: int = 150) -> dict[str, tuple[float, float]]:
    """By device, the median seconds for one image: converted, and plain. The models take turns, on one thread."""
    model, weights, plain = write_resnet50(folder)
    files = {"plain": plain}
    for device in ("cpu", "gpu"):
        files[device] = folder / f"{device}.onnx"
        converted = onnxferry.from_lbann(model, weights=weights, inputs={"image": (3, 224, 224)}, device=device)
        onnxferry.save(converted, files[device])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = {name: onnxruntime.InferenceSession(file, options) for name, file in files.items()}
    image = np.random.default_rng(1).normal(size=(1, 3, 224, 224)).astype(np.float32)
    seconds, results = {name: [] for name in sessions}, {}
    for _ in range(rounds):
        for name, session in sessions.items():
            start = time.perf_counter()
            (results[name],) = session.run(None, {session.get_inputs()[0].name: image})
            seconds[name].append(time.perf_counter() - start)
    for device in ("cpu", "gpu"):
        np.testing.assert_allclose(results[device], results["plain"], rtol=1e-4)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    return {device: (medians[device], medians["plain"]) for device in ("cpu", "gpu")}
