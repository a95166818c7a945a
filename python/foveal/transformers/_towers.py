"""Gives vision and audio towers the one packed call that they make for flash attention.

For any other attention they make a call for each window or image. Which it is, they ask
`is_flash_attention_requested`, so each such model's module gets a version that says yes to Foveal.
"""

import functools
import inspect
import sys
from typing import Any

from foveal._operators import Options
from foveal.transformers._calls import NAME

_QUESTION = "is_flash_attention_requested"
_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
#: The types of the towers' configurations. The text's layers in the same modules have others.
_configs: set[type] = set()


def packs(layer: Any) -> bool:
    """Whether the `cu_seq_lens_q` that it passes are its own."""
    return hasattr(layer, "_foveal_packs")


def pack_towers(model: Any) -> None:
    for layer in model.modules():
        config = getattr(layer, "config", None)
        if config is None or hasattr(config, "vocab_size") or packs(layer):
            continue
        if _has_packed_call(layer.__class__):
            _configs.add(type(config))
            layer._foveal_packs = True
            layer.register_forward_pre_hook(_drop_the_texts_offsets, with_kwargs=True)


@functools.cache
def _has_packed_call(kind: Any) -> bool:
    forward = inspect.unwrap(kind.forward)
    code = getattr(forward, "__code__", None)
    if code is None or _QUESTION not in code.co_names or "cu_seqlens" not in code.co_varnames:
        return False
    _answer_in(forward.__module__)
    return True


@functools.cache
def _answer_in(module_name: str) -> None:
    module = sys.modules[module_name]
    is_flash = getattr(module, _QUESTION)

    def is_flash_or_foveal(config: Any = None, *others: Any, **named: Any) -> Any:
        if type(config) in _configs and config._attn_implementation == NAME:
            return True
        return is_flash(config, *others, **named)

    setattr(module, _QUESTION, is_flash_or_foveal)


def _drop_the_texts_offsets(layer: Any, args: Any, kwargs: Options) -> Any:
    """Some models hand them to their towers, which pass their own under the same names."""
    if layer.config._attn_implementation != NAME:
        return None
    return args, {name: x for name, x in kwargs.items() if name not in _OFFSETS}
