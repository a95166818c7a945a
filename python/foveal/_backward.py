"""The backward pass on plain arrays. docs/guide/training.md defines what it computes."""

from typing import Any, NamedTuple

from foveal import _core
from foveal._frameworks import Array


class Gradients(NamedTuple):
    """Each has the shape of its array. Those of `bias` and `sinks` are f32, or None."""

    q: Array
    k: Array
    v: Array
    bias: Array | None
    sinks: Array | None


def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array | None = None,
    *,
    bias_gradient: bool = False,
    sinks_gradient: bool = False,
    **options: Any,
) -> Gradients:
    """A loss's gradients with respect to the inputs of `attention(q, k, v, **options)`.

    Args:
        out, lse: What that call returned with `return_lse=True`.
        d_out, d_lse: The loss's gradients with respect to those. None is zero.
        bias_gradient, sinks_gradient: Also compute the gradient of that option.
        options: Those of the call. `route` can force a backward route.
    """
    given = out, lse, d_out, d_lse, bias_gradient, sinks_gradient
    return Gradients(*_core.attention_backward(q, k, v, options, given))


def reference_backward(
    q: Array,
    k: Array,
    v: Array,
    d_out: Array,
    d_lse: Array | None = None,
    *,
    bias_gradient: bool = False,
    sinks_gradient: bool = False,
    **options: Any,
) -> Gradients:
    """`attention_backward` in float64, slowly, for checking. Takes host arrays and returns
    NumPy's."""
    given = None, None, d_out, d_lse, bias_gradient, sinks_gradient
    return Gradients(*_core.reference_backward(q, k, v, options, given))
