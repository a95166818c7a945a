"""What an engine does between two attentions: slots, turned queries, copies, and graphs of them."""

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
import foveal.torch
from foveal.flash_attn import flash_attn_with_kvcache

FORMATS = {
    "bf16": None,
    "fp8": {"per": "token"},
    "q8_0": {},
    "nvfp4": {"global_scale": torch.tensor(100.0)},
}
D = 64


def cache_of(x, format):
    if FORMATS[format] is None:
        return x.clone()
    options = {k: v.to(x.device) if torch.is_tensor(v) else v for k, v in FORMATS[format].items()}
    return foveal.quantize(x, format, **options)


def numbers(cache):
    return foveal.dequantize(cache) if isinstance(cache, foveal.Quantized) else cache.float()


def turned(x, angles):
    """In float64, with channel i and i + d / 2 as one complex number."""
    z = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * angles.double())[..., None, :]
    return torch.cat([z.real, z.imag], -1)


def plain_attention(q, k, v, visible=None):
    """Of one sequence, in float64."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / q.shape[-1] ** 0.5
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


class Engine:
    """Four requests with two pages of 4 each. A step copies a page, appends, attends and moves."""

    def __init__(self, device, format):
        kind = {"device": device, "dtype": torch.bfloat16}
        self.caches = [cache_of(randn(9, 4, 2, D, seed=n, **kind), format) for n in (5, 6)]
        self.q, self.k, self.v = (x[:, 0] for x in qkv(4, 1, 1, d=D, **kind))
        self.angles = randn(8, D // 2, device=device)
        self.rotary = self.angles.cos(), self.angles.sin()
        self.table = ints([[0, 4], [1, 5], [2, 6], [3, 7]], device)
        self.slots, self.positions, self.lengths = torch.zeros(3, 4, dtype=torch.int32).to(device)
        self.offsets = ints([0, 1, 2, 3, 4], device)
        self.copied, self.moved = ints([[8], [0]], device), ints([[1, -1], [35, 0]], device)

    def schedule(self, lengths):
        """The requests after those of `lengths` are padding."""
        padding = 4 - len(lengths)
        slots = [(row + n // 4 * 4) * 4 + n % 4 for row, n in enumerate(lengths)]
        self.slots.copy_(ints(slots + [-1] * padding))
        self.positions.copy_(ints(lengths + [1 << 20] * padding))
        self.lengths.copy_(ints([n + 1 for n in lengths] + [0] * padding))
        self.offsets.copy_(torch.arange(5).clamp(max=len(lengths)))

    def step(self, library=foveal.torch):
        library.copy_pages(*self.caches, self.copied[0], self.copied[1])
        turning = {"rotary": self.rotary, "positions": self.positions, "q": self.q}
        q = library.append(*self.caches, self.k, self.v, slots=self.slots, **turning)
        layout = {"q_offsets": self.offsets, "page_table": self.table, "kv_lengths": self.lengths}
        out = library.attention(q, *self.caches, max_q=1, **layout)
        library.move_tokens(*self.caches, self.moved[0], self.moved[1])
        return out

    def assert_matches(self, other):
        assert all(map(torch.equal, map(numbers, self.caches), map(numbers, other.caches)))


@on_each_device
def test_a_step_attends_to_the_turned_new_key(device):
    engine, lengths = Engine(device, "bf16"), [2, 7, 0]
    keys, values = (x.clone() for x in engine.caches)
    keys[0], values[0] = keys[8], values[8]
    engine.schedule(lengths)
    out = engine.step()
    for row, n in enumerate(lengths):
        q, new_key = (turned(x[row], engine.angles[n]).bfloat16() for x in (engine.q, engine.k))
        k, v = (x[engine.table[row].long()].flatten(0, 1)[:n] for x in (keys, values))
        k, v = torch.cat([k, new_key[None]]), torch.cat([v, engine.v[row, None]])
        assert_same(out[row], plain_attention(q[None], k, v)[0])
    assert not out[3].any()
    assert torch.equal(engine.caches[1][8, 3], values[0, 1])


@on_each_device
@pytest.mark.parametrize("format", FORMATS)
def test_a_step_compiles_as_a_full_graph(device, format):
    engine, eager = Engine(device, format), Engine(device, format)
    step = compiled(engine.step, device)
    for lengths in [2, 7, 0, 4], [3, 1, 1]:
        engine.schedule(lengths), eager.schedule(lengths)
        assert torch.equal(step(), eager.step(foveal))
        engine.assert_matches(eager)


@needs_gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_graph_for_4_requests_is_replayed_with_3(format):
    engine, eager = Engine("cuda", format), Engine("cuda", format)
    engine.schedule([2, 7, 0, 4]), eager.schedule([2, 7, 0, 4])
    engine.step(), eager.step()
    graph, out = captured(engine.step)
    engine.schedule([3, 1, 1]), eager.schedule([3, 1, 1])
    out.fill_(torch.nan)
    graph.replay()
    assert torch.equal(out, eager.step(foveal))
    assert not out[3].any()
    engine.assert_matches(eager)
    foveal.check()
    engine.slots[1] = 36
    graph.replay()
    with pytest.raises(ValueError, match=r"slots .* token 1"):
        foveal.check()


@on_each_device
def test_opcheck(device):
    cache = foveal.quantize(randn(2, 4, 2, 16, device=device), "fp8", per="token")
    caches = cache.data, "fp8", cache.scales, None, randn(2, 4, 2, 16, device=device), *[None] * 3
    (q, k, v), table = qkv(2, 1, 1, device=device), randn(4, 8, device=device)
    lengths = ints([1, 0], device)
    written = {"q_out": torch.zeros_like(q), "new_lengths": torch.zeros_like(lengths)}
    options = {"kv_lengths": lengths, "cos": table, "sin": table, "q": q, **written}
    torch.library.opcheck(torch.ops.foveal.append.default, (*caches, k, v), options)
    for operator in torch.ops.foveal.copy_pages, torch.ops.foveal.move_tokens:
        torch.library.opcheck(operator.default, (*caches, lengths, 1 - lengths))


@on_each_device
def test_compiled_queries_are_turned_in_place_and_lengths_counted(device):
    (q, k, _), angles = qkv(2, 3, 3, device=device), randn(8, 8, device=device)
    cache, lengths, after = torch.zeros(2, 8, 2, 16).to(device), *ints([[5, 0], [0, 0]], device)
    rotary = foveal.Rotary(angles.cos(), angles.sin())
    expected = turned(q, torch.stack([angles[5:], angles[:3]]))

    def step(q, lengths, after):
        foveal.torch.append(
            cache, None, k, None, kv_lengths=lengths, new_lengths=after, rotary=rotary, q=q, q_out=q
        )

    compiled(step, device)(q, lengths.clone(), after := after.clone())
    assert_same(q, expected)
    assert after.tolist() == [8, 3]


@on_each_device
def test_queries_are_turned_inside_a_fused_projection(device):
    fused, angles = randn(3, 12, 16, device=device).bfloat16(), randn(3, 8, device=device)
    before, slots = fused.clone(), ints([0, 1, 2], device)
    (q, k, v), caches = fused.split([8, 2, 2], 1), fused.new_zeros(2, 1, 3, 2, 16)
    rotary = angles.cos(), angles.sin()
    assert (
        foveal.append(*caches, k, v, slots=slots, rotary=rotary, positions=slots, q=q, q_out=q) is q
    )
    assert_same(torch.cat([q, caches[0, 0]], 1), turned(before[:, :10], angles))
    assert torch.equal(fused[:, 8:], before[:, 8:])
    assert torch.equal(caches[1, 0], v)


@on_each_device
def test_a_compiled_append_does_not_saturate_fitted_scales(device):
    cache, new = foveal.quantize(randn(1, 4, 2, 16, device=device), "fp8"), randn(1, 2, 16) * 1e3
    step = compiled(foveal.torch.append, device)
    with pytest.raises(ValueError, match='per="token"'):
        step(cache, None, new.to(device), None, slots=ints([1], device))


def test_a_gradient_is_not_dropped():
    cache, new = torch.zeros(1, 4, 2, 16), randn(1, 2, 16).requires_grad_()
    with pytest.raises(RuntimeError, match="no_grad"):
        foveal.torch.append(cache, None, new, None, slots=ints([1]))
    assert not cache.any()


@on_each_device
def test_flash_attn_runs_no_kernel_of_pytorch(device):
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if not function.is_view and "empty" not in function.name():
                seen.append(function.name())
            return function(*arguments, **(options or {}))

    seen, kind = [], {"device": device, "dtype": torch.bfloat16}
    (q, k, v), caches, table = qkv(2, 2, 2, **kind), qkv(**kind)[1:], randn(9, 8, **kind)
    lengths = ints([4, 0], device)
    with Recorder():
        flash_attn_with_kvcache(q, *caches, k, v, table, table, lengths)
    assert seen == ["foveal::append", "foveal::attention"]


@on_each_device
def test_only_slot_3_changes_for_slots_3_and_minus_1(device):
    new = randn(2, 2, 16, device=device, dtype=torch.bfloat16)
    tokens_first = torch.ones(2, 4, 2, 16).to(new)
    heads_first = torch.ones(2, 2, 4, 16).to(new).transpose(1, 2)
    expected = tokens_first.clone()
    expected[0, 3] = new[0]
    layout = {"page_table": ints([[1, 0]], device), "kv_lengths": ints([8], device)}
    for cache in tokens_first, heads_first:
        foveal.append(cache, None, new, None, slots=ints([3, -1], device))
        assert torch.equal(cache, expected)
        out = foveal.attention(new[None], cache, cache, **layout)
        assert_same(out[0], plain_attention(new, *[expected.flatten(0, 1)] * 2))


@on_each_device
def test_fp8_scales_apply_once_and_an_unwritten_tail_not_at_all(device):
    q, k, v = (x[0] for x in qkv(1, 1, 3, d=D, device=device, dtype=torch.bfloat16))
    k, v = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in (k, v))
    caches = [
        foveal.Quantized(torch.full((2, 16, 2, D), 0x7F).to(device, torch.uint8), "fp8", scale)
        for scale in torch.tensor([0.5, 0.25], device=device)
    ]
    foveal.append(*caches, k / 2, v / 4, slots=ints([16, 17, 18], device))
    assert torch.equal(caches[0].data[1, :3].view(torch.float8_e4m3fn).to(k.dtype), k)
    layout = {"page_table": ints([[1]], device), "kv_lengths": ints([3], device)}
    assert_same(foveal.attention(q[None], *caches, **layout)[0], plain_attention(q, k / 2, v / 4))


@on_each_device
def test_an_empty_prefix_weighs_nothing(device):
    q, k, v = qkv(2, 4, 36, device=device)
    prefix = foveal.attention(q, k, v, kv_lengths=ints([0, 32], device), return_lse=True)
    own = foveal.attention(q, k[:, 32:], v[:, 32:], return_lse=True)
    out, _ = foveal.merge([prefix[0], own[0]], [prefix[1], own[1]])
    assert_same(out[0], plain_attention(q[0], k[0, 32:], v[0, 32:]))
    assert_same(out[1], plain_attention(q[1], k[1], v[1]))


@on_each_device
def test_each_draft_token_has_its_own_window(device):
    kind = {"device": device, "dtype": torch.bfloat16}
    q, k, v = qkv(2, 8, 8, h=2, hkv=1, d=256, **kind)
    caches = [cache_of(randn(140, 16, 1, 256, seed=n, **kind), "fp8") for n in (5, 6)]
    table = torch.arange(140, dtype=torch.int32, device=device).view(70, 2).T
    before, after = ints([1100, 1019], device), ints([0, 0], device)
    foveal.append(*caches, k, v, kv_lengths=before, page_table=table, new_lengths=after)
    out = foveal.attention(q, *caches, kv_lengths=after, page_table=table, causal=True, window=1024)
    for row, length in enumerate(before.tolist()):
        keys, values = (numbers(x[table[row].long()]).flatten(0, 1) for x in caches)
        behind = (length + torch.arange(8)[:, None] - torch.arange(1120)).to(device)
        visible = (behind >= 0) & (behind < 1024)
        assert_same(out[row], plain_attention(q[row], keys, values, visible))
