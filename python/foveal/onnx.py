"""ONNX's MultiHeadAttention, and the library that gives ONNX Runtime Foveal's attention."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from foveal import _core, webgpu
from foveal._frameworks import Array
from foveal._onnx_models import DOMAIN, OPERATORS, Preparation, load, prepare

__all__ = ["Preparation", "library_path", "multi_head_attention", "prepare"]


def library_path(model: Any = None) -> str:
    """The library to pass to `onnxruntime.SessionOptions.register_custom_ops_library`.

    Args:
        model: The model that the session will load: a path, its bytes or an `onnx.ModelProto`.
            Give it unless it imports the domain com.microsoft. ONNX Runtime cannot optimize other
            models once that domain has custom operators, so they get a library without those.
    """
    suffix = "" if model is None or _imports_microsoft_domain(load(model)) else "_standard"
    library = next(Path(_core.__file__).parent.glob(f"*foveal_onnxruntime{suffix}.*"), None)
    if library is None:
        raise FileNotFoundError(
            "this Foveal was built without ONNX Runtime's header, and so has no library for it: "
            "install it again with FOVEAL_ONNXRUNTIME_HEADERS set to the folder of "
            "onnxruntime_c_api.h"
        )
    return str(library)


def _imports_microsoft_domain(model: Any) -> bool:
    if any(opset.domain == DOMAIN for opset in model.opset_import):
        return True
    # A function's own import does not count for the optimizer.
    for node in (node for part in (model.graph, *model.functions) for node in part.node):
        if node.domain == DOMAIN and node.op_type in OPERATORS:
            raise ValueError(
                f"the model has {node.op_type} but does not import its domain, expected "
                f"{DOMAIN} with version 1 in its opset_import"
            )
    return False


def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: bool = False,
    key_padding_mask: Array | None = None,
    mask_filter_value: float = -10000.0,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: int | None = None,
    cache_indirection: Array | None = None,
    return_present: bool = False,
    return_qk: bool = False,
    backend: str | None = None,
    route: str | None = None,
) -> Any:
    """Computes the operator com.microsoft.MultiHeadAttention.

    Args:
        query: [b, s, hidden]. Without `key` and `value`: [b, s, heads, 3, head size].
        key: [b, l, hidden] or [b, heads, l, head size]. Without `value`:
            [b, l, heads, 2, head size].
        value: As `key`, with any head size.
        bias: [hidden + hidden + value's hidden]. Added to the query, key and value.
        attention_bias: [b or 1, heads or 1, s, past + l]. Added to the scores.
        num_heads: How many heads share the hidden size.
        scale: Multiplies each dot product. 0 is head size ** -0.5.
        unidirectional: Query i sees the keys up to past + i.
        key_padding_mask: int32. Lengths as [b] or at the start of [3b + 2], or 1 for each key to
            keep as [b, past + l] or [b, s, past + l].
        mask_filter_value: Added to the scores of padded keys.
        past_key: [b, heads, past, head size].
        past_value: As `past_key`.
        past_sequence_length: The tokens in use in the past, which is then extended in place.
        cache_indirection: int32 [b / beams, beams, capacity]. The beam of each past token.
        return_present: Also return the keys and values, past and new, laid out as the past.
        return_qk: Also return the scores, [b, heads, s, past + l].
        backend: As in `foveal.attention`.
        route: As in `foveal.attention`.

    Returns:
        The output, [b, s, value's hidden], or a tuple of it and what else was asked for.
    """
    if key is None:
        query = _join_parts("query", query, 3)
    elif value is None:
        key = _join_parts("key", key, 2)
    # ONNX has no boolean attributes.
    if type(unidirectional) is int and unidirectional in (0, 1):
        unidirectional = bool(unidirectional)
    return _core.multi_head_attention(locals())


def _join_parts(name: str, packed: Array, parts: int) -> Array:
    """The core takes four axes at most."""
    shape = tuple(getattr(packed, "shape", ()))
    if len(shape) != 5 or shape[3] != parts:
        raise ValueError(
            f"{name} has shape {list(shape)} and no {'key' if parts == 3 else 'value'} is given, "
            f"expected it packed as [b, tokens, heads, {parts}, head size]"
        )
    joined = (*shape[:3], parts * shape[4])
    if not isinstance(packed, webgpu.Array):
        return packed.reshape(*joined)
    *outer, part_stride, channel_stride = packed.strides
    step = part_stride if shape[4] == 1 else channel_stride
    if part_stride != shape[4] * step:
        raise ValueError(
            f"{name} has strides {list(packed.strides)}, expected the {parts} parts of a head to "
            "follow one another on a WebGPU device"
        )
    return replace(packed, shape=joined, strides=(*outer, step))
