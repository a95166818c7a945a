"""Gradients through foveal.torch and foveal.flash_attn, against plain PyTorch in float64."""

import pytest
from torch_support import compiled, ints, on_each_device, qkv, randn, torch

import foveal
from foveal import flash_attn
from foveal.torch import attention, merge, scaled_dot_product_attention


def plain(q, k, v, bias=None, sinks=None, *, causal=False, window=None, softcap=None):
    """`(out, lse)` in the inputs' own precision."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = scores + bias
    sq, sk = scores.shape[2:]
    distance = torch.arange(sk - sq, sk)[:, None] - torch.arange(sk)
    is_hidden = (distance.abs() >= (window or sk)) | (causal & (distance < 0))
    scores = scores.masked_fill(is_hidden.to(q.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., :sk], v)
    return out, scores.logsumexp(-1).transpose(1, 2)


def fused(q, k, v, bias=None, sinks=None, **options):
    return attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)


def gradients(function, inputs, dtype=None):
    """Of a loss with random weights, which every dtype holds exactly, on each result."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    weights = [((8 * randn(*x.shape, seed=9)).round() / 8).to(x) for x in results]
    return torch.autograd.grad(results, leaves, weights)


def assert_same_gradients(ours, theirs, inputs):
    exact = [x.float() for x in gradients(theirs, inputs, torch.float64)]
    torch.testing.assert_close(list(gradients(ours, inputs)), exact, atol=1e-5, rtol=1e-5)


def with_bias_and_sinks(device="cpu", **sizes):
    q, k, v = qkv(**sizes)
    heads = q.shape[2]
    inputs = q, k, v, randn(heads, q.shape[1], k.shape[1], seed=3), randn(heads, seed=4)
    return [x.to(device) for x in inputs]


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("count", "options"),
    [(3, {}), (3, {"causal": True}), (4, {"softcap": 2.0}), (5, {"causal": True, "window": 40})],
)
def test_the_error_is_at_most_twice_plain_pytorchs(device, dtype, count, options):
    inputs = with_bias_and_sinks(device, b=1, sq=70, sk=150, h=16, hkv=4, d=64)
    inputs = [x.to(dtype) for x in inputs[:count]]
    exact = gradients(lambda *x: plain(*x, **options)[0], inputs, torch.float64)
    theirs = gradients(lambda *x: plain(*x, **options)[0], inputs)
    ours = gradients(lambda *x: fused(*x, **options)[0], inputs)
    for name, got, usual, want in zip(foveal.Gradients._fields, ours, theirs, exact, strict=False):
        assert got.dtype == dtype
        assert (got - want).norm() <= 2 * (usual - want).norm(), name


@on_each_device
def test_lse_carries_a_gradient(device):
    assert_same_gradients(fused, plain, with_bias_and_sinks(device))
    assert_same_gradients(
        lambda *x: fused(*x)[1], lambda *x: plain(*x)[1] + 0 * x[2].sum(), qkv(device=device)
    )


def in_parts(q, k, v):
    parts = [fused(q, k[:, keys], v[:, keys]) for keys in (slice(4), slice(4, 4), slice(4, None))]
    return merge([out for out, _ in parts], [lse for _, lse in parts])


@on_each_device
def test_merged_parts_give_the_gradients_of_one_call(device):
    assert_same_gradients(in_parts, plain, qkv(device=device))
    assert_same_gradients(compiled(in_parts, device), plain, qkv(device=device))


@pytest.mark.parametrize("other", [1.0, -torch.inf])
@pytest.mark.parametrize("empty", [-torch.inf, torch.inf])
def test_an_empty_part_of_a_merge_gets_zeros(empty, other):
    outs = torch.full((3, 4), torch.nan), randn(3, 4)
    lses = torch.full((3,), empty), torch.full((3,), other)
    found = gradients(lambda *x: merge(x[:2], x[2:]), [*outs, *lses])
    assert not any(x.any() for x in found[::2])
    assert all(x.isfinite().all() for x in found[1::2])


