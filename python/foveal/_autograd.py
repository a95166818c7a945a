"""The derivatives of Foveal's operators.

A backward pass that Foveal lacks fails when it runs, and not when a compiler traces it. So a model
whose weights require grad can be compiled for inference on every device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal import _schema, _second_derivative
from foveal._torch_library import register, with_threads
from foveal._transforms import differentiable

_BIAS, _SINKS = _schema.NAMES.index("bias"), _schema.NAMES.index("sinks")


def _no_gradient(incoming: Tensor, shape: Sequence[int], what: str) -> Tensor:
    raise NotImplementedError(f"there is no backward pass {what}")


def refused_gradient(incoming: Tensor, shape: Sequence[int], what: str) -> Tensor:
    """It fails when it is computed. `what` continues "there is no backward pass"."""
    refusal: Tensor = torch.ops.foveal.no_gradient(incoming.detach(), shape, what)
    return refusal


def backward(
    out: Tensor,
    lse: Tensor | None,
    d_out: Tensor,
    d_lse: Tensor | None,
    bias_gradient: bool,
    sinks_gradient: bool,
    call: _schema.Options,
) -> foveal.Gradients:
    """`foveal.attention_backward` as an operator. `call` has the forward operator's arguments."""
    given = {name: call[name] for name in _schema.BACKWARD_NAMES if name in call}
    # `to_dense` fails under `vmap`, even on a dense tensor.
    d_out, d_lse = (
        x if x is None or x.layout == torch.strided else x.to_dense() for x in (d_out, d_lse)
    )
    q, k, v, bias, sinks = _backward_operator(
        out, lse, d_out, d_lse, bias_gradient, sinks_gradient, **given
    )
    return foveal.Gradients(
        q, k, v, bias if bias_gradient else None, sinks if sinks_gradient else None
    )


def _attention_backward(out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """A gradient that is not asked for is empty."""
    lse, d_out, d_lse, of_bias, of_sinks = arguments[:5]
    options = with_threads(_schema.unflatten(arguments[5:]), out)
    q, k, v = options.pop("q"), options.pop("k"), options.pop("v")
    if lse is None:  # A graph that was traced without gradients has not kept it.
        lse = foveal.attention(q, k, v, return_lse=True, **options)[1]
    options |= {"bias_gradient": of_bias, "sinks_gradient": of_sinks}
    try:
        gradients = foveal.attention_backward(q, k, v, out, lse, d_out, d_lse, **options)
    except foveal.UnsupportedError as error:
        raise NotImplementedError(str(error)) from None
    return tuple(out.new_empty(0, dtype=torch.float32) if x is None else x for x in gradients)


def _gradient_shapes(*all_arguments: Any) -> tuple[Tensor, ...]:
    out, asked, arguments = all_arguments[0], all_arguments[4:6], all_arguments[6:]
    of_options = [
        out.new_empty(arguments[index].shape if is_asked else 0, dtype=torch.float32)
        for index, is_asked in zip((_BIAS, _SINKS), asked, strict=True)
    ]
    return *(x.new_empty(x.shape) for x in arguments[:3]), *of_options


def save_call(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in inputs))


def _saved(ctx: Any, outputs: int) -> list[Any]:
    """That many outputs, and then the inputs, that `save_call` was given."""
    constants = [None] * outputs + ctx.constants
    return [c if x is None else x for x, c in zip(ctx.saved_tensors, constants, strict=True)]


def differentiate_call(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None
) -> tuple[Tensor | None, ...]:
    out, lse, *inputs = _saved(ctx, 2)
    given = dict(zip(_schema.NAMES, inputs, strict=True))
    needs = dict(zip(_schema.NAMES, ctx.needs_input_grad, strict=False))
    if not given["return_lse"]:
        lse = d_lse = None
    if d_out is None:
        d_out = torch.zeros_like(out)
    asked = needs.get("bias", False), needs.get("sinks", False)
    gradients = backward(out, lse, d_out, d_lse, *asked, given)._asdict()

    def gradient_of(name: str) -> Tensor:
        if name not in gradients:
            return refused_gradient(
                d_out, given[name].shape, f"for {name}, which requires grad: detach it"
            )
        gradient: Tensor = gradients[name].to(given[name].dtype)
        return gradient

    return tuple(gradient_of(name) if is_needed else None for name, is_needed in needs.items())


def _differentiate_backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    gradients = _second_derivative.differentiate(_saved(ctx, 0), incoming)
    return gradients[: len(ctx.needs_input_grad)]


def refuse_backward(operator: str, what: str) -> None:
    def remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.shapes = [x.shape if isinstance(x, Tensor) else None for x in inputs]

    def refuse(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        incoming = next(x for x in gradients if x is not None and x.is_floating_point())
        return tuple(
            refused_gradient(incoming, shape, what) if needed else None
            for needed, shape in zip(ctx.needs_input_grad, ctx.shapes, strict=False)
        )

    torch.library.register_autograd(operator, refuse, setup_context=remember_shapes)


def _save_parts(ctx: Any, inputs: tuple[list[Tensor], list[Tensor]], output: Any) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _differentiate_merge(
    ctx: Any, d_out: Tensor, d_lse: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """The result is the mean of the parts under softmax(lses). An empty part may hold anything."""
    saved = ctx.saved_tensors
    outs, lses = saved[: len(saved) // 2], torch.stack(saved[len(saved) // 2 :])
    is_empty, d_out = lses.isinf(), d_out.float()
    weights = lses.masked_fill(is_empty, -torch.inf).softmax(0).masked_fill(is_empty, 0)
    dots = torch.stack([(d_out * out).sum(-1) for out in outs]).masked_fill(is_empty, 0)
    d_lses = weights * (dots - (weights * dots).sum(0) + d_lse)
    d_outs = [(w[..., None] * d_out).to(out.dtype) for w, out in zip(weights, outs, strict=True)]
    return d_outs, list(d_lses)


register(
    "foveal::no_gradient",
    "(Tensor incoming, SymInt[] shape, str what) -> Tensor",
    _no_gradient,
    lambda incoming, shape, what: incoming.new_empty(shape),
)
register(
    "foveal::attention_backward",
    "(Tensor result, Tensor? lse, Tensor d_out, Tensor? d_lse, bool bias_gradient, "
    f"bool sinks_gradient, {_schema.BACKWARD_ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _attention_backward,
    _gradient_shapes,
)
_backward_operator = differentiable(
    "attention_backward",
    lambda ctx, inputs, output: save_call(ctx, inputs, ()),
    _differentiate_backward,
)
register(
    "foveal::merge",
    "(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)",
    foveal.merge,
    lambda outs, lses: (outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)),
)
torch.library.register_autograd("foveal::merge", _differentiate_merge, setup_context=_save_parts)
