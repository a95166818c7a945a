"""attention_backward and reference_backward on NumPy's arrays."""

import numpy as np
import pytest

import foveal


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


Q, K, V, D_OUT = normal(2, 5, 4, 8), normal(2, 9, 2, 8), normal(2, 9, 2, 3), normal(2, 5, 4, 3)


def test_gradients_have_their_arrays_shapes_and_the_references_values():
    options = {"bias": normal(4, 1, 9), "sinks": normal(4), "causal": True}
    asked = {"bias_gradient": True, "sinks_gradient": True}
    out, lse = foveal.attention(Q, K, V, return_lse=True, **options)
    d_lse = normal(2, 5, 4)
    ours = foveal.attention_backward(Q, K, V, out, lse, D_OUT, d_lse, **asked, **options)
    exact = foveal.reference_backward(Q, K, V, D_OUT, d_lse, **asked, **options)
    for x, got, want in zip((Q, K, V, options["bias"], options["sinks"]), ours, exact, strict=True):
        assert (got.shape, got.dtype, want.dtype) == (x.shape, np.float32, np.float64)
        np.testing.assert_allclose(got, want, atol=5e-6)
    assert foveal.attention_backward(Q, K, V, out, lse, D_OUT, **options)[3:] == (None, None)


@pytest.mark.parametrize("shift", [0, 100])
def test_merged_results_give_each_part_of_the_keys_its_share(shift):
    bias = np.full((1, 1), shift, np.float32)
    out, lse = foveal.attention(Q, K, V, bias=bias, return_lse=True)
    first, second = (
        foveal.attention_backward(Q, K[:, keys], V[:, keys], out, lse, D_OUT, bias=bias)
        for keys in (slice(4), slice(4, None))
    )
    exact = foveal.reference_backward(Q, K, V, D_OUT, bias=bias)
    atol = 5e-5 if shift else 5e-6  # f32 rounds a score of 100 by 4e-6.
    np.testing.assert_allclose(first.q + second.q, exact.q, atol=atol)
    np.testing.assert_allclose(np.concatenate([first.v, second.v], 1), exact.v, atol=atol)


def test_alibi_far_from_the_keys_loses_no_precision():
    options = {"alibi": np.abs(normal(4)), "q_start": 1 << 24}
    out, lse = foveal.attention(Q, K, V, return_lse=True, **options)
    ours = foveal.attention_backward(Q, K, V, out, lse, D_OUT, **options)
    exact = foveal.reference_backward(Q, K, V, D_OUT, **options)
    for got, want in zip(ours[:3], exact[:3], strict=True):
        np.testing.assert_allclose(got, want, atol=5e-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"d_out": D_OUT[:, :4]}, ValueError, "out's gradient has shape"),
        ({"lse": None}, TypeError, "lse has type"),
        ({"bias_gradient": True}, ValueError, "bias_gradient is set without"),
        ({"indices": np.zeros((2, 5, 1), np.int32)}, foveal.UnsupportedError, "with indices"),
        ({"k": foveal.quantize(K, "fp8")}, foveal.UnsupportedError, "with fp8 caches"),
        ({"route": "cpu.prefill"}, foveal.UnsupportedError, "another operation"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    out, lse = foveal.attention(Q, K, V, return_lse=True)
    given = {"q": Q, "k": K, "v": V, "out": out, "lse": lse, "d_out": D_OUT}
    with pytest.raises(error, match=message):
        foveal.attention_backward(**given | changes)
