"""foveal.flash_attn beside that package's documented conventions, written out for one sequence."""

import itertools

import pytest
from torch_support import (
    assert_same,
    captured,
    compiled,
    ints,
    needs_gpu,
    on_each_device,
    qkv,
    randn,
    torch,
)

import foveal
from foveal import flash_attn

OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.4},
    {"window_size": (2, 1)},
    {"window_size": (-1, 2), "softcap": 1.5},
    {"window_size": (3, -1), "causal": True},
    {"alibi_slopes": (4,)},
    {"alibi_slopes": (3, 4), "causal": True},
    {"alibi_slopes": (4,), "window_size": (-1, 0)},
    {"alibi_slopes": (4,), "window_size": (12, 3), "causal": True},
    {"alibi_slopes": (4,), "window_size": (4, 0)},
    {"window_size": (12, 12)},
]
with_each_option = pytest.mark.parametrize("options", OPTIONS, ids=str)


def with_slopes(options, device):
    if "alibi_slopes" not in options:
        return options
    return {**options, "alibi_slopes": randn(*options["alibi_slopes"], device=device).abs()}


def window_of(options, max_keys):
    """As that package's C++ hands it to its kernels."""
    left, right = (
        -1 if side >= max_keys else side for side in options.get("window_size", (-1, -1))
    )
    return left, 0 if options.get("causal") else right


def one_sequence(index, q, k, v, options, max_keys):
    """`(out [sq, h, d], lse [h, sq])` in float64."""
    q, k, v = (x.double().repeat_interleave(4 // x.shape[1], 1) for x in (q, k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * options.get("softmax_scale", q.shape[-1] ** -0.5)
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    ahead = (torch.arange(len(k)) - torch.arange(len(q))[:, None] - len(k) + len(q)).to(q.device)
    left, right = window_of(options, max_keys)
    if "alibi_slopes" in options:
        terms = torch.arange(len(k), device=q.device) if (left, right) == (-1, 0) else -ahead.abs()
        scores += options["alibi_slopes"].double().expand(3, 4)[index, :, None, None] * terms
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    scores = scores.masked_fill(hidden, -torch.inf)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(-1).nan_to_num(), v)
    return out, scores.logsumexp(-1).masked_fill(hidden.all(-1), torch.inf)


def check(outs, lses, queries, keys, values, options, max_keys):
    expected = [
        one_sequence(index, *operands, options, max_keys)
        for index, operands in enumerate(zip(queries, keys, values, strict=True))
    ]
    assert_same(torch.cat(list(outs)), torch.cat([out for out, _ in expected]))
    for lse, (_, exact) in zip(lses, expected, strict=True):
        torch.testing.assert_close(lse, exact.float(), atol=1e-3, rtol=1e-3)


def offsets(lengths, device):
    return ints([0, *itertools.accumulate(lengths)], device)


def paged(cache, page):
    """The same cache in shuffled pages, and their table."""
    pages = cache.unflatten(1, (-1, page)).flatten(0, 1)
    order = torch.randperm(len(pages), generator=torch.Generator().manual_seed(0)).to(cache.device)
    return pages[order], order.argsort().view(len(cache), -1).int()


@on_each_device
@with_each_option
@pytest.mark.parametrize(("sq", "sk", "dtype"), [(5, 9, torch.float32), (9, 5, torch.float16)])
def test_dense(device, options, sq, sk, dtype):
    q, k, v = qkv(3, sq, sk, device=device, dtype=dtype)
    options = with_slopes(options, device)
    out, lse, _ = flash_attn.flash_attn_func(q, k, v, **options, return_attn_probs=True)
    check(out, lse, q, k, v, options, sk)
    assert torch.equal(flash_attn.flash_attn_func(q, k, v, **options), out)


@on_each_device
@with_each_option
@pytest.mark.parametrize("page", [None, 3])
def test_varlen(device, options, page):
    q_lengths, k_lengths = [4, 0, 7], [9, 2, 5]
    q = randn(11, 4, 16, device=device)
    _, k, v = qkv(3, device=device)
    keys, values = ([row[:n] for row, n in zip(x, k_lengths, strict=True)] for x in (k, v))
    (k, table), (v, _) = (
        (paged(k, page), paged(v, page)) if page else [(torch.cat(x), None) for x in (keys, values)]
    )
    options = with_slopes(options, device)
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        q, k, v, offsets(q_lengths, device), offsets(k_lengths, device), 7, 9,
        **options, return_attn_probs=True, block_table=table,
    )  # fmt: skip
    outs, lses = out.split(q_lengths), lse.split(q_lengths, 1)
    check(outs, lses, q.split(q_lengths), keys, values, options, 9)


