"""`cpu.decode` looks the scales of q8_0 and q4_0 up in a table, and dequantizes in registers."""

import numpy as np
import pytest
from support import assert_close, normal, operands

import foveal

pytestmark = pytest.mark.parametrize("format", ["q8_0", "q4_0"])


def test_every_scale_reads_as_dequantize_reads_it(format):
    """The one key has all the weight, so the result is its value."""
    v = foveal.quantize(normal(2048, 1, 1, 1024), format)
    scales = np.arange(1 << 16, dtype=np.uint16).view(np.uint8).reshape(-1, 2)
    v.data.reshape(1 << 16, -1)[:, :2] = scales
    zeros = np.zeros((2048, 1, 1, 32), np.float32)
    out, expected = foveal.attention(zeros, zeros, v, route="cpu.decode"), foveal.dequantize(v)
    finite = np.isfinite(expected)
    assert np.array_equal(out[finite], expected[finite])
    assert not np.isfinite(out[~finite]).any()


@pytest.mark.parametrize("group", [1, 3, 4, 7])
def test_hidden_nan_leaves_the_bits(format, group):
    q, k, v = operands(sq=1, sk=300, h=2 * group, d=96)
    mask, results = np.arange(300) % 7 > 0, []
    for padding in np.nan, 1:
        k[:, ~mask] = v[:, ~mask] = padding
        caches = foveal.quantize(k, format), foveal.quantize(v, format)
        results.append(foveal.attention(q, *caches, mask=mask, route="cpu.decode"))
    assert np.array_equal(*results)
    assert_close(results[0], foveal.reference(q, *caches, mask=mask))
