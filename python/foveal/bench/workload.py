"""One row of a workload table: its sequences, and the work and traffic that they imply."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.bench.dtypes import DTYPES

#: Bytes an element, with its share of the block's scale.
CACHE_FORMATS = {"fp8": 1.0, "q8_0": 34 / 32, "q4_0": 18 / 32}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """docs/cli.md defines the fields."""

    group: str = ""
    row: str = ""
    b: int
    sq: int
    sk: int
    h: int
    hkv: int
    d: int
    dv: int
    dtype: str
    causal: bool = False
    window: int | None = None
    bias: bool = False
    kv_shared: bool = False
    ragged: bool = False
    prompt: int | None = None
    page: int | None = None
    cache: str | None = None
    fp8_q: bool = False
    batch_invariant: bool = False

    @property
    def name(self) -> str:
        return f"{self.group}/{self.row}"

    @property
    def is_packed(self) -> bool:
        return self.ragged or self.prompt is not None

    @property
    def is_dense(self) -> bool:
        return not self.is_packed and self.page is None

    @property
    def hides_keys(self) -> bool:
        return self.window is not None or (self.causal and self.sq > 1)

    def is_visible(self, query: Any, key: Any) -> Any:
        """For index arrays into a dense row that hides keys."""
        distance = query + (self.sk - self.sq) - key
        if self.window is None:
            return distance >= 0
        return (distance < self.window) & (distance > (-1 if self.causal else -self.window))

    def plain(self) -> "Workload":
        """The same row with nothing quantized and no promise of batch invariance."""
        return replace(self, cache=None, fp8_q=False, batch_invariant=False)

    def key_lengths(self) -> NDArray[np.int64]:
        if not self.ragged:
            return np.full(self.b, self.sk, np.int64)
        return -(-self.sk * np.arange(1, self.b + 1, dtype=np.int64) // self.b)

    def query_lengths(self) -> NDArray[np.int64]:
        lengths = np.full(self.b, self.sq, np.int64)
        if self.ragged:
            lengths = np.minimum(lengths, self.key_lengths())
        if self.prompt is not None:
            lengths[-1] = self.prompt
        return lengths

    def flops(self) -> int:
        """Two matrix products over the query-key pairs that are left unmasked."""
        queries, keys = self.query_lengths(), self.key_lengths()
        pairs = visible_pairs(queries, keys, keys - queries, self.causal, self.window)
        return 2 * (self.d + self.dv) * self.h * pairs

    def traffic(self) -> int:
        """Bytes, with each input read once and the output written once."""
        size = DTYPES[self.dtype].itemsize
        row = self.d * (1 if self.fp8_q else size) + self.dv * size
        queries_and_output = int(self.query_lengths().sum()) * self.h * row
        channels = self.d if self.kv_shared else self.d + self.dv
        cached_size = CACHE_FORMATS[self.cache] if self.cache else size
        cache = int(self.key_lengths().sum()) * self.hkv * channels * cached_size
        bias = self.b * int(self.query_lengths().max()) * self.sk * size if self.bias else 0
        return queries_and_output + int(cache) + bias


def visible_pairs(
    queries: NDArray[Any],
    keys: NDArray[Any],
    q_starts: NDArray[Any],
    causal: bool,
    window: int | tuple[int, int] | None,
) -> int:
    """How many query-key pairs of these sequences causality and the window leave."""

    def keys_before(offset: float) -> float:
        """The sum of clip(position + offset, 0, keys) over all queries."""
        start = q_starts.astype(np.float64) + offset
        low, high = np.clip(start, 0, keys), np.clip(start + queries, 0, keys)
        beyond = np.clip(start + queries - keys, 0, queries)
        return float(((high - low) * (high + low - 1) / 2 + beyond * keys).sum())

    before, after = (window - 1, window - 1) if isinstance(window, int) else window or (inf, inf)
    return int(keys_before((0 if causal else after) + 1) - keys_before(-before))
