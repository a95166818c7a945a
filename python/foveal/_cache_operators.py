"""Writes into caches as entries in PyTorch's dispatcher. Each operator has its outputs among its
arguments, and none has a gradient."""

from typing import Any

import torch
from torch import Tensor

import foveal
from foveal import Quantized
from foveal._autograd import refused_gradient
from foveal._operators import Options, _needs_dispatcher, _require_grad, refuse_tangents
from foveal._schema import as_tensor
from foveal._torch_library import register

#: Scales that all tokens share are only read. A compiler may copy what an operator writes, and
#: Foveal knows the scales that it fitted by their address.
_CACHES = (
    "Tensor(a!) k_cache, str? k_format, Tensor(b!)? k_scales, Tensor? k_shared_scales, "
    "Tensor(c!)? v_cache, str? v_format, Tensor(d!)? v_scales, Tensor? v_shared_scales"
)
_APPEND_OPTIONS = (
    "Tensor? kv_lengths=None, Tensor? page_table=None, Tensor? q_offsets=None, Tensor? slots=None, "
    "Tensor? cos=None, Tensor? sin=None, bool interleaved=False, Tensor? positions=None, "
    "Tensor? q=None, Tensor(e!)? q_out=None, Tensor? q_positions=None, "
    "Tensor(f!)? new_lengths=None"
)
#: An attention of `planned_q` that follows. If it would be refused, nothing is written.
_PLANNED_OPTIONS = (
    "Tensor? planned_q=None, Tensor? alibi=None, Tensor? key_ranges=None, float? scale=None, "
    "float? softcap=None, SymInt[]? window=None"
)


def _names(arguments: str) -> list[str]:
    return [argument.split()[1].partition("=")[0] for argument in arguments.split(", ")]


_APPEND_NAMES, _PLANNED_NAMES = _names(_APPEND_OPTIONS), _names(_PLANNED_OPTIONS)


def append(
    k_cache: Any, v_cache: Any, k: Tensor, v: Any, options: Options, planned: Options | None = None
) -> Any:
    """`foveal.append`, through the dispatcher if that has anything to do."""
    _refuse_derivatives(k_cache, v_cache, k, v, *options.values())
    q, q_out = options.get("q"), options.get("q_out")
    if not _needs_dispatcher(k, k_cache, k_cache if v_cache is None else v_cache, {}):
        return _append(k_cache, v_cache, k, v, options, planned)
    given = {name: as_tensor(x, k) for name, x in options.items() if name != "rotary"}
    if (rotary := options.get("rotary")) is not None:
        given["cos"], given["sin"], given["interleaved"] = foveal.Rotary(*rotary)
    if q is not None and q_out is None:
        given["q_out"] = q_out = q.new_empty(q.shape)
    torch.ops.foveal.append(*_flat(k_cache), *_flat(v_cache), k, v, **given, **(planned or {}))
    return q_out


def move(name: str, k_cache: Any, v_cache: Any, sources: Tensor, destinations: Tensor) -> None:
    """`foveal.copy_pages` or `foveal.move_tokens`, as `name` says."""
    _refuse_derivatives(k_cache, v_cache)
    sources, destinations = as_tensor(sources, k_cache), as_tensor(destinations, k_cache)
    getattr(torch.ops.foveal, name)(*_flat(k_cache), *_flat(v_cache), sources, destinations)


def _refuse_derivatives(*inputs: Any) -> None:
    if torch.autograd.forward_ad._current_level >= 0:
        refuse_tangents(*inputs)
    if torch.is_grad_enabled() and _require_grad(*inputs):
        raise RuntimeError("a cache is written and a tensor requires grad: use torch.no_grad()")


def _flat(cache: Any) -> tuple[Any, ...]:
    if not isinstance(cache, Quantized):
        return cache, None, None, None
    if cache.format != "fp8":
        return cache.data, cache.format, cache.scales, cache.global_scale
    if cache.global_scale is not None:
        raise ValueError("a cache has a global scale and format fp8, expected nvfp4")
    if cache.scales is not None and cache.scales.ndim > 2:
        return cache.data, cache.format, cache.scales, None
    return cache.data, cache.format, None, cache.scales


def _joined(data: Any, format: str | None, scales: Any, shared: Any) -> Any:
    if format is None:
        return data
    if format == "fp8":
        return Quantized(data, format, shared if scales is None else scales)
    return Quantized(data, format, scales, shared)


def _append(
    k_cache: Any, v_cache: Any, k: Tensor, v: Any, options: Options, planned: Options | None
) -> Any:
    if planned:
        _plan_attention(k_cache, v_cache, k, options, dict(planned))
    return foveal.append(k_cache, v_cache, k, v, **options)


def _plan_attention(
    k_cache: Any, v_cache: Any, k: Tensor, appended: Options, planned: Options
) -> None:
    lengths, page_table = appended["kv_lengths"], appended.get("page_table")
    # Only values on the host are checked. A lack of room is left for `append` to name.
    if lengths.is_cpu and k.ndim == 4:
        pages = 1 if page_table is None else page_table.shape[-1]
        lengths = (lengths + k.shape[1]).clamp(0, pages * k_cache.shape[1])
    if (slopes := planned.get("alibi")) is not None and slopes.ndim == 2:
        planned["alibi"] = slopes[0] if len(slopes) else None
    q = planned.pop("planned_q")
    foveal.workspace_bytes(
        q, k_cache, v_cache, kv_lengths=lengths, page_table=page_table, **planned
    )


def _append_operator(*arguments: Any) -> None:
    # The dispatcher leaves out the last arguments where they have their defaults.
    options = dict(zip(_APPEND_NAMES, arguments[10:], strict=False))
    planned = dict(zip(_PLANNED_NAMES, arguments[10 + len(_APPEND_NAMES) :], strict=False))
    cos, sin = options.pop("cos", None), options.pop("sin", None)
    interleaved = options.pop("interleaved", False)
    if cos is not None:
        options["rotary"] = cos, sin, interleaved
    k, v = arguments[8:10]
    _append(_joined(*arguments[:4]), _joined(*arguments[4:8]), k, v, options, planned)


def _move_operator(function: Any) -> Any:
    return lambda *given: function(_joined(*given[:4]), _joined(*given[4:8]), *given[8:])


def _no_result(*arguments: Any) -> None:
    """The shapes of an operator that only writes to its arguments."""


register(
    "foveal::append",
    f"({_CACHES}, Tensor k, Tensor? v, {_APPEND_OPTIONS}, {_PLANNED_OPTIONS}) -> ()",
    _append_operator,
    _no_result,
)
for _function in foveal.copy_pages, foveal.move_tokens:
    register(
        f"foveal::{_function.__name__}",
        f"({_CACHES}, Tensor sources, Tensor destinations) -> ()",
        _move_operator(_function),
        _no_result,
    )


def _without_gradient(x: Tensor, sources: list[Tensor]) -> Tensor:
    return x.clone()


def _refuse_gradient(ctx: Any, incoming: Tensor) -> tuple[None, list[Tensor]]:
    what = "through a cache that is appended to: train with flash_attn_func, or use torch.no_grad()"
    return None, [refused_gradient(incoming, shape, what) for shape in ctx.shapes]


def _remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shapes = [x.shape for x in inputs[1]]


register(
    "foveal::without_gradient",
    "(Tensor x, Tensor[] sources) -> Tensor",
    _without_gradient,
    _without_gradient,
)
torch.library.register_autograd(
    "foveal::without_gradient", _refuse_gradient, setup_context=_remember_shapes
)
