"""Each keyword reaches the core with its meaning."""

import inspect

import numpy as np
import pytest
from support import assert_close, int32, normal, operands, plain_attention

import foveal

Q, K, V = operands(b=2, sq=5, sk=9, h=4, dv=24)
QUERY = np.arange(5)[:, None]
KEY = np.arange(9)
POSITION = QUERY + 4
MASK = (normal(2, 1, 5, 9) > 0) | (KEY == 0)
BIAS = normal(4, 5, 9)
PER_HEAD = np.abs(normal(4))


def per_sequence(*values):
    return np.array(values)[:, None, None, None]


CASES = {
    "defaults": ({}, {}),
    "scale": ({"scale": -0.5}, {"scale": -0.5}),
    "integer scale": ({"scale": 0}, {"scale": 0}),
    "causal": ({"causal": True}, {"visible": KEY <= POSITION}),
    "q_start": ({"causal": True, "q_start": 0}, {"visible": KEY <= QUERY}),
    "huge q_start": ({"causal": True, "q_start": 10**30}, {}),
    "q_start array": (
        {"causal": True, "q_start": int32([1, 3])},
        {"visible": QUERY + per_sequence(1, 3) >= KEY},
    ),
    "window": ({"window": 2}, {"visible": abs(POSITION - KEY) < 2}),
    "window pair": ({"window": (3, 1)}, {"visible": abs(POSITION - 1 - KEY) <= 2}),
    "NumPy scalars": (
        {"causal": np.True_, "q_start": np.int64(0), "scale": np.float32(0.5)},
        {"visible": KEY <= QUERY, "scale": 0.5},
    ),
    "key_ranges": (
        {"key_ranges": np.broadcast_to(int32([2, 7]), (2, 5, 2))},
        {"visible": (KEY >= 2) & (KEY < 7)},
    ),
    "mask": ({"mask": MASK}, {"visible": MASK}),
    "tree_mask": (
        {"tree_mask": np.eye(5, dtype=bool)},
        {"visible": (KEY < 4) | (KEY == POSITION)},
    ),
    "bias": ({"bias": BIAS}, {"adjust": lambda s: s + BIAS}),
    "alibi": (
        {"alibi": PER_HEAD},
        {"adjust": lambda s: s - PER_HEAD[:, None, None] * abs(POSITION - KEY)},
    ),
    "softcap": ({"softcap": 0.5}, {"adjust": lambda s: 0.5 * np.tanh(s / 0.5)}),
    "sinks": ({"sinks": PER_HEAD}, {"sinks": PER_HEAD}),
    "kv_lengths": ({"kv_lengths": int32([3, 8])}, {"visible": per_sequence(3, 8) > KEY}),
    "indices": (
        {"indices": np.broadcast_to(int32([6, -1, 1, 6]), (2, 5, 4))},
        {"visible": (KEY == 1) + 2 * (KEY == 6)},
    ),
    "backend": ({"backend": "cpu"}, {}),
}


@pytest.mark.parametrize("function", [foveal.attention, foveal.reference])
@pytest.mark.parametrize("case", CASES)
def test_option(function, case):
    options, meaning = CASES[case]
    out, lse = function(Q, K, V, return_lse=True, **options)
    expected_out, expected_lse = plain_attention(Q, K, V, **meaning)
    assert_close(out, expected_out)
    np.testing.assert_allclose(lse, expected_lse, atol=1e-5)


def test_packed():
    out = foveal.attention(
        *(x.reshape(-1, *x.shape[2:]) for x in (Q, K, V)),
        q_offsets=int32([0, 5, 10]),
        kv_offsets=int32([0, 9, 18]),
        max_q=7,
    )
    assert_close(out.reshape(2, 5, 4, 24), plain_attention(Q, K, V)[0])


def test_paged():
    k, v = (x.reshape(6, 3, *x.shape[2:])[::-1] for x in (K, V))
    table = int32([[5, 4, 3], [2, 1, 0]])
    out = foveal.attention(Q, k, v, page_table=table, kv_lengths=int32([9, 9]))
    assert_close(out, plain_attention(Q, K, V)[0])


