"""Foveal as a PyTorch operator. docs/guide/torch.md is its manual."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

import foveal
from foveal import _cache_operators
from foveal._operators import attend, refuse_dropout, refuse_tangents, split_mask

__all__ = [
    "append",
    "attention",
    "copy_pages",
    "merge",
    "move_tokens",
    "scaled_dot_product_attention",
]


_Function = TypeVar("_Function", bound=Callable[..., Any])


def _typed_as(model: _Function) -> Callable[[Any], _Function]:
    def decorate(function: Any) -> _Function:
        function.__signature__ = inspect.signature(model)
        return cast(_Function, function)

    return decorate


@_typed_as(foveal.attention)
def attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """`foveal.attention`, with the same layout and options, as an operator that PyTorch can
    differentiate, compile, export and autocast."""
    return attend(q, k, v, options)


def merge(outs: Iterable[Tensor], lses: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """`foveal.merge` as an operator that PyTorch can differentiate and compile."""
    outs, lses = list(outs), list(lses)
    refuse_tangents(outs, lses)
    out, lse = torch.ops.foveal.merge(outs, lses)
    return out, lse


@_typed_as(foveal.append)
def append(k_cache: Any, v_cache: Any, k: Tensor, v: Tensor | None, **options: Any) -> Any:
    """`foveal.append` as an operator that PyTorch can compile and export."""
    return _cache_operators.append(k_cache, v_cache, k, v, options)


def copy_pages(k_cache: Any, v_cache: Any, sources: Tensor, destinations: Tensor) -> None:
    """`foveal.copy_pages` as an operator."""
    _cache_operators.move("copy_pages", k_cache, v_cache, sources, destinations)


def move_tokens(k_cache: Any, v_cache: Any, sources: Tensor, destinations: Tensor) -> None:
    """`foveal.move_tokens` as an operator."""
    _cache_operators.move("move_tokens", k_cache, v_cache, sources, destinations)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, without dropout.

    Args:
        query: [..., h, sq, d]. The axes before the last two broadcast among query, key and value.
        key: [..., h, sk, d].
        value: [..., h, sk, dv].
        attn_mask: Broadcasts to [..., h, sq, sk]. True is visible, and floats are added.
        dropout_p: Must be 0.
        is_causal: Query i sees the keys j <= i.
        scale: The default is d ** -0.5.
        enable_gqa: Key and value may have any number of heads that divides h.
    """
    refuse_dropout("dropout_p", dropout_p)
    for name, x in ("query", query), ("key", key), ("value", value):
        if x.is_nested:
            raise TypeError(f"{name} is nested, expected a plain tensor: see attention's q_offsets")
        if x.ndim < 2:
            raise ValueError(f"{name} has shape {list(x.shape)}, expected [..., tokens, channels]")
    q_start: int | None = 0
    if hasattr(attn_mask, "variant"):
        if is_causal:
            raise ValueError("attn_mask is a CausalBias and is_causal is set, expected only one")
        attn_mask, q_start = _read_causal_bias(attn_mask, query, key)
        is_causal = attn_mask is None

    batch, heads, kv_heads = _broadcast_sizes(query, key, value, enable_gqa)
    shape = (*batch, heads, query.shape[-2], value.shape[-1])
    rank = max(query.ndim, key.ndim, value.ndim)
    if heads == 0:  # The batch of inputs with three axes.
        return query.new_empty(shape[-rank:])
    q = _with_one_batch_axis(query, batch, heads).transpose(1, 2)
    k = _with_one_batch_axis(key, batch, kv_heads).transpose(1, 2)
    v = _with_one_batch_axis(value, batch, kv_heads).transpose(1, 2)
    if attn_mask is not None and len(batch) > 1:
        attn_mask = _with_one_batch_axis(attn_mask, batch, -1)
    mask, bias = split_mask(attn_mask)
    if isinstance(scale, Tensor):
        scale = scale.item()
    options = {"scale": scale, "causal": is_causal, "q_start": q_start, "mask": mask, "bias": bias}
    if query.is_contiguous() or not _follows_query(query, key, value, attn_mask):
        out = attend(q, k, v, options, heads_first=shape[-2] > 1).transpose(1, 2)
        return out if rank == 4 else out.view(shape[-rank:])
    # `empty_like` keeps the order of the query's axes, and closes the gaps of a slice.
    layout = query if q.is_contiguous() else torch.empty_like(query, device="meta")
    heads_first = layout.is_contiguous()
    out = attend(q, k, v, options, heads_first).transpose(1, 2)
    out = out if rank == 4 else out[0]
    if heads_first or layout.transpose(-2, -3).is_contiguous():
        return out
    return torch.empty_like(query, dtype=out.dtype).copy_(out)


def _read_causal_bias(bias: Any, query: Tensor, key: Tensor) -> tuple[Tensor | None, int | None]:
    """A mask of torch.nn.attention.bias, which holds no values, as a mask or else a `q_start`."""
    rows, columns = bias.seq_len_q, bias.seq_len_kv
    if bias.variant.name == "UPPER_LEFT" or rows == columns:
        return None, 0
    if (rows, columns) == (query.shape[-2], key.shape[-2]):
        return None, None
    return query.new_ones((rows, columns), dtype=torch.bool).tril(columns - rows), 0


def _follows_query(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether PyTorch would run a fused kernel, whose result has its axes in the query's order.
    Its other results are contiguous."""
    q, k, v = query.shape, key.shape, value.shape
    if len(q) not in (3, 4) or k != v or len(k) != len(q) or q[:-3] != k[:-3] or q[-3] < k[-3]:
        return False
    if k[-2] == 0 or not query.stride(-1) == key.stride(-1) == value.stride(-1) == 1:
        return False
    if len(q) == 4:
        return mask is None or mask.ndim != 3 or not query.is_cpu
    # Only its later versions fuse inputs of three axes.
    tiny = torch.zeros(2, 2, 8, device="cpu").transpose(0, 1)
    return not torch.ops.aten.scaled_dot_product_attention(tiny, tiny, tiny).is_contiguous()


def _broadcast_sizes(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], int, int]:
    """The batch's axes, the query heads and the key heads."""
    shapes = query.shape, key.shape, value.shape
    batch = shapes[0][:-3]
    if not batch == shapes[1][:-3] == shapes[2][:-3]:
        batch = torch.broadcast_shapes(*[shape[:-3] for shape in shapes])
    heads, k_heads, v_heads = [shape[-3] if len(shape) > 2 else 1 for shape in shapes]
    kv_heads = max(k_heads, v_heads)
    if enable_gqa:
        if k_heads != v_heads:
            kv_heads = math.lcm(k_heads, v_heads)
        return batch, heads, kv_heads
    most = max(heads, kv_heads)
    if any(count != 1 and count != most for count in (heads, k_heads, v_heads)):
        raise ValueError(
            f"query, key and value have {heads}, {k_heads} and {v_heads} heads, expected equal "
            "numbers or 1, or enable_gqa=True"
        )
    return batch, most, kv_heads


def _with_one_batch_axis(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """`x` as [b, heads, rows, columns], a view unless its strides forbid. -1 keeps its heads."""
    if len(batch) == 1 and x.ndim == 4 and x.shape[:2] == (batch[0], heads):
        return x
    x = x[(None,) * max(3 - x.ndim, 0)]
    if 1 < x.shape[-3] < heads:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    x = x.expand(*batch, heads, -1, -1)
    return x.reshape(math.prod(batch), *x.shape[-3:])
