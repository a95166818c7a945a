"""FlashInfer's paged wrappers. Their `plan` is made once, outside the timing."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import flashinfer
import numpy as np
import torch
from numpy.typing import NDArray

from foveal.bench.contender import DeclinedError, Entry
from foveal.bench.operands import Operands, stored
from foveal.bench.timing import Call
from foveal.bench.workload import Workload

_WORKSPACE_BYTES = 1 << 30
#: The channels of a latent key, and those of them that are also its value.
_MLA_SIZES = (576, 512)


class Pages(NamedTuple):
    """A batch as FlashInfer lists it: the offsets of its queries, and its pages in CSR form."""

    qo_indptr: torch.Tensor
    kv_indptr: torch.Tensor
    kv_indices: torch.Tensor
    last_page_len: torch.Tensor


def enter(w: Workload, sets: Sequence[Operands], kernels: str, cascade: bool = False) -> Entry:
    """`kernels` is FlashInfer's name for them: "fa2", or "fa3" for Hopper's."""
    if not w.page or w.dtype == "f32" or w.bias or w.fp8_q or (w.window and not w.causal):
        raise DeclinedError("takes paged caches only, with no f32, bias, fp8 q or two-sided window")
    if w.cache and not w.engine:
        raise DeclinedError("takes one fp8 scale for a whole cache")
    if kernels == "fa3" and torch.cuda.get_device_capability()[0] != 9:
        raise DeclinedError("needs a Hopper GPU")
    if kernels == "fa3" and (w.tree or w.cache or (w.d > 256 and not w.kv_shared)):
        raise DeclinedError("takes no mask, head size over 256 or fp8 cache under 16-bit queries")
    workspace = sets[0].q.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
    if cascade:
        calls = _cascade_calls(w, sets, workspace)
    else:
        calls = (_mla_calls if w.kv_shared else _paged_calls)(w, sets, workspace, kernels)
    return Entry(calls, lambda out: out.view(*sets[0].q.shape[:-1], w.dv))


def _paged_calls(
    w: Workload, sets: Sequence[Operands], workspace: torch.Tensor, kernels: str
) -> list[Call]:
    first, mask = sets[0], None
    if w.tree:
        sizes = zip(first.options["mask"], w.key_lengths().tolist(), strict=True)
        mask = torch.cat([seen[..., :keys].flatten() for seen, keys in sizes])
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, _layout(w), backend=kernels)
    wrapper.plan(
        *(*_pages(w, first, w.query_lengths(), w.key_lengths()), w.h, w.hkv, w.d, w.page),
        head_dim_vo=w.dv,
        custom_mask=mask,
        causal=w.causal,
        window_left=w.window - 1 if w.window else -1,
        q_data_type=first.q.dtype,
        kv_data_type=_cache(w, first)[0].dtype,
    )
    scales = {"k_scale": first.k.scales.item(), "v_scale": first.v.scales.item()} if w.cache else {}
    return [partial(wrapper.run, _packed(s.q), _cache(w, s), **scales) for s in sets]


def _mla_calls(
    w: Workload, sets: Sequence[Operands], workspace: torch.Tensor, kernels: str
) -> list[Call]:
    if (w.d, w.dv) != _MLA_SIZES or w.hkv > 1 or w.cache or w.window or w.tree:
        raise DeclinedError("shares keys and values only in plain MLA, of 576 and 512 channels")
    first = sets[0]
    pages = _pages(w, first, w.query_lengths(), w.key_lengths())
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(workspace, backend=kernels)
    wrapper.plan(
        qo_indptr=pages.qo_indptr,
        kv_indptr=pages.kv_indptr,
        kv_indices=pages.kv_indices,
        kv_len_arr=first.options["kv_lengths"],
        num_heads=w.h,
        head_dim_ckv=w.dv,
        head_dim_kpe=w.d - w.dv,
        page_size=w.page,
        causal=w.causal,
        sm_scale=w.d**-0.5,
        q_data_type=first.q.dtype,
        kv_data_type=first.k.dtype,
    )
    calls: list[Call] = []
    for s in sets:
        q, k = (x.split([w.dv, w.d - w.dv], -1) for x in (_packed(s.q), s.k[:, :, 0]))
        calls.append(partial(wrapper.run, q_nope=q[0], q_pe=q[1], ckv_cache=k[0], kpe_cache=k[1]))
    return calls


def _cascade_calls(w: Workload, sets: Sequence[Operands], workspace: torch.Tensor) -> list[Call]:
    """The first level is each group's prefix, and the second each sequence's own keys."""
    if not w.prefix or w.cache or w.kv_shared or w.window or w.tree or w.d != w.dv:
        raise DeclinedError("serves only plain rows with a shared prefix")
    first, groups, queries = sets[0], w.prefixes or 1, w.query_lengths()
    levels = (
        _pages(w, first, queries.reshape(groups, -1).sum(1), np.full(groups, w.prefix)),
        _pages(w, first, queries, w.key_lengths() - w.prefix, skipped=w.prefix),
    )
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(len(levels), workspace, _layout(w))
    wrapper.plan(
        *(*map(list, zip(*levels, strict=True)), w.h, w.hkv, w.d, w.page),
        causal=w.causal,
        q_data_type=first.q.dtype,
    )
    return [partial(wrapper.run, _packed(s.q), _cache(w, s)) for s in sets]


def _pages(
    w: Workload, call: Operands, queries: NDArray[Any], keys: NDArray[Any], skipped: int = 0
) -> Pages:
    """With fewer entries than sequences, each stands for a group and has its first one's pages."""
    assert w.page
    table = call.options["page_table"][:: w.b // len(keys), skipped // w.page :]
    counts = -(-keys // w.page)
    return Pages(
        table.new_tensor([0, *queries.cumsum()]),
        table.new_tensor([0, *counts.cumsum()]),
        torch.cat([row[:count] for row, count in zip(table, counts.tolist(), strict=True)]),
        table.new_tensor(keys - (counts - 1) * w.page),
    )


def _layout(w: Workload) -> str:
    return "HND" if w.heads_first else "NHD"


def _packed(q: torch.Tensor) -> torch.Tensor:
    return q.flatten(0, -3)


def _cache(w: Workload, call: Operands) -> tuple[torch.Tensor, ...]:
    pages = [stored(x).view(torch.float8_e4m3fn) if w.cache else x for x in (call.k, call.v)]
    return tuple(x.transpose(1, 2) if w.heads_first else x for x in pages)
