"""PyTorch's `scaled_dot_product_attention` in Foveal's terms: its broadcasting, its masks and the
strides of its result. binding/torch_sdpa.cpp is a short cut for the usual eager call."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from foveal._eager import own_mask
from foveal._operators import Options, attend, split_mask
from foveal._schema import as_number
from foveal._torch_library import is_intercepted

#: How a result lies in memory: as the query does, contiguous, or with tokens before heads.
Order = Literal["query", "heads", "tokens"]

_FUSES_THREE_AXES = torch._fused_sdp_choice(*[torch.empty(1, 1, 8, device="cpu")] * 3) != 0


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    options: Options
    #: `attn_mask`, unless an option stands for it.
    mask: Tensor | None
    #: Of PyTorch's result.
    shape: tuple[int, ...]


def translate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Call:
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
    q = _with_one_batch_axis(query, batch, heads).transpose(1, 2)
    k = _with_one_batch_axis(key, batch, kv_heads).transpose(1, 2)
    v = _with_one_batch_axis(value, batch, kv_heads).transpose(1, 2)
    if attn_mask is not None and len(batch) > 1:
        attn_mask = _with_one_batch_axis(attn_mask, batch, -1)
    mask, bias = split_mask(attn_mask)
    scale = as_number("scale", scale)
    options = {"scale": scale, "causal": is_causal, "q_start": q_start, "mask": mask, "bias": bias}
    if dropout_p:
        options["dropout"] = float(dropout_p)
    return Call(q, k, v, options, attn_mask, shape[-rank:])


def compute(call: Call, query: Tensor, order: Order) -> Tensor:
    q, k, v, options, _, shape = call
    if q.shape[2] == 0:  # The batch of inputs with three axes.
        return query.new_empty(shape)
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if trains and options.get("mask") is not None and not is_intercepted():
        options = options | {"mask": own_mask(options["mask"])}
    if order == "tokens":
        return attend(q, k, v, options).transpose(1, 2)
    if order == "heads" or query.is_contiguous():
        out = attend(q, k, v, options, heads_first=shape[-2] > 1).transpose(1, 2)
        return out if len(shape) == 4 else out.view(shape)
    # `empty_like` keeps the order of the query's axes, and closes the gaps of a slice.
    layout = query if q.is_contiguous() else torch.empty_like(query, device="meta")
    heads_first = layout.is_contiguous()
    out = attend(q, k, v, options, heads_first).transpose(1, 2)
    out = out if len(shape) == 4 else out[0]
    if heads_first or layout.transpose(-2, -3).is_contiguous():
        return out
    return torch.empty_like(query, dtype=out.dtype).copy_(out)


def order_on_host(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Order:
    """The result of PyTorch's fused kernel follows the query. Its other results are contiguous."""
    q, k, v = query.shape, key.shape, value.shape
    if len(q) not in (3, 4) or k != v or len(k) != len(q) or q[:-3] != k[:-3] or q[-3] < k[-3]:
        return "heads"
    if k[-2] == 0 or not query.stride(-1) == key.stride(-1) == value.stride(-1) == 1:
        return "heads"
    if len(q) == 3:
        return "query" if _FUSES_THREE_AXES else "heads"
    return "query" if mask is None or mask.ndim != 3 or not query.is_cpu else "heads"


def _read_causal_bias(bias: Any, query: Tensor, key: Tensor) -> tuple[Tensor | None, int | None]:
    """A mask of torch.nn.attention.bias, which holds no values, as a mask or else a `q_start`."""
    rows, columns = bias.seq_len_q, bias.seq_len_kv
    if bias.variant.name == "UPPER_LEFT" or rows == columns:
        return None, 0
    if (rows, columns) == (query.shape[-2], key.shape[-2]):
        return None, None
    return query.new_ones((rows, columns), dtype=torch.bool).tril(columns - rows), 0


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
