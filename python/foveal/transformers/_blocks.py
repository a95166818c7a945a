"""Layers whose indexer chooses blocks of keys for each query, as in MiniMax M3."""

from typing import Any

import torch

from foveal import BlockMask
from foveal._operators import Options
from foveal.transformers._calls import NAME

_COUNTS = "foveal_token_counts"


def watch_indexed_layers(model: Any) -> None:
    for layer in model.modules():
        is_indexed = hasattr(getattr(layer, "indexer", None), "topk_blocks")
        if is_indexed and _pass_counts_on not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_pass_counts_on, with_kwargs=True)


def _pass_counts_on(layer: Any, args: tuple[Any, ...], kwargs: Options) -> Any:
    """Later versions give such a layer its padding as running counts of the real tokens, and the
    layer gives its attention no mask at all."""
    counts = kwargs.get("attention_mask", args[2] if len(args) > 2 else None)
    if layer.config._attn_implementation != NAME or counts is None or counts.ndim != 2:
        return None
    return args, {**kwargs, _COUNTS: counts}


def add_chosen_blocks(
    module: Any, options: Options, given: Options, sizes: tuple[int, int, int], dtype: torch.dtype
) -> None:
    """Adds `block_indices`, [b, hkv, sq, n], to a layer's options. `sizes` are b, sq and sk."""
    block_size = getattr(getattr(module, "indexer", None), "block_size", None)
    if block_size is None:
        raise NotImplementedError(
            f"{type(module).__name__} passes block_indices, but has no indexer with a block_size: "
            'load the model with attn_implementation="eager"'
        )
    options["block_mask"] = BlockMask.from_lists(
        given["block_indices"].int(), sizes[1:], (1, block_size)
    )
    if (counts := given.get(_COUNTS)) is None:
        # A static cache's step has ranges without any padding. Its prompt has been checked.
        has_ranges = "key_ranges" in options and sizes[1] > 1
        if has_ranges or options.get("mask") is not None or options.get("bias") is not None:
            raise NotImplementedError(
                f"this version of {type(module).__name__} lets padding choose its blocks of keys: "
                "pad on the right, or upgrade transformers"
            )
        return
    # A static cache's unused room shows as negative counts at the start.
    unused = counts[:, :1]
    options.update(causal=True, q_start=(counts.shape[1] - 1 - sizes[1] + unused[:, 0]).int())
    places = torch.arange(sizes[2], device=counts.device) - unused
    is_real = counts.diff().gather(1, places.clamp(max=counts.shape[1] - 2)) > 0
    # A call takes only one mask, so the padding is a bias.
    options["bias"] = counts.new_zeros((), dtype=dtype).where(is_real[:, None, None], -torch.inf)
