"""The arguments of an attention call, and random ones for a workload."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

import foveal
from foveal.bench.dtypes import DTYPES
from foveal.bench.patterns import draft_tree
from foveal.bench.rig import Array, Rig
from foveal.bench.timing import input_sets
from foveal.bench.workload import Workload

CAPTURE = Path(foveal.__file__).with_name("cli") / "capture" / "smollm2.safetensors"

_MASK_ROWS_AT_ONCE = 64
_COPIES_ALWAYS_ALLOWED = 3


@dataclass(frozen=True)
class Operands:
    q: Array
    k: Array
    v: Array
    options: dict[str, Any] = field(default_factory=dict)
    #: In a row that trains, the gradient of the output.
    d_out: Array = None


def stored(operand: Array) -> Array:
    """The array that holds q, k or v, quantized or not."""
    return operand.data if isinstance(operand, foveal.Quantized) else operand


def map_arrays(change: Callable[[Array], Any], value: Any) -> Any:
    """`value` with `change` applied to each array in it. Everything else stays as it is."""
    if isinstance(value, foveal.Quantized):
        parts = {part.name: getattr(value, part.name) for part in fields(value) if part.init}
        return replace(value, **map_arrays(change, parts))
    if isinstance(value, dict):
        return {name: map_arrays(change, each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return tuple(map_arrays(change, each) for each in value)
    return change(value) if hasattr(value, "ndim") and not np.isscalar(value) else value


def random_operands(w: Workload, rig: Rig) -> Operands:
    """Normal random values, made on the device."""
    if 2 * w.held_bytes() > rig.memory_bytes:
        raise MemoryError(
            f"the row's arrays take {w.held_bytes() / 1e9:,.1f} GB, expected at most half "
            f"of the device's {rig.memory_bytes / 1e9:,.1f} GB"
        )
    q_rows = (int(w.query_lengths().sum()),) if w.is_packed else (w.b, w.sq)
    kv_rows, indices = _cache_layout(w)
    q = rig.normal((*q_rows, w.h, w.d), w.dtype, seed=0)
    k = rig.normal((*kv_rows, w.hkv, w.d), w.dtype, seed=1)
    if w.q_gain or w.rising:
        q, k = map(rig.upload, _with_other_scores(w, rig.download(q), rig.download(k)))
    if w.captured:
        q, k = map(rig.upload, _captured(w))
    k = _as_cache(w, k, rig)
    if w.kv_shared:
        v = _values_in(w, k)
    else:
        v = _as_cache(w, rig.normal((*kv_rows, w.hkv, w.dv), w.dtype, seed=2), rig)
    if w.fp8_q:
        q = foveal.quantize(q, "fp8", per="head")
    d_out = rig.normal((*q_rows, w.h, w.dv), w.dtype, seed=5) if w.train else None
    return Operands(q, k, v, _options(w, rig, q_rows, indices), d_out)


def working_set(w: Workload, rig: Rig) -> list[Operands]:
    """The same values at enough addresses that no call finds its inputs in a cache."""
    first = random_operands(w, rig)

    def duplicate() -> Operands:
        k = map_arrays(rig.copy, first.k)
        v = _values_in(w, k) if w.kv_shared else map_arrays(rig.copy, first.v)
        dense = {name: rig.copy(x) for name, x in first.options.items() if name in ("bias", "mask")}
        q, d_out = map_arrays(rig.copy, (first.q, first.d_out))
        return Operands(q, k, v, first.options | dense, d_out)

    # With a window or listed keys a call reads a small part of its arrays. Then they are what has
    # to exceed the working set, except that a few copies are always allowed.
    held = sum(stored(x).nbytes for x in (first.q, first.k, *([] if w.kv_shared else [first.v])))
    count = min(input_sets(w.traffic()), max(input_sets(held), _COPIES_ALWAYS_ALLOWED))
    count = min(count, rig.memory_bytes // (2 * w.held_bytes()))
    return [first] + [duplicate() for _ in range(count - 1)]


def _options(
    w: Workload, rig: Rig, q_rows: tuple[int, ...], indices: dict[str, NDArray[Any]]
) -> dict[str, Any]:
    queries = w.query_lengths()
    options: dict[str, Any] = {"causal": w.causal}
    if w.is_packed:
        indices["q_offsets"] = _offsets(queries)
        options["max_q"] = int(queries.max())
    rng = np.random.default_rng(0)
    if w.topk:
        listed = [rng.choice(w.sk, w.topk, replace=False) for _ in range(queries.sum())]
        indices["indices"] = np.reshape(listed, (*q_rows, w.topk))
    if w.out_rotary:
        angles = 2 * np.pi * rng.random((*q_rows, w.out_rotary // 2), np.float32)
        options["out_rotary"] = rig.upload(np.cos(angles)), rig.upload(np.sin(angles))
    options |= {name: rig.upload(array.astype(np.int32)) for name, array in indices.items()}
    if w.out_format == "nvfp4":
        # A kernel writes the format itself only under a given scale. The results are below 8.
        options["out_global_scale"] = rig.upload(np.array([448 * 6 / 8], np.float32))
    if w.window:
        options["window"] = w.window
    if w.bias:
        options["bias"] = rig.normal(w.bias_shape(), w.dtype, seed=3)
    if w.sinks:
        options["sinks"] = rig.normal((w.h,), "f32", seed=4)
    if w.pattern or w.tree:
        options["mask"] = rig.upload(_tree_mask(w) if w.tree else dense_mask(w))
    return options


def dense_mask(w: Workload) -> NDArray[np.bool_]:
    """The keys that each query of a dense row sees, as `[b or 1, 1, sq, sk]`."""
    mask = np.empty((w.masks, 1, w.sq, w.sk), np.bool_)
    queries, keys = np.arange(w.sq, dtype=np.int32)[:, None], np.arange(w.sk, dtype=np.int32)
    for sequence, first in product(range(w.masks), range(0, w.sq, _MASK_ROWS_AT_ONCE)):
        rows = slice(first, first + _MASK_ROWS_AT_ONCE)
        mask[sequence, 0, rows] = w.is_visible(sequence, queries[rows], keys)
    return mask


def _tree_mask(w: Workload) -> NDArray[np.bool_]:
    mask, tree = np.ones((w.b, 1, w.sq, w.key_capacity), np.bool_), draft_tree(w.sq)
    for sequence, keys in enumerate(w.key_lengths()):
        mask[sequence, 0, :, keys - w.sq : keys] = tree
    return mask


def _with_other_scores(w: Workload, q: NDArray[Any], k: NDArray[Any]) -> list[NDArray[Any]]:
    q, k = (q.astype(np.float32) * (w.q_gain or 1)).astype(q.dtype), k.copy()
    if w.rising:
        q[..., 0], k[..., 0] = 16, np.linspace(-32, 32, w.sk, dtype=np.float32)[:, None]
    return [q, k]


def _captured(w: Workload) -> list[NDArray[Any]]:
    """A real layer's queries and keys, in every sequence."""
    arrays = load_file(CAPTURE)
    return [arrays[name].astype(DTYPES[w.dtype]).repeat(w.b, 0) for name in "qk"]


