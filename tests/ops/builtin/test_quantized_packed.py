"""GatherPacked, against ONNX Runtime."""

import numpy as np
import pytest

from onnxferry.ops.builtin.quantized.packed_gather import GATHER_PACKED
from onnxferry.ops.definition import FormError
from tests.ops.builtin.draws import Draw
from tests.ops.support import check, run_body

# Some bytes are signalling NaNs.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
# The bytes of 256 elements, by format.
SIZES = {0: 1024, 1: 512, 2: 144, 6: 176, 8: 272, 13: 176, 14: 210, 20: 144, 23: 136, 30: 512, 42: 72}


@pytest.mark.parametrize("packed_type", SIZES)
@pytest.mark.parametrize("seed", range(2))
def test_any_bytes_decode_exactly(seed, packed_type):
    draw = Draw([seed, packed_type])
    data = draw.ints(0, 255, 6, 2 * SIZES[packed_type], dtype=np.uint8)
    indices = draw.ints(-2, 7, *(draw.one_of([], [2, 0], [3]) if seed else [2, 5]), dtype=draw.one_of("i4", "i8"))
    attributes = {"packed_type": packed_type, "K": 512, "output_dtype": 10 if seed else 1}
    check(GATHER_PACKED, [data, indices], attributes, constants=["data"] * seed, **draw.form(), rtol=0, atol=0)


@pytest.mark.parametrize("packed_type", [1, 30])
def test_every_float_of_16_bits(packed_type):
    inputs = [np.arange(2**16, dtype="<u2").view(np.uint8)[None], np.array([0])]
    check(GATHER_PACKED, inputs, {"packed_type": packed_type, "K": 2**16, "output_dtype": 1}, rtol=0, atol=0)


@pytest.mark.parametrize("attributes", [{"packed_type": 16}, {"K": 33}, {"K": 64}, {"output_dtype": 11}])
def test_refusals_name_the_attribute(attributes):
    (example,) = GATHER_PACKED.examples
    with pytest.raises(FormError, match=f"attribute {next(iter(attributes))}"):
        run_body(GATHER_PACKED, example.inputs, example.attributes | attributes)
