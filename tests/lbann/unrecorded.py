"""Layers and forms that no recording covers, each with its meaning worked out in NumPy, loop by loop."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests.lbann.models import convert_layer, normal, weights


@dataclass
class Case:
    body: str
    inputs: list
    expected: Callable | None
    declared: str = ""
    options: dict = field(default_factory=dict)


def convert_unrecorded(folder, case):
    return convert_layer(folder, case.body, *case.inputs, declared=case.declared, **case.options)


def windows(x, size, pad, stride, dilation=1, fill=0.0):
    """[batch, channel, row, column, window row, window column] of a 2-D image."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    reach = dilation * (size - 1) + 1
    rows, columns = (range(0, length - reach + 1, stride) for length in padded.shape[2:])
    cut = [[padded[:, :, r : r + reach : dilation, c : c + reach : dilation] for c in columns] for r in rows]
    return np.moveaxis(np.array(cut), (0, 1), (2, 3))


def pooling(mode, size, pad, stride):
    sizes = f"pool_dims_i: {size} pool_pads_i: {pad} pool_strides_i: {stride}"
    return f'pooling {{ pool_mode: "{mode}" num_dims: 2 {sizes} }}'


def lrn(width, alpha=0.3):
    return f"local_response_normalization {{ window_width: {width} lrn_alpha: {alpha} lrn_beta: 0.6 lrn_k: 2 }}"


def cudnn_lrn(x, width, alpha=0.3):
    y = np.empty(x.shape)
    for channel in range(x.shape[1]):
        first = channel - (width - 1) // 2
        y[:, channel] = x[:, channel] / (2 + alpha / width * (x[:, max(first, 0) : first + width] ** 2).sum(1)) ** 0.6
    return y


KERNEL = normal(6, 2, 3, 3)


