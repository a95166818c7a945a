"""Attention with gradients and without PyTorch's dispatcher, whose two round trips with all of the
operator's arguments cost as much as ten small training steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal import _autograd, _schema
from foveal._schema import Options
from foveal._torch_library import is_intercepted

_DIFFERENTIABLE = foveal.Gradients._fields
_CONSTANTS = (type(None), bool, int, float, str, foveal.BlockMask)


def serves(options: Options) -> bool:
    """Whether the options are plain tensors and constants, and Foveal has their gradients."""
    for name, x in options.items():
        if type(x) is Tensor or type(x) is torch.nn.Parameter:
            if name == "out" or (x.requires_grad and name not in _DIFFERENTIABLE):
                return False
        elif type(x) not in _CONSTANTS and name != "window":
            return False
    return options.get("out_format") is None


def attend(compute: Callable[..., Any], qkv: list[Tensor], options: Options) -> Any:
    """`(out, lse)`. `compute(q, k, v, options)` is the forward pass."""
    tensors = {name: x for name, x in options.items() if isinstance(x, Tensor)}
    constants = {name: x for name, x in options.items() if x is not None and name not in tensors}
    return _Attention.apply(compute, constants, tuple(tensors), *qkv, *tensors.values())


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, compute: Any, constants: Options, names: tuple[str, ...], *tensors: Tensor
    ) -> Any:
        options = constants | dict(zip(names, tensors[3:], strict=True)) | {"return_lse": True}
        out, lse = compute(*tensors[:3], options)
        ctx.constants, ctx.names = constants, ("q", "k", "v", *names)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, *tensors)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        out, lse, *tensors = ctx.saved_tensors
        given = ctx.constants | dict(zip(ctx.names, tensors, strict=True))
        needs = dict(zip(ctx.names, ctx.needs_input_grad[3:], strict=True))
        d_out = torch.zeros_like(out) if d_out is None else d_out
        leading = out, lse, d_out, d_lse, needs.get("bias", False), needs.get("sinks", False)
        if torch.is_grad_enabled() or is_intercepted() or not all(map(_is_plain, (d_out, d_lse))):
            computed = torch.ops.foveal.attention_backward(*leading, **_schema.flatten(given))
        else:
            computed = _autograd.backward_pass(*leading, dict(given))
        gradients = dict(zip(_DIFFERENTIABLE, computed, strict=True))
        asked = (gradients[n].to(given[n].dtype) if needs[n] else None for n in ctx.names)
        return None, None, None, *asked


def _is_plain(x: Tensor | None) -> bool:
    """`is_grads_batched` makes tensors that have no memory of their own."""
    return x is None or (type(x) is Tensor and torch._C._has_storage(x))
