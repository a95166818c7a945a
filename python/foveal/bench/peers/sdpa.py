"""PyTorch's scaled_dot_product_attention, on one named kernel or on the CPU."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from foveal.bench.contender import DeclinedError, Entry
from foveal.bench.operands import Operands
from foveal.bench.peers.torch_inputs import (
    HeadMajor,
    additive_masks,
    as_tensor,
    head_major,
    restore,
    tokens_first,
)
from foveal.bench.rig import Array
from foveal.bench.timing import Call
from foveal.bench.workload import Workload

_REFUSALS = ("No available kernel", "No viable backend", "No execution plans")


def enter(w: Workload, sets: Sequence[Operands], kernel: str | None, fold: bool) -> Entry:
    """With `fold`, the query heads that share a key head are passed as one longer sequence."""
    if fold and w.h == w.hkv:
        raise DeclinedError("has no head group to fold")
    if fold and w.hides_keys and w.sq >= w.sk:
        raise DeclinedError("folding would turn a prompt's structure into a dense mask")
    inputs = [head_major(w, call) for call in sets]
    attend = partial(_attend_on, kernel) if kernel else scaled_dot_product_attention
    calls: list[partial[Any]] = []
    for (q, k, v, _), masking in zip(inputs, _masking(w, inputs, kernel, fold), strict=True):
        rows = q.view(w.b, w.hkv, -1, w.d) if fold else q
        calls.append(partial(attend, rows, k, v, enable_gqa=rows.shape[1] != w.hkv, **masking))
    if w.train:
        calls = [_training_step(w, call, s) for call, s in zip(calls, sets, strict=True)]
    if kernel:
        _decline_if_refused(calls[0])
    return Entry(calls, partial(_restore_step if w.train else restore, w, sets[0].q))


def _training_step(w: Workload, forward: partial[Any], call: Operands) -> partial[Any]:
    learned = [*forward.args[-3:], *([forward.keywords["attn_mask"]] if w.bias else [])]
    d_out = as_tensor(call.d_out).transpose(1, 2).contiguous()
    return partial(_forward_and_backward, forward, [x.requires_grad_() for x in learned], d_out)


def _forward_and_backward(
    forward: Call, learned: list[torch.Tensor], d_out: torch.Tensor
) -> list[torch.Tensor]:
    out = forward()
    return [out.detach(), *torch.autograd.grad(out, learned, d_out)[:3]]


def _restore_step(w: Workload, like: Array, results: list[torch.Tensor]) -> list[Array]:
    return [tokens_first(like, x) for x in results]


def _masking(
    w: Workload, inputs: list[HeadMajor], kernel: str | None, fold: bool
) -> list[dict[str, Any]]:
    """The cheapest way to tell this kernel which keys are hidden."""
    if w.hides_keys and w.causal and w.window is None and not w.bias and not fold:
        if w.sq == w.sk:
            return [{"is_causal": True}] * len(inputs)
        if kernel in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION"):
            from torch.nn.attention.bias import causal_lower_right  # Slow to import.

            return [{"attn_mask": causal_lower_right(w.sq, w.sk)}] * len(inputs)
    return [{"attn_mask": mask} for mask in additive_masks(w, inputs, w.h // w.hkv if fold else 1)]


def _attend_on(kernel: str, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        return scaled_dot_product_attention(*tensors, **options)


def _decline_if_refused(call: Call) -> None:
    """PyTorch gives its reasons as warnings, among remarks on the kernels that are switched off."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            call()
        except RuntimeError as error:
            if not any(refusal in str(error) for refusal in _REFUSALS):
                raise
            remarks = (str(warning.message).partition(" (Triggered")[0] for warning in caught)
            reasons = [r for r in remarks if "not used because" not in r and "disabled" not in r]
            raise DeclinedError(reasons[0] if reasons else str(error)) from None
