"""Importing this lets a model of transformers take `attn_implementation="foveal"`.

docs/transformers.md is its manual.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import PagedAttentionCache

from foveal._operators import Options, attend, refuse_dropout, split_mask
from foveal.transformers._batching import keep_for_batching, update_cache, window_of
from foveal.transformers._mask import Mask, Origin, make_mask
from foveal.transformers._packing import attend_packed, refuse_unless_separable, within_sequences

_NAME = "foveal"
# Keywords of single models that change the result and that Foveal has no option for.
_UNSERVED = ("block_indices", "sinks")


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
    refuse_dropout("dropout, which model.eval() turns off,", dropout)
    for name in _UNSERVED:
        if given.get(name) is not None:
            raise NotImplementedError(
                f"{type(module).__name__} passes {name}, which Foveal does not serve: "
                'load the model with attn_implementation="eager"'
            )
    if is_causal is None:
        # A layer that does not say was written for eager attention, where only masks hide keys.
        is_causal = getattr(module, "is_causal", False)
    if isinstance(given.get("cache"), PagedAttentionCache):
        key, value = update_cache(key, value, module, given)
        attention_mask = None  # It was made for this step's tokens alone.
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] != k.shape[0]:
        q = q.expand(k.shape[0], -1, -1, -1)  # Learned queries serve the whole batch.
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    starts, origin = given.get("cu_seq_lens_q"), Origin(queries)

    if isinstance(attention_mask, Mask):
        options = dict(attention_mask.options_for((batch, queries, keys)))
        origin = attention_mask.origin
    elif attention_mask is not None:
        options = dict(zip(("mask", "bias"), split_mask(attention_mask), strict=True))
    elif starts is not None:
        options = {"causal": is_causal, "window": window_of(module, given)}
    else:
        # As in sdpa: a prompt starts at the first key, and a single token sees all.
        options = {"causal": True, "q_start": 0} if is_causal and queries > 1 else {}

    if (indices := given.get("indices")) is not None:
        listed, mask = _listed_keys(indices, keys), options.get("mask")
        options["mask"] = listed if mask is None else listed & mask

    is_band = all(name in ("causal", "window", "q_start") for name in options)
    options.update(scale=scaling, softcap=given.get("softcap"))
    _add_logits(options, given, q.dtype)
    if starts is not None and not origin.has_documents:
        if is_band:
            return attend_packed(q, k, v, options, given), None
        refuse_unless_separable(module, given, batch, origin.tokens, keys)
        options["key_ranges"] = within_sequences(options.get("key_ranges"), starts, queries, keys)
    return attend(q, k, v, options), None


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


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, make_mask)
keep_for_batching(_NAME)
