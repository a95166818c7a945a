"""Sequences that share a row, and that `cu_seq_lens_q` and `cu_seq_lens_k` mark."""

from typing import Any

import torch
from torch import Tensor

from foveal._operators import Options, attend


def attend_packed(q: Tensor, k: Tensor, v: Tensor, options: Options, given: Options) -> Tensor:
    """For a layer whose options hold within each sequence."""
    if options["bias"] is not None:
        raise NotImplementedError("position_bias is given with cu_seq_lens_q, expected only one")
    batch, queries = q.shape[:2]
    offsets = {
        "q_start": None,
        "q_offsets": given["cu_seq_lens_q"].int(),
        "kv_offsets": given["cu_seq_lens_k"].int(),
        "max_q": int(given.get("max_length_q") or batch * queries),
    }
    out = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), {**options, **offsets})
    return out.unflatten(0, (batch, queries))


def refuse_unless_separable(
    module: Any, given: Options, batch: int, tokens: int, keys: int
) -> None:
    """Hiding other sequences' keys is not enough where those decide what a query sees."""
    chunk = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    if given.get("indices") is not None:
        cause = "an indexer that chooses among all their keys"
    elif chunk and chunk < keys:
        cause = "chunks that do not start with each sequence"
    elif batch != 1 or tokens != keys:
        cause = f"a mask of {batch} x {tokens} x {keys}, which is not one square"
    else:
        return
    raise NotImplementedError(
        f"cu_seq_lens_q packs sequences, but {type(module).__name__} has {cause}: pass a padded "
        "batch, or position_ids with use_cache=False and no attention_mask"
    )


def within_sequences(ranges: Tensor | None, starts: Tensor, queries: int, keys: int) -> Tensor:
    """`key_ranges` of a row's last `queries` tokens, cut to each token's own sequence."""
    tokens = torch.arange(keys - queries, keys, device=starts.device, dtype=starts.dtype)
    later = torch.searchsorted(starts.contiguous(), tokens, right=True)
    # A token past the last sequence gets an empty range.
    lo, hi = (starts[at.clamp(0, len(starts) - 1)][None].int() for at in (later - 1, later))
    if ranges is not None:
        lo, hi = lo.maximum(ranges[..., 0]), hi.minimum(ranges[..., 1])
    return torch.stack([lo, hi], -1)
