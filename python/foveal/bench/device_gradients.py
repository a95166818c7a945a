"""Gradients in float64 on a GPU, where a long row would take the host's reference minutes."""

import torch
from torch import Tensor

from foveal.bench.workload import Workload


def exact_gradients(
    w: Workload,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> list[Tensor]:
    """dq, dk and dv of one whole sequence and key head, whose arrays are `[1, s, heads, d]`."""
    leaves = q, k, v = [x.detach().double().requires_grad_() for x in (q, k, v)]
    queries, keys = (torch.arange(n, device=q.device) for n in (w.sq, w.sk))
    for head in range(q.shape[2]):
        scores = q[0, :, head] @ k[0, :, 0].T * w.d**-0.5
        if bias is not None:
            scores = scores + bias[0, head % bias.shape[1]]
        if w.hides_keys:
            scores = scores.masked_fill(~w.is_visible(0, queries[:, None], keys), -torch.inf)
        # Without sinks the last column takes the weight of a row that sees no key, and of no other.
        sink = scores.new_tensor(-1e30) if sinks is None else sinks[head].double()
        weights = torch.cat([scores, sink.expand(w.sq, 1)], 1).softmax(1)[:, :-1]
        (weights @ v[0, :, 0] * d_out[0, :, head]).sum().backward()
    return [x.grad for x in leaves if x.grad is not None]
