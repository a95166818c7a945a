"""Converts FlexAttention's block masks. Importing Flex takes as long as PyTorch itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention import flex_attention as flex

from foveal import BlockMask

#: The scores whose `mask_mod` is evaluated at a time.
_SCORES_AT_ONCE = 1 << 24
_FIRST_PARTIAL = 2


@torch.compiler.disable  # type: ignore[untyped-decorator]
def from_flex(mask: Any, batch: int | None, heads: int | None) -> BlockMask:
    """Flex applies its `mask_mod` in the partial blocks only, and so does this."""
    if not isinstance(mask, flex.BlockMask):
        raise TypeError(f"the mask has type {type(mask).__name__}, expected Flex's BlockMask")
    lengths, size = tuple(mask.shape[-2:]), tuple(mask.BLOCK_SIZE)

    def listed(lists: Tensor, counts: Tensor) -> Tensor:
        lists, counts = lists[(None,) * (4 - lists.ndim)], counts[(None,) * (3 - counts.ndim)]
        shown: Tensor = BlockMask.from_lists(lists.int(), lengths, size, counts.int()).blocks
        return shown

    partial = listed(mask.kv_indices, mask.kv_num_blocks)
    full = torch.zeros_like(partial)
    if mask.full_kv_indices is not None:
        full = listed(mask.full_kv_indices, mask.full_kv_num_blocks)
    if mask.mask_mod is flex.noop_mask or not partial.any():
        return BlockMask(full | partial, lengths, size)

    shape = (*_planes(mask.mask_mod, partial, batch, heads), *partial.shape[2:])
    blocks = full.expand(shape).int().contiguous()
    bits: list[Tensor] = []
    for places in (
        partial.expand(shape).nonzero().split(max(_SCORES_AT_ONCE // size[0] // size[1], 1))
    ):
        found = BlockMask.from_dense(_evaluate(mask.mask_mod, places, lengths, size)[:, None], size)
        entries = found.blocks.flatten()
        earlier = sum(map(len, bits))
        blocks[places.unbind(1)] = entries.where(entries < _FIRST_PARTIAL, entries + earlier)
        bits.append(found.bits)
    return BlockMask(blocks, lengths, size, torch.cat(bits))


def _mapped(
    function: Callable[..., Tensor], axes: Sequence[tuple[int | None, ...]], *indices: Tensor
) -> Tensor:
    """`function` under a `vmap` for each of `axes`, the innermost first."""
    for in_dims in axes:
        function = torch.vmap(function, in_dims)
    with TransformGetItemToIndex():
        return function(*indices)


def _planes(
    mask_mod: Callable[..., Tensor], blocks: Tensor, batch: int | None, heads: int | None
) -> list[int]:
    """The sequences and heads that need blocks of their own. Where Flex's blocks are shared, it
    still hands `mask_mod` the true sequence and head."""
    zeros = blocks.new_zeros(2, dtype=torch.long)
    axes = [(None, None, 0, 0), (None, 0, None, None), (0, None, None, None)]
    # `vmap` only expands a result that does not depend on its argument.
    strides = _mapped(mask_mod, axes, zeros, zeros, zeros, zeros).stride()
    planes = []
    for axis, (name, count) in enumerate((("batch", batch), ("heads", heads))):
        is_shared = blocks.shape[axis] == 1 and strides[axis] != 0
        if is_shared and count is None:
            raise ValueError(
                f"mask_mod reads its {name} index, and the mask was made for one: expected "
                f"{name}=, that of the queries"
            )
        planes.append(count if is_shared and count is not None else blocks.shape[axis])
    return planes


def _evaluate(
    mask_mod: Callable[..., Tensor], places: Tensor, lengths: tuple[int, ...], size: tuple[int, ...]
) -> Tensor:
    """The dense mask of each block at (sequence, head, row, column). It repeats at its ends."""
    sequence, head, *corner = places.unbind(1)
    queries, keys = (
        (first[:, None] * n + torch.arange(n, device=places.device)).clamp(max=length - 1)
        for first, n, length in zip(corner, size, lengths, strict=True)
    )
    axes = [(None, None, None, 0), (None, None, 0, None), (0, 0, 0, 0)]
    return _mapped(mask_mod, axes, sequence, head, queries, keys).bool()
