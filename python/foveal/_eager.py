"""Eager calls and their gradients without PyTorch's dispatcher, whose round trip with all of the
operator's arguments costs as much as several small calls."""

from typing import Any

import torch
from torch import Tensor

from foveal import _autograd, _core, _schema
from foveal._torch_library import PARALLEL


def _is_unstored(gradient: Tensor | None) -> bool:
    """Autograd may pass zeros without memory, which the dispatcher fills in."""
    return gradient is not None and gradient._is_zerotensor()


def own_mask(mask: Tensor) -> Tensor:
    """SDPA's backward pass reads a copy of a boolean mask, so a program may refill its own."""
    stored = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]
    return stored.clone().expand(mask.shape)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    """The node of a call that has already run. Its inputs after `call` are in the order of
    `foveal.Gradients`, and `bias` and `sinks` are None unless they require grad."""

    @staticmethod
    def forward(ctx: Any, call: Any, q: Tensor, k: Tensor, v: Tensor, bias: Any, sinks: Any) -> Any:
        out, lse, ctx.constants, arrays, ctx.is_sdpa = call
        ctx.names, ctx.asked = tuple(arrays), (bias is not None, sinks is not None)
        if ctx.is_sdpa and "mask" in arrays:
            arrays["mask"] = own_mask(arrays["mask"])
        # A block mask's arrays are saved so that autograd notices a change to them.
        mask = ctx.constants.get("block_mask")
        watched = [x for x in (mask.blocks, mask.bits) if isinstance(x, Tensor)] if mask else ()
        # Autograd refuses a tensor from inference mode, such as a mask that a model has cached.
        saved = [x.clone() if x.is_inference() else x for x in arrays.values()]
        ctx.save_for_backward(q, k, v, out, lse, *saved, *watched)
        if not ctx.constants.get("return_lse"):
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> Any:
        q, k, v, out, lse, *arrays = ctx.saved_tensors
        options = ctx.constants
        if arrays:
            options = options | dict(zip(ctx.names, arrays, strict=False))
        if d_out is None:
            d_out = torch.zeros_like(out)
        if not (torch.compiler.is_compiling() or _is_unstored(d_out) or _is_unstored(d_lse)):
            given = out, lse, d_out, d_lse, *ctx.asked
            if (gradients := EAGER.backward(q, k, v, options, given, ctx.is_sdpa)) is not None:
                return None, *gradients

        def turned(x: Tensor) -> Tensor:
            return x.transpose(1, 2) if ctx.is_sdpa else x

        flat = _schema.flatten(options | {"q": turned(q), "k": turned(k), "v": turned(v)})
        of_bias, of_sinks = ctx.asked
        results = turned(out), lse, turned(d_out), d_lse
        gradients = _autograd.backward(*results, of_bias, of_sinks, flat)
        return None, *map(turned, gradients[:3]), *gradients[3:]


#: The usual eager calls in C++. Each returns None for a call that it leaves to Python. It gets the
#: `apply` below `Function`'s, which only adds a slow search for `torch.func`'s tensors.
EAGER = _core.EagerTorch(torch, PARALLEL, super(torch.autograd.Function, _Attention).apply)
