"""Which weights dropout keeps, and how it follows PyTorch's generator."""

import numpy as np
import pytest
from torch_support import captured, compiled, ints, needs_gpu, on_each_device, qkv, randn, torch

import foveal
from foveal import flash_attn
from foveal.torch import attention, scaled_dot_product_attention


def factors(b=2, sq=128, sk=128, h=4, **options):
    """What each weight is multiplied by, as [b, sq, h, sk]: equal weights meet one-hot values."""
    q, k = np.zeros((b, sq, h, 8), np.float32), np.zeros((b, sk, 1, 8), np.float32)
    v = np.broadcast_to(np.eye(sk, dtype=np.float32)[:, None], (b, sk, 1, sk))
    return foveal.attention(q, k, v, **options) * sk


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5, 0.99])
def test_the_share_that_is_dropped_is_the_probability(probability):
    found = factors(h=16, dropout=probability, dropout_seed=1)
    spread = (probability * (1 - probability) / found.size) ** 0.5
    assert abs((found == 0).mean() - probability) < 4 * spread
    np.testing.assert_allclose(found[found != 0], 2**16 / round(2**16 * (1 - probability)), 1e-6)


def test_no_two_weights_or_seeds_are_related():
    signs = np.stack([factors(dropout=0.5, dropout_seed=seed) - 1 for seed in (0, 1, 2**32)])
    spectrum = np.fft.fftn(signs)
    correlations = np.fft.ifftn(spectrum * spectrum.conj()).real.ravel() / signs.size**0.5
    assert np.abs(correlations[1:]).max() < 6  # In standard deviations, at every distance.


def test_a_weight_is_kept_by_its_place_alone():
    options = {"dropout": 0.3, "dropout_seed": -5}
    small = factors(b=1, sq=19, sk=37, h=3, **options) != 0
    assert np.array_equal(small, factors(**options)[:1, :19, :3, :37] != 0)


def test_a_seed_in_an_array_is_the_integer_with_those_halves():
    whole = factors(dropout=0.3, dropout_seed=7 * 2**32 + 2**32 - 3)
    assert np.array_equal(whole, factors(dropout=0.3, dropout_seed=np.array([-3, 7], np.int32)))


def test_the_ends_of_the_range():
    assert np.array_equal(factors(dropout=0.0), factors())
    assert not factors(dropout=1.0, dropout_seed=0).any()


def test_what_only_inference_uses_is_refused():
    q, k, v = qkv()
    with pytest.raises(foveal.UnsupportedError, match="no dropout with page_table"):
        attention(q, k, v, dropout=0.1, page_table=ints([[0], [1]]), kv_lengths=ints([9, 4]))


def with_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    out.backward(randn(*out.shape, seed=9).to(out))
    return [out.detach(), *(x.grad for x in leaves)]


@on_each_device
def test_both_passes_are_those_of_plain_pytorch_with_the_same_mask(device):
    options = {"dropout": 0.25, "dropout_seed": 3}
    mask = torch.from_numpy(factors(sq=40, sk=70, **options)).transpose(1, 2)
    inputs = [*qkv(sq=40, sk=70, hkv=4), randn(4, 40, 70), randn(4)]

    def plain(q, k, v, bias, sinks):
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 4 + bias
        scores = torch.cat([scores, sinks[:, None, None].expand(2, 4, 40, 1)], -1)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., :-1] * mask, v)

    def ours(q, k, v, bias, sinks):
        return attention(q, k, v, bias=bias, sinks=sinks, **options)

    exact = [x.float().to(device) for x in with_gradients(plain, [x.double() for x in inputs])]
    found = with_gradients(ours, [x.to(device) for x in inputs])
    torch.testing.assert_close(found, exact, atol=1e-5, rtol=1e-5)


@on_each_device
def test_a_second_derivative_drops_the_same_weights(device):
    options = {"dropout": 0.25, "dropout_seed": 3}
    mask = torch.from_numpy(factors(sq=5, sk=130, **options)).transpose(1, 2).to(device)

    def plain(q, k, v):
        weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 4).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights * mask, v)

    def penalty_of(function):
        return lambda *x: torch.autograd.grad(function(*x).sum(), x[0], create_graph=True)[0]

    inputs = qkv(sk=130, hkv=4, device=device)
    ours = with_gradients(penalty_of(lambda *x: attention(*x, **options)), inputs)
    torch.testing.assert_close(ours, with_gradients(penalty_of(plain), inputs))


