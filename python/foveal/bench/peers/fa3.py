"""FlashAttention-3, whose layouts are Foveal's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import flash_attn_interface as fa3

from foveal.bench.contender import DeclinedError, Entry
from foveal.bench.operands import Operands
from foveal.bench.peers import autograd
from foveal.bench.timing import Call
from foveal.bench.workload import Workload


def enter(w: Workload, sets: Sequence[Operands]) -> Entry:
    if w.dtype == "f32" or w.bias or w.pattern or w.tree or w.sinks or w.d > 256:
        raise DeclinedError("takes no f32, bias, mask, sinks or head size over 256")
    return Entry([_step(w, call) if w.train else partial(_attend, w, call) for call in sets])


def _step(w: Workload, call: Operands) -> Call:
    q, k, v = (x.detach() for x in (call.q, call.k, call.v))
    return autograd.step(partial(_attend, w, replace(call, q=q, k=k, v=v)), [q, k, v], call.d_out)


def _attend(w: Workload, call: Operands) -> Any:
    reach = w.window - 1 if w.window else -1
    window = (reach, 0 if w.causal and w.window else reach)
    # With no splits named it chooses their number itself.
    options = {"causal": w.causal, "window_size": window, "num_splits": 0}
    if w.train:
        options |= {"num_splits": 1, "deterministic": w.deterministic}
    given = call.options
    if w.is_packed:
        options |= {"cu_seqlens_q": given["q_offsets"], "max_seqlen_q": given["max_q"]}
    if w.page:
        attend = fa3.flash_attn_with_kvcache
        options |= {"page_table": given["page_table"], "cache_seqlens": given["kv_lengths"]}
    elif w.is_packed:
        attend = fa3.flash_attn_varlen_func
        options |= {"cu_seqlens_k": given["kv_offsets"], "max_seqlen_k": w.sk}
    else:
        attend = fa3.flash_attn_func
    return attend(call.q, call.k, call.v, **options)
