"""SparseAttention, against ONNX Runtime with each cache bound to one buffer."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import onnxferry
from onnxferry.ops.builtin.transformer.sparse import SPARSE_ATTENTION
from tests.ops.builtin.draws import Draw
from tests.ops.support import check, one_node, run_body, run_numpy


def run_bound(inputs, attributes):
    model, feeds = one_node(SPARSE_ATTENTION, inputs, attributes)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    binding = session.io_binding()
    binding.bind_output("output")
    for name, array in feeds.items():
        value = onnxruntime.OrtValue.ortvalue_from_numpy(array.copy())
        binding.bind_ortvalue_input(name, value)
        if name.startswith("past"):
            binding.bind_ortvalue_output(name.replace("past", "present"), value)
        feeds[name] = value
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def draw_case(draw, length, lengths):
    batch, total, kv_heads, head = len(lengths), max(lengths), draw.size(1, 2), draw.one_of(16, 32)
    heads, layouts = kv_heads * draw.one_of(2, 4), draw.size(1, 2)
    # Some rows are empty, and some layouts reach above the diagonal.
    masks = np.tril(draw.random.random((layouts, 4, 4)) < draw.one_of(0.5, 0.7, 1), draw.one_of(0, 0, 3))
    masks[:, 0, 0] = True
    bounds = np.int32(np.pad(masks.sum(2).cumsum(1), [(0, 0), (1, 0)]))
    columns = np.int32(
        [np.pad(np.nonzero(mask)[1], (0, bounds.max() - mask.sum()), constant_values=-1) for mask in masks]
    )
    inputs = [draw.floats(batch, length, heads * head), *draw.floats(2, batch, length, kv_heads * head)]
    inputs = draw.one_of(inputs, [np.concatenate(inputs, 2), None, None])
    inputs += [*draw.floats(2, batch, kv_heads, draw.size(total, 64), head), bounds, columns]
    inputs += [np.array(draw.one_of(total, [total]), np.int32), np.int32(lengths)]
    attributes = {"num_heads": heads, "kv_num_heads": kv_heads, "sparse_block_size": 16, "scale": draw.maybe(0.1)}
    if draw.maybe(True):
        angles = draw.floats(64, draw.one_of(8, head // 2))
        inputs += [np.cos(angles), np.sin(angles)]
        attributes |= {"do_rotary": 1, "rotary_interleaved": draw.one_of(0, 1)}
    return inputs, attributes


def run_row_by_row(inputs, attributes):
    """In a batch, ONNX Runtime gives a row that is shorter than the longest the weights of another head."""
    rows = []
    for row, length in enumerate(inputs[8]):
        own = [None if array is None else array[row : row + 1] for array in inputs[:5]]
        own[:3] = [None if array is None else np.ascontiguousarray(array[:, :length]) for array in own[:3]]
        rows.append(run_bound([*own, *inputs[5:7], np.array(length), length[None], *inputs[9:]], attributes))
    return rows


@pytest.mark.parametrize(("length", "lengths"), [(50, [50, 50]), (1, [40, 40]), (1, [17, 64, 33]), (20, [55, 30])])
@pytest.mark.parametrize("seed", range(5))
def test_matches_onnx_runtime(seed, length, lengths):
    draw = Draw([seed, *lengths], [np.float32, np.float32, np.float16])
    inputs, attributes = draw_case(draw, length, lengths)
    if len(set(lengths)) == 1:
        expected = run_bound(inputs, attributes)
    else:
        expected = list(map(np.concatenate, zip(*run_row_by_row(inputs, attributes), strict=True)))
    check(SPARSE_ATTENTION, inputs, attributes, native=False, expected=expected, **draw.form())


@pytest.mark.parametrize("run", [run_body, run_numpy])
def test_a_padded_prompt_matches_where_results_are_specified(run):
    inputs, attributes = draw_case(Draw(1), 40, [21, 40])
    output, *caches = run(SPARSE_ATTENTION, inputs, attributes)
    np.testing.assert_allclose(output[:1, :21], run_row_by_row(inputs, attributes)[0][0], 1e-4, 1e-5)
    np.testing.assert_allclose(caches, run_bound(inputs, attributes)[1:], 1e-4, 1e-5)


def test_run_and_check_need_no_bound_buffers(tmp_path):
    inputs, attributes = draw_case(Draw(0), 1, [40])
    (model, feeds), expected = one_node(SPARSE_ATTENTION, inputs, attributes), run_bound(inputs, attributes)
    for value, array in zip(model.graph.outputs, expected, strict=True):
        value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(array.shape)
    ir.save(model, path := tmp_path / "model.onnx")
    np.testing.assert_allclose(onnxferry.run(path, feeds)["output"], expected[0], 1e-4, 1e-5)
    assert [finding.code for finding in onnxferry.check(path, "ort-cpu", inputs=feeds).findings] == ["not-run"]
