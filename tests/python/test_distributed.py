"""foveal.distributed on gloo ranks over loopback, beside one call over all the keys."""

import multiprocessing
import os
import time
import traceback
from datetime import timedelta
from unittest import mock

import pytest
from support import run_examples
from torch_support import assert_same, ints, needs_gpu, qkv, randn, torch

import foveal
from foveal import distributed
from foveal.distributed import ring_attention, ring_positions, sharded_attention

dist = torch.distributed
PATIENCE = 120

with_ranks = pytest.mark.parametrize("size", [2, 4])


def be_a_rank(work, rank, size, folder, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            backend, (folder / "store").as_uri(), timedelta(seconds=PATIENCE), size, rank
        )
        work(rank, size)
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.txt").write_text(traceback.format_exc())


def errors_of(work, size, folder, backend="gloo"):
    """Runs `work(rank, size)` in a process for each rank. None of them may hang."""
    context = multiprocessing.get_context("forkserver")
    # Otherwise each rank would spend most of its time on these imports.
    context.set_forkserver_preload(["pytest", "foveal.distributed", "torch.distributed.tensor"])
    ranks = [
        context.Process(target=be_a_rank, args=(work, rank, size, folder, backend))
        for rank in range(size)
    ]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + PATIENCE / 2
    for process in ranks:
        process.join(deadline - time.monotonic())
    exits = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
    assert exits == [0] * size
    return {int(path.stem): path.read_text() for path in folder.glob("*.txt")}


def assert_same_pair(actual, expected):
    assert_same(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], atol=1e-3, rtol=1e-3)


