"""Foveal's entries in PyTorch's dispatcher. They are registered from Python and reach the library
through DLPack, so one build serves every version of PyTorch."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Sequence, cast  # noqa: UP035  (older schemas are inferred from this one only)

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

import foveal
from foveal import Quantized, _autograd, _core, _schema
from foveal._eager import EAGER
from foveal._options import PARTS
from foveal._schema import Options as Options
from foveal._step import STEPS
from foveal._torch_library import is_intercepted, register, with_threads
from foveal._transforms import differentiable, is_in_grad_transform

_HALVES = (torch.float16, torch.bfloat16)


def split_mask(attn_mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """PyTorch's one kind of mask as Foveal's `(mask, bias)`."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        return attn_mask, None
    return None, attn_mask


def attend(q: Any, k: Any, v: Any, options: Options, heads_first: bool = False) -> Any:
    """`foveal.attention`, through the dispatcher if that has anything to do. Its round trip costs
    as much as four small calls. `heads_first` is the order of the result in memory."""
    if options.get("dropout") and options.get("dropout_seed") is None:
        options = {**options, "dropout_seed": _draw_seed(_stored(q).device)}
    if not is_dynamo_compiling():
        # Among a tracer's tensors, which it hands back, `heads_first` may be a symbol.
        if (result := EAGER.attention(q, k, v, options, heads_first is True)) is not None:
            return result
        if _is_eager_autocast(q, k, v, options):
            return _attend_under_autocast({**options, "q": q, "k": k, "v": v}, heads_first)
    if forward_ad._current_level >= 0:
        refuse_tangents(q, k, v, *options.values())
    if not _needs_dispatcher(q, k, v, options):
        return _compute(q, k, v, options, heads_first)
    out = options.get("out")
    given = _schema.flatten({**options, "q": q, "k": k, "v": v, "out": None})
    if out is not None:
        if torch.is_grad_enabled() and _require_grad(out, *given.values()):
            raise RuntimeError("out is given and a tensor requires grad: use torch.no_grad()")
        into: tuple[Any, ...] = (out, None, None, None)
        if isinstance(out, Quantized):
            into = (out.data, out.format, out.scales, out.global_scale)
        lse = torch.ops.foveal.attention_into(*into, **given)
    elif format := given.get("out_format"):
        data, scales, fitted, lse = torch.ops.foveal.quantized_attention(**given)
        global_scale = given.get("out_global_scale", fitted if format == "nvfp4" else None)
        out = Quantized(data, format, scales, global_scale)
    else:
        if torch.is_grad_enabled() and _require_grad(*given.values()):
            given["return_lse"] = True  # For the backward pass.
        out, lse = _attention_operator(heads_first=heads_first, **given)
    return (out, lse) if options.get("return_lse") else out


def _is_eager_autocast(q: Any, k: Any, v: Any, options: Options) -> bool:
    return (
        torch._C._is_any_autocast_enabled()
        and type(q) is type(k) is type(v) is Tensor
        and (q.is_cpu or q.is_cuda)
        and all(options.get(name) is None for name in ("out", "out_format", *PARTS))
        and (not is_intercepted() or is_in_grad_transform())
    )


def _attend_under_autocast(given: Options, heads_first: bool) -> Any:
    q = given["q"]
    dtype = _cast_for_autocast(given) if torch.is_autocast_enabled(q.device.type) else q.dtype
    with torch._C._DisableAutocast():
        result = attend(given.pop("q"), given.pop("k"), given.pop("v"), given, heads_first)
    return (result[0].to(dtype), result[1]) if given.get("return_lse") else result.to(dtype)


def _draw_seed(device: torch.device) -> Tensor:
    """An ordinary random tensor, so graphs, compilers and checkpoints treat it as any other."""
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


def _stored(x: Any) -> Any:
    return x.data if isinstance(x, Quantized) else x


