"""`Quantized` as an array: its shape, its indexing and its device."""

import numpy as np
import pytest

import foveal

X = np.random.default_rng(0).normal(size=(3, 5, 2, 128)).astype(np.float32)
KINDS = [
    *(("fp8", {"per": per}) for per in ("tensor", "head", "token", 32)),
    ("fp8", {"scales": np.float32([1, 2, 3]).reshape(3, 1, 1, 1)}),
    *((format, {}) for format in ("q8_0", "q4_0", "nvfp4", "fp8_bf16")),
]
INDICES = [
    1,
    np.int64(-1),
    np.s_[:, 1:4],
    np.s_[::-1, ::2],
    np.s_[:, :, 1:],
    np.s_[..., 1, :],
    np.s_[2, 3],
    np.s_[2, 3, 1],
    np.s_[None, 0],
    np.s_[:, 2, None],
    np.s_[[2, 0, 0]],
    np.s_[:, np.array([4, 1])],
    np.s_[:, :0],
    np.s_[...],
]


@pytest.mark.parametrize(("format", "options"), KINDS)
def test_indexing_commutes_with_dequantizing(format, options):
    cache = foveal.quantize(X, format, **options)
    assert cache.shape == X.shape
    channels = [] if format == "fp8_bf16" else [np.s_[..., :96], np.s_[1, ..., 32:]]
    for index in INDICES + channels:
        expected = foveal.dequantize(cache)[index]
        assert cache[index].shape == expected.shape, index
        np.testing.assert_array_equal(foveal.dequantize(cache[index]), expected, str(index))


def test_a_slice_is_a_view_that_can_be_appended_to():
    cache = foveal.quantize(np.zeros_like(X), "fp8", per="token")
    foveal.append(cache[1:], None, X[0, :1], None, slots=np.int32([2]))
    np.testing.assert_allclose(foveal.dequantize(cache)[1, 2], X[0, 0], rtol=0.07, atol=1e-4)


def test_a_copy_of_some_heads_takes_later_tokens_of_any_size():
    cache = foveal.quantize(np.zeros_like(X), "fp8")[:, :, [1, 0]]
    new = 1e4 * X[0, :1, :2]
    foveal.append(cache, None, new, None, slots=np.int32([0]))
    np.testing.assert_allclose(foveal.dequantize(cache)[0, :1], new, rtol=0.07, atol=1)


@pytest.mark.parametrize(
    ("format", "options", "index", "cause"),
    [
        ("q8_0", {}, np.s_[..., :40], "whole blocks of 32"),
        ("fp8", {"per": 64}, np.s_[..., 32:], "whole blocks of 64"),
        ("fp8", {}, np.s_[..., ::2], "whole blocks"),
        ("fp8_bf16", {}, np.s_[..., :64], "whole rows"),
        ("fp8", {}, np.s_[..., 3], "axis of channels"),
        ("fp8", {}, np.s_[..., None], "axis of channels"),
        ("fp8", {}, np.s_[0, 0, 0, :, :], "too many"),
        ("fp8", {}, np.s_[[0], [1]], "at most one"),
        ("fp8", {}, np.ones((3, 5), bool), "several axes"),
        ("nvfp4", {"swizzle": True}, 0, "swizzled"),
    ],
)
def test_an_index_that_the_format_cannot_follow_is_refused(format, options, index, cause):
    with pytest.raises((IndexError, ValueError), match=cause):
        foveal.quantize(X, format, **options)[index]


def test_to_keeps_the_numbers_and_knows_fitted_scales():
    torch = pytest.importorskip("torch")
    from torch_support import HAS_GPU

    cache = foveal.quantize(torch.tensor(X), "fp8")
    assert cache.to("cpu") is cache
    with pytest.raises(TypeError, match="expected a device"):
        cache.to(torch.bfloat16)
    # PyTorch copies between the devices "cpu" and "cpu:1".
    moved = cache.to("cuda" if HAS_GPU else "cpu:1")
    assert moved.data.data_ptr() != cache.data.data_ptr()
    assert torch.equal(foveal.dequantize(moved).cpu(), foveal.dequantize(cache))
    new, slots = torch.tensor(1e4 * X[0, :1]).to(moved.data.device), torch.zeros(1).int()
    foveal.append(moved, None, new, None, slots=slots.to(new.device))
    assert torch.allclose(foveal.dequantize(moved)[0, :1], new, rtol=0.07, atol=1)