def _as_cache(w: Workload, values: Array, rig: Rig) -> Array:
    if w.cache:
        per: Any = ("tensor" if w.engine else "head") if w.cache == "fp8" else None
        values = foveal.quantize(values, w.cache, per=per)
    if not w.heads_first:
        return values
    return map_arrays(lambda x: rig.heads_first(x) if x.ndim == 4 else x, values)


def _values_in(w: Workload, k: Array) -> Array:
    if w.dv == w.d:
        return k
    return replace(k, data=k.data[..., : w.dv]) if w.cache else k[..., : w.dv]


def _cache_layout(w: Workload) -> tuple[tuple[int, ...], dict[str, NDArray[Any]]]:
    """The leading axes of k and v, and the index arrays that go with them."""
    keys = w.key_lengths()
    if w.page:
        pages, shared = -(-keys // w.page), (w.prefix or 0) // w.page
        group_size = w.b // (w.prefixes or 1)
        table = np.zeros((w.b, pages.max()), np.int64)
        owned = np.arange(pages.max()) < pages[:, None]
        owned[np.arange(w.b) % group_size > 0, :shared] = False
        table[owned] = np.random.default_rng(0).permutation(owned.sum())
        table[:, :shared] = table[::group_size, :shared].repeat(group_size, 0)
        return (int(owned.sum()), w.page), {"page_table": table, "kv_lengths": keys}
    if w.is_packed:
        return (int(keys.sum()),), {"kv_offsets": _offsets(keys)}
    return (w.b, w.sk), {}


def _offsets(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([[0], lengths.cumsum()])
