"""Foveal under `jax.jit`, `jax.vmap` and `jax.grad`. docs/guide/jax.md is its manual."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from foveal import _core
from foveal._frameworks import Array, Description
from foveal._jax_meshes import like, on_each_device, splits_tokens

__all__ = ["dot_product_attention"]

if not hasattr(_core, "xla_handlers"):
    raise ImportError(
        "this Foveal was built without jaxlib's headers: install jaxlib, and then Foveal again"
    )
for _name, _platform, _handler in _core.xla_handlers:
    jax.ffi.register_ffi_target(_name, _handler, platform=_platform)


class _Scores(NamedTuple):
    scale: float
    causal: bool
    window: tuple[int, int] | None


class _Operands(NamedTuple):
    """In the order of the handlers. Each has a batch axis, of size 1 if it is shared."""

    q: Array
    k: Array
    v: Array
    bias: Array | None
    mask: Array | None
    kv_lengths: Array | None
    key_ranges: Array | None


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array | None = None,
    key_value_seq_lengths: Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`. That function itself gets a call that names an
    `implementation`, or that Foveal does not serve."""
    inputs = query, key, value, bias, mask, query_seq_lengths, key_value_seq_lengths
    arrays = tuple(jnp.asarray(x) if isinstance(x, (list, tuple)) else x for x in inputs)
    window: Any = local_window_size
    window = (window,) * 2 if isinstance(window, int) else window
    traced_window = None
    if window is not None and any(isinstance(side, jax.core.Tracer) for side in window):
        window, traced_window = None, tuple(window)
    window = None if window is None else (int(window[0]), int(window[1]))
    usual = np.shape(key)[-1] ** -0.5
    if not isinstance(scale, (int, float, np.number, type(None))):  # It may be traced.
        # Only one number can move into the queries, and only into a dtype with f32's range.
        if np.ndim(scale) > 0 or arrays[0].dtype == jnp.float16:
            given = {"implementation": implementation, "return_residual": return_residual}
            return _by_jax(_Scores(scale, is_causal, traced_window or window), *arrays, **given)
        # The usual scale leaves the queries as they are, and so is not rounded to bf16 with them.
        scaled = (arrays[0] * (scale / usual)).astype(arrays[0].dtype)
        arrays, scale = (scaled, *arrays[1:]), None
    scores = _Scores(float(usual if scale is None else scale), bool(is_causal), window)
    return _attend(arrays, traced_window, scores, implementation, return_residual)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _attend(
    arrays: Any, window: Any, scores: _Scores, implementation: str | None, return_residual: bool
) -> Any:
    """`window` is one whose sides are traced, as those of a scan over layers are."""
    *dense, q_lengths, kv_lengths = arrays
    by_jax = functools.partial(_by_jax, scores._replace(window=window or scores.window))
    sizes = [size for x in jax.tree.leaves(arrays) for size in x.shape]
    if implementation is None and not any(map(jax.export.is_symbolic_dim, sizes)):
        jax.eval_shape(by_jax, *arrays)  # This refuses bad input with JAX's own messages.
        q, k, v, bias, mask = map(_with_four_axes, dense)
        if bias is not None and bias.dtype != q.dtype:
            bias = bias.astype(jnp.float32)
        lengths = None if kv_lengths is None else kv_lengths.clip(0, k.shape[1])
        operands = _Operands(q, k, v, bias, mask, lengths, _ranges(q_lengths, window, q, k))
        if not _is_left_to_jax(operands, scores, trains=False):
            out, lse = on_each_device(lambda x: _attention(x, scores, return_residual), operands)
            out = out.reshape(dense[0].shape)
            if not return_residual:
                return out
            return out, jax.lax.stop_gradient(lse).astype(out.dtype).reshape(out.shape[:-1])
    return by_jax(*arrays, implementation=implementation, return_residual=return_residual)


def _with_four_axes(x: Array) -> Array:
    return x if x is None else x[(None,) * (4 - x.ndim)]


def _by_jax(scores: _Scores, *arrays: Any, **options: Any) -> Any:
    options |= {"scale": scores.scale, "is_causal": scores.causal}
    options |= {"query_seq_lengths": arrays[5], "key_value_seq_lengths": arrays[6]}
    return jax.nn.dot_product_attention(*arrays[:5], local_window_size=scores.window, **options)


def _ranges(q_lengths: Array | None, window: Any, q: Array, k: Array) -> Array | None:
    """A query sees the keys of its window, and none past its sequence's length."""
    if q_lengths is None and window is None:
        return None
    (b, sq), sk = q.shape[:2], k.shape[1]
    rows = jnp.broadcast_to(jnp.arange(sq, dtype=jnp.int32), (b, sq))
    before, after = (jnp.minimum(side, sq + sk).astype(jnp.int32) for side in window or (sq, sk))
    starts, ends = rows - before, rows + after + 1
    if q_lengths is not None:
        ends = jnp.where(rows < q_lengths[:, None], ends, 0)
    return jnp.stack(jnp.broadcast_arrays(jnp.minimum(starts, ends), ends), -1).clip(0, sk)


