"""The lines that `foveal run` prints about a call."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import foveal
from foveal.bench.accuracy import Sample, row_errors
from foveal.bench.dtypes import ERROR_BOUNDS, short_name
from foveal.bench.operands import Operands
from foveal.bench.sequences import Sequences
from foveal.bench.table import duration, flop_rate
from foveal.bench.workload import visible_pairs

#: The reference does this much in about a second. A larger call is checked on a sample.
_WHOLE_CHECK_FLOPS = 1e9
_SAMPLED_ROWS = 256
#: Keeps the bound under 1%, whatever the inputs are.
_LARGEST_SCORE = 4096


def describe(call: Operands) -> str:
    sequences = Sequences(call)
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
            bare = value is True or isinstance(value, np.ndarray)
            parts.append(name if bare else f"{name} {value}")
    return ", ".join(parts)


def route(plan: foveal.Explanation) -> str:
    name = next(device.name for device in foveal.devices() if device.device == plan.device)
    threads = f", {foveal.num_threads()} threads" if plan.device == "cpu" else ""
    return f"{plan.route} on {name}{threads.replace(', 1 threads', ', 1 thread')}"


def speed(call: Operands, seconds: float, calls: int, device: str) -> str:
    parts = [duration(seconds)]
    # These hide keys one by one, so the work that is left is not known from the shapes.
    if not call.options.keys() & {"mask", "key_ranges", "indices"}:
        parts.append(flop_rate(_flops(call) / seconds))
    parts.append(f"{Sequences(call).queries.sum() / seconds:,.0f} queries/s")
    method = f"median of {calls} calls" if calls > 1 else "one call"
    copies = "" if device == "cpu" else ", with the copies to the GPU and back"
    return f"{', '.join(parts)} ({method}{copies})"


def check(call: Operands, out: NDArray[Any]) -> tuple[bool, str]:
    total = int(Sequences(call).queries.sum()) * call.q.shape[-2]
    if total == 0:
        return True, "there are no rows to check"
    if _flops(call) <= _WHOLE_CHECK_FLOPS:
        errors = row_errors(out, foveal.reference(call.q, call.k, call.v, **call.options))
    else:
        errors = Sample(call, _SAMPLED_ROWS).errors(out)
    bound = _error_bound(call)
    passed = bool(errors.mean() <= bound)
    rows = f"all {total:,}" if errors.size >= total else f"{errors.size} of {total:,}"
    return passed, (
        f"{'passed' if passed else 'FAILED'} against float64 on {rows} rows: "
        f"mean error {errors.mean():.1e} (bound {bound:.1e}), worst {errors.max():.1e}"
    )


def _error_bound(call: Operands) -> float:
    """The bounds hold for scores near 1. What f32 rounds off a score grows with its size."""
    d = call.q.shape[-1]
    size = abs(call.options.get("scale", d**-0.5)) * d**0.5 * _rms(call.q) * _rms(call.k)
    rounding = ERROR_BOUNDS["f32"] * min(size, _LARGEST_SCORE)
    return float(max(rounding, *(ERROR_BOUNDS[name] for name in _dtypes(call))))


def _rms(array: NDArray[Any]) -> float:
    """Of the finite values, since unused parts of a cache may hold anything."""
    finite = array[np.isfinite(array)].astype(np.float64)
    return float(np.sqrt(np.square(finite).sum() / max(finite.size, 1)))


def _flops(call: Operands) -> int:
    s = Sequences(call)
    causal, window = call.options.get("causal", False), call.options.get("window")
    pairs = visible_pairs(s.queries, s.keys, s.q_starts, causal, window)
    return int(2 * (call.q.shape[-1] + call.v.shape[-1]) * call.q.shape[-2] * pairs)


def _dtypes(call: Operands) -> list[str]:
    return list(dict.fromkeys(short_name(a.dtype.name) for a in (call.q, call.k, call.v)))


def _span(lengths: NDArray[Any]) -> str:
    if lengths.size == 0:
        return "0"
    return f"{lengths.min()}" + ("" if lengths.min() == lengths.max() else f" to {lengths.max()}")
