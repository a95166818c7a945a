"""Finds the sequences of a dense, packed or paged call."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.bench.operands import Operands, stored
from foveal.bench.rig import Array

Download = Callable[[Array], NDArray[Any]]

_LAYOUT_OPTIONS = ("q_offsets", "kv_offsets", "kv_lengths", "page_table")


class Sequences:
    """The lengths and places of the sequences of a valid call."""

    def __init__(self, call: Operands, download: Download = np.asarray) -> None:
        q_offsets, self._kv_offsets, lengths, self._page_table = (
            download(call.options[name]) if name in call.options else None
            for name in _LAYOUT_OPTIONS
        )
        self._q_offsets = q_offsets
        shape = stored(call.q).shape
        self.queries = np.full(shape[0], shape[1]) if q_offsets is None else np.diff(q_offsets)
        if lengths is not None:
            self.keys = lengths
        elif self._kv_offsets is not None:
            self.keys = np.diff(self._kv_offsets)
        else:
            self.keys = np.full_like(self.queries, stored(call.k).shape[1])
        q_start = call.options.get("q_start")
        if q_start is None:
            self.q_starts = self.keys - self.queries
        elif isinstance(q_start, int):
            self.q_starts = np.full(len(self.queries), q_start)
        else:
            self.q_starts = download(q_start)

    def token(self, sequence: int, query: int) -> tuple[int, ...]:
        """Indexes q, the output, `key_ranges` and `indices`."""
        if self._q_offsets is None:
            return sequence, query
        return (int(self._q_offsets[sequence]) + query,)

    def cached(self, cache: Array, sequence: int, head: int) -> Array:
        """One head of a sequence's keys or values, as `[keys, channels]`."""
        keys = int(self.keys[sequence])
        if self._page_table is not None:
            pages = self._page_table[sequence, : -(-keys // cache.shape[1])].tolist()
            return cache[:, :, head][pages].reshape(-1, cache.shape[-1])[:keys]
        if self._kv_offsets is not None:
            first = int(self._kv_offsets[sequence])
            return cache[first : first + keys, head]
        return cache[sequence, :keys, head]
