"""Judges an output against the float64 reference, whole or on a sample of its rows."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import foveal
from foveal.bench.operands import Operands, stored
from foveal.bench.rig import Array
from foveal.bench.sequences import Download, Sequences

_HEADS_KEPT = 8


class Row(NamedTuple):
    sequence: int
    query: int
    head: int


def row_errors(actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.float64]:
    """Each row's relative L2 error. A row that is finite on one side only has an infinite one."""
    actual = actual.astype(np.float64)
    with np.errstate(all="ignore"):
        distance = np.linalg.norm(actual - expected, axis=-1)
        errors = np.where(distance == 0, 0, distance / np.linalg.norm(expected, axis=-1))
    neither_finite = ~np.isfinite(actual).all(-1) & ~np.isfinite(expected).all(-1)
    return np.where(neither_finite, 0, np.where(np.isnan(errors), np.inf, errors))


class Sample:
    """The float64 result of some rows of a call, the first and the last among them."""

    def __init__(self, call: Operands, size: int, download: Download = np.asarray) -> None:
        self._call = call
        self._download = download
        self._sequences = Sequences(call, download)
        self.rows = self._choose_rows(size)
        # Rows come in the order of their sequences, so neighbours share their keys and values.
        self._cached_head = lru_cache(_HEADS_KEPT)(self._fetch_head)
        threads = foveal.num_threads()
        expected: list[NDArray[np.float64]] = []
        with ThreadPoolExecutor(threads) as pool:
            for first in range(0, len(self.rows), threads):
                calls = [self._alone(row) for row in self.rows[first : first + threads]]
                expected += pool.map(_reference, calls)
        self.expected = np.stack(expected)
        del self._cached_head

    def errors(self, out: Array) -> NDArray[np.float64]:
        places = [(*self._sequences.token(s, query), head) for s, query, head in self.rows]
        actual = out[tuple(list(axis) for axis in zip(*places, strict=True))]
        return row_errors(self._download(actual), self.expected)

    def _choose_rows(self, size: int) -> list[Row]:
        heads = stored(self._call.q).shape[-2]
        ends = self._sequences.queries.cumsum()
        total = int(ends[-1]) * heads
        drawn = np.random.default_rng(0).choice(total, min(size, total), replace=False)
        tokens, head = np.divmod(np.union1d(drawn, [0, total - 1]), heads)
        sequence = np.searchsorted(ends, tokens, side="right")
        query = tokens - (ends - self._sequences.queries)[sequence]
        return list(map(Row, sequence.tolist(), query.tolist(), head.tolist()))

    def _alone(self, row: Row) -> Operands:
        """A dense call on the host that computes only this row."""
        call, sequences, download = self._call, self._sequences, self._download
        token = sequences.token(row.sequence, row.query)
        options: dict[str, Any] = {"q_start": int(sequences.q_starts[row.sequence]) + row.query}
        for name, value in call.options.items():
            if name in ("scale", "causal", "window", "softcap"):
                options[name] = value
            elif name in ("alibi", "sinks"):
                options[name] = _widened(download(value[row.head : row.head + 1]))
            elif name in ("key_ranges", "indices"):
                options[name] = download(value[token])[None, None]
            elif name == "out_rotary":
                options[name] = [_widened(download(x[token]))[None, None] for x in value]
            elif name in ("bias", "mask"):
                scores = _scores_of(value, row)[: int(sequences.keys[row.sequence])]
                options[name] = _widened(download(scores))[None, None, None]
        kv_head = row.head // (stored(call.q).shape[-2] // stored(call.k).shape[-2])
        q = self._query((*token, row.head))[None, None, None]
        return Operands(q, *self._cached_head(row.sequence, kv_head), options)

    def _query(self, place: tuple[int, ...]) -> NDArray[Any]:
        q = self._call.q
        values = self._download(stored(q)[place])
        if not isinstance(q, foveal.Quantized):
            return _widened(values)
        scales = None if q.scales is None else self._scales_of(q)[place]
        return np.asarray(foveal.dequantize(foveal.Quantized(values, q.format, scales)))

    def _scales_of(self, x: foveal.Quantized) -> NDArray[Any]:
        """On the host, with a row for each row of the data."""
        scales = np.atleast_1d(self._download(x.scales))
        return np.broadcast_to(scales, (*x.data.shape[:-1], scales.shape[-1]))

    def _fetch_head(self, sequence: int, head: int) -> tuple[Array, Array]:
        k, v = (self._head_of(cache, sequence, head) for cache in (self._call.k, self._call.v))
        return k, v

    def _head_of(self, cache: Array, sequence: int, head: int) -> Array:
        def part(array: Array, download: Download) -> NDArray[Any]:
            return download(self._sequences.cached(array, sequence, head))[None, :, None]

        if not isinstance(cache, foveal.Quantized):
            return part(cache, self._download)
        scales = None if cache.scales is None else part(self._scales_of(cache), np.array)
        divisor = None if cache.global_scale is None else self._download(cache.global_scale)
        return foveal.Quantized(part(cache.data, self._download), cache.format, scales, divisor)


def _reference(call: Operands) -> NDArray[np.float64]:
    return np.ravel(foveal.reference(call.q, call.k, call.v, **call.options))


def _scores_of(array: Array, row: Row) -> Array:
    """The row's part of an array that broadcasts to `[b, h, sq, sk]`."""
    array = array[(None,) * (4 - array.ndim)]
    place = zip((row.sequence, row.head, row.query), array.shape, strict=False)
    return array[tuple(index if size > 1 else 0 for index, size in place)]


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.dtype == np.bool_ else array.astype(np.float32, copy=False)
