"""A cache made with the defaults keeps later tokens at its format's accuracy, or refuses them."""

import copy
import pickle

import numpy as np
import pytest
from support import int32, normal

import foveal
from foveal import Quantized

# Relative L2 errors on normal numbers, with room for the spread between rows.
ERRORS = {"fp8": 0.04, "nvfp4": 0.14, "q8_0": 0.02, "q4_0": 0.13, "fp8_bf16": 0.04, "f16": 1e-3}
NEW = normal(2, 6, 2, 128)
ZEROS = np.zeros_like(NEW)


def append(cache, new, length=0):
    foveal.append(cache, None, new, None, kv_lengths=int32([length] * len(new)))


def worst_error(cache, expected):
    values = foveal.dequantize(cache) if isinstance(cache, Quantized) else cache
    expected = expected.astype(np.float64)
    return (np.linalg.norm(values - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


@pytest.mark.parametrize("format", ERRORS)
def test_tokens_of_any_size_are_kept_or_refused(format):
    kept, refusals = [], []
    for size in 10.0 ** np.arange(-12, 9):
        cache = ZEROS.astype(np.float16) if format == "f16" else foveal.quantize(ZEROS, format)
        new = NEW * np.float32(size)
        try:
            append(cache, new)
        except ValueError as error:
            refusals.append(str(error))
            assert not np.any(cache if format == "f16" else foveal.dequantize(cache))
            continue
        assert worst_error(cache, new) < ERRORS[format], size
        kept.append(size)
    assert all("k has a token whose largest magnitude is" in text for text in refusals)
    assert {0.1, 1, 100} <= set(kept)
    assert format != "fp8" or len(kept) == 21


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "fp8_bf16"])
def test_quantize_refuses_a_tiny_tensor_and_takes_tiny_padding(format):
    x = NEW * np.float32(1e-8)
    with pytest.raises(ValueError, match=r"x has a largest magnitude of .* use bf16"):
        foveal.quantize(x, format)
    x[:, 4:] = NEW[:, 4:]
    kept = foveal.dequantize(foveal.quantize(x, format))
    assert np.linalg.norm(kept - x) < ERRORS[format] * np.linalg.norm(x)


@pytest.mark.parametrize("per", [None, "head", "tensor"])
@pytest.mark.parametrize(
    "duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_fp8_fitted_to_a_first_token_takes_the_rest(per, duplicate):
    tokens = NEW * np.float32([1, 0.5, 1e4, 1e-3, 30, 1])[:, None, None]
    first = ZEROS.copy()
    first[:, 0] = tokens[:, 0]
    cache = duplicate(foveal.quantize(first, "fp8", per=per))
    stored = foveal.dequantize(cache)[:, 0]
    for length in range(1, 6):
        append(cache, tokens[:, length : length + 1], length)
    assert worst_error(cache, tokens) < ERRORS["fp8"]
    np.testing.assert_array_equal(foveal.dequantize(cache)[:, 0], stored)


def test_one_faint_head_is_kept():
    cache, new = foveal.quantize(ZEROS, "fp8"), NEW * np.float32([[1], [1e-3]])
    append(cache, new)
    assert worst_error(cache, new) < ERRORS["fp8"]


def test_a_rotation_that_takes_a_key_out_of_range_is_noticed():
    cache, new = foveal.quantize(ZEROS, "fp8"), np.full_like(NEW, 400)
    half = np.full((6, 64), 0.5**0.5, np.float32)
    foveal.append(cache, None, new, None, kv_lengths=int32([0, 0]), rotary=(half, half))
    np.testing.assert_allclose(foveal.dequantize(cache)[..., 64:], 400 * 2**0.5, 1e-3)


def test_fitted_scales_stay_shared_while_the_tokens_fit():
    cache = foveal.quantize(NEW, "fp8")
    scales, view = cache.scales, Quantized(cache.data[:1], "fp8", cache.scales)
    append(cache, NEW / 2)
    append(view, NEW[:1] / 4)
    assert cache.scales is scales
    assert worst_error(view, NEW[:1] / 4) < ERRORS["fp8"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda c: Quantized(c.data, "fp8", c.scales),
        lambda c: Quantized(c.data[:, :, 1:], "fp8", c.scales[1:]),
        lambda c: Quantized(np.concatenate([c.data, c.data], 1), "fp8", c.scales),
        copy.copy,
    ],
)
def test_another_wrapping_of_fitted_scales_never_saturates(wrap):
    cache = foveal.quantize(NEW, "fp8")
    view = wrap(cache)
    with pytest.raises(ValueError, match='per="token"'):
        append(view, 100 * NEW[:, :, : view.data.shape[2]])
    assert worst_error(cache, NEW) < ERRORS["fp8"]


