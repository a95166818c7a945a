"""PyTorch's FlexAttention, compiled for the row's shapes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from foveal.bench.contender import DeclinedError, Entry
from foveal.bench.operands import Operands
from foveal.bench.peers import autograd
from foveal.bench.peers.torch_inputs import as_tensor, head_major, restore
from foveal.bench.workload import Workload


def enter(w: Workload, sets: Sequence[Operands]) -> Entry:
    if w.deterministic and w.bias:
        raise DeclinedError("sums a bias's gradient in no fixed order")
    inputs = [head_major(w, call) for call in sets]
    # After a few shapes the compiler would give up and run the slow eager form.
    torch.compiler.reset()
    attend = torch.compile(
        _with_sinks if w.sinks else flex_attention, dynamic=False, fullgraph=True
    )

    def visible(sequence: Any, _head: Any, query: Any, key: Any) -> Any:
        return w.is_visible(sequence, query, key)

    device = inputs[0].q.device
    blocks = create_block_mask(visible, w.masks, 1, w.sq, w.sk, device) if w.hides_keys else None
    sinks = [as_tensor(sets[0].options["sinks"]).detach()] if w.sinks else []
    calls = [
        partial(attend, *sinks, q, k, v, _adding(w, bias), blocks, enable_gqa=w.h != w.hkv)
        for q, k, v, bias in inputs
    ]
    if w.train:
        return autograd.enter_head_major(calls, [[*each, *sinks] for each in inputs], sets)
    return Entry(calls, partial(restore, w, sets[0].q))


def _with_sinks(sinks: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    out, lse = flex_attention(*arguments, return_lse=True, **options)
    return (out * (lse - sinks[:, None]).sigmoid()[..., None]).to(out.dtype)


def _adding(w: Workload, bias: torch.Tensor | None) -> Callable[..., Any] | None:
    if bias is None:
        return None
    if w.bias == "heads":
        return lambda score, _sequence, head, query, key: score + bias[0, head, query, key]
    if w.bias is True:
        return lambda score, sequence, _head, query, key: score + bias[sequence, 0, query, key]
    return lambda score, sequence, head, query, key: score + bias[sequence, head, query, key]