@on_each_device
def test_compiled_gradients_have_the_eager_bits_at_any_length(device):
    def layer(*inputs):
        return fused(*inputs, causal=True)[0]

    traced = compiled(layer, device, dynamic=True)
    for sk in 9, 11:
        inputs = with_bias_and_sinks(device, sk=sk)
        assert all(map(torch.equal, gradients(traced, inputs), gradients(layer, inputs)))


def test_the_operator_trains_without_having_kept_lse():
    assert_same_gradients(
        lambda *x: torch.ops.foveal.attention(*x)[0], lambda *x: plain(*x)[0], qkv()
    )


@on_each_device
def test_opcheck(device):
    q, k, v, bias, sinks = (x.requires_grad_() for x in with_bias_and_sinks(device))
    options = {"bias": bias, "sinks": sinks, "return_lse": True, "heads_first": True}
    torch.library.opcheck(torch.ops.foveal.attention.default, (q, k, v), options)
    out, lse = (x.detach().requires_grad_() for x in fused(q, k, v))
    torch.library.opcheck(torch.ops.foveal.merge.default, ([out, 2 * out.detach()], [lse, lse]))
    q, k, v, bias, out, lse = (x.detach() for x in (q, k, v, bias, out, lse))
    backward = torch.ops.foveal.attention_backward.default
    torch.library.opcheck(backward, (out, lse, out, None, True, False, q, k, v), {"bias": bias})


@on_each_device
def test_autocast_returns_gradients_in_the_inputs_dtype(device):
    inputs = with_bias_and_sinks(device, sq=9)
    with torch.autocast(device, torch.bfloat16):
        ours = gradients(fused, inputs)
    cast = gradients(lambda *x: fused(*(y.bfloat16() for y in x[:3]), *x[3:]), inputs)
    assert all(map(torch.equal, ours, cast))


@on_each_device
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_keeps_the_bits(device, is_reentrant):
    q, k, v = qkv(device=device)
    expected = torch.autograd.grad(attention(q.requires_grad_(), k, v).sum(), q)[0]
    torch.utils.checkpoint.checkpoint(
        attention, q, k, v, use_reentrant=is_reentrant
    ).sum().backward()
    assert torch.equal(q.grad, expected)


@on_each_device
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 5, 8), (2, 2, 9, 8), (2, 2, 9, 3)], {"is_causal": True, "enable_gqa": True}),
        ([(3, 2, 4, 5, 8), (2, 1, 9, 8), (9, 8), (2, 1, 5, 9)], {"scale": 0.3}),
        ([(4, 5, 8), (4, 9, 8), (4, 9, 8), (1, 9)], {}),
    ],
)
def test_sdpa(device, shapes, options):
    theirs = torch.nn.functional.scaled_dot_product_attention
    assert_same_gradients(
        lambda *x: scaled_dot_product_attention(*x, **options),
        lambda *x: theirs(*x, **options),
        [randn(*shape, seed=seed, device=device) for seed, shape in enumerate(shapes)],
    )


@on_each_device
def test_flash_attn_with_packed_sequences_and_their_own_slopes(device):
    offsets, slopes = ints([0, 3, 8], device), randn(2, 4, device=device).abs()

    def ours(qkv):
        return flash_attn.flash_attn_varlen_qkvpacked_func(
            qkv, offsets, 5, causal=True, alibi_slopes=slopes
        )

    def theirs(qkv):
        outs = []
        for own, part in zip(slopes, qkv.split([3, 5]), strict=True):
            bias = own.double()[:, None, None] * torch.arange(len(part), device=device)
            outs.append(plain(*part[None].unbind(2), bias, causal=True)[0][0])
        return torch.cat(outs)

    assert_same_gradients(ours, theirs, [randn(8, 3, 4, 16, device=device)])


