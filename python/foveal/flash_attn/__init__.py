"""The functions of the flash_attn package, version 2, on any device. docs/guide/flash-attn.md
is the manual. `deterministic` and `num_splits` are accepted and not needed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from foveal._cache_operators import append
from foveal._eager import EAGER
from foveal._flash_conventions import (
    UNBOUNDED,
    attend_with_slopes,
    check_cache_arguments,
    check_slopes,
    read_cache,
    read_scores,
)
from foveal._operators import refuse_tangents

#: That of flash_attn whose interface this has. Programs choose their arguments by it.
__version__ = "2.8.3"
__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _ignoring_autocast(function: _Function) -> _Function:
    """flash_attn computes in the type that it is given."""

    @functools.wraps(function)
    def call(q: Tensor, *arguments: Any, **options: Any) -> Any:
        device = "cpu" if q.is_cpu else "cuda"
        if not torch.is_autocast_enabled(device):
            return function(q, *arguments, **options)
        with torch.autocast(device, enabled=False):
            return function(q, *arguments, **options)

    return cast(_Function, call)


@_ignoring_autocast
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q [b, sq, h, d] over k and v [b, sk, hkv, d].

    With `return_attn_probs` the result is `(out, lse [b, h, sq], an empty tensor)`.
    """
    if q.ndim != 4 or k.ndim != 4:
        raise ValueError(f"q and k have {q.ndim} and {k.ndim} axes, expected 4")
    scores = read_scores(softmax_scale, causal, window_size, softcap, q.shape[1], k.shape[1])
    if dropout_p:
        scores.options["dropout"] = float(dropout_p)
    out, lse = attend_with_slopes(q, k, v, alibi_slopes, return_attn_probs, scores)
    return (out, lse, q.new_empty(0)) if return_attn_probs else out


@_ignoring_autocast
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention of packed q [total_q, h, d] over k and v [total_k, hkv, d], or over pages
    [pages, page, hkv, d] with `block_table`. Its `lse` is [h, total_q]."""
    scores = read_scores(softmax_scale, causal, window_size, softcap, max_seqlen_q, max_seqlen_k)
    options = scores.options
    options.update({"q_offsets": cu_seqlens_q, "max_q": int(max_seqlen_q)})
    if dropout_p:
        options["dropout"] = float(dropout_p)
    if block_table is None:
        options.update({"kv_offsets": cu_seqlens_k})
    else:
        options.update({"page_table": block_table, "kv_lengths": cu_seqlens_k.diff()})
    out, lse = attend_with_slopes(q, k, v, alibi_slopes, return_attn_probs, scores)
    return (out, lse, q.new_empty(0)) if return_attn_probs else out


def flash_attn_qkvpacked_func(qkv: Tensor, *arguments: Any, **options: Any) -> Any:
    """`flash_attn_func` on qkv [b, s, 3, h, d]."""
    q, k, v = _unpack("qkv", qkv, 3)
    return flash_attn_func(q, k, v, *arguments, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    """`flash_attn_func` on kv [b, sk, 2, hkv, d]."""
    k, v = _unpack("kv", kv, 2)
    return flash_attn_func(q, k, v, *arguments, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *arguments: Any, **options: Any
) -> Any:
    """`flash_attn_varlen_func` on qkv [total, 3, h, d]."""
    q, k, v = _unpack("qkv", qkv, 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *arguments, **options
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    """`flash_attn_varlen_func` on kv [total_k, 2, hkv, d]."""
    k, v = _unpack("kv", kv, 2)
    return flash_attn_varlen_func(q, k, v, *arguments, **options)


@_ignoring_autocast
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches, and attends to what the caches then hold.

    Args:
        q: [b, sq, h, d].
        k_cache, v_cache: [sequences, capacity, hkv, d], or [pages, page, hkv, d].
        k, v: [b, new, hkv, d], the tokens to append.
        rotary_cos, rotary_sin: [positions, r / 2]. They turn q and k. New key i stands at position
            `cache_seqlens + i`. So does query i if it is causal or windowed, and otherwise every
            query stands at `cache_seqlens`.
        cache_seqlens: An int or [b]. The slots in use before the call, left padding included.
        cache_batch_idx: [b]. The sequence of the cache that each of q's uses, or else the first b.
        cache_leftpad: [b]. The slot of each sequence's first key.
        block_table: [b, n]. Each sequence's pages, of any size.
    """
    if q.ndim != 4 or k_cache.ndim != 4:
        raise ValueError(f"q and k_cache have {q.ndim} and {k_cache.ndim} axes, expected 4")
    check_cache_arguments(k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, block_table)
    k_cache, v_cache, page_table, lengths, capacity = read_cache(
        k_cache, v_cache, cache_seqlens, cache_batch_idx, block_table, q.shape[0]
    )
    scores = read_scores(softmax_scale, causal, window_size, softcap, q.shape[1], capacity)
    options = scores.options
    options["page_table"] = page_table
    if cache_leftpad is not None:
        ranges = torch.nn.functional.pad(cache_leftpad[:, None, None], (0, 1), value=UNBOUNDED)
        options["key_ranges"] = ranges.expand(-1, q.shape[1], -1)
    check_slopes(alibi_slopes, q.shape[0], q.shape[2])
    if k is not None and v is not None:
        if alibi_slopes is None and not return_softmax_lse and not torch.compiler.is_compiling():
            options["kv_lengths"] = lengths
            rotary = rotary_cos, rotary_sin, bool(rotary_interleaved), scores.window != (-1, -1)
            if (out := EAGER.decode(q, k_cache, v_cache, options, k, v, *rotary)) is not None:
                return out
        refuse_tangents(q, k, v, alibi_slopes)
        new = {"kv_lengths": lengths, "page_table": page_table}
        new["new_lengths"] = lengths.new_empty(lengths.shape)
        if rotary_cos is not None:
            new.update({"rotary": (rotary_cos, rotary_sin, bool(rotary_interleaved)), "q": q})
            if scores.window == (-1, -1) and q.shape[1] > 1 and lengths.ndim == 1:
                new["q_positions"] = lengths[:, None].expand(-1, q.shape[1])
        q = _append_before_attention(q, k_cache, v_cache, k, v, new, alibi_slopes, options)
        lengths = new["new_lengths"]
    options["kv_lengths"] = lengths
    out, lse = attend_with_slopes(q, k_cache, v_cache, alibi_slopes, return_softmax_lse, scores)
    return (out, lse) if return_softmax_lse else out


def _unpack(name: str, packed: Tensor, parts: int) -> Any:
    if packed.ndim < 4 or packed.shape[-3] != parts:
        raise ValueError(f"{name} has shape {list(packed.shape)}, expected [..., {parts}, h, d]")
    return packed.unbind(-3)


def _append_before_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    new: dict[str, Any],
    slopes: Tensor | None,
    options: dict[str, Any],
) -> Any:
    """Returns the queries, rotated if `new` says so. One launch does all of it."""
    planned = {name: options.get(name) for name in ("key_ranges", "scale", "softcap", "window")}
    planned.update({"planned_q": q, "alibi": slopes})
    if not torch.is_grad_enabled():
        turned = append(k_cache, v_cache, k, v, new, planned)
        return q if turned is None else turned
    with torch.no_grad():
        turned = _append_before_attention(q, k_cache, v_cache, k, v, new, slopes, options)
    # The caches would hide these from a backward pass, which has to fail.
    hidden = [x for x in (q, k, v, *new.get("rotary", ())[:2]) if x.requires_grad]
    return torch.ops.foveal.without_gradient(turned.detach(), hidden) if hidden else turned
