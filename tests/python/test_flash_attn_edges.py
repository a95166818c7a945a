"""Inputs that the flash_attn package takes or refuses, beyond those of its documentation."""

import pytest
from torch_support import assert_same, compiled, ints, on_each_device, qkv, randn, torch

import foveal
from foveal.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache


def each_function(q, k, v, **options):
    """The results of the three functions for one batch of two."""
    starts = [ints([0, x.shape[1], 2 * x.shape[1]], q.device) for x in (q, k)]
    flat = (x.flatten(0, 1) for x in (q, k, v))
    longest = torch.tensor(q.shape[1]), torch.tensor(k.shape[1])
    caches = torch.zeros_like(k), torch.zeros_like(v)
    return [
        flash_attn_func(q, k, v, **options),
        flash_attn_varlen_func(*flat, *starts, *longest, **options).view_as(q),
        flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, **options),
    ]


@on_each_device
def test_options_may_be_tensors_and_ints(device):
    q, k, v = qkv(device=device)
    expected = foveal.attention(q, k, v, scale=0.5, causal=True, window=(3, 1), softcap=2.0)
    for needs_grad in False, True:  # The second goes through the operator's schema.
        outs = each_function(
            q.requires_grad_(needs_grad), k, v, softmax_scale=torch.tensor(0.5, device=device),
            causal=1, window_size=torch.tensor([3, 1]), softcap=torch.tensor(2),
        )  # fmt: skip
        for out in outs:
            assert_same(out, expected)


@on_each_device
def test_a_window_as_long_as_the_keys_is_no_window(device):
    q, k, v = qkv(sq=12, sk=3, device=device)
    for out in each_function(q, k, v, window_size=(3, 3)):
        assert_same(out, foveal.attention(q, k, v))
    for out in each_function(q, k, v, window_size=(2, 2)):
        assert_same(out, foveal.attention(q, k, v, window=(2, 2)))


@on_each_device
@pytest.mark.parametrize("longest", [0, 2])
def test_greatest_lengths_that_are_too_low_change_nothing(device, longest):
    q, k, v = qkv(1, 200, 200, device=device)
    starts = ints([0, 200], device)
    out = flash_attn_varlen_func(
        q[0], k[0], v[0], starts, starts, longest, longest, window_size=(5, 4)
    )
    assert_same(out[None], foveal.attention(q, k, v, window=(5, 4)))


@on_each_device
def test_parts_merge_when_one_has_no_keys(device):
    q, k, v = qkv(device=device)
    # Under causality the first three queries see none of the last two keys.
    parts = [
        flash_attn_func(q, k[:, keys], v[:, keys], return_attn_probs=True, **options)
        for keys, options in [
            (slice(0, 0), {}),
            (slice(0, 7), {"window_size": (-1, 2)}),
            (slice(7, 9), {"causal": True}),
        ]
    ]
    assert parts[0][1].isposinf().all()
    assert parts[2][1][..., :3].isposinf().all()
    merged = foveal.merge([out for out, *_ in parts], [lse.mT for _, lse, _ in parts])
    torch.testing.assert_close(merged, foveal.attention(q, k, v, causal=True, return_lse=True))


@on_each_device
@pytest.mark.parametrize("slopes", [(4,), (2, 4)], ids=str)
def test_autocast_is_ignored(device, slopes):
    q, k, v = qkv(sq=9, device=device, dtype=torch.bfloat16)
    v, angles, slopes = v * 1e5, randn(9, 4, device=device), randn(*slopes, device=device)

    def rotated():
        caches = torch.zeros_like(k), torch.zeros_like(v)
        return flash_attn_with_kvcache(q, *caches, k, v, angles.cos(), angles.sin(), 0)

    expected = [*each_function(q, k, v, alibi_slopes=slopes), rotated()]
    with torch.autocast(device, torch.float16):
        outs = [*each_function(q, k, v, alibi_slopes=slopes), rotated()]
        outs.append(compiled(flash_attn_func, device)(q, k, v, alibi_slopes=slopes))
    torch.testing.assert_close(outs, [*expected, expected[0]])
    assert all(out.dtype == torch.bfloat16 and out.isfinite().all() for out in outs)


@on_each_device
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"alibi_slopes": randn(3)}, r"alibi_slopes has shape \[3\]"),
        ({"alibi_slopes": randn(3, 4)}, r"alibi_slopes has shape \[3, 4\]"),
        ({"alibi_slopes": randn(2, 4).int()}, "alibi has dtype int32"),
        ({"q": randn(2, 1, 3, 16)}, "3 heads"),
        ({"q": randn(2, 1, 4, 8)}, "k has"),
        ({"q": randn(2, 1, 4, 16).half()}, "dtype"),
        ({"cache_leftpad": torch.tensor([0.0, 1.0])}, "dtype f32"),
        ({"cache_leftpad": ints([0, 1, 2])}, "shape"),
        ({"softmax_scale": float("nan")}, "scale is nan"),
        ({"window_size": (1.5, 0)}, "integer"),
    ],
)
def test_a_refused_step_writes_nothing(device, change, cause):
    q, k, v = qkv(sq=1, sk=1, device=device)
    k_cache, v_cache = torch.zeros(2, 2, 9, 2, 16, device=device)
    given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in change.items()}
    with pytest.raises((TypeError, ValueError), match=cause):
        flash_attn_with_kvcache(
            **{"q": q, **given}, k_cache=k_cache, v_cache=v_cache, k=k, v=v, cache_seqlens=4
        )
    assert not k_cache.any()
    assert not v_cache.any()


def test_a_bad_page_among_the_old_keys_is_refused_before_the_write():
    q, k, v = qkv(1, 1, 1)
    caches = torch.zeros(2, 2, 4, 2, 16)

    def step(caches, **options):
        table = ints([[-1, 1]])
        return flash_attn_with_kvcache(
            q, *caches, k, v, cache_seqlens=4, block_table=table, **options
        )

    for function in step, compiled(step, "cpu"):
        with pytest.raises(ValueError, match="page_table"):
            function(caches)
        assert not caches.any()
    assert_same(step(caches, window_size=(0, 0)), v.repeat_interleave(2, 2))


@on_each_device
def test_a_query_past_the_rotary_table_is_an_error(device):
    q, (_, k, v) = randn(2, 3, 4, 16, device=device), qkv(sk=1, device=device)
    angles = randn(9, 8, device=device)

    def step(**options):
        caches = qkv(device=device)[1:]
        flash_attn_with_kvcache(q, *caches, k, v, angles.cos(), angles.sin(), 7, **options)
        foveal.check()

    step(causal=False)  # Every query then stands at 7.
    with pytest.raises(ValueError, match="rotary"):
        step(causal=True)
