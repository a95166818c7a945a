"""The functions of FlashAttention-3 and of vLLM's fork, and bert_padding, beside plain PyTorch."""

import itertools

import pytest
from torch_support import compiled, ints, on_each_device, qkv, randn, torch

import foveal
from foveal import flash_attn_interface as fa3
from foveal import vllm_flash_attn as vllm
from foveal.flash_attn import bert_padding, flash_attn_interface

FP8 = torch.float8_e4m3fn


def one(q, k, v, qv=None, s_aux=None, softmax_scale=None, **hiding):
    """One sequence in float64: `(out [sq, h, dv], lse [h, sq])`."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores, width = torch.einsum("qhd,khd->hqk", q, k), q.shape[-1]
    if qv is not None:
        scores, width = scores + torch.einsum("qhd,khd->hqk", qv.double(), v), width + v.shape[-1]
    scores = scores * (softmax_scale or width**-0.5)
    keys = torch.arange(len(k), device=q.device)
    places = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    left, right = (10**9 if side < 0 else side for side in hiding.get("window_size", (-1, -1)))
    visible = (keys >= places - left) & (keys <= places + (0 if hiding.get("causal") else right))
    if chunk := hiding.get("attention_chunk"):
        visible &= keys // chunk == places // chunk
    scores = scores.masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(-1)
    lse = lse if s_aux is None else lse.logaddexp(s_aux.double()[:, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp().nan_to_num(), v), lse


def assert_close(actual, exact, tolerance=2e-5):
    torch.testing.assert_close(actual.double(), exact, atol=tolerance, rtol=tolerance)


def offsets(lengths, device):
    return ints([0, *itertools.accumulate(lengths)], device)


OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.3},
    {"window_size": (2, 1)},
    {"attention_chunk": 4},
    {"attention_chunk": 4, "causal": True, "window_size": (2, -1)},
]


@on_each_device
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("sq", "sk"), [(5, 9), (9, 5)])
def test_dense(device, options, sq, sk):
    q, k, v = qkv(sq=sq, sk=sk, device=device)
    qv, sinks = randn(*q.shape, device=device, seed=5), randn(4, device=device)
    for more in {}, {"s_aux": sinks}:
        out, lse = fa3.flash_attn_func(q, k, v, qv=qv, return_attn_probs=True, **options | more)
        for i in range(2):
            exact = one(q[i], k[i], v[i], qv[i], **options | more)
            assert_close(out[i], exact[0])
            assert_close(lse[i], exact[1])


@on_each_device
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_packed_with_unused_tokens(device, options):
    q, k, v = (x[0] for x in qkv(1, 11, 16, device=device))
    starts = offsets([4, 0, 7], device), offsets([9, 1, 6], device)
    used = {"seqused_q": ints([3, 0, 7], device), "seqused_k": ints([8, 1, 5], device)}
    out = fa3.flash_attn_varlen_func(q, k, v, *starts, 7, 9, **used, **options)
    assert_close(out[:3], one(q[:3], k[:8], v[:8], **options)[0])
    assert_close(out[4:], one(q[4:], k[10:15], v[10:15], **options)[0])
    assert not out[3].any()


def test_it_trains_and_compiles():
    def loss(q, k, v):
        return fa3.flash_attn_func(q, k, v, causal=True, attention_chunk=4).square().sum()

    inputs = [x.requires_grad_() for x in qkv(1)]
    exact = one(*(x[0] for x in inputs), causal=True, attention_chunk=4)[0].square().sum()
    gradients = torch.autograd.grad(compiled(loss, "cpu")(*inputs), inputs)
    for ours, theirs in zip(gradients, torch.autograd.grad(exact, inputs), strict=True):
        assert_close(ours, theirs.double())


def test_packed_projections():
    q, k, v = qkv(sk=5)
    out = fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), None, True, num_heads_q=4)
    assert torch.equal(out, flash_attn_interface.flash_attn_func(q, k, v, causal=True))
    assert torch.equal(
        fa3.flash_attn_qkvpacked_func(torch.stack([k, k, v], 2)), fa3.flash_attn_func(k, k, v)
    )


@on_each_device
@pytest.mark.parametrize("layout", ["dense", "paged"])
@pytest.mark.parametrize("shape", [(), (2,), (2, 2)], ids=str)
def test_descales(device, layout, shape):
    q, k, v = (x.to(FP8) for x in qkv(sk=16, d=64, device=device))
    descales = [(randn(*shape, seed=n).abs() + 0.5).to(device).expand(2, 2) for n in range(3)]
    named = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    if layout == "dense":
        out = fa3.flash_attn_func(q, k, v, **named)
    else:
        pages = {"block_table": ints([[0], [1]], device), "seqused_k": ints([16, 16], device)}
        out = q.new_empty(q.shape, dtype=torch.bfloat16)
        given = q.flatten(0, 1), k, v, 5, offsets([5, 5], device), 16
        vllm.flash_attn_varlen_func(*given, out=out.flatten(0, 1), **pages, **named)
    for i in range(2):
        scaled = [
            x[i].double() * own[i].repeat_interleave(x.shape[2] // 2)[:, None]
            for x, own in zip((q, k, v), descales, strict=True)
        ]
        exact = one(*scaled)[0]
        assert (out[i] - exact).norm() < 3.6e-2 * exact.norm()


@on_each_device
def test_wide_queries_over_an_fp8_cache_take_no_descale(device):
    q, k, v = qkv(sk=16, d=64, device=device, dtype=torch.bfloat16)
    k, v = k.to(FP8), v.to(FP8)
    descales = {
        name: torch.tensor(scale, device=device).expand(2, 2)
        for name, scale in (("q_descale", 2.0), ("k_descale", 0.5), ("v_descale", 0.25))
    }
    pages = {"block_table": ints([[0], [1]], device), "seqused_k": ints([16, 16], device)}
    given = q.flatten(0, 1), k, v, 5, offsets([5, 5], device), 16
    out = vllm.flash_attn_varlen_func(*given, **pages, **descales).view(q.shape)
    for i in range(2):
        exact = one(q[i], k[i].double() / 2, v[i].double() / 4)[0]
        assert (out[i] - exact).norm() < 2**-7 * exact.norm()


def turned(x, angles, positions):
    """Adjacent pairs of all channels."""
    pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)))
    turns = torch.polar(torch.ones_like(angles), angles).cdouble()[positions][:, None]
    return torch.view_as_real(pairs * turns).flatten(-2)


@on_each_device
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("form", ["usual", "packed", "padded"])
def test_the_cache(device, options, form):
    q, k, v = qkv(sq=3, sk=3, device=device)
    caches = [randn(3, 12, 2, 16, device=device, seed=seed) for seed in (7, 8)]
    before, angles = [x.clone() for x in caches], randn(20, 8, device=device)
    lengths, rows, new = [4, 7], [2, 0], [3, 3]
    padding, firsts = ([1, 2], [9, 0]) if form == "padded" else ([0, 0], lengths)
    given = {"cache_seqlens": ints(lengths, device), "cache_batch_idx": ints(rows, device)}
    given |= {"q": q, "k": k, "v": v, "rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    if form == "padded":
        given |= {"cache_leftpad": ints(padding, device), "rotary_seqlens": ints(firsts, device)}
    if form == "packed":
        new = [3, 2]
        given |= {"q": q.flatten(0, 1), "k": k.flatten(0, 1)[:5], "v": v.flatten(0, 1)[:5]}
        given |= {"cu_seqlens_q": offsets([3, 3], device), "max_seqlen_q": 3}
        given |= {"cu_seqlens_k_new": offsets(new, device)}
    out = fa3.flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **given, **options)
    for i, steps in enumerate([torch.arange(3, device=device)] * 2):
        old = [x[rows[i], padding[i] : lengths[i]].double() for x in before]
        keys = torch.cat([old[0], turned(k[i], angles, firsts[i] + steps)[: new[i]]])
        values = torch.cat([old[1], v[i, : new[i]]])
        queries = turned(q[i], angles, firsts[i] + steps * bool(options))
        assert_close(out.view(q.shape)[i], one(queries, keys, values, **options)[0])
        assert_close(caches[0][rows[i], padding[i] : lengths[i] + new[i]], keys)


def test_a_refused_call_leaves_the_cache():
    q, k, v = qkv(sq=1, sk=1)
    cache = torch.zeros(2, 2, 4, 2, 16)
    with pytest.raises(ValueError, match="sinks has shape"):
        fa3.flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=0, s_aux=randn(3))
    assert not cache.any()


def test_an_fp8_cache_keeps_the_new_codes():
    q, k, v = (x.to(FP8) for x in qkv(sq=1, sk=2))
    caches = [torch.zeros(2, 4, 2, 16).to(FP8) for _ in "kv"]
    scale = {"k_descale": torch.full((2, 2), 0.5)}
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=0, return_softmax_lse=True, **scale
    )
    assert torch.equal(caches[0][:, :2].float(), k.float())
    expected = fa3.flash_attn_func(q, k, v, return_attn_probs=True, **scale)
    torch.testing.assert_close((out, lse), expected)


@on_each_device
def test_an_mla_cache_is_read_in_place(device):
    cache, q = randn(4, 4, 1, 48, device=device), randn(2, 4, 48, device=device)
    pages = {"block_table": ints([[3, 0], [1, 2]], device), "seqused_k": ints([6, 3], device)}
    arrays = q[..., 32:], cache[..., 32:], cache[..., :32]
    call = fa3.Call(q=arrays[0], k=arrays[1], v=arrays[2], qv=q[..., :32])
    assert call.translate()[1].data_ptr() == cache.data_ptr()
    out = vllm.flash_attn_varlen_func(
        *arrays, 1, offsets([1, 1], device), 6, q_v=q[..., :32], **pages
    )
    keys = cache[[3, 0]].flatten(0, 1)[:6]
    assert_close(out[:1], one(q[:1], keys, keys[..., :32], softmax_scale=0.25)[0])


@on_each_device
@pytest.mark.parametrize(("version", "empty"), [(2, torch.inf), (3, -torch.inf)])
def test_vllms_step(device, version, empty):
    q, k, v = (x[0] for x in qkv(1, 4, 9, device=device))
    out, ignored = torch.empty_like(q), torch.full((2, 2), 7.0, device=device)
    lengths = ints([9, 0], device)
    result, lse = vllm.flash_attn_varlen_func(
        q=q,
        k=k.view(3, 3, 2, 16),
        v=v.view(3, 3, 2, 16),
        out=out,
        cu_seqlens_q=offsets([3, 1], device),
        max_seqlen_q=3,
        seqused_k=lengths,
        max_seqlen_k=9,
        causal=True,
        window_size=[3, 0],
        block_table=ints([[0, 1, 2], [0, 0, 0]], device),
        scheduler_metadata=vllm.get_scheduler_metadata(2, 3, 9, 4, 2, 16, lengths),
        fa_version=version,
        k_descale=ignored,
        return_softmax_lse=True,
    )
    exact = one(q[:3], k, v, causal=True, window_size=(3, 0))
    assert result is out
    assert_close(out[:3], exact[0])
    assert_close(lse[:, :3], exact[1])
    assert (lse[:, 3] == empty).all()


def test_vllms_slopes_are_those_of_version_2():
    q, k, v = (x[0] for x in qkv(1))
    starts, options = (ints([0, 5]), ints([0, 9])), {"causal": True, "alibi_slopes": randn(4)}
    ours = vllm.flash_attn_varlen_func(
        q, k, v, 5, starts[0], 9, starts[1], return_softmax_lse=True, **options
    )
    theirs = flash_attn_interface.flash_attn_varlen_func(
        q, k, v, *starts, 5, 9, return_attn_probs=True, **options
    )
    torch.testing.assert_close(ours, theirs[:2])


@on_each_device
def test_combining(device):
    q, k, v = qkv(device=device)
    parts = [
        foveal.attention(q, k[:, x], v[:, x], return_lse=True) for x in (slice(4), slice(4, 9))
    ]
    out, lse = fa3.flash_attn_combine(*map(torch.stack, zip(*parts, strict=True)), None, torch.half)
    assert out.dtype == torch.half
    assert_close(out[0], one(q[0], k[0], v[0])[0], 2e-3)
    assert_close(lse[0].T, one(q[0], k[0], v[0])[1])


def test_padding_helpers():
    x = randn(2, 4, 3).requires_grad_()
    mask, unused = torch.tensor([[[1, 1, 0, 0], [0, 1, 1, 1]], [[0, 0, 1, 0], [0, 0, 0, 0]]])
    tokens, indices, starts, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert (indices.tolist(), starts.tolist()) == ([0, 1, 2, 5, 6, 7], [0, 3, 6])
    assert (longest, used.tolist(), starts.dtype) == (3, [2, 3], torch.int32)
    padded, kept = bert_padding.pad_input(tokens, indices, 2, 4), (mask + unused)[..., None]
    assert torch.equal(padded, x * kept)
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], kept.expand_as(x).float())
    lengths = torch.tensor([[1, 2, 0, 0], [2, 0, 0, 0]])
    _, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5], [0, 1, 3, 5], 2)


def test_wide_tokens_are_refused_by_an_fp8_cache_with_descales():
    q, cache = randn(2, 1, 2, 16, dtype=torch.bfloat16), torch.zeros(2, 8, 2, 16).to(FP8)
    with pytest.raises(TypeError, match="divide it by v_descale"):
        fa3.flash_attn_with_kvcache(
            q, cache, cache.clone(), q, q, cache_seqlens=0, v_descale=torch.ones(2, 2)
        )


@pytest.mark.parametrize("is_paged", [False, True])
def test_qv_copies_only_what_is_in_use_of_separate_caches(is_paged):
    q, k, v = qkv(b=2, sq=1, sk=4000)
    qv, lengths = randn(*q.shape, seed=5), [7, 3]
    caches, options = (k, v), {"qv": qv, "cache_seqlens": ints(lengths)}
    if is_paged:
        caches = [x.view(2000, 4, 2, 16) for x in caches]
        options["page_table"] = torch.arange(2000, dtype=torch.int32).view(2, -1)
    with torch.profiler.profile(profile_memory=True) as profile:
        out = fa3.flash_attn_with_kvcache(q, *caches, **options)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < k.nbytes / 100
    for i, n in enumerate(lengths):
        assert_close(out[i], one(q[i], k[i, :n], v[i, :n], qv[i])[0])
    if is_paged:
        options["page_table"][0, 1] = 2000
        with pytest.raises(ValueError, match="page_table"):
            fa3.flash_attn_with_kvcache(q, *caches, **options)