def test_packed_forms_take_their_arguments_in_order():
    q, k, v = qkv(sq=9, hkv=4)
    three, two, starts = torch.stack([q, k, v], 2), torch.stack([k, v], 2), ints([0, 9, 18])
    rest = 0.0, 0.3, True, (3, 0), 2.0
    expected = flash_attn.flash_attn_func(
        q, k, v, softmax_scale=0.3, causal=True, window_size=(3, 0), softcap=2.0
    )
    for out in [
        flash_attn.flash_attn_qkvpacked_func(three, *rest),
        flash_attn.flash_attn_kvpacked_func(q, two, *rest),
        flash_attn.flash_attn_varlen_qkvpacked_func(three.flatten(0, 1), starts, 9, *rest),
        flash_attn.flash_attn_varlen_kvpacked_func(
            q.flatten(0, 1), two.flatten(0, 1), starts, starts, 9, 9, *rest
        ),
    ]:
        assert_same(out.view_as(expected), expected)


def turned(x, angles, interleaved):
    """x [s, h, d] with its first channels multiplied, as complex numbers, by exp(i angles)."""
    pairs = angles.shape[-1]
    real = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    product = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[:, None]).exp()
    x = x.clone()
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


@on_each_device
@with_each_option
@pytest.mark.parametrize(
    ("layout", "interleaved"),
    [("dense", None), ("indexed", True), ("leftpad", False), ("paged", True)],
)
def test_kvcache_appends_in_place(device, options, layout, interleaved):
    q, k, v = qkv(3, 2, 2, device=device)
    caches = [
        randn(5 if layout == "indexed" else 3, 12, 2, 16, device=device, seed=n) for n in (7, 8)
    ]
    lengths, rows, pads = [4, 10, 3], [0, 1, 2], [0, 0, 0]
    angles = randn(12, 6, device=device)
    options = with_slopes(options, device)
    given = {"cache_seqlens": ints(lengths, device), **options}
    if interleaved is not None:
        given.update(
            rotary_cos=angles.cos(), rotary_sin=angles.sin(), rotary_interleaved=interleaved
        )
    if layout == "indexed":
        given["cache_batch_idx"] = ints(rows := [4, 0, 2], device)
    if layout == "leftpad":
        given["cache_leftpad"] = ints(pads := [2, 0, 3], device)

    def stored(cache):
        return paged(cache, 3)[0] if layout == "paged" else cache.clone()

    actual = [stored(cache) for cache in caches]
    if layout == "paged":
        given["block_table"] = paged(caches[0], 3)[1]
    out, lse = flash_attn.flash_attn_with_kvcache(
        q, *actual, k, v, **given, return_softmax_lse=True
    )

    queries, keys, values = [], [], []
    steps = 1 if window_of(options, 12) == (-1, -1) else 2
    for n, (row, pad, at) in enumerate(zip(rows, pads, lengths, strict=True)):
        is_plain = interleaved is None
        queries.append(q[n] if is_plain else turned(q[n], angles[at : at + steps], interleaved))
        new_keys = k[n] if is_plain else turned(k[n], angles[at : at + 2], interleaved)
        caches[0][row, at : at + 2], caches[1][row, at : at + 2] = new_keys, v[n]
        keys.append(caches[0][row, pad : at + 2])
        values.append(caches[1][row, pad : at + 2])
    check(out, lse, queries, keys, values, options, 12)
    torch.testing.assert_close(actual, [stored(cache) for cache in caches])
    assert given["cache_seqlens"].tolist() == lengths


def test_kvcache_with_one_length_or_none():
    q, k, v = qkv(3)
    attend, plain = flash_attn.flash_attn_with_kvcache, flash_attn.flash_attn_func
    assert_same(attend(q, k, v), plain(q, k, v))
    assert_same(attend(q, k, v, cache_seqlens=6), plain(q, k[:, :6], v[:, :6]))
    assert_same(attend(q, k, v, cache_batch_idx=ints([2, 1, 0])), plain(q, k.flip(0), v.flip(0)))


