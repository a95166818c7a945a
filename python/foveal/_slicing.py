"""Indexing of quantized data together with its scales."""

import operator
import sys
from typing import Any

#: A row of each format has some bytes of its own, and then blocks: (those, bytes, channels).
_ROWS = {
    "fp8": (0, 1, 1),
    "q8_0": (0, 34, 32),
    "q4_0": (0, 18, 32),
    "nvfp4": (0, 8, 16),
    "fp8_bf16": (64, 64, 64),
    "fp8_ds_mla": (80, 64, 64),
}
_ALL = slice(None)


def channel_count(format: str, row_bytes: int) -> int:
    if format not in _ROWS:
        raise ValueError(f"format is {format!r}, expected one of {', '.join(_ROWS)}")
    own_bytes, block_bytes, block_channels = _ROWS[format]
    return (row_bytes - own_bytes) // block_bytes * block_channels


def sliced(format: str, data: Any, scales: Any, index: Any) -> tuple[Any, str, Any]:
    """`(data, format, scales)` for an index into the values. Shared scales stay shared."""
    rank = len(data.shape)
    *entries, channels = _entry_for_each_axis(index, rank)
    if format == "nvfp4" and scales is not None and len(scales.shape) < rank:
        raise ValueError("swizzled scales belong to the whole array, expected plain ones to slice")
    if format == "fp8_ds_mla" and channels.indices(576) == (0, 512, 1):
        format, data, scales = "fp8", data[..., :512], _as_floats(data[..., 512:528])
    elif channels != _ALL:
        data, scales = _cut_channels(format, data, scales, channels)
    # Axes count from the end, where the scales' are aligned. `after` are the finished ones.
    after = 1
    has_every_axis = scales is not None and len(scales.shape) == rank
    for entry in reversed(entries):
        rest = (_ALL,) * after
        if scales is not None and (has_every_axis or len(scales.shape) > after):
            is_shared = entry is not None and scales.shape[-1 - after] == 1
            own = (0 if isinstance(entry, int) else _ALL) if is_shared else entry
            scales = scales[(..., own, *rest)]
        data = data[(..., entry, *rest)]
        after += not isinstance(entry, int)
    return data, format, scales


def _as_floats(data: Any) -> Any:
    """A view of bytes as f32, in the array's own framework."""
    torch = sys.modules.get("torch")
    return data.view(torch.float32 if torch and isinstance(data, torch.Tensor) else "float32")


def makes_a_copy(index: Any) -> bool:
    return any(map(_is_list, _entries(index)))


def _entries(index: Any) -> list[Any]:
    return [_entry(x) for x in (index if isinstance(index, tuple) else (index,))]


def _is_list(entry: Any) -> bool:
    return not (entry is None or entry is ... or isinstance(entry, (int, slice)))


def _entry_for_each_axis(index: Any, rank: int) -> list[Any]:
    """With None for each new axis. The last entry is a slice of the channels."""
    entries = _entries(index)
    if sum(map(_is_list, entries)) > 1:
        raise IndexError("the index has several lists or arrays, expected at most one")
    gaps = [at for at, x in enumerate(entries) if x is ...]
    missing = rank - sum(x is not None and x is not ... for x in entries)
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"the index has too many entries, expected one for each of {rank} axes")
    at = gaps[0] if gaps else len(entries)
    entries[at : at + 1] = [_ALL] * missing
    if not isinstance(entries[-1], slice):
        raise IndexError("the index would change the axis of channels, expected a slice there")
    return entries


def _entry(x: Any) -> Any:
    if x is None or x is ... or isinstance(x, (slice, list)):
        return x
    rank = len(getattr(x, "shape", ()))
    if rank > 1 or isinstance(x, bool):
        raise IndexError("an index is a boolean or has several axes, expected integers in one axis")
    return x if rank == 1 else operator.index(x)


def _cut_channels(format: str, data: Any, scales: Any, channels: slice) -> tuple[Any, Any]:
    count = channel_count(format, data.shape[-1])
    start, stop, step = channels.indices(count)
    if (start, stop, step) == (0, count, 1):
        return data, scales
    if format == "fp8_bf16":
        raise IndexError("the index cuts the channels of fp8_bf16, expected whole rows")
    if format == "fp8_ds_mla":
        raise IndexError("the index cuts the channels of fp8_ds_mla, expected whole rows or :512")
    _, block_bytes, block = _ROWS[format]
    blocks = scales.shape[-1] if scales is not None and scales.shape else 1
    unit = count // blocks if blocks > 1 else block
    if step != 1 or start % unit or stop % unit:
        raise IndexError(
            f"the index takes the channels {start}:{stop}:{step}, expected whole blocks of {unit}"
        )
    if blocks > 1:
        scales = scales[..., start // unit : stop // unit]
    return data[..., start // block * block_bytes : stop // block * block_bytes], scales