@on_each_device
def test_flash_attn_with_a_window_and_a_softcap(device):
    assert_same_gradients(
        lambda *x: flash_attn.flash_attn_func(*x, window_size=(2, 2), softcap=1.5),
        lambda *x: plain(*x, window=3, softcap=1.5)[0],
        qkv(device=device),
    )


@pytest.mark.parametrize("options", [{}, {"causal": True}], ids=str)
def test_second_derivatives(options):
    def penalty_gradients(function, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in (*qkv(), randn(5, 9))]
        out = function(*inputs[:3], bias=inputs[3], **options)
        first = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    exact = penalty_gradients(lambda *x, **more: plain(*x, **more)[0], torch.float64)
    for ours, theirs in zip(penalty_gradients(attention, torch.float32), exact, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@on_each_device
def test_a_second_derivative_with_other_options_is_an_error(device):
    q, k, v = qkv(device=device)
    out = attention(q.requires_grad_(), k, v, softcap=2.0)
    (first,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative with softcap"):
        first.sum().backward()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_what_has_no_gradient_fails_by_name_in_the_backward_pass(is_compiled):
    q, k, v = qkv(d=128)
    q.requires_grad_()
    for name, options in {
        "for alibi": {"alibi": randn(4).requires_grad_()},
        "with page_table": {"page_table": ints([[0], [1]]), "kv_lengths": ints([9, 4])},
        "with out_format": {"out_format": "fp8"},
    }.items():
        out = (compiled(attention, "cpu") if is_compiled else attention)(q, k, v, **options)
        with pytest.raises(NotImplementedError, match=f"no backward pass {name}"):
            getattr(out, "scales", out).sum().backward()
    assert q.grad is None


def test_a_learned_number_is_refused_and_not_left_without_a_gradient():
    q, learned = randn(1, 6, 2, 16), torch.tensor(0.3, requires_grad=True)
    for name in "scale", "softcap":
        with pytest.raises(TypeError, match=f"{name} requires grad"):
            attention(q, q, q, **{name: learned})
    with pytest.raises(TypeError, match="scale requires grad"):
        scaled_dot_product_attention(q, q, q, scale=learned)


def test_gradients_of_the_result_that_are_sparse_or_not_stored():
    q, rows = randn(1, 6, 2, 16).requires_grad_(), torch.zeros(1, 1, 2, 16, dtype=torch.long)

    def gradient(loss):
        return torch.autograd.grad(loss(attention(q, q, q)).sum(), q)[0]

    assert not gradient(torch.sgn).any()
    sparse = gradient(lambda out: out.gather(1, rows, sparse_grad=True))
    assert torch.equal(sparse, gradient(lambda out: out.gather(1, rows)))


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_a_hidden_nan_does_not_reach_a_second_derivative(name):
    q, k, shown = (
        randn(1, 6, 2, 16).requires_grad_(),
        randn(1, 6, 2, 16, seed=1),
        torch.arange(6) < 4,
    )
    options = {name: shown if name == "mask" else shown.log()}

    def second(k):
        out = attention(q, k, k, **options)
        (first,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
        return torch.autograd.grad(first.square().sum(), q)[0]

    torch.testing.assert_close(second(k.index_fill(1, torch.tensor(5), torch.nan)), second(k))


def test_gradients_of_each_sample_with_torch_func():
    q, k, v = qkv(b=3, hkv=4)

    def of_each_sample(sdpa):
        def loss(bias, *sample):
            return sdpa(*(x.transpose(0, 1) for x in sample), bias).square().sum()

        return torch.vmap(torch.func.grad(loss, (0, 1, 2)), (None, 0, 0, 0))(randn(5, 9), q, k, v)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = of_each_sample(torch.nn.functional.scaled_dot_product_attention)
    ours = of_each_sample(scaled_dot_product_attention)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    with torch.autocast("cpu"):
        gradient = torch.func.grad(lambda x: attention(x, k, v).float().sum())(q)
        total = attention(q.requires_grad_(), k, v).float().sum()
    assert torch.equal(gradient, *torch.autograd.grad(total, q))
