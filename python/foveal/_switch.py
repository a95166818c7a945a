"""`foveal.torch.enable()`: Foveal's kernels for two of PyTorch's own operators.

All of PyTorch reaches attention through these, whatever name a program has imported. Each kernel
hands what Foveal refuses to the one that it replaced.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from foveal import _fast_path, _handover, _sdpa
from foveal._eager import EAGER

_aten = torch.ops.aten
_FAST_PATH_KEYS = ("CPU", "CUDA", "NestedTensorCPU", "NestedTensorCUDA")
#: Neither of the replaced kernels reads its dispatch keys.
_NO_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)

#: What undoes the switch, while it is on.
_undo: contextlib.ExitStack | None = None


def enable() -> contextlib.AbstractContextManager[Any]:
    """Sends PyTorch's attention through Foveal, on all threads. As `with enable():` it lasts for
    the block."""
    return _switch(True)


def disable() -> contextlib.AbstractContextManager[Any]:
    """Gives PyTorch its own attention back. As `with disable():` it lasts for the block."""
    return _switch(False)


def is_enabled() -> bool:
    return _undo is not None


def _switch(on: bool) -> contextlib.ExitStack:
    global _undo
    way_back = contextlib.ExitStack()
    way_back.callback(_switch, is_enabled())
    if on and _undo is None:
        _undo = _register()
    elif not on and _undo is not None:
        _undo.close()
        _undo = None
    return way_back


def _register() -> contextlib.ExitStack:
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(f"PyTorch is {torch.__version__}, expected 2.9 or newer for the switch")
    _register_flop_counts()
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library = torch.library.Library("aten", "IMPL")
        undo.callback(library._destroy)

        def own(operator: Any, key: str) -> Callable[..., Any]:
            return functools.partial(torch.library.get_kernel(operator, key).call_boxed, _NO_KEYS)

        sdpa = _aten.scaled_dot_product_attention.default
        otherwise = functools.partial(_unusual_call, own(sdpa, "CPU"))
        kernel = functools.partial(EAGER.switched, otherwise, _pytorchs_order)
        library.impl(sdpa, kernel, "CompositeImplicitAutograd")
        fast_path = _aten._native_multi_head_attention.default
        for key in _FAST_PATH_KEYS:
            if torch._C._dispatch_has_kernel_for_dispatch_key(fast_path.name(), key):
                library.impl(
                    fast_path, functools.partial(_fast_path.kernel, own(fast_path, key)), key
                )

        # The compiler's caches know a graph from before these kernels have rewritten it. A plain
        # assignment to the tag would hold for this thread only.
        tag = torch.compiler.config._config["cache_key_tag"]
        undo.callback(setattr, tag, "env_value_force", tag.env_value_force)
        tag.env_value_force = f"{torch.compiler.config.cache_key_tag} foveal"
        return undo.pop_all()


def _unusual_call(
    pytorchs: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    given = query, key, value, attn_mask, dropout_p, is_causal
    if not (reason := _handover.reason(query, key, value, attn_mask, dropout_p)):
        order = _pytorchs_order(*given, enable_gqa)
        try:
            call = _sdpa.translate(*given, scale, enable_gqa)
        except (TypeError, ValueError, RuntimeError) as error:
            reason = str(error)
        else:
            if not (reason := _handover.refusal(call.q, call.k, call.v, call.options)):
                out = _sdpa.compute(call, query, order)
                # Where PyTorch has no fused kernel it saves no result, so a program may change it.
                return out.clone() if order == "heads" and out.requires_grad else out
    features = {"causal": is_causal, "mask": attn_mask is not None, "dropout": dropout_p != 0}
    _handover.note(reason, query, _sizes(query, key, value), features)
    return pytorchs(*given, scale=scale, enable_gqa=enable_gqa)


def _pytorchs_order(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
) -> _sdpa.Order:
    """A program may `view` the result, so it gets the strides of the kernel that would have run."""
    if query.is_cpu:
        is_fused = dropout_p == 0 and (mask is None or not mask.requires_grad)
        return _sdpa.order_on_host(query, key, value, mask) if is_fused else "heads"
    call = cuda.SDPAParams(query, key, value, mask, dropout_p, is_causal, enable_gqa)
    if cuda.can_use_flash_attention(call) or cuda.can_use_cudnn_attention(call):
        if query.shape[-1] == value.shape[-1]:
            return "query"
        return "tokens" if query.ndim == 4 and query.stride(1) < query.stride(2) else "heads"
    return "tokens" if query.ndim == 4 and cuda.can_use_efficient_attention(call) else "heads"


def _sizes(query: Tensor, key: Tensor, value: Tensor) -> Callable[[], list[int]]:
    def read() -> list[int]:
        (*batch, h, sq, d), (hkv, sk, _), (dv,) = (
            _handover.padded_shape(query, 4),
            _handover.padded_shape(key, 3)[-3:],
            _handover.padded_shape(value, 1)[-1:],
        )
        return [math.prod(batch), sq, sk, h, hkv, d, dv]

    return read


@functools.cache
def _register_flop_counts() -> None:
    """PyTorch's counter would else take Foveal's operators as free. These are its own formulas."""
    from torch.utils.flop_counter import register_flop_formula

    def count(shapes: Any, of_keys: int, of_values: int) -> int:
        q, k, v = shapes
        return int(2 * math.prod(q[:-1]) * k[-3] * (of_keys * q[-1] + of_values * v[-1]))

    foveal = torch.ops.foveal
    register_flop_formula(foveal.attention)(lambda *given, **_: count(given[:3], 1, 1))
    register_flop_formula(foveal.attention_backward)(lambda *given, **_: count(given[6:9], 3, 2))