def _is_left_to_jax(x: _Operands, scores: _Scores, trains: bool, of_bias: bool = False) -> bool:
    """Asks the planner of JAX's default device, and tells a trace."""
    backend = jax.default_backend()
    if backend == "gpu" and "cuda" in jax.devices()[0].client.platform_version.lower():
        backend = "cuda"

    def described(array: Array) -> Any:
        if backend == "cpu" and array.dtype == jnp.int32:  # The planner reads these on the host.
            return np.broadcast_to(np.int32(0), array.shape)
        strides = tuple(math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
        return Description(1 << 32, backend, 0, array.dtype.name, array.shape, strides)

    given = {name: described(array) for name, array in x._asdict().items() if array is not None}
    q, k, v = (given.pop(name) for name in "qkv")
    reason: str | None = f"the device is a {backend}"
    if splits_tokens(x):
        reason = "the mesh splits tokens or channels"
    elif backend in ("cpu", "cuda"):
        options = given | scores._asdict() | {"q_start": 0}
        reason = _core.refusal(q, k, v, options, trains, of_bias)
    if reason and _core.is_tracing():
        (b, sq, h, d), (_, sk, hkv, dv) = x.q.shape, x.v.shape
        note = f"Left to JAX: {reason} (counted when traced, and not when run)."
        _core.trace_left_call(note, backend, q.dtype, [b, sq, sk, h, hkv, d, dv], list(given))
    return reason is not None


def _call(target: str, results: list[Any], x: _Operands, scores: _Scores, *more: Array) -> Any:
    given = {name: array for name, array in x._asdict().items() if array is not None}
    attributes: dict[str, Any] = dict.fromkeys(list(given)[3:], True)
    attributes |= {"scale": np.float64(scores.scale), "causal": scores.causal}
    if scores.window is not None:
        attributes |= {"before": np.int64(scores.window[0]), "after": np.int64(scores.window[1])}
    return jax.ffi.ffi_call(target, results)(*given.values(), *more, **attributes)


def _one_batch(function: Callable[..., list[Array]], keeps_bias: bool) -> Callable[..., Any]:
    """Under `vmap`, `function(operands, *more)` gets the mapped axis as part of its batch."""
    mappable = custom_vmap(function)

    def rule(count: int, are_mapped: list[Any], x: _Operands, *more: Array) -> Any:
        batch = x.q.shape[-4]

        def joined(array: Array, is_mapped: bool) -> Array:
            rest = array.shape[1 + is_mapped :]
            return jnp.broadcast_to(array, (count, batch, *rest)).reshape(count * batch, *rest)

        folded, *others = jax.tree.map(joined, [x, *more], are_mapped)
        for name in ("mask", "bias")[: 1 + keeps_bias]:
            array = getattr(x, name)
            if array is not None and array.shape[:-3] == (1,):  # All share it, without a copy.
                folded = folded._replace(**{name: array})
        results = [y.reshape(count, batch, *y.shape[1:]) for y in mappable(folded, *others)]
        if not keeps_bias and x.bias is not None and x.bias.shape[-4] == 1:
            results[-1] = results[-1].sum(1, keepdims=True)
        return results, [True] * len(results)

    mappable.def_vmap(rule)
    return mappable  # type: ignore[no-any-return]


def _forward(x: _Operands, scores: _Scores, with_lse: bool) -> tuple[Array, Array | None]:
    def call(x: _Operands) -> list[Array]:
        lse = like(x.q, jnp.float32, axes=3)
        return list(_call("foveal_attention", [like(x.q), lse][: 1 + with_lse], x, scores))

    out, *lse = _one_batch(call, keeps_bias=True)(x)
    return out, lse[0] if lse else None


_attention = jax.custom_vjp(_forward, nondiff_argnums=(1, 2))


def _save(given: _Operands, scores: _Scores, with_lse: bool) -> tuple[Any, Any]:
    x = _Operands(*(None if primal is None else primal.value for primal in given))
    out, lse = _forward(x, scores, with_lse=True)
    # Only the structure of what is saved reaches the backward pass as a constant.
    bias_mark = () if given.bias is not None and given.bias.perturbed else None
    return (out, lse if with_lse else None), (x, out, lse, bias_mark)


def _differentiate(scores: _Scores, _: bool, saved: Any, incoming: Any) -> tuple[_Operands]:
    x, out, lse, bias_mark = saved
    of_bias = bias_mark is not None
    d_out = incoming[0]
    if isinstance(d_out, jax.custom_derivatives.SymbolicZero):
        d_out = jnp.zeros_like(out)

    def call(x: _Operands, *more: Array) -> list[Array]:
        results = [*map(like, x[:3]), *([like(x.bias, jnp.float32)] if of_bias else [])]
        return list(_call("foveal_attention_backward", results, x, scores, *more))

    def by_jax(*varied: Array) -> Array:
        mask = x.mask
        if x.key_ranges is not None:
            keys, ranges = _with_four_axes(jnp.arange(x.k.shape[1])), x.key_ranges[:, None]
            within = (ranges[..., :1] <= keys) & (keys < ranges[..., 1:])
            mask = within if mask is None else mask & within
        return _by_jax(scores, *varied, *x[len(varied) : 4], mask, None, x.kv_lengths)

    if _is_left_to_jax(x, scores, trains=True, of_bias=of_bias):
        # JAX gives a row without keys their mean, where the forward pass gave it 0.
        d_out = jnp.where(jnp.isneginf(lse)[..., None], 0, d_out)
        gradients = jax.vjp(by_jax, *x[: 3 + of_bias])[1](d_out)
    else:
        gradients = _one_batch(call, keeps_bias=not of_bias)(x, out, lse, d_out)
    d_bias = gradients[3].astype(x.bias.dtype) if of_bias else None
    return (_Operands(gradients[0], gradients[1], gradients[2], d_bias, None, None, None),)


_attention.defvjp(_save, _differentiate, symbolic_zeros=True)
