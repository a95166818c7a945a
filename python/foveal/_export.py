"""`foveal.torch` under `torch.fx` and `torch.onnx.export`, which cannot use its operators."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from foveal._operators import Options

_STANDARD_OPTIONS = ("scale", "causal", "q_start", "mask", "bias", "softcap")
#: They change how a result is computed, and not what it is.
_HINTS = ("max_q", "step", "batch_invariant", "backend", "route")


def is_recorded_by_name(*tensors: Any) -> bool:
    """Whether `torch.fx` is tracing these, or the ONNX exporter is at work."""
    if torch.compiler.is_compiling():
        # The flag itself, since Dynamo takes `is_in_onnx_export()` as False.
        flags = sys.modules.get("torch.onnx._internal.exporter._flags")
        return flags is not None and flags._is_onnx_exporting
    return _proxy_among(tensors) is not None


def is_traced_for_onnx() -> bool:
    """By the exporter that `dynamo=False` chooses, which knows SDPA but not ONNX's `Attention`."""
    return bool(
        not torch.compiler.is_compiling()
        and torch._C._is_tracing()
        and torch.onnx.is_in_onnx_export()
    )


def _proxy_among(tensors: tuple[Any, ...]) -> Any:
    for x in tensors:
        if isinstance(x, Proxy):
            return x
    return None


def record_sdpa(function: Callable[..., Any], *given: Any) -> Tensor:
    if (proxy := _proxy_among(given)) is not None:
        return proxy.tracer.create_proxy("call_function", function, given, {})
    return torch.nn.functional.scaled_dot_product_attention(
        *given[:6], scale=given[6], enable_gqa=given[7]
    )


def record_attention(function: Callable[..., Any], q: Any, k: Any, v: Any, options: Options) -> Any:
    if (proxy := _proxy_among((q, k, v))) is not None:
        return proxy.tracer.create_proxy("call_function", function, (q, k, v), options)
    given = {name: x for name, x in options.items() if x is not None and x is not False}
    if others := [name for name in given if name not in (*_STANDARD_OPTIONS, *_HINTS)]:
        raise NotImplementedError(
            f"ONNX's Attention has no {' or '.join(others)}, expected only "
            f"{', '.join(_STANDARD_OPTIONS)}"
        )
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mask, start = given.get("mask"), given.get("q_start", k.shape[2] - q.shape[2])
    # ONNX's causality aligns the first query with the first key.
    is_causal = "causal" in given and _is_zero(start)
    if "causal" in given and not is_causal:
        start = start[:, None, None, None] if isinstance(start, Tensor) else start
        queries, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        visible = keys <= queries[:, None] + start
        mask = visible if mask is None else mask & visible
    if (bias := given.get("bias")) is not None:
        bias = bias.to(q.dtype)
        mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
    if mask is not None:  # ONNX pads a short last axis, and does not broadcast it.
        mask = mask.expand(*mask.shape[:-2], q.shape[2], k.shape[2])
    scores = {"scale": given.get("scale"), "softcap": given.get("softcap", 0.0)}
    return torch.onnx.ops.attention(q, k, v, mask, is_causal=is_causal, **scores)[0].transpose(1, 2)


def _is_zero(start: Any) -> bool:
    """Whatever sizes the exported model is given."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return not isinstance(start, Tensor) and bool(statically_known_true(start == 0))