def test_a_wrapping_with_replaced_scales_is_refused():
    cache = foveal.quantize(ZEROS, "fp8")
    view = Quantized(cache.data[:, :3], "fp8", cache.scales)
    append(cache, 1e4 * NEW)
    with pytest.raises(ValueError, match="wrap it again"):
        foveal.attention(NEW, view, view)
    view = Quantized(cache.data[:, :3], "fp8", cache.scales[:, :3])
    assert worst_error(view, 1e4 * NEW[:, :3]) < ERRORS["fp8"]


@pytest.mark.parametrize(("format", "name"), [("fp8", "scales"), ("nvfp4", "global_scale")])
def test_only_scales_that_the_caller_gave_saturate(format, name):
    sample = foveal.quantize(np.ones_like(NEW), format)
    cache = foveal.quantize(ZEROS, format, **{name: getattr(sample, name)})
    append(cache, np.full_like(NEW, 100))
    np.testing.assert_allclose(foveal.dequantize(cache), 1, 1e-6)
    unscaled = Quantized(cache.data.copy(), format, None if format == "fp8" else cache.scales)
    with pytest.raises(ValueError, match=f"{name}="):
        append(unscaled, 1e4 * NEW)


@pytest.mark.parametrize("size", [1e-4, 1, 1e5])
@pytest.mark.parametrize("swizzle", [False, True])
def test_an_nvfp4_output_gets_a_global_scale_that_suits_it(size, swizzle):
    v = NEW * np.float32(size)
    out = foveal.attention(NEW, NEW, v, out_format="nvfp4", out_swizzle=swizzle)
    assert out.scales.ndim == (1 if swizzle else 4)
    assert worst_error(out, foveal.reference(NEW, NEW, v)) < ERRORS["nvfp4"]
    with pytest.raises(ValueError, match="out is nvfp4 without a global scale"):
        foveal.attention(NEW, NEW, v, out=Quantized(out.data.copy(), "nvfp4", out.scales))


def test_a_batch_invariant_nvfp4_output_is_never_fitted():
    with pytest.raises(ValueError, match="out_global_scale is missing"):
        foveal.attention(NEW, NEW, NEW / 1000, out_format="nvfp4", batch_invariant=True)


def test_an_nvfp4_output_over_many_keys_is_not_zeros():
    k, v = normal(1, 524288, 1, 16), normal(1, 524288, 1, 16, seed=1)
    out = foveal.attention(k[:, :1] / 2, k, v, out_format="nvfp4")
    assert worst_error(out, foveal.attention(k[:, :1] / 2, k, v)) < ERRORS["nvfp4"]


@pytest.mark.parametrize(
    "part", [np.s_[:, :3], np.s_[1:], np.s_[:1, 2:], np.s_[:1, ::2], np.s_[:, :, :1]]
)
def test_a_slice_under_swizzled_scales_is_refused(part):
    c = foveal.quantize(NEW[..., :32], "nvfp4", swizzle=True)
    with pytest.raises(ValueError, match="is a slice"):
        foveal.dequantize(Quantized(c.data[part], "nvfp4", c.scales, c.global_scale))


def test_swizzled_scales_serve_their_first_rows_and_no_slice_of_a_copy():
    c = foveal.quantize(NEW, "nvfp4", swizzle=True)
    first = Quantized(c.data[0, :3], "nvfp4", c.scales, c.global_scale)
    np.testing.assert_array_equal(foveal.dequantize(first), foveal.dequantize(c)[0, :3])
    with pytest.raises(ValueError, match="is a slice"):
        foveal.dequantize(Quantized(c.data.copy()[:, :3], "nvfp4", c.scales, c.global_scale))


