"""Foveal's entries in PyTorch's dispatcher. They are registered from Python and reach the library
through DLPack, so one build serves every version of PyTorch."""

import ctypes
import functools
import inspect
import math
from typing import Any, Sequence  # noqa: UP035  (older schemas are inferred from this one only)

import torch
from torch import Tensor
from torch.autograd import forward_ad

import foveal
from foveal import _core

Options = dict[str, Any]

_HALVES = (torch.float16, torch.bfloat16)


def refuse_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise NotImplementedError(
            f"{name} is {probability}, expected 0: Foveal is for inference, and has no dropout"
        )


def split_mask(attn_mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """PyTorch's one kind of mask as Foveal's `(mask, bias)`."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        return attn_mask, None
    return None, attn_mask


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, heads_first: bool = False) -> Any:
    """`foveal.attention`, through the dispatcher if that has anything to do. Its round trip costs
    as much as four small calls. `heads_first` is the order of the result in memory."""
    if forward_ad._current_level >= 0:
        refuse_tangents(q, k, v, *options.values())
    if not _needs_dispatcher(q, k, v, options):
        return _compute(q, k, v, options, heads_first)
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(given.get("q_start"), Tensor):
        given["q_starts"] = given.pop("q_start")
    if not isinstance(window := given.get("window", ()), (tuple, list)):
        if window < 1:
            raise ValueError(f"window is {window}, expected at least 1")
        given["window"] = (window - 1, window - 1)
    out, lse = torch.ops.foveal.attention(q, k, v, heads_first, **given)
    return (out, lse) if given.get("return_lse") else out


def _needs_dispatcher(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    return bool(
        torch.compiler.is_compiling()
        or not type(q) is type(k) is type(v) is Tensor
        or q.is_meta
        or torch.is_autocast_enabled("cpu" if q.is_cpu else "cuda")
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or (torch.is_grad_enabled() and _require_grad(q, k, v, *options.values()))
    )


def _require_grad(*inputs: Any) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in inputs)


def refuse_tangents(*inputs: Any) -> None:
    """An operator's tangents would be dropped, and read as zeros."""
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        raise NotImplementedError("Foveal has no forward-mode derivative: it is for inference")


def _compute(q: Tensor, k: Tensor, v: Tensor, options: Options, heads_first: bool) -> Any:
    if heads_first:
        options = {**options, "out": _empty_result(q, v, heads_first)}
    if q.is_cpu:
        options = {**options, "_threads": _pytorch_threads(torch.get_num_threads())}
    return foveal.attention(q, k, v, **options)


@functools.cache
def _pytorch_threads(count: int) -> _core.OpenMpPool | None:
    """None, which is Foveal's own pool, for a PyTorch without OpenMP."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    address = ctypes.cast(parallel, ctypes.c_void_p).value if parallel else None
    return _core.OpenMpPool(address, count) if address else None


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads_first: bool = False,
    scale: float | None = None,
    causal: bool = False,
    q_start: int | None = None,
    q_starts: Tensor | None = None,
    window: Sequence[int] | None = None,
    key_ranges: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    page_table: Tensor | None = None,
    max_q: int | None = None,
    indices: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """The operator, whose schema is this signature. `lse` is empty unless it is asked for."""
    options = dict(locals())
    for name in "q", "k", "v", "heads_first", "q_starts":
        del options[name]
    if q_starts is not None:
        options["q_start"] = q_starts
    result = _compute(q, k, v, options, heads_first)
    return result if return_lse else (result, q.new_empty(0, dtype=torch.float32))


def _empty_result(q: Tensor, v: Tensor, heads_first: bool) -> Tensor:
    if heads_first:
        batch, queries, heads, _ = q.shape
        return q.new_empty((batch, heads, queries, v.shape[-1])).transpose(1, 2)
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    given = inspect.signature(_attention).bind(q, k, v, *options).arguments
    lse = q.new_empty(q.shape[:-1] if given.get("return_lse") else 0, dtype=torch.float32)
    return _empty_result(q, v, given.get("heads_first", False)), lse


def _autocast_attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
    """The result takes the autocast type. f32 biases, slopes and sinks keep their precision."""
    result_dtype = dtype = torch.get_autocast_dtype(q.device.type)
    if not all(x.dtype in (torch.float32, *_HALVES) for x in (q, k, v)):
        result_dtype = dtype = q.dtype
    elif math.prod(k.shape[:-2]) > math.prod(q.shape[:-2]):
        # More keys than queries may be a cache, whose copy would cost more than the attention.
        dtype = k.dtype if k.dtype == v.dtype else torch.float32
        q = q.to(dtype)
    else:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    rest = [
        x.float() if isinstance(x, Tensor) and x.dtype in _HALVES and x.dtype != dtype else x
        for x in options
    ]
    with torch.autocast(q.device.type, enabled=False):
        out, lse = torch.ops.foveal.attention(q, k, v, *rest)
    return (out if dtype == result_dtype else out.to(result_dtype)), lse


@torch.library.custom_op("foveal::no_gradient", mutates_args=())  # type: ignore[untyped-decorator]
def _no_gradient(incoming: Tensor, shape: Sequence[int]) -> Tensor:
    """An operator, so that a compiler can trace the backward pass and only running it fails."""
    raise NotImplementedError(
        "Foveal has no backward pass: it is for inference, so train with another attention"
    )


def _remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shapes = [x.shape if isinstance(x, Tensor) else None for x in inputs]


def _backward(ctx: Any, out_gradient: Tensor, lse_gradient: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(
        _no_gradient(out_gradient, shape) if needed else None
        for needed, shape in zip(ctx.needs_input_grad, ctx.shapes, strict=False)
    )


@torch.library.custom_op("foveal::append", mutates_args=("k_cache", "v_cache"))  # type: ignore[untyped-decorator]
def append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor,
    page_table: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    q: Tensor | None = None,
    slopes: Tensor | None = None,
    key_ranges: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    window: Sequence[int] | None = None,
) -> None:
    """`foveal.append`. From `q` on, the arguments describe the attention that follows. It is
    planned first, so that a step which it would refuse writes nothing."""
    if q is not None:
        lengths = kv_lengths
        # Only values on the host are checked. A lack of room is left for `append` to name.
        if lengths.is_cpu and k.ndim == 4:
            pages = 1 if page_table is None else page_table.shape[-1]
            lengths = (lengths + k.shape[1]).clamp(0, pages * k_cache.shape[1])
        if slopes is not None and slopes.ndim == 2:
            slopes = slopes[0] if len(slopes) else None
        foveal.workspace_bytes(
            q, k_cache, v_cache, kv_lengths=lengths, page_table=page_table, alibi=slopes,
            key_ranges=key_ranges, scale=scale, softcap=softcap, window=window,
        )  # fmt: skip
    rotary = None if cos is None else foveal.Rotary(cos, sin, interleaved)
    foveal.append(
        k_cache, v_cache, k, v, kv_lengths=kv_lengths, page_table=page_table, rotary=rotary
    )


_NAME = "foveal::attention"

# Registered piece by piece, since the checks that `custom_op` adds cost more than a small call.
torch.library.define(
    _NAME,
    torch.library.infer_schema(_attention, mutates_args=()),
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.impl(_NAME, "default", _attention)
torch.library.impl(_NAME, ("AutocastCPU", "AutocastCUDA"), _autocast_attention)
torch.library.register_fake(_NAME, _attention_shapes)
torch.library.register_autograd(_NAME, _backward, setup_context=_remember_shapes)
_no_gradient.register_fake(lambda incoming, shape: incoming.new_empty(shape))
