"""PyTorch's FlexAttention, compiled for the row's shapes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from foveal.bench.contender import Entry
from foveal.bench.operands import Operands
from foveal.bench.peers.torch_inputs import head_major, restore
from foveal.bench.workload import Workload


def enter(w: Workload, sets: Sequence[Operands]) -> Entry:
    inputs = [head_major(w, call) for call in sets]
    # After a few shapes the compiler would give up and run the slow eager form.
    torch.compiler.reset()
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def visible(sequence: Any, _head: Any, query: Any, key: Any) -> Any:
        return w.is_visible(sequence, query, key)

    device = inputs[0].q.device
    blocks = create_block_mask(visible, w.masks, 1, w.sq, w.sk, device) if w.hides_keys else None
    calls = [
        partial(attend, q, k, v, _adding(w, bias), blocks, enable_gqa=w.h != w.hkv)
        for q, k, v, bias in inputs
    ]
    return Entry(calls, partial(restore, w, sets[0].q))


def _adding(w: Workload, bias: torch.Tensor | None) -> Callable[..., Any] | None:
    if bias is None:
        return None
    whole = bias.expand(w.b, w.h, w.sq, w.sk)
    return lambda score, sequence, head, query, key: score + whole[sequence, head, query, key]
