"""The quantized formats, judged by the gguf package and by ml_dtypes."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from support import assert_close, normal, operands, plain_attention

import foveal

FP8 = ml_dtypes.float8_e4m3fn
GGUF = {"q8_0": gguf.GGMLQuantizationType.Q8_0, "q4_0": gguf.GGMLQuantizationType.Q4_0}
FORMATS = ["fp8", *GGUF]
X = normal(2, 7, 3, 64)


def awkward_blocks():
    """Many magnitudes, zeros, ties in rounding and ties for the largest magnitude."""
    ramp = np.arange(32, dtype=np.float32)
    special = [0 * ramp, ramp - 15.5, 15.5 - ramp, (-1) ** ramp, [127, *(ramp[1:] + 0.5)]]
    scaled = normal(200, 32) * np.logspace(-9, 4, 200)[:, None]
    return np.concatenate([special, scaled]).astype(np.float32)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("values", [X, awkward_blocks()], ids=["normal", "awkward"])
@pytest.mark.parametrize("format", GGUF)
def test_blocks_are_gguf_s_byte_for_byte(format, values, dtype):
    x = values.astype(dtype)
    # On a block of zeros that starts with -0, gguf's scale is 0 where ggml's own is -0.
    expected = gguf.quantize(x.astype(np.float32) + 0, GGUF[format])
    result = foveal.quantize(x, format)
    assert (result.format, result.scales, result.data.dtype) == (format, None, np.uint8)
    np.testing.assert_array_equal(result.data, expected)
    decoded = foveal.dequantize(foveal.Quantized(expected, format))
    np.testing.assert_array_equal(decoded, gguf.dequantize(expected, GGUF[format]))


@pytest.mark.parametrize(
    ("per", "largest"),
    [
        ("tensor", abs(X).max()),
        ("head", abs(X).max((0, 1, 3))[:, None]),
        (None, abs(X).max((0, 1, 3))[:, None]),
        ("token", abs(X).max(3, keepdims=True)),
        (16, abs(X).reshape(2, 7, 3, 4, 16).max(4)),
    ],
)
def test_fp8_scales_map_the_largest_value_to_448(per, largest):
    result = foveal.quantize(X, "fp8", per=per)
    np.testing.assert_array_equal(result.scales, np.asarray(largest / np.float32(448)), strict=True)
    factors = np.repeat(result.scales, 16, -1) if per == 16 else result.scales
    np.testing.assert_array_equal(result.data, (X / factors).astype(FP8).view(np.uint8))
    np.testing.assert_array_equal(
        foveal.dequantize(result), result.data.view(FP8).astype(np.float32) * factors
    )


def test_given_fp8_scales_are_kept_and_saturate():
    scales = np.array(2**-8, np.float32)
    result = foveal.quantize(X, "fp8", scales=scales)
    assert result.scales is scales
    assert scales == 2**-8
    np.testing.assert_array_equal(result.data.view(FP8), (X * 256).clip(-448, 448).astype(FP8))


@pytest.mark.parametrize("dtype", ["f16", "float16", np.float16, np.dtype(ml_dtypes.bfloat16)])
def test_dequantize_to_a_narrow_dtype(dtype):
    x = foveal.quantize(X, "q8_0")
    expected = foveal.dequantize(x).astype(np.float16 if dtype == "f16" else dtype)
    np.testing.assert_array_equal(foveal.dequantize(x, dtype), expected, strict=True)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(64,), (0, 3, 64), (2, 0, 3, 64)])
def test_other_shapes(format, shape):
    x = np.ones(shape, np.float32)
    np.testing.assert_allclose(foveal.dequantize(foveal.quantize(x, format)), x, 1e-3, strict=True)


@pytest.mark.parametrize("k_format", FORMATS)
@pytest.mark.parametrize("v_format", FORMATS)
def test_attention_reads_quantized_keys_and_values(k_format, v_format):
    q, k, v = operands(d=64, dv=32)
    k, v = foveal.quantize(k, k_format), foveal.quantize(v, v_format)
    expected, _ = plain_attention(q, foveal.dequantize(k), foveal.dequantize(v))
    assert_close(foveal.attention(q, k, v), expected)


def test_a_caller_s_bytes_and_scales_are_read_in_place():
    q, k, v = operands(d=32)
    file = bytearray(2 * 9 * 2 * 34)
    blocks = foveal.Quantized(np.frombuffer(file, np.uint8).reshape(2, 9, 2, 34), "q8_0")
    scaled = foveal.Quantized(v.astype(FP8), "fp8", np.ones((2, 1), np.float32))
    k_bytes = gguf.quantize(k, GGUF["q8_0"])
    file[:] = k_bytes.tobytes()
    scaled.scales[:, 0] = [0.5, 3]
    k = gguf.dequantize(k_bytes, GGUF["q8_0"])
    v = scaled.data.astype(np.float32) * [[0.5], [3]]
    assert_close(foveal.attention(q, blocks, scaled), plain_attention(q, k, v)[0])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("module", ["torch", "jax.numpy"])
def test_results_are_of_the_framework_s_kind(module, format):
    framework = pytest.importorskip(module)
    x = framework.from_dlpack(X.copy())
    result, expected = foveal.quantize(x, format), foveal.quantize(X, format)
    decoded = foveal.dequantize(result, framework.float16)
    assert type(result.data) is type(decoded) is type(x)
    np.testing.assert_array_equal(result.data, expected.data)
    np.testing.assert_array_equal(decoded, foveal.dequantize(expected, "float16"))


@pytest.mark.parametrize(
    ("x", "format", "options", "error", "message"),
    [
        (X, "q5_0", {}, ValueError, "format is 'q5_0'"),
        (X, None, {}, TypeError, "format has type NoneType"),
        (X.astype(np.float64), "fp8", {}, TypeError, "x has dtype f64"),
        (X[0, 0, 0, 0, ...], "q8_0", {}, ValueError, "x has no axes"),
        (X[..., :40], "q4_0", {}, ValueError, "x has head size 40, expected a multiple of 32"),
        (X, "q8_0", {"per": "head"}, ValueError, "per is given for q8_0"),
        (X, "q8_0", {"scales": X}, ValueError, "scales is given for q8_0"),
        (X, "fp8", {"per": "row"}, ValueError, "per is 'row'"),
        (X, "fp8", {"per": 0}, ValueError, "per is 0"),
        (X, "fp8", {"per": 48}, ValueError, "per is 48, expected a divisor"),
        (X, "fp8", {"per": 1.5}, TypeError, "per has type float"),
        (X, "fp8", {"per": "head", "scales": X}, ValueError, "both given"),
        (X, "fp8", {"scales": normal(5, 1)}, ValueError, r"scales has shape \[5, 1\]"),
    ],
)
def test_bad_quantize(x, format, options, error, message):
    with pytest.raises(error, match=message):
        foveal.quantize(x, format, **options)


@pytest.mark.parametrize(
    ("x", "dtype", "error", "message"),
    [
        (X, "float32", TypeError, "x has dtype f32, expected fp8"),
        (foveal.Quantized(X, "q8_0"), "float32", TypeError, "data of dtype float32"),
        (foveal.Quantized(np.zeros(35, np.uint8), "q8_0"), "f32", ValueError, "rows of 35 bytes"),
        (foveal.Quantized(X.astype(FP8), "fp8"), np.int32, TypeError, "dtype is int32"),
    ],
)
def test_bad_dequantize(x, dtype, error, message):
    with pytest.raises(error, match=message):
        foveal.dequantize(x, dtype)


@pytest.mark.parametrize("per", ["tensor", "head", "token", 16])
def test_fp8_queries(per):
    sizes = np.float32([[0.1], [1], [2], [0.5]])
    q, k, v = operands(d=64)
    quantized = [foveal.quantize(x, "fp8", per=per) for x in (q * sizes, k, v)]
    expected, _ = plain_attention(*map(foveal.dequantize, quantized))
    out = foveal.attention(*quantized)
    assert out.dtype == ml_dtypes.bfloat16
    assert_close(out, expected, "fp8")
    assert_close(foveal.reference(*quantized), expected)


def test_plain_fp8_arrays_serve_as_queries():
    q, k, v = operands(dtype=FP8)
    assert_close(foveal.attention(q, k, v), plain_attention(q, k, v)[0], "fp8")
    with pytest.raises(TypeError, match="q has dtype q8_0"):
        foveal.attention(foveal.quantize(X, "q8_0"), X, X)
