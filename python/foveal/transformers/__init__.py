"""Importing this lets a model of transformers take `attn_implementation="foveal"`.

docs/guide/transformers.md is its manual.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import PagedAttentionCache
from transformers.utils import logging

from foveal._operators import Options, attend, split_mask
from foveal.torch import attention
from foveal.transformers._batching import attend_pages, keep_for_batching, update_cache, window_of
from foveal.transformers._blocks import add_chosen_blocks
from foveal.transformers._calls import NAME, is_packing, sequences_of
from foveal.transformers._loading import check_at_load
from foveal.transformers._mask import Mask, make_mask
from foveal.transformers._packing import Sequences, attend_packed, keep_apart
from foveal.transformers._towers import packs
from foveal.transformers._values import is_unknown

_BAND = ("causal", "window", "q_start")
# A child of transformers' logger, so that its verbosity holds.
_logger = logging.get_logger("transformers.foveal")


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """One layer's attention, from [b, h, s, d] to [b, s, h, d]."""
    _check_keywords(module, given)
    if is_causal is None:
        is_causal = _is_causal(module)
    if isinstance(given.get("cache"), PagedAttentionCache):
        key, value = update_cache(key, value, module, given)
        attention_mask = None  # It was made for this step's tokens alone.
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] != k.shape[0]:
        q = q.expand(k.shape[0], -1, -1, -1)  # Learned queries serve the whole batch.
    sizes = q.shape[0], q.shape[1], k.shape[1]
    sequences, has_offsets = _find_sequences(module, attention_mask, is_causal, sizes, given)

    if isinstance(attention_mask, Mask):
        options = dict(attention_mask.options_for(sizes))
    elif attention_mask is not None:
        options = dict(zip(("mask", "bias"), split_mask(attention_mask), strict=True))
    elif has_offsets:
        options = {"causal": is_causal, "window": window_of(module, given)}
    else:
        # As in sdpa: a prompt starts at the first key, and a single token sees all.
        options = {"causal": True, "q_start": 0} if is_causal and sizes[1] > 1 else {}

    if (indices := given.get("indices")) is not None:
        listed, mask = _listed_keys(indices, sizes[2]), options.get("mask")
        options["mask"] = listed if mask is None else listed & mask
    if given.get("block_indices") is not None:
        if sequences is not None or has_offsets or _has_documents(attention_mask):
            raise NotImplementedError(
                f"{type(module).__name__} chooses blocks of keys across packed sequences: expected "
                "a row for each sequence"
            )
        add_chosen_blocks(module, options, given, sizes, q.dtype)
    options.update(scale=scaling, softcap=given.get("softcap"))
    if dropout:
        options["dropout"] = dropout
    _add_logits(options, given, q.dtype)

    if given.get("block_table") is not None and given.get("k_cache") is not None:
        return attend_pages(q, k, v, options, given), None
    if has_offsets and _holds_within_sequences(attention_mask, options, given):
        return attend_packed(q, k, v, options, given), None
    if has_offsets and sequences is None and not _has_documents(attention_mask):
        sequences = Sequences.at_offsets(given["cu_seq_lens_q"], *sizes[:2])
    if sequences is not None:
        keep_apart(module, sequences, options, given, sizes, q.device)
    return _attend_with_sinks(q, k, v, options, given.get("sinks")), None


def _check_keywords(module: torch.nn.Module, given: Options) -> None:
    if given.get("output_attentions"):
        _logger.warning_once(
            "`foveal` attention does not support `output_attentions=True`, since it never stores "
            'the weights: load the model with attn_implementation="eager" to get them.'
        )


def _is_causal(module: Any) -> bool:
    """In a layer that was written for eager attention alone, only masks hide keys. Most of those do
    not say that they are causal, but BridgeTower's bidirectional ones do."""
    model_type = getattr(getattr(module, "config", None), "model_type", "")
    return getattr(module, "is_causal", False) and not model_type.startswith("bridgetower")


def _has_documents(mask: Tensor | None) -> bool:
    return isinstance(mask, Mask) and mask.origin.has_documents


def _find_sequences(
    module: Any, mask: Tensor | None, is_causal: bool, sizes: tuple[int, int, int], given: Options
) -> tuple[Sequences | None, bool]:
    """The sequences that the model's call packs and that this layer still has to keep apart, and
    whether the layer's `cu_seq_lens_q` is about its own tokens."""
    has_offsets = given.get("cu_seq_lens_q") is not None
    if packs(module):
        return None, has_offsets
    if isinstance(mask, Mask) and mask.origin.has_documents:
        return None, has_offsets and mask.origin.has_only_offsets
    if not is_packing():
        return (None if has_offsets else _restarts(mask, given.get("position_ids"))), has_offsets
    sequences = sequences_of(getattr(module, "config", None))
    if sequences is None:
        return None, False  # A layer of another tower.
    if not is_causal and (sequences.has_cross_attention or sizes[1:] != (sequences.tokens,) * 2):
        return None, False
    sequences.is_applied = True
    return sequences, has_offsets


def _restarts(mask: Tensor | None, positions: Tensor | None) -> Sequences | None:
    """For a call that passed no hook, such as a direct one of `forward`. The first layer looks."""
    if not isinstance(mask, Mask) or mask.is_unpacked or positions is None:
        return None
    is_plain = "causal" in mask.options and all(name in _BAND for name in mask.options)
    if not is_plain or positions.ndim != 2 or positions.shape[1] == 1 or is_unknown(positions):
        return None
    sequences = Sequences.at_restarts(positions)
    mask.is_unpacked = sequences is None
    return sequences


def _holds_within_sequences(mask: Tensor | None, options: Options, given: Options) -> bool:
    """Whether nothing of the layer is indexed by a token's place in the whole row."""
    by_place = [options.get("mask"), options["bias"], options.get("kv_lengths"), given.get("sinks")]
    if not (isinstance(mask, Mask) and mask.origin.has_only_offsets):
        by_place.append(options.get("key_ranges"))
    return all(x is None for x in by_place)


def _attend_with_sinks(
    q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None
) -> Tensor:
    """Inkling 2 has a sink for each query, [b, h, sq, 1], which takes its share from the result."""
    if sinks is None:
        return attention(q, k, v, **options)
    out, lse = attend(q, k, v, {**options, "return_lse": True})
    return (out * (lse[..., None] - sinks.transpose(1, 2)).sigmoid()).to(out.dtype)


def _listed_keys(indices: Tensor, keys: int) -> Tensor:
    """An indexer's choice as a mask. Unlike in Foveal's `indices`, a repeated key counts once."""
    slots = indices.long().where((indices >= 0) & (indices < keys), keys)
    listed = slots.new_zeros((*slots.shape[:-1], keys + 1), dtype=torch.bool)
    listed = listed.scatter_(-1, slots, True)[..., :keys]
    return listed[:, None] if listed.ndim == 3 else listed


def _add_logits(options: Options, given: Options, dtype: torch.dtype) -> None:
    bias = options.get("bias")
    if (position_bias := given.get("position_bias")) is not None:
        # T5's has its heads adjacent in memory, and the kernels read along the keys.
        bias = position_bias.contiguous() if bias is None else bias + position_bias
    for name, x in ("bias", bias), ("sinks", given.get("s_aux")):
        options[name] = x if x is None or x.dtype == dtype else x.float()


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, make_mask)
keep_for_batching(NAME)
check_at_load()