def layer(q, k, v):
    return attention(q, k, v, causal=True, dropout=0.5)


def through_sdpa(*inputs):
    heads_first = (x.transpose(1, 2) for x in inputs)
    return scaled_dot_product_attention(*heads_first, None, 0.5, True).transpose(1, 2)


def through_flash_attn(q, k, v):
    return flash_attn.flash_attn_func(q, k, v, 0.5, causal=True)


def through_varlen(*inputs):
    offsets = ints([0, 24, 48], inputs[0].device)
    packed = (x.flatten(0, 1) for x in inputs)
    out = flash_attn.flash_attn_varlen_func(*packed, offsets, offsets, 24, 24, 0.5, causal=True)
    return out.unflatten(0, (2, 24))


def square(device):
    return qkv(sq=24, sk=24, hkv=4, device=device)


def seeded(function, inputs):
    torch.manual_seed(0)
    return with_gradients(function, inputs)


@on_each_device
@pytest.mark.parametrize("function", [layer, through_sdpa, through_flash_attn, through_varlen])
def test_each_front_end_follows_the_generator(device, function):
    first = seeded(function, square(device))
    assert not torch.allclose(function(*square(device)), first[0])
    torch.testing.assert_close(first, seeded(layer, square(device)))


@on_each_device
def test_a_call_without_dropout_draws_nothing(device):
    inputs = square(device)
    torch.manual_seed(0)
    expected = torch.rand(3, device=device)
    torch.manual_seed(0)
    attention(*inputs, dropout=0.0)
    assert torch.equal(torch.rand(3, device=device), expected)


@on_each_device
def test_sdpa_has_pytorchs_strides(device):
    inputs = [x.transpose(1, 2) for x in square(device)]
    theirs = torch.nn.functional.scaled_dot_product_attention(*inputs, dropout_p=0.1)
    assert scaled_dot_product_attention(*inputs, dropout_p=0.1).stride() == theirs.stride()


def checkpointed(is_reentrant):
    return lambda *x: torch.utils.checkpoint.checkpoint(layer, *x, use_reentrant=is_reentrant)


@on_each_device
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights_again(device, is_reentrant):
    again = seeded(checkpointed(is_reentrant), square(device))
    assert all(map(torch.equal, again, seeded(layer, square(device))))


def assert_passes_agree(results, v):
    """The output is linear in V, so its product with d_out is V's with dv."""
    out, d_v = results[0], results[3]
    forward = (out * randn(*out.shape, seed=9).to(out)).sum((1, 3))
    torch.testing.assert_close(forward, (v * d_v).sum((1, 3)), atol=1e-3, rtol=0)


@on_each_device
@pytest.mark.parametrize("function", [through_sdpa, checkpointed(False)])
def test_a_compiled_layer_draws_once_for_both_passes(device, function):
    traced, inputs = compiled(function, device), square(device)
    first, second = seeded(traced, inputs), with_gradients(traced, inputs)
    assert not torch.allclose(first[0], second[0])
    assert all(map(torch.equal, first, seeded(traced, inputs)))
    for results in first, second:
        assert_passes_agree(results, inputs[2])


@needs_gpu
def test_each_replay_of_a_graph_draws_anew():
    inputs = [x.requires_grad_() for x in square("cuda")]
    d_out = randn(*inputs[0].shape, seed=9, device="cuda")

    def step():
        out = layer(*inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs, d_out)]

    step()
    graph, results = captured(step)
    outs = []
    for _ in range(2):
        graph.replay()
        assert_passes_agree(results, inputs[2].detach())
        outs.append(results[0].clone())
    assert not torch.allclose(*outs)


@on_each_device
def test_opcheck(device):
    inputs = tuple(x.requires_grad_() for x in square(device))
    options = {"dropout": 0.1, "dropout_seeds": ints([1, 2], device), "return_lse": True}
    torch.library.opcheck(torch.ops.foveal.attention.default, inputs, options)
