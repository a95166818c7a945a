"""The Hadamard rotation changes no result, and makes 4-bit caches of a real layer more accurate."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import assert_close, operands, plain_attention, run_examples

import foveal


def rotated_attention(q, k, v, store=lambda x: x):
    h = foveal.hadamard(q.shape[-1])
    return foveal.attention(q @ h, store(k @ h), store(v @ h), causal=True) @ h


@pytest.mark.parametrize(("size", "block"), [(64, 64), (96, 32), (576, 64)])
def test_it_is_its_own_inverse_and_mixes_whole_blocks(size, block):
    h = foveal.hadamard(size)
    assert np.allclose(h @ h, np.eye(size), atol=1e-6)
    assert np.array_equal(h, h.T)
    assert np.allclose(np.sort(abs(h))[:, -block:], block**-0.5)
    q, k, v = operands(sq=1, d=size)
    assert_close(rotated_attention(q, k, v), plain_attention(q, k, v)[0])


@pytest.mark.parametrize("size", [0, -16, 65])
def test_a_size_that_no_4_bit_format_has_is_refused(size):
    with pytest.raises(ValueError, match=f"size is {size}, expected"):
        foveal.hadamard(size)


def test_it_lowers_the_error_of_q4_0_on_a_real_layer():
    arrays = load_file(Path(foveal.__file__).parent / "cli/capture/smollm2.safetensors")
    q, k, v = (arrays[name].astype(np.float32) for name in "qkv")
    exact = foveal.reference(q, k, v, causal=True)

    def store(x):
        return foveal.quantize(x, "q4_0")

    plain = foveal.attention(q, store(k), store(v), causal=True)
    errors = [np.linalg.norm(out - exact) for out in (plain, rotated_attention(q, k, v, store))]
    assert errors[1] < 0.9 * errors[0]


def test_the_manuals_example():
    run_examples("docs/guide/caches.md")
