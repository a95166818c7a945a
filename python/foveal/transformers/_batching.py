"""What the continuous batching of transformers needs from an attention."""

import functools
import inspect
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
    initialization,
)

from foveal._cache_operators import append
from foveal._operators import Options, attend

_CACHE_TAKES_INDICES = "read_index" in inspect.signature(PagedAttentionCache.update).parameters


def keep_for_batching(name: str) -> None:
    """The manager has a fixed list of implementations, and replaces or refuses any other."""
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_others(manager: Any, model: Any, *rest: Any, **named: Any) -> None:
        if model.config._attn_implementation != name:
            switch(manager, model, *rest, **named)
        elif not model._supports_flash_attn:
            raise NotImplementedError(
                f"{type(model).__name__} needs masks, which continuous batching does not make for "
                'Foveal: load the model with attn_implementation="sdpa" or "eager"'
            )

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_others
    if not _CACHE_TAKES_INDICES and hasattr(initialization, "ensure_block_table_is_available"):
        _keep_block_tables(name)


def _keep_block_tables(name: str) -> None:
    """They are turned off for all but flash_attn on a GPU, and each step then copies its keys."""
    ensure = initialization.ensure_block_table_is_available

    @functools.wraps(ensure)
    def ensure_for_others(config: Any, *rest: Any, **named: Any) -> None:
        allocators = initialization.ATTN_TYPE_TO_ALLOCATOR
        if config._attn_implementation != name or not all(
            allocators[kind].supports_block_table
            for kind in initialization.group_layers_by_attn_type(config)
        ):
            ensure(config, *rest, **named)

    initialization.ensure_block_table_is_available = ensure_for_others


def attend_pages(q: Tensor, k: Tensor, v: Tensor, options: Options, given: Options) -> Tensor:
    """A step with a block table: it appends k and v to the cache's pages, and reads those."""
    if any(options.get(name) is not None for name in ("mask", "bias", "key_ranges")):
        raise NotImplementedError(
            "a layer has a mask or a bias, which do not go with a block table: set "
            "max_blocks_per_request=0 in the ContinuousBatchingConfig"
        )
    caches, table = (given["k_cache"], given["v_cache"]), given["block_table"]
    offsets = given["cu_seq_lens_q"][: len(table) + 1]
    lengths = given["cu_seq_lens_k"][: len(table) + 1].diff()
    pages = {"page_table": table, "q_offsets": offsets}
    before = {"kv_lengths": lengths - offsets.diff()}
    # The two caches are overlapping views, which one call would refuse.
    for cache, tokens in zip(caches, (k, v), strict=True):
        append(cache, None, tokens.flatten(0, 1), None, pages | before)
    after = {"kv_lengths": lengths, "max_q": 1}
    return attend(q.flatten(0, 1), *caches, options | pages | after).unflatten(0, q.shape[:2])


def window_of(module: Any, given: Options) -> Any:
    """A layer's window where there is no mask. Some models, such as PhiMoE, do not pass theirs,
    and it is then found as the paged cache finds it."""
    if "sliding_window" in given or not getattr(module, "is_causal", False):
        return given.get("sliding_window")
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


def update_cache(key: Tensor, value: Tensor, module: Any, given: Options) -> tuple[Tensor, Tensor]:
    """Stores a step's keys and values, and returns all of the layer's with their offsets in
    `given`. From version 5.24 on the model does that, and keeps the cache to itself."""
    cache, layer = given["cache"], module.layer_idx
    if not _CACHE_TAKES_INDICES:
        key, value = cache.update(key, value, layer, given)
        return key, value
    key, value = cache.update(key, value, layer, given["read_index"], given["write_index"])
    if isinstance(offsets := given["cu_seq_lens_k"], dict):
        kind = "sliding_attention" if window_of(module, given) else "full_attention"
        given["cu_seq_lens_k"] = offsets[kind]
    given["max_length_q"] = given["max_seqlen_q"]
    return key.transpose(0, 1)[None], value.transpose(0, 1)[None]
