"""Refuses a model that Foveal cannot serve when it is loaded, and hooks the others.

Transformers checks only its own implementations, and has no extension point for such a check. So
three public methods of `PreTrainedModel` are wrapped. They act only on models that ask for Foveal.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from foveal.transformers._blocks import watch_indexed_layers
from foveal.transformers._calls import NAME, watch
from foveal.transformers._towers import pack_towers


def _globals_of(function: Any, seen: set[Any]) -> Iterator[Any]:
    """The globals that `function` names, and those of the functions that it names."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function) or function in seen:
        return
    seen.add(function)
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if inspect.iscode(inner)]
        for name in code.co_names:
            yield (value := function.__globals__.get(name))
            if inspect.isfunction(value) and value.__module__ == function.__module__:
                yield from _globals_of(value, seen)


def _own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base not in PreTrainedModel.__mro__]


@functools.cache
def _uses_interface(kind: Any) -> bool:
    methods = [x for base in _own_classes(kind) for x in vars(base).values() if callable(x)]
    return any(isinstance(x, AttentionInterface) for m in methods for x in _globals_of(m, set()))


def _has_own_table(kind: type, seen: set[Any]) -> bool:
    """Whether building `kind` looks the implementation up in a table of attention classes. A
    model within it is asked when it is built."""
    for base in _own_classes(kind):
        for value in _globals_of(vars(base).get("__init__"), seen):
            if isinstance(value, dict) and "eager" in value and NAME not in value:
                return True
            is_layer = isinstance(value, type) and issubclass(value, torch.nn.Module)
            if is_layer and not issubclass(value, PreTrainedModel) and _has_own_table(value, seen):
                return True
    return False


def _outermost(model: Any) -> Any:
    """The model whose constructor is building `model`, or else `model`."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            builder = frame.f_locals.get("self")
            if isinstance(builder, PreTrainedModel) and "config" in vars(builder):
                model = builder
        frame = frame.f_back
    return model


def _refusal(model: Any, cause: str) -> ValueError:
    return ValueError(
        f'{type(model).__name__} cannot take attn_implementation="{NAME}", since {cause}: '
        "load it with its default attention"
    )


def _refuse_unless_served(model: Any, parts: list[Any]) -> None:
    """`parts` are the modules of `model` that are to use Foveal."""
    if not any(_uses_interface(part.__class__) for part in parts):
        raise _refusal(model, "none of its layers calls an AttentionInterface")


def _refuse_own_table(model: Any, part: Any) -> None:
    """A part with a configuration of its own, such as SAM's encoder, can keep another attention."""
    if part.config is model.config and _has_own_table(type(part), set()):
        raise _refusal(model, "it picks its attention from a table of its own")


def _models_in(model: Any) -> list[Any]:
    return [part for part in model.modules() if isinstance(part, PreTrainedModel)]


def _adopt(model: Any) -> None:
    """Checks and hooks a model, if any part of it asks for Foveal."""
    choices = {
        part: getattr(getattr(part, "config", None), "_attn_implementation", None)
        for part in model.modules()
    }
    if NAME not in choices.values():
        return
    if _outermost(model) is model:  # A part without attention, such as a backbone, is welcome.
        _refuse_unless_served(model, [part for part in choices if choices[part] in (NAME, None)])
    for part in _models_in(model):
        watch(part)
    pack_towers(model)
    watch_indexed_layers(model)


def check_at_load() -> None:
    choose = PreTrainedModel.get_correct_attn_implementation
    finish = PreTrainedModel.post_init
    switch = PreTrainedModel.set_attn_implementation

    @functools.wraps(choose)
    def get_correct_attn_implementation(
        model: Any, requested_attention: str | None, is_init_check: bool = False
    ) -> Any:
        if requested_attention == NAME and _has_own_table(type(model), set()):
            if is_init_check:
                _refuse_own_table(_outermost(model), model)
            requested_attention = None if is_init_check else model.config._attn_implementation
        return choose(model, requested_attention, is_init_check)

    @functools.wraps(finish)
    def post_init(model: Any) -> None:
        finish(model)
        _adopt(model)

    @functools.wraps(switch)
    def set_attn_implementation(
        model: Any, attn_implementation: Any, *rest: Any, **named: Any
    ) -> None:
        if attn_implementation == NAME:  # Before anything is changed.
            for part in _models_in(model):
                _refuse_own_table(model, part)
            _refuse_unless_served(model, list(model.modules()))
        switch(model, attn_implementation, *rest, **named)
        _adopt(model)

    for wrapper in get_correct_attn_implementation, post_init, set_attn_implementation:
        setattr(PreTrainedModel, wrapper.__name__, wrapper)