@pytest.mark.parametrize("rows", [np.s_[:, :3], np.s_[1:]])
def test_a_copy_under_swizzled_scales_has_to_be_whole(rows):
    c = foveal.quantize(NEW, "nvfp4", swizzle=True)
    whole = Quantized(c.data.copy(), "nvfp4", c.scales, c.global_scale)
    np.testing.assert_array_equal(foveal.dequantize(whole), foveal.dequantize(c))
    with pytest.raises(ValueError, match="is a slice"):
        foveal.dequantize(Quantized(c.data[rows].copy(), "nvfp4", c.scales, c.global_scale))


@pytest.mark.parametrize("shape", [(4,), (2,), (1, 4), (2, 4), (8, 4), (2, 8), (1, 1, 4)])
def test_fp8_scales_that_can_be_read_two_ways_are_refused(shape):
    data = np.zeros((2, 8, 4, 64), np.uint8)
    with pytest.raises(ValueError, match=r"expected \[heads, 1\] for each head, or all 4 axes"):
        foveal.dequantize(Quantized(data, "fp8", np.ones(shape, np.float32)))


def test_wrappings_that_cannot_be_meant_are_refused():
    fp8, fp4 = foveal.quantize(NEW, "fp8"), foveal.quantize(NEW, "nvfp4")
    for wrapping, error, message in [
        (Quantized(fp8.data[:, :3], "fp8"), ValueError, "x has no scales"),
        (Quantized(fp4.data, "nvfp4", fp4.scales), ValueError, "x has no global_scale"),
        (Quantized(ZEROS.astype(np.int8), "fp8"), TypeError, "data of dtype int8"),
        (Quantized(ZEROS.astype("float8_e4m3fn"), "nvfp4"), TypeError, "dtype float8_e4m3fn"),
    ]:
        with pytest.raises(error, match=message):
            foveal.dequantize(wrapping)


def test_a_pytorch_cache_gets_scales_for_each_token():
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        cache = foveal.quantize(torch.tensor(ZEROS), "fp8")
        append(cache, 1e4 * NEW)
    assert isinstance(cache.scales, torch.Tensor)
    assert worst_error(foveal.dequantize(cache).numpy(), 1e4 * NEW) < ERRORS["fp8"]


@pytest.mark.skipif(all(d.device != "cuda:0" for d in foveal.devices()), reason="needs CUDA")
def test_on_a_gpu_fitted_scales_are_replaced_or_refused_at_once():
    torch = pytest.importorskip("torch")
    zeros, new, lengths = (torch.tensor(x).cuda() for x in (ZEROS, 1e4 * NEW, int32([0, 0])))
    cache = foveal.quantize(zeros, "fp8")
    foveal.append(cache, None, new, None, kv_lengths=lengths)
    assert worst_error(foveal.dequantize(cache).cpu().numpy(), 1e4 * NEW) < ERRORS["fp8"]
    with pytest.raises(ValueError, match="global_scale="):
        foveal.append(foveal.quantize(zeros, "nvfp4"), None, new, None, kv_lengths=lengths)

    captured = foveal.quantize(zeros, "fp8")
    foveal.dequantize(captured)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        foveal.dequantize(captured)
    with pytest.raises(ValueError, match='per="token"'):
        foveal.append(captured, None, new, None, kv_lengths=lengths)


@pytest.mark.parametrize("bad", [0, np.inf, np.nan])
@pytest.mark.parametrize(("format", "name"), [("fp8", "scales"), ("nvfp4", "global_scale")])
def test_a_scale_that_would_lose_every_value_is_refused(format, name, bad):
    """Calibrating on zeros gives such scales."""
    x, scale = np.ones((1, 4, 2, 32), np.float32), np.ones((), np.float32)
    cache = foveal.quantize(x, format, **{name: scale})
    scale[...] = bad
    with pytest.raises(ValueError, match="would lose every value"):
        foveal.quantize(x, format, **{name: scale})
    with pytest.raises(ValueError, match=r"k_cache has a.* scale of"):
        foveal.append(cache, None, x, None, kv_lengths=np.int32([0]))
    if format == "nvfp4":
        with pytest.raises(ValueError, match="would lose every value"):
            foveal.attention(x, x, x, out_format=format, out_global_scale=scale)
