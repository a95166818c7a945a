"""PyTorch's FlexAttention, for calls with a block mask. docs/guide/masks.md is its manual."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from foveal import BlockMask
from foveal._operators import attend


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, without a `score_mod`.

    Args:
        query: [b, h, sq, d].
        key: [b or 1, hkv, sk, d].
        value: [b or 1, hkv, sk, dv].
        score_mod: Must be None.
        block_mask: Flex's, which is converted in every call, or a `foveal.BlockMask`.
        scale: The default is d ** -0.5.
        enable_gqa: Key and value may have any number of heads that divides h.
        return_lse: Also return each row's log-sum-exp.
        kernel_options: Ignored: they choose among Flex's kernels.
        return_aux: An `AuxRequest`, which may ask for `lse`.
    """
    if score_mod is not None:
        raise NotImplementedError(
            "score_mod is given, expected None: use foveal.torch.attention with scale, softcap, "
            "alibi, sinks or bias in its place"
        )
    if return_aux is not None and return_lse:
        raise ValueError("return_lse and return_aux are both given, expected only one")
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError("return_aux asks for max_scores, expected only lse")
    for name, x in ("query", query), ("key", key), ("value", value):
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}, expected [b, h, tokens, channels]")
    batch, heads = query.shape[:2]
    if heads != key.shape[1] and not enable_gqa:
        raise ValueError(
            f"query and key have {heads} and {key.shape[1]} heads, expected equal numbers or "
            "enable_gqa=True"
        )
    if block_mask is not None and not isinstance(block_mask, BlockMask):
        block_mask = BlockMask.from_flex(block_mask, batch, heads)
    k, v = (x.expand(batch, -1, -1, -1) if x.shape[0] == 1 else x for x in (key, value))
    wants_lse = return_lse or (return_aux is not None and return_aux.lse)
    options = {"block_mask": block_mask, "scale": scale, "return_lse": wants_lse}
    q, k, v = (x.transpose(1, 2) for x in (query, k, v))
    result = attend(q, k, v, options, heads_first=query.is_contiguous())
    out, lse = [x.transpose(1, 2) for x in result] if wants_lse else (result.transpose(1, 2), None)
    if return_aux is not None:
        from torch.nn.attention.flex_attention import AuxOutput  # It is slow to import.

        return out, AuxOutput(lse=lse)
    return (out, lse) if return_lse else out
