"""The functions of FlashAttention-3, on any device. docs/guide/flash-attn.md is the manual.

Its arguments for speed alone are accepted and not needed: `num_splits`, `pack_gqa`, `sm_margin`,
`deterministic` and `scheduler_metadata`. `s_aux`, the sinks, is from vLLM's fork.
"""

from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._cache_operators import append
from foveal._eager import EAGER
from foveal._flash3 import FP8, Call, places
from foveal._flash_conventions import check_cache_arguments, read_cache
from foveal.torch import merge

__version__ = "3.0.0"
__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention of q [b, sq, h, d] over k and v [b, sk, hkv, d], or `(out, lse [b, h, sq])`."""
    descales = q_descale, k_descale, v_descale
    scores = softmax_scale, causal, window_size, attention_chunk, softcap
    return Call(q, k, v, descales, *scores, qv=qv, s_aux=s_aux).run(return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    """The same on packed tokens, with `lse` as [h, total_q]. `seqused_q` and `seqused_k` say how
    many of a sequence's tokens are in use."""
    descales = q_descale, k_descale, v_descale
    scores = softmax_scale, causal, window_size, attention_chunk, softcap
    call = Call(q, k, v, descales, *scores, qv=qv, max_seqlen_q=max_seqlen_q, s_aux=s_aux)
    call.cu_seqlens_q, call.cu_seqlens_k = cu_seqlens_q, cu_seqlens_k
    call.seqused_q, call.seqused_k = seqused_q, seqused_k
    return call.run(return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv [b, s, 3, h, d], or [b, s, num_heads_q + 2 * hkv, d]."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        q, k, v = qkv.split([num_heads_q, *[(qkv.shape[2] - num_heads_q) // 2] * 2], 2)
    else:
        raise ValueError(
            f"qkv has shape {list(qkv.shape)}, expected [b, s, 3, h, d], or "
            "[b, s, num_heads_q + 2 * hkv, d] with num_heads_q"
        )
    descales = q_descale, k_descale, v_descale
    scores = softmax_scale, causal, window_size, attention_chunk, softcap
    return Call(q, k, v, descales, *scores).run(return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    """As `foveal.flash_attn.flash_attn_with_kvcache`. `cu_seqlens_q` and `cu_seqlens_k_new` pack q
    and the new tokens, and `rotary_seqlens` [b] are the first positions to rotate at.

    With `return_softmax_lse` the result is `(out, lse)` and two empty tensors.
    """
    descales = q_descale, k_descale, v_descale
    scores = softmax_scale, causal, window_size, attention_chunk, softcap
    call = Call(q, k_cache, v_cache, descales, *scores, qv=qv, leftpad=cache_leftpad, s_aux=s_aux)
    call.cu_seqlens_q, call.max_seqlen_q = cu_seqlens_q, max_seqlen_q
    check_cache_arguments(k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, page_table)
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    call.k, call.v, call.page_table, lengths, capacity = read_cache(
        k_cache, v_cache, cache_seqlens, cache_batch_idx, page_table, batch
    )
    call.seqused_k = lengths
    if k is not None and v is not None:
        # The kernel drops a side of the window that hides nothing.
        longest = q.shape[-3] if cu_seqlens_q is None or max_seqlen_q is None else max_seqlen_q
        is_local = 0 <= window_size[0] < capacity - 1 or 0 <= window_size[1] < longest - 1
        moves = bool(causal) or is_local or attention_chunk > 0
        table = rotary_cos, rotary_sin, bool(rotary_interleaved)
        special = qv, cu_seqlens_q, cu_seqlens_k_new, rotary_seqlens, cache_leftpad, s_aux
        is_usual = all(x is None for x in special) and not attention_chunk and k_cache.dtype != FP8
        if is_usual and not return_softmax_lse and not torch.compiler.is_compiling():
            options = call.translate()[3]
            if (out := EAGER.decode(q, call.k, call.v, options, k, v, *table, moves)) is not None:
                return out
        new = {"kv_lengths": lengths, "page_table": call.page_table, "q_offsets": cu_seqlens_k_new}
        if rotary_cos is not None:
            starts = lengths if rotary_seqlens is None else rotary_seqlens
            call.q = _rotated(q, table, _positions(q, cu_seqlens_q, starts, moves))
            new |= {"rotary": table, "positions": _positions(k, cu_seqlens_k_new, starts, True)}
        added = k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff()
        call.seqused_k = lengths + added
        _append(call, k, v, new)
    results = call.run(return_softmax_lse)
    return (*results, q.new_empty(0), q.new_empty(0)) if return_softmax_lse else results


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Joins results [parts, b, s, h, d] with their `lse` [parts, b, s, h] into `(out, lse)`."""
    merged, lse = merge(out_partial.unbind(), lse_partial.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *others: Any,
    **options: Any,
) -> Tensor:
    """An empty tensor: each of Foveal's calls makes its own schedule."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _positions(tokens: Tensor, offsets: Tensor | None, starts: Tensor, moves: bool) -> Tensor:
    owners, index = places(tokens, offsets)
    return starts[owners] + index * moves


def _rotated(q: Tensor, table: tuple[Any, ...], positions: Tensor) -> Tensor:
    """The queries are appended, as if they were keys, to a cache of one page."""
    given = (q.bfloat16() if q.dtype == FP8 else q).flatten(0, -3)
    turned = given.new_empty((1, *given.shape))
    slots = torch.arange(len(given), dtype=torch.int32, device=q.device)
    options = {"slots": slots, "rotary": table, "positions": positions.flatten()}
    append(turned, None, given, None, options)
    return turned.view(q.shape).to(q.dtype)


def _append(call: Call, k: Tensor, v: Tensor, new: dict[str, Any]) -> None:
    for name, x, cache, descale in zip(
        "kv", (k, v), (call.k, call.v), call.descales[1:], strict=True
    ):
        if cache.dtype == FP8 and x.dtype != FP8 and descale is not None:
            raise TypeError(
                f"{name} has dtype {x.dtype}, expected fp8 like its cache: divide it by "
                f"{name}_descale and convert it"
            )
    if not torch.compiler.is_compiling():  # A call that is refused writes nothing.
        *operands, options, _ = call.translate()
        foveal.workspace_bytes(*operands, **options)
    # fp8 tokens keep their codes, whatever descales they are read with.
    caches = [foveal.Quantized(x, "fp8") if x.dtype == FP8 else x for x in (call.k, call.v)]
    k, v = (x.bfloat16() if x.dtype == FP8 else x for x in (k, v))
    append(caches[0], caches[1], k, v, new)
