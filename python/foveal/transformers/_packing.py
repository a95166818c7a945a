"""Sequences that share a row, marked by `cu_seq_lens_q` or by `position_ids` that restart."""

from typing import Any

import torch
from torch import Tensor

from foveal._operators import Options, attend
from foveal.transformers._values import is_unknown

# Multimodal positions have three axes, which may follow the text's own positions.
_AXES_WITH_TEXT = 4


class Sequences:
    """The packed sequences among the new tokens of one call of a model."""

    def __init__(self, first: Tensor, end: Tensor, offsets: Tensor | None = None) -> None:
        #: The first token of each token's sequence and the one past its last, as [b or 1, tokens].
        self.first, self.end = first, end
        #: The `cu_seq_lens_q` that marked them, if any.
        self.offsets = offsets
        self.tokens: int = first.shape[1]
        #: Whether attention that is not causal looks at something else, such as an encoder.
        self.has_cross_attention = False
        self.is_in_masks = False
        self.is_applied = False

    @staticmethod
    def at_offsets(offsets: Tensor, batch: int, tokens: int) -> "Sequences":
        """The offsets count through all rows. A token past the last sequence sees nothing."""
        flat = torch.arange(batch * tokens, device=offsets.device, dtype=offsets.dtype)
        flat = flat.view(batch, tokens)
        later = torch.searchsorted(offsets.contiguous(), flat, right=True)
        first, end = (
            (offsets[at.clamp(0, len(offsets) - 1)] - flat[:, :1]).clamp(0, tokens)
            for at in (later - 1, later)
        )
        return Sequences(first, end, offsets)

    @staticmethod
    def at_restarts(positions: Tensor, is_real: Tensor | None = None) -> "Sequences | None":
        """As for flash attention, a sequence starts at each of a row's lowest positions, unless
        `is_real` marks padding. None if no row has several, which is unknown while tracing."""
        if positions.ndim == 3 and len(positions) != _AXES_WITH_TEXT:
            is_start = (positions == 0).all(0)
        else:
            positions = positions[0] if positions.ndim == 3 else torch.atleast_2d(positions)
            is_start = positions == positions.amin(1, keepdim=True)
        if is_real is not None:
            is_start = is_start & is_real.all().to(is_start.device)
        if not is_unknown(is_start) and not is_start[:, 1:].any():
            return None
        numbers = is_start.cumsum(1)
        first, end = (torch.searchsorted(numbers, numbers, right=right) for right in (False, True))
        return Sequences(first, end)

    def refuse(self, owner: Any, cause: str) -> None:
        """Returns only while tracing, when the positions may turn out not to restart."""
        marks = "position_ids" if self.offsets is None else "cu_seq_lens_q"
        message = (
            f"{marks} packs sequences, but {type(owner).__name__} has {cause}: pass a padded batch"
        )
        if self.offsets is not None or not is_unknown(self.first):
            raise NotImplementedError(message)
        torch._assert_async(~self.first.any(), message)

    def cut(self, options: Options, sizes: tuple[int, int, int], device: torch.device) -> None:
        """Cuts `key_ranges` to each token's own sequence. The queries are the last tokens."""
        batch, queries, _ = sizes
        lo, hi = (x[:, self.tokens - queries :].to(device) for x in (self.first, self.end))
        if (ranges := options.get("key_ranges")) is not None:
            lo, hi = lo.maximum(ranges[..., 0]), hi.minimum(ranges[..., 1])
        options["key_ranges"] = torch.stack([lo, hi], -1).int().expand(batch, -1, -1)


def keep_apart(
    module: Any,
    sequences: Sequences,
    options: Options,
    given: Options,
    sizes: tuple[int, int, int],
    device: torch.device,
) -> None:
    """For a layer whose mask does not know the sequences."""
    if (cause := _obstacle(module, given, sequences, sizes[2])) is None:
        sequences.cut(options, sizes, device)
    else:
        sequences.refuse(module, cause)


def _obstacle(module: Any, given: Options, sequences: Sequences, keys: int) -> str | None:
    """Why it is not enough for a layer to hide the keys of other sequences, if it is not."""
    chunk = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    if sequences.tokens != keys:
        return f"{keys} keys for {sequences.tokens} tokens, as with cached or compressed keys"
    if sequences.is_in_masks:
        return None
    if (indices := given.get("indices")) is not None and _lists_others(indices, sequences):
        return "an indexer that chooses among all their keys"
    return "chunks that do not start with each sequence" if chunk and chunk < keys else None


def _lists_others(indices: Tensor, sequences: Sequences) -> bool:
    """Some indexers read `cu_seq_lens_q` themselves. Others list keys of earlier sequences."""
    first = sequences.first.to(indices.device)[..., None]
    is_earlier = (indices >= 0) & (indices < (first if indices.ndim == 3 else first[:, None]))
    return bool(is_unknown(is_earlier) or is_earlier.any())


def attend_packed(q: Tensor, k: Tensor, v: Tensor, options: Options, given: Options) -> Tensor:
    """For a layer whose options hold within each sequence of `cu_seq_lens_q`."""
    q_offsets, kv_offsets = given["cu_seq_lens_q"], given.get("cu_seq_lens_k")
    longest = given.get("max_length_q")
    offsets = {
        "q_start": None,
        "key_ranges": None,
        "q_offsets": q_offsets.to(q.device, torch.int32),
        "kv_offsets": (q_offsets if kv_offsets is None else kv_offsets).to(q.device, torch.int32),
        # It is only a hint, and so not worth waiting for a device.
        "max_q": None if isinstance(longest, Tensor) else longest,
    }
    out = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), {**options, **offsets})
    return out.unflatten(0, q.shape[:2])
