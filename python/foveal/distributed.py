"""Attention over keys that are spread across the ranks of a process group.

docs/guide/distributed.md is its manual. Every rank of the group has to make each call.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import foveal
from foveal import _autograd, _schema
from foveal._schema import Options
from foveal.torch import attention

__all__ = ["ring_attention", "ring_positions", "sharded_attention"]

Part = tuple[Tensor, Tensor]
#: The tags of the two transfers that a backward pass has under way at once.
_KEYS, _GRADIENTS = range(2)


class _Meeting(NamedTuple):
    """One of a rank's two chunks of queries, and one of the two chunks of keys that it holds."""

    query_chunk: int
    key_chunk: int
    k_and_v: Sequence[Tensor]
    options: Options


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
    if options.get("dropout"):
        raise NotImplementedError("dropout is given, expected none: ranks would drop alike")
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
    _refuse_gradients(alibi=alibi)
    rank, length = _rank_in(group), _agreed_length(q, k, v, group)
    if torch.is_autocast_enabled(q.device.type):  # Both passes have to see the same numbers.
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
        alibi, sinks = (None if x is None else x.float() for x in (alibi, sinks))
    options = {
        "scale": scale,
        "causal": causal,
        "window": window,
        "alibi": alibi,
        "softcap": softcap,
    }
    ring = _Ring(rank, length, group, options)
    out, lse = _RingAttention.apply(ring, q, k, v, sinks)
    return (out, lse) if return_lse else out


class _Ring(NamedTuple):
    rank: int
    length: int
    group: dist.ProcessGroup | None
    options: Options

    @property
    def size(self) -> int:
        size: int = dist.get_world_size(self.group)
        return size

    def chunks(self, step: int) -> tuple[range, range]:
        """The tokens of the keys that this rank holds at a step. At step 0 they are its own."""
        return _chunks(self.length, (self.rank - step) % self.size, self.size)

    def split(self, x: Tensor, step: int = 0) -> Sequence[Tensor]:
        parts: Sequence[Tensor] = x.split([len(chunk) for chunk in self.chunks(step)], 1)
        return parts

    def pass_on(self, held: Tensor, step: int, tag: int) -> tuple[Tensor, list[Any]]:
        """What this rank holds at the next step, once the transfers are done."""
        tokens = sum(map(len, self.chunks(step + 1)))
        arriving = held.new_empty(held.shape[0], tokens, *held.shape[2:])
        return arriving, _pass_on(held, arriving, self.group, tag)

    def steps(self, k: Tensor, v: Tensor) -> Iterator[list[_Meeting]]:
        """The next keys travel while the caller works on a step."""
        held = torch.cat([k, v], -1).contiguous()
        for step in range(self.size):
            is_last = step + 1 == self.size
            arriving, transfers = (held, []) if is_last else self.pass_on(held, step, _KEYS)
            pairs = [both.split([k.shape[-1], v.shape[-1]], -1) for both in self.split(held, step)]
            yield [
                _Meeting(n, m, pairs[m], {**self.options, "q_start": rows.start - keys.start})
                for m, keys in enumerate(self.chunks(step))
                for n, rows in enumerate(self.chunks(0))
                if not self.options["causal"] or keys.start < rows.stop
            ]
            _wait_for(transfers)
            held = arriving


class _RingAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, ring: _Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> Part:
        queries = ring.split(q)
        # The sinks over no keys are what the sums start from. This also checks the options.
        totals = [
            attention(x, k[:, :0], v[:, :0], sinks=sinks, return_lse=True, **ring.options)
            for x in queries
        ]
        dtype = totals[0][0].dtype
        for meetings in ring.steps(k, v):
            for n, _, (keys, values), options in meetings:
                part = attention(queries[n], keys, values, return_lse=True, **options)
                totals[n] = _joined(totals[n], part)
        out = torch.cat([total[0].to(dtype) for total in totals], 1)
        lse = torch.cat([total[1] for total in totals], 1)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        """The keys go round again. Their gradients follow them in f32, and so come home."""
        if torch.is_grad_enabled():
            raise NotImplementedError("create_graph is set, but Foveal has no second derivative")
        ring = ctx.ring
        q, k, v, sinks, out, lse = ctx.saved_tensors
        whole = q, out, lse, d_out, d_lse
        # This also fails before any transfer on a device that has no backward pass.
        d_sinks = _gradients(whole, k[:, :0], v[:, :0], {**ring.options, "sinks": sinks}).sinks

        rows = list(zip(*map(ring.split, whole), strict=True))
        d_q = torch.zeros_like(q, dtype=torch.float32)
        d_held = d_q.new_zeros(*k.shape[:-1], k.shape[-1] + v.shape[-1])
        for step, meetings in enumerate(ring.steps(k, v)):
            for n, m, (keys, values), options in meetings:
                part = _gradients(rows[n], keys, values, options)
                ring.split(d_q)[n].add_(part.q)
                ring.split(d_held, step)[m].add_(torch.cat([part.k, part.v], -1))
            if ring.size > 1:
                d_held, transfers = ring.pass_on(d_held, step, _GRADIENTS)
                _wait_for(transfers)
        d_k, d_v = d_held.split([k.shape[-1], v.shape[-1]], -1)
        return None, d_q, d_k, d_v, None if sinks is None else d_sinks


def _gradients(rows: Sequence[Tensor], k: Tensor, v: Tensor, options: Options) -> foveal.Gradients:
    """Some keys' share, from the rows' results over all keys."""
    q, out, lse, d_out, d_lse = rows
    given = _schema.flatten({**options, "q": q, "k": k, "v": v})
    return _autograd.backward(out, lse, d_out, d_lse, False, "sinks" in given, given)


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


def _pass_on(
    leaving: Tensor, arriving: Tensor, group: dist.ProcessGroup | None, tag: int
) -> list[Any]:
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    rank = dist.get_rank(group)
    send = dist.P2POp(dist.isend, leaving, ranks[(rank + 1) % len(ranks)], group, tag)
    receive = dist.P2POp(dist.irecv, arriving, ranks[rank - 1], group, tag)
    return list(dist.batch_isend_irecv([send, receive]))


def _wait_for(transfers: list[Any]) -> None:
    for transfer in transfers:
        transfer.wait()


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
                f"{name} requires grad, but there is no backward pass for it across ranks: "
                "detach it, or call under torch.no_grad()"
            )
