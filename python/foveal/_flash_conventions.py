"""What flash_attn's kernels make of their options, and how they report the log-sum-exp."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal._operators import Options, attend
from foveal._torch_library import is_intercepted

UNBOUNDED = 2**31 - 1
_OF_EACH_SEQUENCE = ("page_table", "kv_lengths", "key_ranges")


class Scores(NamedTuple):
    options: Options
    window: tuple[int, int]
    """As flash_attn's kernels get it: causality is (-1, 0), and no window is (-1, -1)."""


def read_scores(
    scale: Any, causal: Any, window_size: Any, softcap: Any, max_queries: Any, max_keys: Any
) -> Scores:
    """Any of the arguments may be a tensor."""
    left, right = map(operator.index, window_size)
    window: tuple[int, ...] = (-1, -1)
    if left >= 0 or right >= 0:
        # flash_attn drops a side that is as long as the keys. That shows more keys only to queries
        # further than that before the first key, so a `max_keys` that is too low lifts no window.
        window = tuple(side if 0 <= side < int(max_keys) else -1 for side in (left, right))
        if window[1] < 0 <= right < int(max_queries) - 1 and max_queries > max_keys:
            right = -1
    sides = (UNBOUNDED if left < 0 else left, UNBOUNDED if right < 0 else right)
    options = {
        "scale": None if scale is None else float(scale),
        "causal": bool(causal),
        "window": None if left < 0 and right < 0 else sides,
        "softcap": float(softcap) if softcap > 0 else None,
    }
    return Scores(options, (window[0], 0 if causal else window[1]))


def check_slopes(slopes: Tensor | None, sequences: int, heads: int) -> None:
    if slopes is not None and slopes.shape not in ((heads,), (sequences, heads)):
        raise ValueError(
            f"alibi_slopes has shape {list(slopes.shape)}, expected [{heads}] or "
            f"[{sequences}, {heads}]"
        )


def attend_with_slopes(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, return_lse: bool, scores: Scores
) -> tuple[Tensor, Tensor | None]:
    """`(out, lse)`, with slopes as [h] or [b, h]."""
    options = scores.options
    if slopes is not None and slopes.ndim == 2:
        check_slopes(slopes, len(_key_counts(q, k, options)), q.shape[-2])
        slopes = slopes[0] if _has_equal_rows(slopes) else slopes
    if slopes is not None and slopes.ndim == 2:
        out, lse = _attend_with_own_slopes(q, k, v, slopes, options)
    elif return_lse:
        out, lse = attend(q, k, v, {**options, "alibi": slopes, "return_lse": True})
    else:
        out, lse = attend(q, k, v, {**options, "alibi": slopes}), None
    if not return_lse:
        return out, None
    if slopes is not None and scores.window == (-1, 0):
        lse = lse + _causal_alibi_shift(q, k, slopes, options)
    # flash_attn puts the heads first, and marks a row without keys with +inf.
    return out, lse.masked_fill(lse.isneginf(), torch.inf).transpose(-1, -2).contiguous()


def _key_counts(q: Tensor, k: Tensor, options: Options) -> Tensor:
    if "kv_offsets" in options:
        return options["kv_offsets"].diff()
    if options.get("kv_lengths") is None:
        return q.new_full((q.shape[0],), k.shape[1], dtype=torch.int32)
    return options["kv_lengths"]


def _causal_alibi_shift(q: Tensor, k: Tensor, slopes: Tensor, options: Options) -> Tensor:
    """Under causality flash_attn adds slope * j to a score, in place of slope * (j - p). The
    softmax is the same, and the log-sum-exp of the query at position p is higher by slope * p."""
    keys = _key_counts(q, k, options)
    slopes = slopes.float().expand(len(keys), -1)
    rows = torch.arange(q.shape[-3], dtype=torch.int32, device=q.device)
    if "q_offsets" in options:
        ends = options["q_offsets"][1:].contiguous()
        owners = torch.searchsorted(ends[:-1], rows, right=True)
        return slopes[owners] * (rows + (keys - ends)[owners])[:, None]
    positions = rows + keys[:, None] - q.shape[1]
    if "key_ranges" in options:  # They count from the end of the left padding.
        positions = positions - options["key_ranges"][..., 0]
    return slopes[:, None] * positions[..., None]


def is_readable(x: Tensor) -> bool:
    """Whether reading its values waits for no device and breaks no graph."""
    return bool(x.is_cpu and not is_intercepted())


def _has_equal_rows(x: Tensor) -> bool:
    if len(x) <= 1 or x.stride(0) == 0:
        return len(x) > 0
    return is_readable(x) and bool((x == x[:1]).all())


def _attend_with_own_slopes(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """A call has one set of slopes, so each sequence gets a call."""
    if q.ndim == 4 and len(q) > 0:
        names = [name for name in _OF_EACH_SEQUENCE if options.get(name) is not None]
        arrays = {"q": q} | ({} if "page_table" in names else {"k": k, "v": v})
        arrays |= {name: options[name] for name in names}
        parts = []
        for own_slopes, *rows in zip(slopes, *(x.split(1) for x in arrays.values()), strict=True):
            own = {**options, "k": k, "v": v, "alibi": own_slopes, "return_lse": True}
            own |= dict(zip(arrays, rows, strict=True))
            parts.append(attend(own.pop("q"), own.pop("k"), own.pop("v"), own))
        return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts])
    # The host does not know where a packed sequence lies, so in its call the others have no keys.
    lengths = _key_counts(q, k, options)
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]))
    lse = q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float32)
    for own_slopes, own_lengths in zip(slopes, lengths.diag(), strict=True):
        own = {"alibi": own_slopes, "kv_lengths": own_lengths, "return_lse": True}
        part = attend(q, k, v, {**options, **own})
        out, lse = out + part[0], lse.maximum(part[1])
    return out, lse


def check_cache_arguments(
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: Any,
    cache_batch_idx: Tensor | None,
    block_table: Tensor | None,
) -> None:
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("cache_batch_idx and block_table are both given, expected only one")
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k and v, and rotary_cos and rotary_sin, are expected in pairs")
    if rotary_cos is not None and k is None:
        raise ValueError("rotary_cos is given without k and v, expected new keys to turn")
    if k is not None and cache_seqlens is None:
        raise ValueError("k is given without cache_seqlens, expected the slots to append at")


def read_cache(
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Any,
    cache_batch_idx: Tensor | None,
    block_table: Tensor | None,
    batch: int,
) -> tuple[Tensor, Tensor, Tensor | None, Any, int]:
    """The caches, their page table, the lengths and a sequence's capacity."""
    # A sequence of a dense cache is one large page.
    page_table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if page_table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    lengths: Any = cache_seqlens
    capacity = k_cache.shape[1] * (1 if page_table is None else page_table.shape[-1])
    if lengths is None and page_table is not None:
        lengths = capacity
    if lengths is not None and not isinstance(lengths, Tensor):
        lengths = k_cache.new_full((batch,), lengths, dtype=torch.int32)
    return k_cache, v_cache, page_table, lengths, capacity
