"""One row of a workload table: its sequences, and the work and traffic that they imply."""

from dataclasses import dataclass, replace
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.bench import patterns
from foveal.bench.dtypes import DTYPES


class Format(NamedTuple):
    #: Head sizes are multiples of this.
    block: int
    #: Bytes a channel, with its share of the block's scale, and the further bytes of a row.
    per_channel: float
    per_row: int = 0

    def row_bytes(self, channels: int) -> float:
        return channels * self.per_channel + self.per_row


CACHE_FORMATS = {
    "fp8": Format(1, 1),
    "q8_0": Format(32, 34 / 32),
    "q4_0": Format(32, 18 / 32),
    "nvfp4": Format(16, 9 / 16),
    "fp8_bf16": Format(64, 65 / 64, 63),
}
OUT_FORMATS = {"fp8": Format(128, 132 / 128), "nvfp4": CACHE_FORMATS["nvfp4"]}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """docs/guide/cli.md defines the fields."""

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
    bias: bool | str = False
    kv_shared: bool = False
    ragged: bool = False
    prompt: int | None = None
    page: int | None = None
    topk: int | None = None
    cache: str | None = None
    fp8_q: bool = False
    out_rotary: int | None = None
    out_format: str | None = None
    batch_invariant: bool = False
    engine: bool = False
    heads_first: bool = False
    prefix: int | None = None
    prefixes: int | None = None
    tree: bool = False
    sinks: bool = False
    sdpa: bool = False
    pattern: str | None = None
    span: int | None = None
    q_gain: int | None = None
    rising: bool = False
    train: bool = False
    deterministic: bool = False
    block_mask: bool = False
    captured: bool = False

    @property
    def name(self) -> str:
        return f"{self.group}/{self.row}"

    @property
    def is_packed(self) -> bool:
        return self.ragged or self.engine or self.prompt is not None

    @property
    def is_dense(self) -> bool:
        return not self.is_packed and self.page is None

    @property
    def hides_keys(self) -> bool:
        return bool(self.window or self.pattern) or (self.causal and self.sq > 1)

    @property
    def masks(self) -> int:
        """How many sequences have a mask of their own."""
        return self.b if self.tree or self.pattern in patterns.PADDINGS else 1

    @property
    def key_capacity(self) -> int:
        return -(-self.sk // self.page) * self.page if self.page else self.sk

    def bias_shape(self) -> tuple[int, int, int, int]:
        batch = 1 if self.bias == "heads" else self.b
        heads = 1 if self.bias is True else self.h
        return batch, heads, int(self.query_lengths().max()), self.key_capacity

    def is_visible(self, sequence: Any, query: Any, key: Any) -> Any:
        """For index arrays into a dense row that hides keys."""
        if self.pattern:
            return patterns.is_visible(
                self.pattern, self.sk, self.b, self.span or 1, sequence, query, key
            )
        distance = query + (self.sk - self.sq) - key
        if self.window is None:
            return distance >= 0
        return (distance < self.window) & (distance > (-1 if self.causal else -self.window))

    def plain(self) -> "Workload":
        """The same row with nothing quantized or rotated, and no promise of batch invariance."""
        return replace(
            self, cache=None, fp8_q=False, out_rotary=None, out_format=None, batch_invariant=False
        )

    def key_lengths(self) -> NDArray[np.int64]:
        if not self.ragged:
            return np.full(self.b, self.sk, np.int64)
        shared = self.prefix or 0
        return shared - (shared - self.sk) * np.arange(1, self.b + 1, dtype=np.int64) // self.b

    def query_lengths(self) -> NDArray[np.int64]:
        lengths = np.full(self.b, self.sq, np.int64)
        if self.ragged:
            lengths = np.minimum(lengths, self.key_lengths())
        if self.prompt is not None:
            lengths[-1] = self.prompt
        return lengths

    def flops(self) -> int:
        """Two matrix products over the query-key pairs that are left unmasked, and five more
        for a backward pass."""
        queries, keys = self.query_lengths(), self.key_lengths()
        pairs = visible_pairs(queries, keys, keys - queries, self.causal, self.window)
        if self.topk:
            pairs = int(queries.sum()) * self.topk
        elif self.pattern:
            pairs = patterns.visible_pairs(self.pattern, self.sk, self.b, self.span or 1)
        elif self.tree:
            depths = int(np.frexp(np.arange(1, self.sq + 1))[1].sum())
            pairs = int((keys - self.sq).sum()) * self.sq + self.b * depths
        return (7 if self.train else 2) * (self.d + self.dv) * self.h * pairs

    def traffic(self) -> int:
        """Bytes, with each input read once and the output written once. A backward pass reads
        them again, and has a gradient for each."""
        size = DTYPES[self.dtype].itemsize
        cached = CACHE_FORMATS[self.cache] if self.cache else Format(1, size)
        written = OUT_FORMATS[self.out_format] if self.out_format else Format(1, size)
        queries, keys = self.query_lengths(), self.key_lengths()
        if self.topk:
            keys = np.minimum(keys, queries * self.topk)
        shared = (self.b - (self.prefixes or 1)) * (self.prefix or 0)
        if self.window:
            keys, shared = np.minimum(keys, queries + self.window - 1), 0
        q_bytes = self.d * (1 if self.fp8_q else size)
        rows = int(queries.sum()) * self.h * (q_bytes + written.row_bytes(self.dv))
        key_bytes = cached.row_bytes(self.d) + (0 if self.kv_shared else cached.row_bytes(self.dv))
        cache = (int(keys.sum()) - shared) * self.hkv * key_bytes
        bias = prod(self.bias_shape()[:3]) * self.sk * size if self.bias else 0
        mask = self.masks * self.sq * self.sk if self.pattern or self.tree else 0
        if self.block_mask:
            mask = 0
        return (int(rows + cache) + bias + mask) * (3 if self.train else 1)

    def held_bytes(self) -> int:
        """What the row's arrays take before they are quantized, read or not."""
        whole = replace(
            self.plain(), topk=None, window=None, sk=self.key_capacity, block_mask=False
        )
        return whole.traffic() + 4 * self.b * self.sq * (self.topk or 0)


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
