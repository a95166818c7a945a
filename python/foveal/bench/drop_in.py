"""Foveal as a model calls it: through the signature of PyTorch's SDPA, with a dense mask."""

from collections.abc import Sequence
from functools import partial

from foveal.bench.contender import Entry, chosen_route
from foveal.bench.operands import Operands
from foveal.bench.peers.torch_inputs import as_tensor, head_major, restore
from foveal.bench.workload import Workload
from foveal.torch import scaled_dot_product_attention


def enter(w: Workload, sets: Sequence[Operands]) -> Entry:
    calls = []
    for call in sets:
        q, k, v, bias = head_major(w, call)
        mask = as_tensor(call.options["mask"]) if w.pattern else bias
        calls.append(partial(scaled_dot_product_attention, q, k, v, mask, enable_gqa=w.h != w.hkv))
    return Entry(calls, partial(restore, w, sets[0].q), chosen_route(sets[0]))
