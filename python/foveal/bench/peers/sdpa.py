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
from foveal.bench.peers import autograd
from foveal.bench.peers.torch_inputs import HeadMajor, additive_masks, head_major, restore
from foveal.bench.timing import Call
from foveal.bench.workload import Workload

_REFUSALS = ("No available kernel", "No viable backend", "No execution plans")


def enter(w: Workload, sets: Sequence[Operands], kernel: str | None, fold: bool) -> Entry:
    """With `fold`, the query heads that share a key head are passed as one longer sequence."""
    if w.sinks:
        raise DeclinedError("takes no sinks")
    if w.deterministic and kernel:
        raise DeclinedError("does not promise the same gradients every time")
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
    entry = Entry(calls, partial(restore, w, sets[0].q))
    if w.train:
        learned = [[*c.args[-3:], c.keywords["attn_mask"] if w.bias else None] for c in calls]
        entry = autograd.enter_head_major(calls, learned, sets)
    if kernel:
        _decline_if_refused(entry.calls[0])
    return entry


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
