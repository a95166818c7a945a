"""The derivative of attention's backward pass, for gradient penalties and the like.

Foveal has no kernel for it. It is PyTorch's own arithmetic, with the scores in memory.
"""

from typing import Any

import torch
from torch import Tensor

from foveal import _schema

#: The arguments of `attention_backward` that come before the call's.
_LEADING = ("result", "lse", "d_out", "d_lse", "bias_gradient", "sinks_gradient")
_NAMES = (*_LEADING, *_schema.BACKWARD_NAMES)
#: What `scaled_dot_product_attention` uses, and what only says how the first pass runs.
_SERVED = {
    *("q", "k", "v", "scale", "causal", "q_start", "mask", "bias"),
    *("dropout", "dropout_seed", "dropout_seeds"),
    *("batch_invariant", "max_q"),
    *("result", "lse", "d_out", "bias_gradient"),
}
_CHANNELS_AT_ONCE = 128


def _dropout_factors(given: dict[str, Any]) -> Tensor:
    """What each weight was multiplied by: the result of equal weights over one-hot values."""
    (b, sq, h, _), sk = given["q"].shape, given["k"].shape[1]
    zero = given["q"].new_zeros(1, dtype=torch.float32)
    q, k = zero.expand(b, sq, h, 1), zero.expand(b, sk, 1, 1)
    options = {name: x for name, x in given.items() if name.startswith("dropout")}
    parts = [
        torch.ops.foveal.attention(q, k, v[:, None].expand(b, -1, -1, -1), **options)[0]
        for v in torch.eye(sk, dtype=zero.dtype, device=zero.device).split(_CHANNELS_AT_ONCE, 1)
    ]
    return torch.cat(parts, -1).transpose(1, 2) * sk


def _attention(given: dict[str, Any], factors: Tensor | float) -> Tensor:
    q, k, v = (given[name].float().transpose(1, 2) for name in "qkv")
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    # A weight of 0 times NaN is NaN, so a key that is not finite counts only through its scores.
    is_spoiled = ~(k.isfinite().all(-1) & v.isfinite().all(-1))[..., None]
    k, v = k.masked_fill(is_spoiled, 0), v.masked_fill(is_spoiled, 0)
    bias = given.get("bias", q.new_zeros(()))
    scores = q @ k.mT * given.get("scale", q.shape[-1] ** -0.5) + bias
    is_hidden = bias.isneginf().expand(scores.shape)
    if "mask" in given:
        is_hidden = is_hidden | ~given["mask"]
    if "causal" in given:
        sq, sk = scores.shape[-2:]
        later = is_hidden.new_ones((sq, sk)).triu(given.get("q_start", sk - sq) + 1)
        is_hidden = is_hidden | later
    scores = scores.masked_fill(is_spoiled.mT, torch.nan).masked_fill(is_hidden, -torch.inf)
    is_empty = is_hidden.all(-1, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_hidden, 0)
    return (weights * factors @ v).transpose(1, 2).to(given["q"].dtype)


def differentiate(inputs: list[Any], incoming: tuple[Tensor | None, ...]) -> tuple[Any, ...]:
    """`inputs` are those of `attention_backward`, and `incoming` the gradients of its results."""
    given = {n: x for n, x in zip(_NAMES, inputs, strict=True) if x is not None and x is not False}
    if others := sorted(given.keys() - _SERVED):
        raise NotImplementedError(f"there is no second derivative with {' or '.join(others)}")
    names = [name for name in ("q", "k", "v", "bias") if name in given]
    factors = _dropout_factors(given) if given.get("dropout") and given["k"].shape[1] else 1.0

    def first_derivative(d_out: Tensor, *operands: Tensor) -> Any:
        def forward(*varied: Tensor) -> Tensor:
            return _attention(given | dict(zip(names, varied, strict=True)), factors)

        return torch.func.vjp(forward, *operands)[1](d_out)

    operands = [given[name] for name in names]
    # A gradient that was not asked for is empty.
    cotangents = tuple(
        torch.zeros_like(x) if of_x is None or of_x.shape != x.shape else of_x.to(x.dtype)
        for x, of_x in zip(operands, incoming, strict=False)
    )
    gradients = torch.func.vjp(first_derivative, given["d_out"], *operands)[1](cotangents)
    by_name = dict(zip(("d_out", *names), gradients, strict=True))
    return tuple(by_name.get(name) for name in _NAMES)
