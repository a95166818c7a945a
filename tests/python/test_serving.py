"""What an inference engine passes: DeepSeek V3.2's cache, trees of drafts and int64 slots."""

import numpy as np
import pytest
import torch

import foveal
import foveal.torch

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture(params=DEVICES)
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(out, expected):
    assert (out.double() - expected).norm() < 6e-3 * expected.norm()


def softmax_of(q, k, v, visible=None):
    """One sequence in float64, with one key head."""
    scores = torch.einsum("qhd,kd->hqk", q.double(), k.double()) * q.shape[-1] ** -0.5
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,kd->qhd", scores.softmax(-1), v.double())


def packed_by_hand(x):
    """[..., 576] as 656 bytes, and the numbers that those stand for."""
    blocks = x[..., :512].float().unflatten(-1, (4, 128)).cpu()
    scales = blocks.abs().amax(-1, keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    rotary = x[..., 512:].bfloat16().cpu()
    parts = codes.flatten(-2), scales.flatten(-2), rotary
    numbers = torch.cat([(codes.float() * scales).flatten(-2), rotary.float()], -1)
    return torch.cat([p.view(torch.uint8) for p in parts], -1).to(x.device), numbers.to(x.device)


def test_ds_mla_has_the_bytes_of_deepseek_v3_2(device):
    x = torch.randn(3, 4, 1, 576) * torch.logspace(-3, 3, 576)
    rows, numbers = packed_by_hand(x)
    cache = foveal.quantize(x, "fp8_ds_mla")
    assert cache.shape == x.shape
    assert torch.equal(cache.data, rows)
    assert torch.equal(foveal.dequantize(cache), numbers)
    assert torch.equal(foveal.dequantize(cache[1:, ..., :512]), numbers[1:, ..., :512])


def test_ds_mla_is_appended_moved_and_attended(device):
    cache = foveal.Quantized(torch.full((5, 16, 1, 656), 0x7F, dtype=torch.uint8), "fp8_ds_mla")
    x = torch.randn(19, 1, 576, dtype=torch.bfloat16)
    foveal.append(cache, None, x, None, slots=torch.tensor([*range(48, 64), 0, 1, 2]))
    foveal.copy_pages(cache, None, torch.tensor([0]), torch.tensor([1]))
    q = torch.randn(1, 1, 16, 576, dtype=torch.bfloat16)
    out = foveal.attention(
        q, cache, cache[..., :512], page_table=int32([[3, 1]]), kv_lengths=int32([19])
    )
    keys = packed_by_hand(x)[1][:, 0]
    assert_close(out[0], softmax_of(q[0], keys, keys[:, :512]))


def test_ds_mla_is_refused_at_other_sizes():
    with pytest.raises(ValueError, match="head size 128, expected 576"):
        foveal.quantize(np.zeros((1, 128), np.float32), "fp8_ds_mla")
    with pytest.raises(IndexError, match="whole rows or :512"):
        foveal.Quantized(np.zeros((1, 656), np.uint8), "fp8_ds_mla")[..., :256]


def test_int64_slots_and_positions_are_as_int32(device):
    k, angles = torch.randn(2, 1, 8), torch.randn(9, 4)
    rotary = foveal.Rotary(angles.cos(), angles.sin())
    caches = torch.zeros(2, 2, 4, 1, 8)
    for cache, dtype in zip(caches, (torch.int32, torch.int64), strict=True):
        slots, positions = torch.tensor([[3, -1], [7, 0]], dtype=dtype)
        foveal.append(cache, None, k, None, slots=slots, positions=positions, rotary=rotary)
        assert cache.flatten(0, 1).any(-1).nonzero()[:, 0].tolist() == [3]
        foveal.move_tokens(cache, None, slots, positions)
        assert cache.flatten(0, 1).any(-1).nonzero()[:, 0].tolist() == [3, 7]
    assert torch.equal(*caches)


@pytest.mark.parametrize("slot", [2**32 + 3, -(2**32) + 3, 2**32 - 1])
def test_a_slot_beyond_int32_names_no_other(device, slot):
    cache = torch.zeros(2, 4, 1, 8)

    def append():
        foveal.append(cache, None, torch.ones(1, 1, 8), None, slots=torch.tensor([slot]))
        foveal.check()

    with pytest.raises(ValueError, match="slots"):
        append()
    assert not cache.any()


def test_packed_trees_follow_each_sequences_last_keys(device):
    q, k = torch.randn(7, 4, 64).half(), torch.randn(2, 90, 1, 64).half()
    trees = (torch.rand(2, 4, 4) < 0.5) | torch.eye(4, dtype=torch.bool)
    out = foveal.attention(
        q, k, k, tree_mask=trees, q_offsets=int32([0, 4, 7]), kv_lengths=int32([66, 3])
    )
    for index, (rows, keys) in enumerate([(slice(0, 4), 66), (slice(4, 7), 3)]):
        drafts = rows.stop - rows.start
        visible = torch.ones(drafts, keys, dtype=torch.bool)
        visible[:, -drafts:] = trees[index, :drafts, :drafts]
        own = k[index, :keys, 0]
        assert_close(out[rows], softmax_of(q[rows], own, own, visible))


@pytest.mark.parametrize("shape", [(2, 3, 9), (3, 3, 3), (3, 1), (2, 1, 3, 3)])
def test_a_tree_of_another_shape_is_refused(shape):
    q, k = np.zeros((2, 3, 1, 8), np.float32), np.zeros((2, 9, 1, 8), np.float32)
    with pytest.raises(ValueError, match=r"tree_mask has shape .* sq, sq\]|expected \[sq, sq\]"):
        foveal.attention(q, k, k, tree_mask=np.ones(shape, bool))


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
@pytest.mark.parametrize("format", [None, "fp8"])
@pytest.mark.parametrize("batch", [6, 96])
def test_a_replayed_graph_follows_other_prefixes(format, batch):
    torch.manual_seed(0)
    pages, page = 160, 16
    k, v = torch.randn(2, batch * pages, page, 4, 128, dtype=torch.bfloat16, device="cuda")
    if format:
        k, v = foveal.quantize(k, format), foveal.quantize(v, format)
    q = torch.randn(batch, 16, 128, dtype=torch.bfloat16, device="cuda")
    own = torch.arange(batch * pages, dtype=torch.int32, device="cuda").view(batch, pages)
    table, lengths = own.clone(), torch.full_like(own[:, 0], pages * page)
    offsets = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
    options = {"page_table": table, "kv_lengths": lengths, "q_offsets": offsets, "max_q": 1}
    step, graph = foveal.Step(), torch.cuda.CUDAGraph()
    foveal.attention(q, k, v, **options, step=step)
    with torch.cuda.graph(graph):
        outs = [foveal.attention(q, k, v, **options, step=step) for layer in range(3)]

    for groups, shared, requests in [(1, 128, batch), (3, 70, batch - 1), (1, 0, 2), (2, 150, 5)]:
        table.copy_(own)
        table[:, :shared] = own[torch.arange(batch) % groups, :shared]
        lengths.random_(shared * page, pages * page + 1)
        offsets.copy_(torch.arange(batch + 1).clamp(max=requests))
        graph.replay()
        expected = foveal.attention(q, k, v, **options).double()
        for out in outs:
            assert not out[requests:].any()
            for row in range(requests):
                assert_close(out[row], expected[row])


def test_a_compiled_call_gets_its_step(device, monkeypatch):
    q, k = torch.randn(3, 1, 2, 64).half(), torch.randn(3, 900, 1, 64).half()
    lengths = int32([900, 1, 400])
    expected = foveal.attention(q, k, k, kv_lengths=lengths).double()
    seen, attention = set(), foveal.attention

    def spy(*operands, **options):
        seen.add(options.get("step"))
        return attention(*operands, **options)

    def layer(q, k, lengths, step):
        return foveal.torch.attention(q, k, k, kv_lengths=lengths, step=step)

    monkeypatch.setattr(foveal, "attention", spy)
    backend = "cudagraphs" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for step in foveal.Step(), foveal.Step():
        seen.clear()
        for _ in range(3):
            step.reset()
            assert_close(compiled(q, k, lengths, step).clone(), expected)
        assert seen == {step}


@pytest.mark.parametrize("option", [{"window": 4}, {"alibi": np.ones(1, np.float32)}])
def test_a_tree_is_refused_with_options_that_go_by_the_place_in_the_cache(option):
    q, k = np.ones((1, 3, 1, 8), np.float32), np.ones((1, 9, 1, 8), np.float32)
    with pytest.raises(ValueError, match="not by its depth"):
        foveal.attention(q, k, k, causal=True, tree_mask=np.eye(3, dtype=bool), **option)