def grouped_convolution(x):
    cut = windows(x, 3, 2, 2, dilation=2)
    return np.stack([np.einsum("bchwij,cij->bhw", cut[:, o // 3 * 2 : o // 3 * 2 + 2], KERNEL[o]) for o in range(6)], 1)


CELLS = [
    [normal(12, width, seed=1), normal(12, 4, seed=2 + width), normal(12, seed=width), normal(12, seed=9)]
    for width in (3, 4)
]
GRU_WEIGHTS = {f"w{index}": matrix for index, matrix in enumerate(itertools.chain(*CELLS))}


def gru(x, start):
    def sigmoid(value):
        return 1 / (1 + np.exp(-value))

    for cell, (input_matrix, hidden_matrix, input_bias, hidden_bias) in enumerate(CELLS):
        state, states = start[:, cell].astype(np.float64), []
        for step in range(x.shape[1]):
            reset_x, update_x, new_x = np.split(x[:, step] @ input_matrix.T + input_bias, 3, axis=1)
            reset_h, update_h, new_h = np.split(state @ hidden_matrix.T + hidden_bias, 3, axis=1)
            update = sigmoid(update_x + update_h)
            state = (1 - update) * np.tanh(new_x + sigmoid(reset_x + reset_h) * new_h) + update * state
            states.append(state)
        x = np.stack(states, 1)
    return x


def standardized(x, axes, ddof):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, ddof=ddof, keepdims=True) + 1e-5)


def central_cutout(x, lengths):
    y = x.copy()
    for sample, (length,) in enumerate(lengths):
        top, left = (max(int(size // 2 - length / 2), 0) for size in x.shape[2:])
        y[sample, :, top : min(int(top + length), x.shape[2] - 1), left : min(int(left + length), x.shape[3] - 1)] = 0
    return y


IMAGE, TABLE = normal(3, 4, 7, 6), normal(3, 5)
GPU, CPU, OLD = {"device": "gpu"}, {"device": "cpu"}, {"lbann_version": "0.102"}

UNRECORDED = {
    "grouped and dilated convolution": Case(
        'weights: "k" convolution { num_dims: 2 out_channels: 6 kernel_size: 3 padding: 2 stride: 2 dilation: 2 '
        "groups { value: 2 } has_bias {} }",
        [IMAGE],
        grouped_convolution,
        weights("k", KERNEL.ravel()),
    ),
    "grouped and dilated convolution, old fields": Case(
        'weights: "k" convolution { num_dims: 2 num_output_channels: 6 conv_dims_i: 3 conv_pads_i: 2 conv_strides_i: 2 '
        "conv_dilations_i: 2 num_groups: 2 }",
        [IMAGE],
        grouped_convolution,
        weights("k", KERNEL.ravel()),
    ),
    "average_no_pad": Case(
        pooling("average_no_pad", 3, 1, 2), [IMAGE], lambda x: np.nanmean(windows(x, 3, 1, 2, fill=np.nan), (4, 5))
    ),
    "max pooling on a GPU": Case(
        pooling("max", 3, 1, 2), [IMAGE - 2], lambda x: windows(x, 3, 1, 2, fill=-np.inf).max((4, 5)), options=GPU
    ),
    "max pooling pinned to the CPU": Case(
        f'device_allocation: "cpu" {pooling("max", 3, 1, 2)}', [IMAGE - 2], lambda x: windows(x, 3, 1, 2).max((4, 5))
    ),
    "max pooling within wide padding": Case(
        pooling("max", 2, 2, 1), [IMAGE - 2], lambda x: windows(x, 2, 2, 1).max((4, 5)), options=CPU
    ),
    "average pooling within wide padding": Case(
        pooling("average", 2, 2, 1), [IMAGE], lambda x: windows(x, 2, 2, 1).mean((4, 5)), options=CPU
    ),
    "lrn on a GPU": Case(lrn(3), [IMAGE], lambda x: cudnn_lrn(x, 3), options=GPU),
    "even lrn on a GPU": Case(lrn(4), [IMAGE], lambda x: cudnn_lrn(x, 4), options=GPU),
    "lrn of a vector": Case(lrn(3), [normal(2, 7)], lambda x: cudnn_lrn(x, 3), options=GPU),
    "lrn without alpha": Case(lrn(3, 0), [IMAGE], lambda x: x / 2**0.6, options=CPU),
    "channel softmax": Case(
        'softmax { softmax_mode: "channel" }', [IMAGE], lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)
    ),
    "upsample": Case(
        'upsample { upsample_mode: "nearest" has_vectors: true scale_factors: [3, 7] }',
        [IMAGE],
        lambda x: x.repeat(3, 2).repeat(7, 3),
    ),
    "upsample in 3-D": Case(
        'upsample { upsample_mode: "nearest" num_dims: 3 scale_factors_i: 2 }',
        [normal(2, 2, 3, 2, 4)],
        lambda x: x.repeat(2, 2).repeat(2, 3).repeat(2, 4),
    ),
    "permute": Case("permute { axes: [2, 0, 1] }", [IMAGE], lambda x: np.einsum("bchw->bwch", x)),
    **{
        f"multidim_reduction {mode}": Case(
            f'multidim_reduction {{ mode: "{mode}" axes: [2, 0] }}', [IMAGE], lambda x, f=function: f(x, (1, 3))
        )
        for mode, function in {"sum": np.sum, "product": np.prod, "max": np.max, "min": np.min}.items()
    },
    "gru": Case(
        f"weights: {list(GRU_WEIGHTS)} gru {{ hidden_size: 4 num_layers {{ value: 2 }} }}",
        [normal(3, 5, 3), normal(3, 2, 4)],
        gru,
        "".join(weights(name, matrix) for name, matrix in GRU_WEIGHTS.items()),
    ),
    "dist_embedding": Case(
        'weights: "t" dist_embedding { num_embeddings: 5 embedding_dim: 3 }',
        [np.array([[0, 4.9, 5, -0.5, 2]])],
        lambda x: np.array([[TABLE[:, 0], TABLE[:, 4], np.zeros(3), np.zeros(3), TABLE[:, 2]]]),
        weights("t", TABLE),
    ),
    "embedded table with a padding index": Case(
        'weights: "t" embedding { num_embeddings: 5 embedding_dim: 3 padding_idx { value: 1 } }',
        [np.array([[1, 2]])],
        lambda x: np.array([[np.zeros(3), TABLE[:, 2]]]),
        weights("t", TABLE),
    ),
    "layer_norm by n - 1": Case("layer_norm {}", [IMAGE], lambda x: standardized(x, (1, 2, 3), 1), options=OLD),
    "instance_norm by n - 1": Case("instance_norm {}", [IMAGE], lambda x: standardized(x, (2, 3), 1), options=OLD),
    "layer_norm from a dimension": Case("layer_norm { start_dim: -2 }", [IMAGE], lambda x: standardized(x, (2, 3), 0)),
    "instance_norm of single entries": Case(
        "instance_norm {}", [TABLE], np.zeros_like, options={"lbann_version": "0.105"}
    ),
    "categorical_random": Case("categorical_random {}", [TABLE], lambda x: np.eye(5)[x.argmax(1)]),
    "discrete_random": Case(
        "discrete_random { values: [5, 6, 7, 8, 9] dims: [2, 2] }",
        [TABLE],
        lambda x: np.ones((3, 2, 2)) * (5 + x.argmax(1))[:, None, None],
    ),
    "cutout at the centre": Case(
        "cutout {}", [IMAGE, np.array([[2], [3.5], [9]])], central_cutout, options={"mean_noise": True}
    ),
    "frozen identity_zero": Case("freeze: true identity_zero {}", [IMAGE], np.zeros_like),
    "stop_gradient": Case("stop_gradient {}", [IMAGE], lambda x: x),
    "cross_grid_sum": Case("cross_grid_sum {}", [TABLE, TABLE * 2], lambda a, b: a + b),
    "cross_grid_sum_slice": Case("cross_grid_sum_slice {}", [IMAGE, IMAGE * 2], lambda a, b: (a + b)[..., :3]),
    "dft_abs of odd lengths": Case(
        "dft_abs {}", [normal(2, 2, 3, 5, 7)], lambda x: np.abs(np.fft.fftn(x, axes=(2, 3, 4)))
    ),
    "tessellate with a cut": Case("tessellate { dims: 12 }", [TABLE], lambda x: np.tile(x, 3)[:, :12]),
    "reshape with two open sizes": Case("reshape { dims: [0, 7, -1] }", [IMAGE], lambda x: x.reshape(3, 24, 7, 1)),
    "uniform_hash": Case("uniform_hash {}", [TABLE], None),
    "external": Case('external { filename: "libmine.so" layer_name: "mine" }', [TABLE, IMAGE], None),
}
