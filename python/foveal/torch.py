"""Foveal as a PyTorch operator. docs/guide/torch.md is its manual."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import foveal
from foveal import _cache_operators, _export, _sdpa
from foveal._eager import EAGER
from foveal._flex import flex_attention
from foveal._operators import attend, refuse_tangents
from foveal._switch import disable, enable, is_enabled

__all__ = [
    "append",
    "attention",
    "copy_pages",
    "disable",
    "enable",
    "flex_attention",
    "is_enabled",
    "merge",
    "move_tokens",
    "scaled_dot_product_attention",
]


_Function = TypeVar("_Function", bound=Callable[..., Any])


def _typed_as(model: _Function) -> Callable[[Any], _Function]:
    def decorate(function: Any) -> _Function:
        function.__signature__ = inspect.signature(model)
        return cast(_Function, function)

    return decorate


@_typed_as(foveal.attention)
def attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """`foveal.attention`, with the same layout and options, as an operator that PyTorch can
    differentiate, compile, export and autocast. Without `dropout_seed`, dropout follows
    PyTorch's generator."""
    if _export.is_recorded_by_name(q, k, v):
        return _export.record_attention(attention, q, k, v, options)
    return attend(q, k, v, options)


def merge(outs: Iterable[Tensor], lses: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """`foveal.merge` as an operator that PyTorch can differentiate and compile."""
    outs, lses = list(outs), list(lses)
    refuse_tangents(outs, lses)
    out, lse = torch.ops.foveal.merge(outs, lses)
    return out, lse


@_typed_as(foveal.append)
def append(k_cache: Any, v_cache: Any, k: Tensor, v: Tensor | None, **options: Any) -> Any:
    """`foveal.append` as an operator that PyTorch can compile and export."""
    return _cache_operators.append(k_cache, v_cache, k, v, options)


def copy_pages(k_cache: Any, v_cache: Any, sources: Tensor, destinations: Tensor) -> None:
    """`foveal.copy_pages` as an operator."""
    _cache_operators.move("copy_pages", k_cache, v_cache, sources, destinations)


def move_tokens(k_cache: Any, v_cache: Any, sources: Tensor, destinations: Tensor) -> None:
    """`foveal.move_tokens` as an operator."""
    _cache_operators.move("move_tokens", k_cache, v_cache, sources, destinations)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query: [..., h, sq, d]. The axes before the last two broadcast among query, key and value.
        key: [..., h, sk, d].
        value: [..., h, sk, dv].
        attn_mask: Broadcasts to [..., h, sq, sk]. True is visible, and floats are added.
        dropout_p: The probability that a weight is dropped, in training and outside it.
        is_causal: Query i sees the keys j <= i.
        scale: The default is d ** -0.5.
        enable_gqa: Key and value may have any number of heads that divides h.
    """
    if dropout_p == 0 and not is_dynamo_compiling():
        out = EAGER.sdpa(query, key, value, attn_mask, is_causal, scale, enable_gqa)
        if out is not None:
            return out
    given = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if _export.is_recorded_by_name(query, key, value, attn_mask) or _export.is_traced_for_onnx():
        return _export.record_sdpa(scaled_dot_product_attention, *given)
    call = _sdpa.translate(*given)
    if dropout_p and query.is_cpu:  # PyTorch has no fused kernel for it.
        return _sdpa.compute(call, query, "heads")
    return _sdpa.compute(call, query, _sdpa.order_on_host(query, key, value, call.mask))