def test_out_is_filled_and_returned():
    out = np.full((2, 4, 5, 24), np.nan, np.float32).transpose(0, 2, 1, 3)
    assert foveal.attention(Q, K, V, out=out) is out
    assert_close(out, plain_attention(Q, K, V)[0])


def test_reference_is_float64():
    out, lse = foveal.reference(Q, K, V, return_lse=True)
    assert out.dtype == lse.dtype == np.float64
    np.testing.assert_allclose(out, plain_attention(Q, K, V)[0], atol=1e-14)


def test_merge_joins_disjoint_keys():
    cuts = (slice(0, 4), slice(4, 4), slice(4, 9))
    parts = [foveal.attention(Q, K[:, cut], V[:, cut], return_lse=True) for cut in cuts]
    out, lse = foveal.merge(*zip(*parts, strict=True))
    expected_out, expected_lse = plain_attention(Q, K, V)
    assert_close(out, expected_out)
    np.testing.assert_allclose(lse, expected_lse, atol=1e-5)


def test_companions_take_every_option():
    options = list(inspect.signature(foveal.attention).parameters.values())[3:]
    defaults = {option.name: option.default for option in options}
    assert defaults["causal"] is False
    assert foveal.explain(Q, K, V, **defaults) == foveal.explain(Q, K, V)
    assert foveal.workspace_bytes(Q, K, V, **defaults) == foveal.workspace_bytes(Q, K, V)


@pytest.mark.parametrize("function", [foveal.attention, foveal.reference])
@pytest.mark.parametrize("given", ["qkv", "q", "k", "v"])
@pytest.mark.parametrize("case", ["defaults", "causal", "softcap", "sinks"])
def test_qkv_bias_counts_as_added(function, given, case):
    options, meaning = CASES[case]
    operands = dict(zip("qkv", (Q, K, V), strict=True))
    parts = {name: normal(*operands[name].shape[2:], seed=ord(name)) for name in given}
    out, lse = function(Q, K, V, qkv_bias=tuple(map(parts.get, "qkv")), return_lse=True, **options)
    added = (x.astype(np.float64) + parts.get(name, 0) for name, x in operands.items())
    expected_out, expected_lse = plain_attention(*added, **meaning)
    assert_close(out, expected_out)
    np.testing.assert_allclose(lse, expected_lse, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"qkv_bias": normal(4, 16)}, TypeError, "qkv_bias has type ndarray"),
        ({"qkv_bias": (None, None)}, ValueError, "qkv_bias has length 2"),
        ({"qkv_bias": (None, normal(4, 16), None)}, ValueError, r"qkv_bias's k .* = \[2, 16\]"),
        ({"qkv_bias": (None, None, normal(2, 24, dtype="float16"))}, TypeError, "qkv_bias's v"),
        (
            {"qkv_bias": (normal(4, 16), None, None), "extra": (K, V, int32(np.zeros((2, 5, 1))))},
            ValueError,
            "extra is given with qkv_bias",
        ),
    ],
)
def test_bad_qkv_bias(options, error, message):
    with pytest.raises(error, match=message):
        foveal.attention(Q, K, V, **options)


@pytest.mark.parametrize("queries", [1, 8, 64])
@pytest.mark.parametrize("size", [1e35, 1e37, 1e38])
def test_values_whose_sum_may_overflow_give_no_finite_wrong_number(queries, size):
    q, k, v = normal(1, queries, 2, 64), normal(1, 300, 2, 64), normal(1, 300, 2, 64)
    v = np.float32(size) * (1 + v / 10)
    out = foveal.attention(q, k, v)
    finite = np.isfinite(out)
    assert finite.all() or 300 * size > float(np.finfo(np.float32).max)
    np.testing.assert_allclose(out[finite], foveal.reference(q, k, v)[finite], rtol=1e-5)