def _needs_dispatcher(q: Any, k: Any, v: Any, options: Options) -> bool:
    first = q if type(q) is Tensor else _stored(q)
    return bool(
        is_intercepted()
        or not (
            type(q) is type(k) is type(v) is Tensor
            or type(first) is type(_stored(k)) is type(_stored(v)) is Tensor
        )
        or first.is_meta
        or torch.is_autocast_enabled("cpu" if first.is_cpu else "cuda")
        or (torch.is_grad_enabled() and _require_grad(q, k, v, *options.values()))
    )


def _tensors_in(inputs: Sequence[Any]) -> list[Tensor]:
    found = []
    for x in inputs:
        if x is None:
            continue
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, (tuple, list)):
            found += _tensors_in(x)
        elif isinstance(x, Quantized):
            found += _tensors_in((x.data, x.scales, x.global_scale))
    return found


def _require_grad(*inputs: Any) -> bool:
    return any(x.requires_grad for x in _tensors_in(inputs))


def refuse_tangents(*inputs: Any) -> None:
    """An operator's tangents would be dropped, and read as zeros."""
    if any(forward_ad.unpack_dual(x).tangent is not None for x in _tensors_in(inputs)):
        raise NotImplementedError("Foveal has no forward-mode derivative: use a backward pass")


def _compute(q: Any, k: Any, v: Any, options: Options, heads_first: bool) -> Any:
    if heads_first:
        options = {**options, "out": _empty_result(q, v, heads_first)}
    return foveal.attention(q, k, v, **with_threads(options, _stored(q)))


def _step_with_room(name: str, batch: int, like: Tensor) -> foveal.Step | None:
    """A compiler warms its CUDA graphs up in a pool of memory where nothing may outlive the run.
    That pool serves one thread, so another takes the step's memory, with a call on no tokens."""
    step = STEPS.get(name)
    if step is None or not like.is_cuda or batch <= step._room:
        return step
    if torch.cuda.is_current_stream_capturing():
        return step
    stream = torch.cuda.current_stream(like.device)

    def take_memory() -> None:
        with torch.cuda.stream(stream):
            nothing = torch.empty(batch, 0, 1, 8, device=like.device)
            foveal.attention(nothing, nothing, nothing, step=step)

    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(take_memory).result()
    step._room = batch
    return step


def _run(arguments: tuple[Any, ...], **more: Any) -> tuple[Any, Tensor]:
    """An operator's result, and an `lse` that is empty unless it is asked for."""
    options = _schema.unflatten(arguments) | more
    q, k, v = options.pop("q"), options.pop("k"), options.pop("v")
    if "step" in options:
        batch = len(options["q_offsets"]) if "q_offsets" in options else len(_stored(q))
        options["step"] = _step_with_room(options["step"], batch, _stored(q))
    result = _compute(q, k, v, options, options.pop("heads_first", False))
    if options.get("return_lse"):
        return result[0], result[1]
    return result, arguments[0].new_empty(0, dtype=torch.float32)


def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _run(arguments)


def _quantized_attention(*arguments: Any) -> tuple[Tensor, ...]:
    """The third result is the global scale that was fitted, or 1."""
    out, lse = _run(arguments)
    if out.global_scale is None or any(out.global_scale is x for x in arguments):
        return out.data, out.scales, lse.new_ones(()), lse
    return out.data, out.scales, out.global_scale, lse


def _attention_into(
    out: Tensor, format: str | None, scales: Tensor, global_scale: Tensor, *arguments: Any
) -> Tensor:
    return _run(arguments, out=Quantized(out, format, scales, global_scale) if format else out)[1]


def _empty_result(q: Any, v: Any, heads_first: bool) -> Tensor:
    dv = v.shape[-1]
    q, dtype = (q.data, torch.bfloat16) if isinstance(q, Quantized) else (q, q.dtype)
    if heads_first:
        batch, queries, heads, _ = q.shape
        empty = q.new_empty((batch, heads, queries, dv), dtype=dtype).transpose(1, 2)
    else:
        empty = q.new_empty((*q.shape[:-1], dv), dtype=dtype)
    return cast(Tensor, empty)


