"""foveal.torch.scaled_dot_product_attention beside PyTorch's own in float64."""

import itertools

import pytest
from torch_support import assert_same, compiled, on_each_device, randn, torch

from foveal.torch import scaled_dot_product_attention as ours

theirs = torch.nn.functional.scaled_dot_product_attention


def operands(q_axes=(2, 4), k_axes=(2, 4), v_axes=(2, 4), sq=5, sk=9, **kind):
    shapes = [(*q_axes, sq, 16), (*k_axes, sk, 16), (*v_axes, sk, 8)]
    return [randn(*shape, seed=seed, **kind) for seed, shape in enumerate(shapes)]


def check(*inputs, **options):
    exact = [x.double() if x.is_floating_point() else x for x in inputs]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = theirs(*exact, **options)
    out = ours(*inputs, **options)
    assert (out.dtype, out.device) == (inputs[0].dtype, inputs[0].device)
    assert_same(out, expected)


@on_each_device
@pytest.mark.parametrize(
    "axes",
    [
        [(), (), ()],
        [(3,), (3,), (3,)],
        [(2, 4), (2, 1), (2, 1)],
        [(2, 4), (1, 4), (4,)],
        [(2, 4), (2, 1), (2, 4)],
        [(1, 1), (2, 4), (2, 4)],
        [(), (2, 4), ()],
        [(3, 2, 4), (3, 2, 4), (3, 2, 4)],
        [(3, 1, 4), (2, 4), (3, 2, 1)],
    ],
    ids=str,
)
def test_leading_axes_broadcast(device, axes):
    check(*operands(*axes, device=device))


@on_each_device
@pytest.mark.parametrize("kv_heads", [(3, 3), (1, 1), (2, 6), (2, 3)], ids=str)
def test_grouped_queries(device, kv_heads):
    check(*operands((2, 12), (2, kv_heads[0]), (2, kv_heads[1]), device=device), enable_gqa=True)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("sq", "sk"), [(5, 9), (9, 5), (1, 9), (130, 130)])
def test_causality_is_top_left(device, dtype, sq, sk):
    check(*operands(sq=sq, sk=sk, device=device, dtype=dtype), is_causal=True, scale=0.2)


@on_each_device
@pytest.mark.parametrize("axes", [(2, 4), (3, 2, 4)], ids=str)
@pytest.mark.parametrize("shape", [(5, 9), (1, 9), (4, 5, 1), (2, 1, 1, 9), (2, 4, 5, 9)], ids=str)
def test_masks_broadcast(device, axes, shape):
    inputs, bias = operands(axes, axes, axes, device=device), randn(*shape, device=device)
    check(*inputs, bias)
    check(*inputs, bias > -0.3)
    check(*inputs, bias.masked_fill(bias < -0.3, -torch.inf))


@on_each_device
@pytest.mark.filterwarnings("ignore:.*(NaN|kernel)")
@pytest.mark.parametrize("sizes", [(5, 9), (9, 9), (2, 2), (1, 9), (5, 1), (4, 9), (5, 7)], ids=str)
def test_causal_bias_objects(device, sizes):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    for bias in causal_lower_right(*sizes), causal_upper_left(*sizes):
        with pytest.raises(ValueError, match="CausalBias and is_causal"):
            ours(*operands(device=device), bias, is_causal=True)
        try:
            expected = theirs(*operands(), bias)
        except RuntimeError:
            with pytest.raises(ValueError, match=rf"mask has shape \[{sizes[0]}, {sizes[1]}\]"):
                ours(*operands(device=device), bias)
        else:
            assert_same(ours(*operands(device=device), bias), expected)


@on_each_device
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize(
    "form", ["dense", "chunked", "narrow values", "three axes", "shared keys", "one row"]
)
def test_the_result_has_pytorchs_strides(device, order, form):
    def laid_out(x):
        return x.permute(*order, 3).contiguous().permute(*map(order.index, range(3)), 3)

    q, k, v = laid_out(randn(2, 4, 5, 48, device=device)).chunk(3, -1)
    inputs = {
        "dense": [laid_out(x) for x in (q, k, v)],
        "chunked": [q, k, v],
        "narrow values": [q, k, v[..., :8]],
        "three axes": [q[0], k[0], v[0]],
        "one row": [q[:, :, :1].expand_as(q), k, v],
        "shared keys": [q, k[:1], v[:1]],
    }[form]
    # On a GPU PyTorch's own strides depend on the kernel that it picks.
    on_host = [torch.zeros(2 * 4 * 5 * 48).as_strided(x.shape, x.stride()) for x in inputs]
    assert ours(*inputs).stride() == theirs(*on_host).stride()
    check(*inputs)


@on_each_device
def test_the_result_is_laid_out_as_the_query(device):
    q, k, _ = operands(device=device)
    v = k.flip(2)
    tokens_first = q.transpose(1, 2).contiguous().transpose(1, 2)
    for function in ours, compiled(ours, device):
        assert function(q, k, v).is_contiguous()
        assert function(tokens_first, k, v).transpose(1, 2).is_contiguous()
        assert function(*randn(2, 4, 5, 48, device=device).chunk(3, -1)).is_contiguous()


@pytest.mark.parametrize(
    "sizes",
    [
        {"sq": 0},
        {"sk": 0},
        dict.fromkeys(["q_axes", "k_axes", "v_axes"], (0, 4)),
        dict.fromkeys(["q_axes", "k_axes", "v_axes"], (0,)),
    ],
    ids=str,
)
def test_empty_inputs(sizes):
    assert torch.equal(ours(*operands(**sizes)), theirs(*operands(**sizes)))


def test_no_heads_in_groups():
    x = randn(0, 5, 16)
    assert ours(x, x, x, enable_gqa=True).shape == x.shape


def test_a_scale_may_be_a_tensor():
    x = randn(2, 5, 16)
    outs = [ours(x, x, x, scale=s) for s in (torch.tensor(0.5), 0.5)]
    assert torch.equal(*outs)


def test_refusals_name_their_cause():
    q, k, v = operands()
    with pytest.raises(ValueError, match=r"dropout is -0\.1"):
        ours(q, k, v, None, -0.1)
    with pytest.raises(ValueError, match=r"4, 2 and 2 heads.*enable_gqa"):
        ours(q, k[:, :2], v[:, :2])
    with pytest.raises(ValueError, match="4 heads, expected a positive multiple of k's 3"):
        ours(q, k[:, :3], v[:, :3], enable_gqa=True)
    with pytest.raises(ValueError, match=r"query has shape \[16\]"):
        ours(q[0, 0, 0], k, v)
    with pytest.raises(TypeError, match="f64"):
        ours(q.double(), k.double(), v.double())
    with pytest.raises(TypeError, match="query is nested"):
        ours(torch.nested.nested_tensor([q[0, 0], q[0, 0, :2]], layout=torch.jagged), k, v)