def test_a_small_batch_uses_the_first_sequences_of_the_cache():
    q, k, v = qkv(2, 1, 1)
    caches, copies = qkv(3)[1:], qkv(3)[1:]
    attend = flash_attn.flash_attn_with_kvcache
    expected = attend(q, *copies, k, v, cache_seqlens=4, cache_batch_idx=ints([0, 1]))
    assert_same(attend(q, *caches, k, v, cache_seqlens=4), expected)
    assert all(map(torch.equal, caches, copies))


@pytest.mark.parametrize("wanted", [0, 1, 2], ids=["q", "k", "v"])
def test_no_gradient_is_lost_in_the_cache(wanted):
    new = qkv(sq=1, sk=1)
    new[wanted].requires_grad_()
    out = flash_attn.flash_attn_with_kvcache(new[0], *qkv()[1:], *new[1:], cache_seqlens=4)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


def decoding_step(device, sequences=2):
    q, k, v = qkv(sq=1, sk=1, d=64, device=device, dtype=torch.bfloat16)
    angles = randn(300, 32, device=device)
    cos, sin = angles.cos(), angles.sin()

    def step(k_cache, v_cache, lengths):
        return flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cos, sin, lengths)

    return step, qkv(sequences, sk=300, d=64, device=device, dtype=torch.bfloat16)[1:]


@on_each_device
@pytest.mark.parametrize("sequences", [2, 3])
def test_a_compiled_step_writes_the_cache(device, sequences):
    step, caches = decoding_step(device, sequences)
    copies, lengths = [x.clone() for x in caches], ints([5, 200], device)
    assert_same(compiled(step, device)(*caches, lengths), step(*copies, lengths))
    assert all(map(torch.equal, caches, copies))


@needs_gpu
def test_a_captured_step_replays_at_other_lengths():
    step, caches = decoding_step("cuda")
    copies, lengths = [x.clone() for x in caches], ints([5, 200], "cuda")
    graph, out = captured(lambda: step(*caches, lengths))
    for _ in range(3):
        lengths += 17
        graph.replay()
        assert torch.equal(out, step(*copies, lengths))
    assert all(map(torch.equal, caches, copies))


def test_refusals_name_their_cause():
    q, k, v = qkv()
    new, table = (k[:, :2].clone(), v[:, :2].clone()), ints([[0], [1]])
    with pytest.raises(ValueError, match=r"dropout is 1\.1"):
        flash_attn.flash_attn_func(q, k, v, 1.1)
    with pytest.raises(ValueError, match=r"alibi_slopes has shape \[3, 4\]"):
        flash_attn.flash_attn_func(q, k, v, alibi_slopes=randn(3, 4))
    with pytest.raises(ValueError, match=r"qkv has shape \[2, 5, 4, 16\]"):
        flash_attn.flash_attn_qkvpacked_func(q)
    for arguments, options, cause in [
        (new, {}, "without cache_seqlens"),
        (new[:1], {"cache_seqlens": 0}, "in pairs"),
        (new, {"cache_seqlens": 8}, "capacity of 9"),
        ((), {"rotary_cos": randn(9, 4), "rotary_sin": randn(9, 4)}, "without k and v"),
        ((), {"block_table": table, "cache_batch_idx": table[:, 0]}, "both given"),
    ]:
        with pytest.raises(ValueError, match=cause):
            flash_attn.flash_attn_with_kvcache(q, k, v, *arguments, **options)
    assert torch.equal(k, qkv()[1])


@pytest.mark.parametrize("is_shared", [False, True])
def test_slopes_for_each_sequence_compute_no_sequence_twice(is_shared):
    q, k, v = qkv(b=3)
    slopes = randn(4).abs().repeat(3, 1) if is_shared else randn(3, 4).abs()
    with foveal.trace() as calls:
        out, lse, _ = flash_attn.flash_attn_func(
            q, k, v, alibi_slopes=slopes, return_attn_probs=True
        )
    check(out, lse, q, k, v, {"alibi_slopes": slopes}, 9)
    assert [call.b for call in calls] == ([3] if is_shared else [1, 1, 1])
