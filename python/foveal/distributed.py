"""Attention over keys that are spread across the ranks of a process group.

docs/guide/distributed.md is its manual. Every rank of the group has to make each call.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import foveal
from foveal.torch import attention

__all__ = ["ring_attention", "ring_positions", "sharded_attention"]

Part = tuple[Tensor, Tensor]


def sharded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Any:
    """Decoding: all ranks have the same queries and get the same result, over all ranks' keys.

    Args:
        q: The same on every rank.
        k, v: This rank's keys and values, in any layout. It may have none.
        sinks: The same on every rank. They count once.
        options: Those of `foveal.torch.attention`, for this rank's keys. `q_start` counts from this
            rank's first key, and `causal`, `window` and `alibi` need it.
    """
    _refuse_gradients(q=q, k=k, v=v, sinks=sinks, **options)
    by_position = options.get("window") is not None or options.get("alibi") is not None
    if (by_position or options.get("causal")) and options.get("q_start") is None:
        raise ValueError(
            "causal, window or alibi is given without q_start, expected the position of query 0 "
            "counted from this rank's first key"
        )
    own_sinks = sinks if _rank_in(group) == 0 else None
    out, lse = attention(q, k, v, sinks=own_sinks, return_lse=True, **options)
    # One exchange, of a few rows.
    parts = _gather(torch.cat([out.float(), lse[..., None]], -1), group)
    total, lse = foveal.merge([x[..., :-1] for x in parts], [x[..., -1] for x in parts])
    return (total.to(out.dtype), lse) if return_lse else total.to(out.dtype)


def ring_positions(length: int, group: dist.ProcessGroup | None = None) -> Tensor:
    """The tokens of a prompt that this rank holds in `ring_attention`, in order."""
    chunks = _chunks(length, _rank_in(group), dist.get_world_size(group))
    return torch.cat([torch.arange(chunk.start, chunk.stop) for chunk in chunks])


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | tuple[int, int] | None = None,
    alibi: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """Prefill: each rank has the tokens `ring_positions(length)` of q, k and v [b, s, heads, d],
    and gets their rows of the result. The options are `foveal.attention`'s, for the whole prompt.
    """
    _refuse_gradients(q=q, k=k, v=v, alibi=alibi, sinks=sinks)
    rank, size = _rank_in(group), dist.get_world_size(group)
    length = _agreed_length(q, k, v, group)
    options: dict[str, Any] = {
        "scale": scale,
        "causal": causal,
        "window": window,
        "alibi": alibi,
        "softcap": softcap,
        "return_lse": True,
    }
    own = _chunks(length, rank, size)
    queries = q.split([len(chunk) for chunk in own], 1)
    # The sinks over no keys are what the sums start from. This also checks the options.
    totals = [attention(x, k[:, :0], v[:, :0], sinks=sinks, **options) for x in queries]
    dtype = totals[0][0].dtype

    held = torch.cat([k, v], -1).contiguous()
    for step in range(size):
        source = (rank - step) % size
        # The next keys travel while these are worked on.
        arriving, transfers = held, []
        if step + 1 < size:
            tokens = sum(map(len, _chunks(length, (source - 1) % size, size)))
            arriving = held.new_empty(held.shape[0], tokens, *held.shape[2:])
            transfers = _pass_on(held, arriving, group)
        chunks = _chunks(length, source, size)
        for keys, both in zip(chunks, held.split(list(map(len, chunks)), 1), strict=True):
            pair = both.split([k.shape[-1], v.shape[-1]], -1)
            for n, rows in enumerate(own):
                if not causal or keys.start < rows.stop:
                    part = attention(queries[n], *pair, q_start=rows.start - keys.start, **options)
                    totals[n] = _joined(totals[n], part)
        for transfer in transfers:
            transfer.wait()
        held = arriving

    out = torch.cat([total[0].to(dtype) for total in totals], 1)
    return (out, torch.cat([total[1] for total in totals], 1)) if return_lse else out


def _chunks(length: int, rank: int, size: int) -> tuple[range, range]:
    """An early and a late one of 2 * size chunks, so that all ranks have equal causal work."""

    def chunk(n: int) -> range:
        return range(length * n // (2 * size), length * (n + 1) // (2 * size))

    return chunk(rank), chunk(2 * size - 1 - rank)


def _agreed_length(q: Tensor, k: Tensor, v: Tensor, group: dist.ProcessGroup | None) -> int:
    """The prompt's length. Shards that do not fit are refused on every rank, not waited for."""
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"q, k and v have {q.ndim}, {k.ndim} and {v.ndim} axes, expected 4")
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    if k.dtype not in dtypes or v.dtype != k.dtype:
        raise TypeError(f"k and v are {k.dtype} and {v.dtype}, expected one of f32, f16 and bf16")
    layout = [k.shape[0], *k.shape[2:], v.shape[3], dtypes.index(k.dtype)]
    own = torch.tensor([q.shape[1], k.shape[1], v.shape[1], *layout], device=q.device)
    shards = torch.stack(_gather(own, group)).tolist()
    length: int = sum(shard[0] for shard in shards)
    for rank, shard in enumerate(shards):
        expected = sum(map(len, _chunks(length, rank, len(shards))))
        if shard[:3] != [expected] * 3:
            raise ValueError(
                f"q, k and v have {shard[:3]} tokens on rank {rank}, expected the {expected} of "
                f"ring_positions({length})"
            )
        if shard[3:] != shards[0][3:]:
            raise ValueError(
                f"k or v has another batch, head count, head size or dtype on rank {rank} than on "
                "rank 0, expected the same"
            )
    return length


def _pass_on(leaving: Tensor, arriving: Tensor, group: dist.ProcessGroup | None) -> list[Any]:
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    rank = dist.get_rank(group)
    send = dist.P2POp(dist.isend, leaving, ranks[(rank + 1) % len(ranks)], group)
    receive = dist.P2POp(dist.irecv, arriving, ranks[rank - 1], group)
    return list(dist.batch_isend_irecv([send, receive]))


def _gather(own: Tensor, group: dist.ProcessGroup | None) -> list[Tensor]:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group)
    return parts


def _joined(total: Part, part: Part) -> Part:
    """In f32, so that rounding errors do not grow with the number of ranks."""
    return foveal.merge([total[0].float(), part[0].float()], [total[1], part[1]])


def _rank_in(group: dist.ProcessGroup | None) -> int:
    rank: int = dist.get_rank(group)
    if rank < 0:
        raise ValueError("group does not have this process, expected one that it is a rank of")
    return rank


def _refuse_gradients(**inputs: Any) -> None:
    """An exchange would cut them off from the result, and their gradients would read as zeros."""
    for name, x in inputs.items():
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name} requires grad, but there is no backward pass across ranks: "
                "call under torch.no_grad()"
            )
