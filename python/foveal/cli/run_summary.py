"""The lines that `foveal run` prints about a call."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import foveal
from foveal import _core, _options
from foveal.bench.check import Check
from foveal.bench.dtypes import short_name
from foveal.bench.operands import Operands
from foveal.bench.table import duration, flop_rate
from foveal.bench.workload import visible_pairs

#: The reference does this much in about a second. A larger call is checked on a sample.
_WHOLE_CHECK_FLOPS = 1e9
_SAMPLED_ROWS = 256


class _Sequences(NamedTuple):
    queries: NDArray[np.int64]
    keys: NDArray[np.int64]
    q_starts: NDArray[np.int64]


def describe(call: Operands) -> str:
    sequences = _sequences(call)
    heads, d = call.q.shape[-2:]
    dv = call.v.shape[-1]
    parts = [
        f"batch {len(sequences.queries)}",
        f"{_span(sequences.queries)} queries",
        f"{_span(sequences.keys)} keys",
        f"{heads} heads over {call.k.shape[-2]}",
        f"head size {d}" + ("" if dv == d else f"/{dv}"),
        "/".join(_dtypes(call)),
    ]
    for name, value in call.options.items():
        if value is not False:
            bare = value is True or isinstance(value, np.ndarray) or name in _options.PARTS
            parts.append(name if bare else f"{name} {value}")
    return ", ".join(parts)


def route(plan: foveal.Explanation) -> str:
    name = next(device.name for device in foveal.devices() if device.device == plan.device)
    threads = f", {foveal.num_threads()} threads" if plan.device == "cpu" else ""
    return f"{plan.route} on {name}{threads.replace(', 1 threads', ', 1 thread')}"


def speed(call: Operands, seconds: float, calls: int, device: str) -> str:
    parts = [duration(seconds)]
    # These hide keys one by one, so the work that is left is not known from the shapes.
    if not call.options.keys() & {"mask", "tree_mask", "key_ranges", "indices", "extra"}:
        parts.append(flop_rate(_flops(call) / seconds))
    parts.append(f"{_sequences(call).queries.sum() / seconds:,.0f} queries/s")
    method = f"median of {calls} calls" if calls > 1 else "one call"
    copies = "" if device == "cpu" else ", with the copies to the GPU and back"
    return f"{', '.join(parts)} ({method}{copies})"


def check(call: Operands, out: NDArray[Any] | foveal.Quantized) -> tuple[bool, str]:
    total = int(_sequences(call).queries.sum()) * call.q.shape[-2]
    if total == 0:
        return True, "there are no rows to check"
    is_small = _flops(call) <= _WHOLE_CHECK_FLOPS
    found = Check(call, total if is_small else _SAMPLED_ROWS)(out)
    passed = found.share <= 1
    rows = f"all {total:,}" if found.rows >= total else f"{found.rows} of {total:,}"
    return passed, (
        f"{'passed' if passed else 'FAILED'} against float64 on {rows} rows: "
        f"mean error {found.mean_error:.1e} (bound {found.bound:.1e}), "
        f"worst {found.worst_error:.1e}"
    )


def _sequences(call: Operands) -> _Sequences:
    shapes = _core.sequence_shapes(call.q, call.k, call.v, call.options)
    return _Sequences(*np.array(shapes, np.int64).reshape(-1, 3).T)


def _flops(call: Operands) -> int:
    s = _sequences(call)
    causal, window = call.options.get("causal", False), call.options.get("window")
    pairs = visible_pairs(s.queries, s.keys, s.q_starts, causal, window)
    return int(2 * (call.q.shape[-1] + call.v.shape[-1]) * call.q.shape[-2] * pairs)


def _dtypes(call: Operands) -> list[str]:
    return list(dict.fromkeys(short_name(a.dtype.name) for a in (call.q, call.k, call.v)))


def _span(lengths: NDArray[Any]) -> str:
    if lengths.size == 0:
        return "0"
    return f"{lengths.min()}" + ("" if lengths.min() == lengths.max() else f" to {lengths.max()}")
