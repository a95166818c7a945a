"""Derivatives under `torch.func`, which cannot use those that are registered for an operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _functorch


def is_in_grad_transform() -> bool:
    if torch.compiler.is_compiling():
        return False
    transforms = _functorch.get_interpreter_stack() or ()
    return any(x.key() == _functorch.TransformType.Grad for x in transforms)


def differentiable(name: str, save: Any, differentiate: Any) -> Callable[..., Any]:
    """Registers an operator's derivative. The result calls the operator, under any transforms."""
    torch.library.register_autograd(f"foveal::{name}", differentiate, setup_context=save)
    operator = getattr(torch.ops.foveal, name)
    defaults = {x.name: x.default_value for x in operator.default._schema.arguments}

    def call(*leading: Any, **given: Any) -> Any:
        if not is_in_grad_transform():
            return operator(*leading, **given)
        others = (given.get(name, defaults[name]) for name in list(defaults)[len(leading) :])
        return Function.apply(*leading, *others)

    class Function(torch.autograd.Function):  # type: ignore[misc]
        setup_context, backward = staticmethod(save), staticmethod(differentiate)

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return operator(*arguments)

        @staticmethod
        def vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> Any:
            columns = [
                x.unbind(axis) if isinstance(axis, int) else [x] * info.batch_size
                for x, axis in zip(arguments, axes, strict=True)
            ]
            entries = [call(*entry) for entry in zip(*columns, strict=True)]
            return tuple(map(torch.stack, zip(*entries, strict=True))), 0

    return call