def _attention_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = _schema.unflatten(arguments)
    out = _empty_result(given["q"], given["v"], given.get("heads_first", False))
    return out, out.new_empty(out.shape[:-1] if given.get("return_lse") else 0, dtype=torch.float32)


def _quantized_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    given = _schema.unflatten(arguments)
    plain, lse = _attention_shapes(*arguments)
    *tokens, heads, dv = plain.shape
    if given["out_format"] == "fp8":
        data, scales = (*tokens, heads, dv), lse.new_empty((*tokens, heads, dv // 128))
    else:
        data, blocks = (*tokens, heads, dv // 2), (*tokens, heads, dv // 16)
        if given.get("out_swizzle"):  # In tiles of 128 tokens by 4 scales.
            blocks = ((math.prod(tokens) + 127) // 128 * ((heads * blocks[-1] + 3) // 4) * 512,)
        scales = lse.new_empty(blocks, dtype=torch.uint8)
    return lse.new_empty(data, dtype=torch.uint8), scales, lse.new_empty(()), lse


def _listed_shape(lists: Tensor, counts: Tensor | None, sizes: Sequence[int]) -> Tensor:
    _, keys, _, block_keys = sizes
    columns = (keys + block_keys - 1) // block_keys
    return lists.new_empty((*lists.shape[:3], columns), dtype=torch.bool)


def _cast_for_autocast(given: Options) -> torch.dtype:
    """Replaces the arguments, and returns the result's dtype, which is the autocast type. f32
    biases, slopes and sinks keep their precision."""
    q, k = given["q"], given["k"]
    operands = [
        name for name in ("q", "k", "v", "extra_k", "extra_v") if given.get(name) is not None
    ]
    result_dtype = dtype = torch.get_autocast_dtype(q.device.type)
    if not all(given[name].dtype in (torch.float32, *_HALVES) for name in operands):
        result_dtype = dtype = q.dtype
    elif math.prod(k.shape[:-2]) > math.prod(q.shape[:-2]):
        # More keys than queries may be a cache, whose copy would cost more than the attention.
        dtype = k.dtype if all(given[x].dtype == k.dtype for x in operands[1:]) else torch.float32
        given["q"] = q.to(dtype)
    else:
        given |= {name: given[name].to(dtype) for name in operands}
    for name, x in given.items():
        if name not in operands and isinstance(x, Tensor) and x.dtype in _HALVES:
            given[name] = x if x.dtype == dtype else x.float()
    return result_dtype


def _autocast_attention(*arguments: Any) -> Any:
    given = dict(zip(_schema.NAMES, arguments, strict=False))
    dtype = _cast_for_autocast(given)
    with torch.autocast(given["q"].device.type, enabled=False):
        out, lse = torch.ops.foveal.attention(*given.values())
    return (out if out.dtype == dtype else out.to(dtype)), lse


register(
    "foveal::attention", f"({_schema.ARGUMENTS}) -> (Tensor, Tensor)", _attention, _attention_shapes
)
register(
    "foveal::quantized_attention",
    f"({_schema.ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _quantized_attention,
    _quantized_shapes,
)
register(
    "foveal::attention_into",
    "(Tensor(a!) into, str? into_format, Tensor(b!)? into_scales, Tensor? into_global_scale, "
    f"{_schema.ARGUMENTS}) -> Tensor",
    _attention_into,
    lambda *arguments: _attention_shapes(*arguments[4:])[1],
)
register(
    "foveal::list_blocks",
    "(Tensor lists, Tensor? counts, SymInt[] sizes) -> Tensor",
    lambda *arguments: _core.list_blocks(*arguments),
    _listed_shape,
)
torch.library.impl("foveal::attention", ("AutocastCPU", "AutocastCUDA"), _autocast_attention)
_attention_operator = differentiable("attention", _autograd.save_call, _autograd.differentiate_call)
_autograd.refuse_backward("foveal::quantized_attention", "with out_format")
