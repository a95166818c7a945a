"""The functions of vLLM's fork of flash_attn, on any device. docs/guide/flash-attn.md is the
manual."""

from typing import Any

import torch
from torch import Tensor

from foveal._flash3 import Call
from foveal._flash_conventions import Scores, attend_with_slopes
from foveal.flash_attn_interface import get_scheduler_metadata

__all__ = [
    "fa_version_unsupported_reason",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
    "is_fa_version_supported",
]


def is_fa_version_supported(fa_version: int, device: Any = None) -> bool:
    return fa_version in (2, 3)


def fa_version_unsupported_reason(fa_version: int, device: Any = None) -> str | None:
    is_supported = is_fa_version_supported(fa_version)
    return None if is_supported else f"fa_version is {fa_version}, expected 2 or 3"


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: list[int] | tuple[int, int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> Any:
    """Attention of packed q over packed keys, or over pages with `block_table` and `seqused_k`.

    `fa_version` decides only what `lse` [h, total_q] is for a row without keys: +inf for 2, and
    -inf for 3.
    """
    if reason := fa_version_unsupported_reason(fa_version):
        raise ValueError(reason)
    if cp_world_size != 1:
        raise NotImplementedError(f"cp_world_size is {cp_world_size}, expected 1")
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, expected 0: use foveal.flash_attn")
    call = Call(
        q=q,
        k=k,
        v=v,
        qv=q_v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_k=seqused_k,
        max_seqlen_q=max_seqlen_q,
        page_table=block_table,
        descales=(q_descale, k_descale, v_descale),
        softmax_scale=q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        causal=causal,
        window_size=window_size or (-1, -1),
        softcap=softcap,
        s_aux=s_aux,
    )
    if alibi_slopes is not None:
        result, lse = _attend_with_slopes(call, alibi_slopes, return_softmax_lse)
        result = result if out is None else out.copy_(result)
        return (result, lse) if return_softmax_lse else result
    results = call.run(return_softmax_lse, out)
    if not return_softmax_lse or fa_version == 3:
        return results
    return results[0], results[1].masked_fill(results[1].isneginf(), torch.inf)


def _attend_with_slopes(call: Call, slopes: Tensor, return_lse: bool) -> tuple[Tensor, Any]:
    if call.s_aux is not None or call.q.element_size() == 1 or call.k.element_size() == 1:
        raise NotImplementedError("alibi_slopes is given with s_aux or fp8, as no version takes it")
    q, k, v, options, _ = call.translate()
    left, right = (max(side, -1) for side in call.window_size)
    given = {name: x for name, x in options.items() if x is not None}
    scores = Scores(given, (left, 0 if call.causal else right))
    return attend_with_slopes(q, k, v, slopes, return_lse, scores)
