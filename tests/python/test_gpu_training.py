"""The backward pass on CUDA at sizes that keep every multiprocessor busy for many steps, which the
float64 reference of the conformance suite cannot afford. Races and waits show only here."""

import pytest
from torch_support import captured, ints, needs_gpu, torch

import foveal

pytestmark = needs_gpu

ROUTES = [
    route
    for device in foveal.devices()
    for route in device.routes
    if device.device == "cuda:0" and route.endswith(".backward")
]
on_each_route = pytest.mark.parametrize("route", ROUTES)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def operands(b, sq, sk, h, hkv, d, dv=None, **kind):
    torch.manual_seed(0)
    shapes = (sq, h, d), (sk, hkv, d), (sk, hkv, dv or d), (sq, h, dv or d)
    return [normal(b, *shape, **kind) for shape in shapes]


def backward(q, k, v, d_out, route, **options):
    out, lse = foveal.attention(q, k, v, return_lse=True, **options)
    has_bias = "bias" in options
    return lambda: foveal.attention_backward(
        q, k, v, out, lse, d_out, bias_gradient=has_bias, route=route, **options
    )


def in_f32(q, k, v, d_out, visible, bias=None):
    leaves = [x.float().requires_grad_() for x in (q, k, v, bias) if x is not None]
    keys, values = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in leaves[1:3])
    scores = torch.einsum("bqhd,bkhd->bhqk", leaves[0], keys) * q.shape[3] ** -0.5 + sum(leaves[3:])
    out = torch.einsum("bhqk,bkhd->bqhd", scores.where(visible, -torch.inf).softmax(-1), values)
    return torch.autograd.grad(out, leaves, d_out.float())


def assert_right_and_repeatable(run, exact, runs=3):
    first = run()
    for name, got, want in zip(first._fields, first, exact, strict=False):
        # By token, so that one wrong tile cannot hide among the rest.
        errors, sizes = (x.flatten(2).norm(dim=2) for x in (got - want, want))
        assert (errors <= 0.02 * (sizes + sizes.mean())).all(), name
        assert errors.norm() <= 0.005 * sizes.norm(), name
    for _ in range(runs):
        assert all(map(torch.equal, run()[: len(exact)], first[: len(exact)]))


def positions(sq, sk):
    return torch.arange(sk - sq, sk, device="cuda")[:, None], torch.arange(sk, device="cuda")


@on_each_route
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        (2, 2100, 2100, 16, 4, 128),
        (40, 300, 520, 12, 12, 64),
        (60, 200, 400, 4, 4, 32),
        (1, 3000, 3000, 8, 1, 96),
        (2, 2050, 2050, 8, 8, 192, 128),
        (1, 4100, 4100, 8, 4, 256),
        (1, 4100, 4100, 8, 2, 512),
    ],
    ids=str,
)
def test_many_tiles(route, causal, sizes):
    inputs = operands(*sizes)
    i, j = positions(*sizes[1:3])
    exact = in_f32(*inputs, (j <= i) | (not causal))
    assert_right_and_repeatable(backward(*inputs, route, causal=causal), exact)


@on_each_route
def test_thirty_runs_give_the_same_bits(route):
    inputs = operands(2, 1000, 1000, 16, 2, 128, dtype=torch.float16)
    i, j = positions(1000, 1000)
    run = backward(*inputs, route, window=(300, 40))
    assert_right_and_repeatable(run, in_f32(*inputs, (j >= i - 300) & (j <= i + 40)), runs=30)


@on_each_route
@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("form", ["mask", "block_mask", "bias"])
def test_tiles_that_a_mask_hides(route, d, form):
    inputs = operands(1, 2500, 4500, 4, 2, d)
    i, j = positions(2500, 4500)
    visible = (torch.rand(4, 45, 24, device="cuda") < 0.2)[:, i // 100, j // 192] | (i == j)
    if form == "bias":
        bias = normal(*visible.shape).where(visible, -torch.inf)
        options, exact = {"bias": bias}, in_f32(*inputs, visible, bias)
    else:
        mask = foveal.BlockMask.from_dense(visible[None]) if form == "block_mask" else visible[None]
        options, exact = {form: mask}, in_f32(*inputs, visible)
    assert_right_and_repeatable(backward(*inputs, route, **options), exact)


@on_each_route
@pytest.mark.parametrize("d", [64, 80, 256])
def test_documents_as_key_ranges(route, d):
    inputs = operands(1, 9000, 9000, 2, 1, d)
    i, j = positions(9000, 9000)
    ends = ints([0, 70, 90, 1500, 1600, 5000, 9000], "cuda")
    document = torch.bucketize(i, ends, right=True)
    first, end = ends[document - 1], ends[document]
    ranges = torch.cat([first, end], 1)[None]
    exact = in_f32(*inputs, (j >= first) & (j < end))
    assert_right_and_repeatable(backward(*inputs, route, key_ranges=ranges), exact)


@on_each_route
@pytest.mark.parametrize("shape", [(1, 4, 392, 392), (1, 1, 392, 392), (70, 4, 1, 392)], ids=str)
@pytest.mark.parametrize("d", [32, 128])
def test_a_shared_bias(route, shape, d):
    inputs = operands(70, 392, 392, 4, 4, d)
    bias = normal(*shape)
    exact = in_f32(*inputs, torch.tensor(True, device="cuda"), bias)
    assert_right_and_repeatable(backward(*inputs, route, bias=bias), exact)


@on_each_route
def test_a_graph_replays_with_other_documents(route):
    q, k, v, d_out = (x[0] for x in operands(1, 3000, 3000, 8, 2, 128))
    offsets = ints([0, 1000, 2000, 2500, 3000], "cuda")
    packing = {"q_offsets": offsets, "kv_offsets": offsets, "causal": True}
    backward(q, k, v, d_out, route, **packing)()
    graph, found = captured(lambda: backward(q, k, v, d_out, route, **packing)())
    offsets.copy_(ints([0, 1, 1, 1777, 3000]))
    i, j = positions(3000, 3000)
    same = torch.bucketize(i, offsets, right=True) == torch.bucketize(j, offsets, right=True)

    def replay():
        graph.replay()
        return found._make(x if x is None else x[None].clone() for x in found)

    exact = in_f32(q[None], k[None], v[None], d_out[None], same & (j <= i))
    assert_right_and_repeatable(replay, exact)


@on_each_route
@pytest.mark.parametrize("name", ["q_offsets", "kv_offsets"])
def test_offsets_that_overlap_are_an_error_and_no_wait_for_a_turn(route, name):
    q, k, v, d_out = (x[0] for x in operands(1, 1000, 1000, 4, 2, 64))
    packing = {each: ints([0, 300, 600, 1000], "cuda") for each in ("q_offsets", "kv_offsets")}
    run = backward(q, k, v, d_out, route, **packing)
    foveal.check()
    packing[name].copy_(ints([0, 900, 100, 2**31 - 1]))
    run()
    with pytest.raises(ValueError, match=name):
        foveal.check()


@on_each_route
def test_batch_invariance_holds_for_gradients(route):
    inputs = operands(9, 700, 700, 8, 1, 128)
    options = {"causal": True, "batch_invariant": True}
    together = backward(*inputs, route, **options)()
    alone = backward(*(x[4:5] for x in inputs), route, **options)()
    assert all(torch.equal(x[4:5], y) for x, y in zip(together[:3], alone[:3], strict=True))
