"""Notes the packed sequences of each call of a model, for its masks and layers.

The keywords of a layer cannot say that: many models keep `position_ids` from their layers, and
others hand the text's `cu_seq_lens_q` to their vision towers and their cross-attention too.
"""

import inspect
import re
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache
from transformers.generation.continuous_batching import PagedAttentionCache

from foveal._operators import Options
from foveal.transformers._packing import Sequences
from foveal.transformers._values import is_unknown

NAME = "foveal"
_OTHER_STATES = ("encoder_hidden_states", "cross_attention_states", "image_hidden_states")
# Their recurrent or convolutional layers run across sequences even when they are given `seq_idx`.
_IGNORE_SEQ_IDX = ("inkling_text", "jamba", "minimax", "mobilebert", "recurrent_gemma", "zaya")


class _Call(NamedTuple):
    model: Any
    #: That of the text's masks and layers.
    config: Any
    marks: Tensor
    sequences: Sequences


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: tuple[_Call, ...] = ()


_running = _Running()


def sequences_of(config: Any) -> Sequences | None:
    """Those of the running call whose text has this configuration."""
    found = [call.sequences for call in _running.calls if call.config is config]
    return found[-1] if found else None


def is_packing() -> bool:
    return bool(_running.calls)


def _is_noted(marks: Tensor, model: Any) -> bool:
    """By a model that contains this one."""
    outer = [call.model for call in _running.calls if call.marks is marks]
    return any(part is model for whole in outer for part in whole.modules())


def watch(model: Any) -> None:
    """Hooks a model that takes text. The hooks do nothing while it has another attention."""
    names = tuple(inspect.signature(model.forward).parameters)
    if "input_ids" in names and not hasattr(model, "_foveal_watcher"):
        model._foveal_watcher = watcher = _Watcher(model, names)
        model.register_forward_pre_hook(watcher.enter, with_kwargs=True)
        model.register_forward_hook(watcher.leave, always_call=True)


def _mixes_tokens(model: Any) -> bool:
    """Whether the text passes through recurrences or convolutions, which no mask reaches."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if getattr(config, "trigram_input", False):  # MobileBERT convolves its embeddings.
        return True
    return any(re.search("linear|mamba|conv|hybrid|recurrent", str(kind)) for kind in kinds)


class _Checkpoint:
    """Gradient checkpointing runs a layer again after the model's call has ended. This lets that
    run see the same sequences."""

    def __init__(self, checkpoint: Any) -> None:
        self.checkpoint = checkpoint

    def __call__(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        calls = _running.calls

        def within_calls(*inputs: Any, **options: Any) -> Any:
            outer, _running.calls = _running.calls, calls
            try:
                return layer(*inputs, **options)
            finally:
                _running.calls = outer

        # A compiled backward pass runs the layer's graph, and not its code.
        is_compiled = torch.compiler.is_compiling()
        return self.checkpoint(layer if is_compiled else within_calls, *args, **kwargs)


def _extend_to_checkpoints(model: Any) -> None:
    for module in model.modules():
        checkpoint = getattr(module, "_gradient_checkpointing_func", None)
        if checkpoint is not None and not isinstance(checkpoint, _Checkpoint):
            module._gradient_checkpointing_func = _Checkpoint(checkpoint)


class _Watcher:
    def __init__(self, model: Any, names: tuple[str, ...]) -> None:
        self.names, self.mixes_tokens = names, _mixes_tokens(model)

    def enter(self, model: Any, args: tuple[Any, ...], kwargs: Options) -> None:
        _forget(model)  # An interrupt skips `leave`.
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        marks = given.get("cu_seq_lens_q")
        marks = given.get("position_ids") if marks is None else marks
        if not isinstance(marks, Tensor) or _is_noted(marks, model):
            return
        config = _text_config(model.config)
        if config._attn_implementation != NAME or (sequences := _read_sequences(given)) is None:
            return
        if "decoder_input_ids" in self.names and getattr(model.config, "is_encoder_decoder", False):
            sequences.refuse(model, "a decoder that attends to all of them")
        if self.mixes_tokens and config.model_type in _IGNORE_SEQ_IDX:
            sequences.refuse(model, "recurrent or convolutional layers that run across them")
        if self.mixes_tokens and given.get("seq_idx") is None:
            sequences.refuse(model, "recurrent or convolutional layers that need seq_idx too")
        if sequences.offsets is None and _has_cached_tokens(given):
            sequences.refuse(model, "cached tokens, which could belong to any of them")
        sequences.has_cross_attention = any(given.get(name) is not None for name in _OTHER_STATES)
        if model.training and not torch.compiler.is_compiling():
            _extend_to_checkpoints(model)
        _running.calls += (_Call(model, config, marks, sequences),)

    def leave(self, model: Any, args: Any, output: Any) -> None:
        if (call := _forget(model)) is None or output is None:
            return
        if call.sequences.is_applied:
            for outer in _running.calls:
                outer.sequences.is_applied = True
        else:
            call.sequences.refuse(model, "no attention over exactly these tokens")


def _text_config(config: Any) -> Any:
    return config.get_text_config() if config.sub_configs else config


def _has_cached_tokens(given: Options) -> bool:
    cache = given.get("cache", given.get("past_key_values"))
    length = cache.get_seq_length() if isinstance(cache, Cache) else 0
    return not (isinstance(length, Tensor) and is_unknown(length)) and bool(length)


def _forget(model: Any) -> _Call | None:
    """Ends the call of `model`, and any within it."""
    for depth, call in enumerate(_running.calls):
        if call.model is model:
            _running.calls = _running.calls[:depth]
            return call
    return None


def _read_sequences(given: Options) -> Sequences | None:
    text = given.get("input_ids")
    text = given.get("inputs_embeds") if text is None else text
    if text is None or text.ndim < 2 or isinstance(given.get("cache"), PagedAttentionCache):
        return None
    batch, tokens = text.shape[:2]
    if (offsets := given.get("cu_seq_lens_q")) is not None:
        return Sequences.at_offsets(offsets, batch, tokens)
    positions, mask = given["position_ids"], given.get("attention_mask")
    # A mask for each query says by itself what the query sees.
    is_plain = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
    if is_plain and 1 < tokens == positions.shape[-1]:
        return Sequences.at_restarts(positions, mask)
    return None