def decode(rank, size, device="cpu", group=None):
    heads = randn(4, device=device).abs()
    cases = [{}, {"sinks": heads}, {"causal": True, "alibi": heads}, {"window": 9, "softcap": 2.0}]
    # The first rank has no keys, and the short sequence ends before the last rank's.
    first, end = (
        max(40 * (n - 1) // (size - 1), 0) if size > 1 else 40 * n for n in (rank, rank + 1)
    )
    lengths = ints([40, 17], device)
    for dtype in torch.float32, torch.bfloat16:
        q, k, v = qkv(sq=3, sk=40, device=device, dtype=dtype)
        for options in cases:
            shard = sharded_attention(
                q, k[:, first:end], v[:, first:end], q_start=lengths - 3 - first, return_lse=True,
                kv_lengths=(lengths - first).clamp(0, end - first), group=group, **options,
            )  # fmt: skip
            whole = foveal.attention(
                q.float(), k, v, kv_lengths=lengths, return_lse=True, **options
            )
            assert shard[0].dtype == dtype
            assert_same_pair(shard, whole)


def prefill(rank, size, device="cpu", group=None):
    heads = randn(4, device=device).abs()
    cases = [
        {},
        {"causal": True, "sinks": heads, "scale": 0.3},
        {"causal": True, "window": 7, "softcap": 2.0},
        {"window": (3, 9), "alibi": heads},
    ]
    for length, dtype in (64, torch.float32), (45, torch.float16), (3, torch.float32):
        q, k, v = qkv(sq=length, sk=length, device=device, dtype=dtype)
        v = v[..., :8]
        own = ring_positions(length, group)
        for options in cases:
            out, lse = ring_attention(
                q[:, own], k[:, own], v[:, own], return_lse=True, group=group, **options
            )
            whole = foveal.attention(q.float(), k, v, return_lse=True, **options)
            assert (out.dtype, out.shape) == (dtype, (2, len(own), 4, 8))
            if len(own):
                assert_same_pair((out, lse), [x[:, own] for x in whole])


def in_pairs(rank, size):
    group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    decode(rank // 2, 2, group=group)
    prefill(rank // 2, 2, group=group)


def on_a_gpu(rank, size):
    decode(rank, size, "cuda")
    prefill(rank, size, "cuda")


def balanced_and_overlapped(rank, size):
    """Counts the visible pairs that each step computes between starting and awaiting a transfer."""
    steps, pass_on, attend = [], distributed._pass_on, distributed.attention

    def start(*arguments):
        transfers = pass_on(*arguments)
        steps.append("started")
        return [*transfers, mock.Mock(wait=lambda: steps.append("awaited"))]

    def count(q, k, v, q_start=0, **options):
        pairs = torch.ones(q.shape[1], k.shape[1]).tril(q_start).sum().int().item()
        if steps and isinstance(steps[-1], int):
            steps[-1] += pairs
        elif pairs:
            steps.append(pairs)
        return attend(q, k, v, q_start=q_start, **options)

    with mock.patch.multiple(distributed, _pass_on=start, attention=count):
        ring_attention(*qkv(sq=16, sk=16), causal=True)
    own, other = 16 * 17 // 2, 16 * 8
    assert steps == ["started", own, "awaited", *["started", other, "awaited"] * (size - 2), other]


def keys_stored_token_last(rank, size):
    q, k, v = qkv(sq=8, sk=8)
    stored = [x.contiguous(memory_format=torch.channels_last) for x in (k, v)]
    assert_same(ring_attention(q, *stored), ring_attention(q, k, v))


def manual(rank, size):
    run_examples("docs/guide/distributed.md")


def refusals(rank, size):
    q, k, v = qkv(sq=8, sk=8)
    with pytest.raises(ValueError, match="without q_start"):
        sharded_attention(q, k, v, causal=True)
    with pytest.raises(ValueError, match=r"tokens on rank \d, expected the \d+ of ring_positions"):
        ring_attention(*qkv(sq=8 + 4 * rank, sk=8 + 4 * rank))
    with pytest.raises(ValueError, match="head size or dtype on rank 1"):
        ring_attention(*qkv(sq=8, sk=8, d=16 + 8 * rank))
    learned = q.clone().requires_grad_()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(ring_attention(learned, k, v).sum(), learned, create_graph=True)
    with pytest.raises(NotImplementedError, match="alibi requires grad"):
        ring_attention(q, k, v, alibi=randn(4).requires_grad_())
    with pytest.raises(NotImplementedError, match="sinks requires grad"):
        sharded_attention(q, k, v, sinks=randn(4).requires_grad_())


def gradients_of(attend, inputs, tokens, options):
    """Of a loss on these rows of `out` and `lse`."""
    q, k, v, sinks = (x.clone().requires_grad_() for x in inputs)
    out, lse = attend(
        q[:, tokens], k[:, tokens], v[:, tokens], sinks=sinks, return_lse=True, **options
    )
    weights = randn(*q.shape, seed=7)[:, tokens, :, : v.shape[-1]]
    return torch.autograd.grad(
        (out * weights).sum() + (lse * weights[..., 0]).sum(), (q, k, v, sinks)
    )


def train(rank, size):
    cases = [{}, {"causal": True, "softcap": 2.0}, {"window": (3, 9), "alibi": randn(4).abs()}]
    for length, is_autocast in (45, False), (3, False), (16, True):
        q, k, v = qkv(sq=length, sk=length)
        inputs = q, k, v[..., :8], randn(4, seed=5)
        for options in cases:
            with torch.autocast("cpu", torch.bfloat16, enabled=is_autocast):
                ours = gradients_of(ring_attention, inputs, ring_positions(length), options)
            whole = gradients_of(foveal.torch.attention, inputs, slice(None), options)
            for got, want in zip(ours, whole, strict=True):
                dist.all_reduce(got)
                assert (got - want).norm() <= (2e-2 if is_autocast else 2e-6) * want.norm()


@with_ranks
@pytest.mark.parametrize(
    "work", [decode, prefill, train, balanced_and_overlapped, manual, refusals]
)
def test_every_rank(work, size, tmp_path):
    assert errors_of(work, size, tmp_path) == {}


def test_the_ring_takes_any_strides(tmp_path):
    assert errors_of(keys_stored_token_last, 2, tmp_path) == {}


def test_groups_within_the_world(tmp_path):
    assert errors_of(in_pairs, 4, tmp_path) == {}


@needs_gpu
def test_one_nccl_rank(tmp_path):
    assert errors_of(on_a_gpu, 1, tmp_path, "nccl") == {}


def decode_on_a_gpu(rank, size):
    decode(rank, size, "cuda")


@needs_gpu
def test_two_gloo_ranks_share_a_gpu(tmp_path):
    assert errors_of(decode_on_a_gpu, 2, tmp_path) == {}


def die_before_decoding(rank, size):
    dist.barrier()
    if rank == 1:
        os._exit(0)
    sharded_attention(*qkv())


def die_within_the_ring(rank, size):
    if rank == 1:
        distributed._pass_on = lambda *_: os._exit(0)
    ring_attention(*qkv(sq=8, sk=8), causal=True)


@with_ranks
@pytest.mark.parametrize("work", [die_before_decoding, die_within_the_ring])
def test_a_rank_that_dies_is_an_error_on_the_others(work, size, tmp_path):
    errors = errors_of(work, size, tmp_path)
    assert errors.keys() == set(range(size)) - {1}
    for error in errors.values():
        assert "foveal/distributed.py" in error
        assert "Error" in error.splitlines()[-1]
