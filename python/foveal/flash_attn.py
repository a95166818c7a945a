"""The functions of the flash_attn package, version 2, on any device. docs/flash-attn.md is the
manual. `deterministic`, `num_splits` and the keys' greatest length are accepted and not needed."""

from typing import Any

import torch
from torch import Tensor

from foveal._operators import Options, append, attend, refuse_dropout

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_UNBOUNDED = 2**31 - 1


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
    refuse_dropout("dropout_p", dropout_p)
    options = _score_options(softmax_scale, causal, window_size, softcap)
    out, lse = _attend_with_slopes(q, k, v, alibi_slopes, return_attn_probs, options)
    return (out, lse, q.new_empty(0)) if return_attn_probs else out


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
    refuse_dropout("dropout_p", dropout_p)
    options = _score_options(softmax_scale, causal, window_size, softcap)
    options.update({"q_offsets": cu_seqlens_q, "max_q": int(max_seqlen_q)})
    if block_table is None:
        options.update({"kv_offsets": cu_seqlens_k})
    else:
        options.update({"page_table": block_table, "kv_lengths": cu_seqlens_k.diff()})
    out, lse = _attend_with_slopes(q, k, v, alibi_slopes, return_attn_probs, options)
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
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("cache_batch_idx and block_table are both given, expected only one")
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k and v, and rotary_cos and rotary_sin, are expected in pairs")
    if rotary_cos is not None and k is None:
        raise ValueError("rotary_cos is given without k and v, expected new keys to turn")
    if k is not None and cache_seqlens is None:
        raise ValueError("k is given without cache_seqlens, expected the slots to append at")

    # A sequence of a dense cache is one large page.
    page_table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if page_table is None and k_cache.shape[0] > q.shape[0]:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    if cache_seqlens is None and page_table is not None:
        cache_seqlens = page_table.shape[-1] * k_cache.shape[1]
    lengths: Any = cache_seqlens
    if lengths is not None and not isinstance(lengths, Tensor):
        lengths = q.new_full((q.shape[0],), lengths, dtype=torch.int32)

    options = _score_options(softmax_scale, causal, window_size, softcap)
    if k is not None and v is not None:
        if torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):
            # The caches would hide them from a backward pass, which has to fail. This adds 0.
            q = q + k[:0].sum() + v[:0].sum()
        append(
            k_cache, v_cache, k, v, lengths, page_table, rotary_cos, rotary_sin, rotary_interleaved
        )
        if rotary_cos is not None:
            steps = q.shape[1] if causal or options["window"] is not None else 1
            positions = lengths[:, None] + torch.arange(steps, device=q.device)
            q = _rotated(q, rotary_cos, rotary_sin, positions, rotary_interleaved)
        lengths = lengths + k.shape[1]
    options.update({"kv_lengths": lengths, "page_table": page_table})
    if cache_leftpad is not None:
        ranges = torch.nn.functional.pad(cache_leftpad[:, None, None], (0, 1), value=_UNBOUNDED)
        options.update({"key_ranges": ranges.expand(-1, q.shape[1], -1)})
    out, lse = _attend_with_slopes(q, k_cache, v_cache, alibi_slopes, return_softmax_lse, options)
    return (out, lse) if return_softmax_lse else out


def _unpack(name: str, packed: Tensor, parts: int) -> Any:
    if packed.ndim < 4 or packed.shape[-3] != parts:
        raise ValueError(f"{name} has shape {list(packed.shape)}, expected [..., {parts}, h, d]")
    return packed.unbind(-3)


def _score_options(
    scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float
) -> Options:
    before, after = window_size
    window = (_UNBOUNDED if before < 0 else before, _UNBOUNDED if after < 0 else after)
    return {
        "scale": scale,
        "causal": causal,
        "window": None if before < 0 and after < 0 else window,
        "softcap": softcap if softcap > 0 else None,
    }


def _rotated(q: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    rows = positions.clamp(0, cos.shape[0] - 1)[:, :, None]
    cos, sin, pairs = cos[rows].float(), sin[rows].float(), cos.shape[1]
    axis, halves = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    x, y = q[..., : 2 * pairs].unflatten(-1, halves).unbind(axis)
    turned = torch.stack([x * cos - y * sin, x * sin + y * cos], axis).flatten(-2)
    return torch.cat([turned.to(q.dtype), q[..., 2 * pairs :]], -1)


def _attend_with_slopes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    return_lse: bool,
    options: Options,
) -> tuple[Tensor, Tensor | None]:
    if slopes is not None and slopes.ndim == 2:
        out, lse = _attend_with_own_slopes(q, k, v, slopes, options)
    elif return_lse:
        out, lse = attend(q, k, v, {**options, "alibi": slopes, "return_lse": True})
    else:
        return attend(q, k, v, {**options, "alibi": slopes}), None
    # flash_attn puts the heads first, and marks a row without keys with +inf.
    return out, lse.masked_fill(lse.isneginf(), torch.inf).transpose(-1, -2).contiguous()


def _attend_with_own_slopes(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """A call has one set of slopes, so each sequence gets a call in which the others have no keys.
    That needs no lengths on the host."""
    lengths = options.get("kv_lengths")
    if "kv_offsets" in options:
        lengths = options["kv_offsets"].diff()
    elif lengths is None:
        lengths = q.new_full((q.shape[0],), k.shape[1], dtype=torch.int32)
    if len(slopes) != len(lengths):
        raise ValueError(
            f"alibi_slopes has shape {list(slopes.shape)}, expected [h] or [{len(lengths)}, h]"
        )
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]))
    lse = q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float32)
    for own_slopes, own_lengths in zip(slopes, lengths.diag(), strict=True):
        own = {"alibi": own_slopes, "kv_lengths": own_lengths, "return_lse": True}
        part = attend(q, k, v, {**options, **own})
        out = out.to(part[0].dtype) + part[0]  # Autocast may have chosen another type.
        lse = lse.maximum(part[1])
    return out, lse
