"""Two matrix products and a softmax in PyTorch, with each head group folded into the rows."""

from collections.abc import Sequence
from functools import partial

import torch

from foveal.bench.contender import DeclinedError, Entry
from foveal.bench.operands import Operands
from foveal.bench.peers.torch_inputs import additive_masks, head_major, restore
from foveal.bench.workload import Workload


def enter(w: Workload, sets: Sequence[Operands], most_scores: int = 1 << 30) -> Entry:
    if w.b * w.h * w.sq * w.sk > most_scores:
        raise DeclinedError(f"would store more than {most_scores:,} scores")
    inputs = [head_major(w, call) for call in sets]
    masks = additive_masks(w, inputs, group=1)
    calls = [
        partial(_attend, w, q.view(w.b * w.hkv, -1, w.d), k.flatten(0, 1), v.flatten(0, 1), mask)
        for (q, k, v, _), mask in zip(inputs, masks, strict=True)
    ]
    return Entry(calls, partial(restore, w, sets[0].q))


def _attend(
    w: Workload, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    scores = q.new_empty((*q.shape[:2], w.sk)).baddbmm_(q, k.mT, beta=0, alpha=w.d**-0.5)
    if mask is not None:
        scores.view(w.b, w.h, w.sq, w.sk).add_(mask)
    return scores.softmax(-1) @ v
