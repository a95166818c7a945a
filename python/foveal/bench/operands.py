"""The arguments of an attention call, and random ones for a workload."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import foveal
from foveal.bench.rig import Array, Rig
from foveal.bench.timing import input_sets
from foveal.bench.workload import Workload


@dataclass(frozen=True)
class Operands:
    q: Array
    k: Array
    v: Array
    options: dict[str, Any] = field(default_factory=dict)


def stored(operand: Array) -> Array:
    """The array that holds q, k or v, quantized or not."""
    return operand.data if isinstance(operand, foveal.Quantized) else operand


def random_operands(w: Workload, rig: Rig) -> Operands:
    """Normal random values, made on the device."""
    held = replace(w.plain(), topk=None).traffic() + 4 * w.b * w.sq * (w.topk or 0)
    if 2 * held > rig.memory_bytes:
        raise MemoryError(
            f"the row's arrays take {held / 1e9:,.1f} GB, expected at most half "
            f"of the device's {rig.memory_bytes / 1e9:,.1f} GB"
        )
    queries = w.query_lengths()
    q_rows = (int(queries.sum()),) if w.is_packed else (w.b, w.sq)
    kv_rows, indices = _cache_layout(w)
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
    if w.window:
        options["window"] = w.window
    if w.bias:
        capacity = -(-w.sk // w.page) * w.page if w.page else w.sk
        options["bias"] = rig.normal((w.b, 1, int(queries.max()), capacity), w.dtype, seed=3)
    q = rig.normal((*q_rows, w.h, w.d), w.dtype, seed=0)
    k = rig.normal((*kv_rows, w.hkv, w.d), w.dtype, seed=1)
    v = k[..., : w.dv] if w.kv_shared else rig.normal((*kv_rows, w.hkv, w.dv), w.dtype, seed=2)
    if w.cache:
        k = foveal.quantize(k, w.cache)
        v = k if w.kv_shared else foveal.quantize(v, w.cache)
    return Operands(foveal.quantize(q, "fp8") if w.fp8_q else q, k, v, options)


def working_set(w: Workload, rig: Rig) -> list[Operands]:
    """The same values at enough addresses that no call finds its inputs in a cache."""
    first = random_operands(w, rig)

    def copy(operand: Array) -> Array:
        if not isinstance(operand, foveal.Quantized):
            return rig.copy(operand)
        scales = None if operand.scales is None else rig.copy(operand.scales)
        return replace(operand, data=rig.copy(operand.data), scales=scales)

    def duplicate() -> Operands:
        k = copy(first.k)
        v = (k if w.cache else k[..., : w.dv]) if w.kv_shared else copy(first.v)
        bias = {"bias": rig.copy(first.options["bias"])} if w.bias else {}
        return Operands(copy(first.q), k, v, first.options | bias)

    return [first] + [duplicate() for _ in range(input_sets(w.traffic()) - 1)]


def _cache_layout(w: Workload) -> tuple[tuple[int, ...], dict[str, NDArray[Any]]]:
    """The leading axes of k and v, and the index arrays that go with them."""
    keys = w.key_lengths()
    if w.page:
        pages = -(-keys // w.page)
        table = np.zeros((w.b, pages.max()), np.int64)
        in_use = np.arange(pages.max()) < pages[:, None]
        table[in_use] = np.random.default_rng(0).permutation(pages.sum())
        return (int(pages.sum()), w.page), {"page_table": table, "kv_lengths": keys}
    if w.is_packed:
        return (int(keys.sum()),), {"kv_offsets": _offsets(keys)}
    return (w.b, w.sk), {}


def _offsets(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([[0], lengths.cumsum()])
