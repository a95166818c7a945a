"""DeepSeek V4's options and formats, against NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from support import BF16, assert_close, int32, normal, operands, plain_attention

import foveal

FP8, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
RNG = np.random.default_rng


def blocks(x, width):
    return x.reshape(*x.shape[:-1], -1, width)


def nvfp4(x, global_scale):
    """`(codes, scales, values)` by NVIDIA's recipe."""
    largest = np.abs(blocks(x, 16)).max(-1, keepdims=True)
    scales = np.minimum(global_scale * (largest * np.float32(1 / 6)), 448).astype(FP8)
    wide = scales.astype(np.float32)
    inverse = np.divide(global_scale, wide, out=np.zeros_like(wide), where=wide != 0)
    codes = np.clip(blocks(x, 16) * inverse, -6, 6).astype(FP4)
    values = codes.astype(np.float32) * (wide / global_scale)
    nibbles = codes.view(np.uint8).reshape(x.shape)
    packed = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return packed, scales.view(np.uint8)[..., 0], values.reshape(x.shape)


def swizzled(scales):
    """Tiles of 128 rows by 4 columns, in which rows 32 apart are adjacent."""
    matrix = scales.reshape(-1, scales.shape[-2] * scales.shape[-1])
    matrix = np.pad(matrix, [(0, -matrix.shape[0] % 128), (0, -matrix.shape[1] % 4)])
    return matrix.reshape(len(matrix) // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4).ravel()


def flashmla_pages(x):
    """`(pages, values)` for [pages, page, 1, 512], with each page padded as FlashMLA pads it."""
    count, page = x.shape[:2]
    coded, tail = blocks(x[..., :448], 64), x[..., 448:].astype(BF16)
    exponents = np.ceil(np.log2(np.maximum(np.abs(coded).max(-1, keepdims=True) / 448, 1e-4)))
    codes = (coded / 2**exponents).astype(FP8)
    rows = np.concatenate(
        [codes.view(np.uint8).reshape(count, page, 1, 448), tail.view(np.uint8)], -1
    )
    scales = np.pad((exponents[..., 0] + 127).astype(np.uint8), [(0, 0)] * 3 + [(0, 1)])
    memory = np.zeros((count, -(-page * 584 // 576) * 576), np.uint8)
    memory[:, : page * 584] = np.hstack([rows.reshape(count, -1), scales.reshape(count, -1)])
    values = (codes.astype(np.float32) * 2**exponents).reshape(count, page, 1, 448)
    pages = memory[:, : page * 584].reshape(count, page, 1, 584)
    return pages, np.concatenate([values, tail.astype(np.float32)], -1)


def test_nvfp4_has_nvidias_bytes():
    x = normal(3, 50, 3, 48) * np.exp(3 * normal(3, 50, 3, 1))
    x[0, 0] = 0
    fitted = foveal.quantize(x, "nvfp4")
    assert fitted.global_scale == np.float32(448 * 6) / np.abs(x).max()
    for given in (fitted.global_scale, np.array(1000, np.float32)):
        codes, scales, values = nvfp4(x, given)
        plain = foveal.quantize(x, "nvfp4", global_scale=given)
        tiled = foveal.quantize(x, "nvfp4", global_scale=given, swizzle=True)
        assert np.array_equal(plain.data, codes)
        assert np.array_equal(plain.scales, scales)
        assert np.array_equal(tiled.scales, swizzled(scales))
        assert np.array_equal(foveal.dequantize(plain), values)
        assert np.array_equal(foveal.dequantize(tiled), values)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nvfp4_keeps_a_nan_within_its_block(bad):
    x = np.ones((1, 32), np.float32)
    x[0, 3] = bad
    back = foveal.dequantize(foveal.quantize(x, "nvfp4"))
    assert np.isnan(back[0, :16]).all()
    assert np.allclose(back[0, 16:], 1)


def test_flashmlas_cache_is_read_and_written_in_place():
    x = normal(4, 3, 1, 512) * np.exp(2 * normal(4, 3, 1, 1))
    pages, values = flashmla_pages(x)
    cache = foveal.Quantized.from_flashmla(pages)
    assert np.array_equal(foveal.dequantize(cache), values)
    assert np.array_equal(foveal.quantize(x, "fp8_bf16").data, cache.data)

    expected = pages.copy()
    pages[:] = 0
    table = int32([[0, 1], [2, 3]])
    foveal.append(
        cache, None, x.reshape(2, 6, 1, 512), None, kv_lengths=int32([0, 0]), page_table=table
    )
    assert np.array_equal(pages, expected)


def test_a_window_and_listed_entries_share_one_softmax():
    q, sinks = normal(2, 3, 4, 512), normal(4)
    window, window_values = flashmla_pages(normal(4, 4, 1, 512))
    entries, entry_values = flashmla_pages(normal(5, 2, 1, 512))
    window, entries = map(foveal.Quantized.from_flashmla, (window, entries))
    listed = RNG(0).integers(-1, 10, (2, 3, 6), np.int32)
    options = {"page_table": int32([[0, 1], [2, 3]]), "kv_lengths": int32([8, 8]), "sinks": sinks}
    out, lse = foveal.attention(
        q,
        window,
        window,
        causal=True,
        window=4,
        extra=(entries, entries, listed),
        return_lse=True,
        **options,
    )

    keys = np.concatenate(
        [window_values.reshape(2, 8, 1, 512), entry_values.reshape(1, 10, 1, 512).repeat(2, 0)], 1
    )
    distance = np.arange(5, 8)[:, None] - np.arange(8)
    near = np.broadcast_to((distance >= 0) & (distance < 4), (2, 3, 8))
    counts = np.concatenate([near, (listed[..., None] == np.arange(10)).sum(2)], -1)
    expected, expected_lse = plain_attention(q, keys, keys, counts[:, None], sinks=sinks)
    assert_close(out, expected)
    np.testing.assert_allclose(lse, expected_lse, atol=1e-5)


def test_the_output_is_turned_back_and_then_quantized():
    q, k, v = operands(dv=256)
    angles = normal(2, 5, 3)
    rotary = np.cos(angles), np.sin(angles)
    expected, _ = plain_attention(q, k, v)
    turned = (expected[..., -6::2] + 1j * expected[..., -5::2]) * np.exp(-1j * angles[:, :, None])
    expected[..., -6::2], expected[..., -5::2] = turned.real, turned.imag
    out = foveal.attention(q, k, v, out_rotary=rotary)
    assert_close(out, expected)
    assert_close(foveal.reference(q, k, v, out_rotary=rotary, out_format="fp8"), expected)

    fp8 = foveal.attention(q, k, v, out_rotary=rotary, out_format="fp8")
    assert np.array_equal(fp8.data, foveal.quantize(out, "fp8", per=128).data)
    assert np.array_equal(fp8.scales, np.abs(blocks(out, 128)).max(-1) / np.float32(448))

    scale = np.array(100, np.float32)
    codes, scales, values = nvfp4(out, scale)
    fp4 = foveal.attention(
        q, k, v, out_rotary=rotary, out_format="nvfp4", out_global_scale=scale, out_swizzle=True
    )
    assert np.array_equal(fp4.data, codes)
    assert np.array_equal(fp4.scales, swizzled(scales))
    assert np.array_equal(foveal.dequantize(fp4), values)

    own = foveal.Quantized(np.zeros_like(codes), "nvfp4", np.zeros_like(scales), scale)
    assert foveal.attention(q, k, v, out_rotary=rotary, out=own) is own
    assert np.array_equal(own.scales, scales)


@pytest.mark.parametrize("backend", {d.device.partition(":")[0]: None for d in foveal.devices()})
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_batch_invariant_token_has_its_bits_from_the_prompt(backend, format):
    q, angles = normal(2, 70, 16, 512, dtype=BF16), normal(2, 70, 32)
    recent, entries = normal(2, 70, 1, 512, dtype=BF16), normal(2, 300, 1, 512, dtype=BF16)
    listed = RNG(0).integers(-1, 300, (2, 70, 2100), np.int32)

    def attend(queries, keys):
        return foveal.attention(
            q[queries],
            recent[keys],
            recent[keys],
            causal=True,
            window=50,
            extra=(entries[keys[0]], entries[keys[0]], listed[queries]),
            out_rotary=(np.cos(angles)[queries], np.sin(angles)[queries]),
            out_format=format,
            out_global_scale=np.array(500, np.float32) if format == "nvfp4" else None,
            batch_invariant=True,
            backend=backend,
        )

    prompt = attend(np.s_[:, :], np.s_[:, :])
    for token in (3, 69):
        one = np.s_[1:, token : token + 1]
        alone = attend(one, np.s_[1:, : token + 1])
        assert np.array_equal(alone.data, prompt.data[one])
        assert np.array_equal(alone.scales, prompt.scales[one])


Q, K, V = operands()
LISTED = np.zeros((2, 5, 1), np.int32)
ANGLES = np.zeros((2, 5, 9), np.float32)
CODES = np.zeros((2, 5, 4, 8), np.uint8)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"extra": (K, V)}, ValueError, "extra has length 2"),
        ({"extra": (K[:1], V, LISTED)}, ValueError, "extra's k has shape"),
        ({"extra": (K, V, LISTED + 9)}, ValueError, "extra lists key 9"),
        ({"extra": (K, V, LISTED), "alibi": normal(4)}, ValueError, "no positions"),
        (
            {"extra": (K, V, LISTED), "route": "cpu.decode"},
            foveal.UnsupportedError,
            "not serve extra",
        ),
        ({"out_rotary": (ANGLES, ANGLES)}, ValueError, "9 pairs"),
        ({"out_rotary": (ANGLES[0], ANGLES[0])}, ValueError, "cos has shape"),
        ({"out_format": "q8_0"}, ValueError, "'fp8' or 'nvfp4'"),
        ({"out_format": "fp8"}, ValueError, "multiple of 128"),
        ({"out_format": "nvfp4", "out": Q.copy()}, TypeError, "foveal.Quantized"),
        ({"out": foveal.Quantized(CODES, "nvfp4")}, ValueError, "out_scales is missing"),
        ({"out": foveal.Quantized(CODES, "nvfp4", CODES[..., :1])}, ValueError, "overlaps"),
        ({"out_swizzle": True}, ValueError, "nvfp4"),
        ({"out_global_scale": normal(1)}, ValueError, "nvfp4"),
        ({"step": 1}, TypeError, "foveal.Step"),
    ],
)
def test_bad_options_are_refused(options, error, cause):
    with pytest.raises(error, match=cause):
        foveal.attention(Q, K, V, **options)


def test_bad_caches_are_refused():
    with pytest.raises(ValueError, match="scales is missing"):
        foveal.dequantize(foveal.Quantized(CODES, "nvfp4"))
    with pytest.raises(ValueError, match="from 128 on"):
        foveal.quantize(normal(2, 64), "fp8_bf16")
    with pytest.raises(ValueError, match="expected nvfp4"):
        foveal.quantize(K, "fp8", global_scale=normal(1))
    with pytest.raises(ValueError, match="584"):
        foveal.Quantized.from_flashmla(CODES)


def test_a_step_changes_nothing_on_the_host():
    step = foveal.Step()
    for lengths in (int32([9, 2]), int32([3, 7])):
        step.reset()
        expected = foveal.attention(Q, K, V, kv_lengths=lengths)
        assert np.array_equal(foveal.attention(Q, K, V, kv_lengths=lengths, step=step), expected)
