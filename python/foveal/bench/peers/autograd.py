"""A PyTorch peer's forward pass, made into a step of training."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from foveal.bench.contender import Entry
from foveal.bench.operands import Operands
from foveal.bench.peers.torch_inputs import as_tensor, tokens_first
from foveal.bench.timing import Call

Forward = Callable[[], torch.Tensor]


def step(forward: Forward, learned: Sequence[torch.Tensor | None], d_out: torch.Tensor) -> Call:
    """It gives `(out, dq, dk, dv)`. `learned` starts with q, k and v, and all get gradients."""
    leaves = [x.requires_grad_() for x in learned if x is not None]

    def run() -> list[torch.Tensor]:
        out = forward()
        return [out.detach(), *torch.autograd.grad(out, leaves, d_out)[:3]]

    return run


def enter_head_major(
    forwards: Sequence[Forward],
    learned: Sequence[Sequence[torch.Tensor | None]],
    sets: Sequence[Operands],
) -> Entry:
    """For a peer whose tensors are `[b, h, s, d]`."""
    d_outs = [as_tensor(call.d_out).transpose(1, 2).contiguous() for call in sets]
    steps = [step(*each) for each in zip(forwards, learned, d_outs, strict=True)]
    return Entry(steps, lambda results: list(map(partial(tokens_first, sets[0].q), results)))
