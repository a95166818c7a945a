"""The operator behind the fast path of `nn.MultiheadAttention` and `nn.TransformerEncoder`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from foveal import _handover
from foveal._operators import Options, attend

#: The `mask_type` of a mask that is [b, sk]. The others are [sq, sk] and [b, h, sq, sk].
_KEY_PADDING = 1


def kernel(
    pytorchs: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """A nested input, which `nn.TransformerEncoder` makes of a padded one, is one packed call."""
    if not (reason := _reason(query, key, value, width, heads, mask, need_weights)):
        tokens, options = _packed(query) if query.is_nested else (query, _masked(mask, mask_type))
        qkv = linear(tokens, qkv_weight, qkv_bias)
        q, k, v = qkv.unflatten(-1, (3, heads, width // heads)).unbind(-3)
        if not (reason := _handover.reason(q, k, v, mask) or _handover.refusal(q, k, v, options)):
            out = linear(attend(q, k, v, options).flatten(-2), out_weight, out_bias)
            return (_nested_like(query, out) if query.is_nested else out), None

    def sizes() -> list[int]:
        b, s, _ = _handover.padded_shape(query, 3)[-3:]
        return [b, s, s, heads, heads, *[width // max(heads, 1)] * 2]

    _handover.note(reason, query, sizes, {"mask": mask is not None})
    weights = qkv_weight, qkv_bias, out_weight, out_bias
    return pytorchs(
        query, key, value, width, heads, *weights, mask, need_weights, average_weights, mask_type
    )


def _reason(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    mask: Tensor | None,
    need_weights: bool,
) -> str | None:
    if need_weights:
        return "nn.MultiheadAttention returns its weights unless it is given need_weights=False"
    if query is not key or key is not value or query.ndim != 3 or query.numel() == 0:
        return "the fast path is not given one batch of tokens as query, key and value"
    if heads < 1 or width % heads or query.size(-1) != width:
        return "the sizes of the heads do not add up"
    if query.is_nested and (mask is not None or not query.is_contiguous()):
        return "a nested input has a mask or is not contiguous"
    return None


def _masked(mask: Tensor | None, mask_type: int | None) -> Options:
    """The fast path hides a key wherever its mask is not zero, even if that is a float."""
    if mask is None:
        return {}
    visible = mask.logical_not()
    return {"mask": visible[:, None, None] if mask_type == _KEY_PADDING else visible}


def _packed(nested: Tensor) -> tuple[Tensor, Options]:
    lengths = nested._nested_tensor_size()[:, 0]
    offsets = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)).to(nested.device, non_blocking=True)
    options = {"q_offsets": offsets, "kv_offsets": offsets, "max_q": int(lengths.max())}
    return nested.values().view(-1, nested.size(-1)), options


def _nested_like(nested: Tensor, tokens: Tensor) -> Tensor:
    return torch._nested_view_from_buffer(
        tokens.view(-1),
        nested._nested_tensor_size(),
        nested._nested_tensor_strides(),
        nested._nested_tensor_storage_offsets(),
    )
