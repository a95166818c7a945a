"""Masks that are stored by blocks. docs/guide/masks.md describes them."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from foveal import _core
from foveal._frameworks import Array

Size = int | tuple[int, int]


def _pair(name: str, size: Any) -> tuple[int, int]:
    if not isinstance(size, (tuple, list)):
        return size, size
    if len(size) != 2:
        raise ValueError(f"{name} is {size}, expected an int or a pair (queries, keys)")
    return size[0], size[1]


@dataclass(frozen=True, eq=False)
class BlockMask:
    """A boolean mask that is prepared once, and costs only what it leaves visible.

    Attributes:
        blocks: Bool or int32 [b, h, query blocks, key blocks], where b may be 1 and h any divisor
            of q's heads. 1 shows the whole block, n + 2 what `bits[n]` shows, and 0 nothing.
        lengths: The queries and keys that it is for.
        block_size: The queries and keys of a block.
        bits: int32 [partial blocks, block queries, ceil(block keys / 32)]: a bit for each key.
    """

    blocks: Array
    lengths: Size
    block_size: Size = 128
    bits: Array | None = None

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """(queries, keys, block queries, block keys)."""
        return *_pair("lengths", self.lengths), *_pair("block_size", self.block_size)

    @staticmethod
    def from_dense(mask: Array, block_size: Size = 128) -> "BlockMask":
        """From a boolean [b, h, sq, sk], whose first axes may be 1 or left out. On a GPU it waits
        for the device."""
        if len(getattr(mask, "shape", ())) < 2:
            raise ValueError("mask has under 2 axes, expected a boolean array [..., sq, sk]")
        lengths = mask.shape[-2], mask.shape[-1]
        blocks, bits = _core.sort_blocks(mask, (*lengths, *_pair("block_size", block_size)))
        return BlockMask(blocks, lengths, block_size, bits)

    @staticmethod
    def from_lists(
        lists: Array, lengths: Size, block_size: Size = 128, counts: Array | None = None
    ) -> "BlockMask":
        """From integers [b, h, query blocks, n]: the blocks of keys that each query block sees.

        -1 is skipped, and a block that is listed twice counts once. `counts`, [b, h, query blocks],
        says how many entries of each list are read. It does not wait for a GPU.
        """
        sizes = *_pair("lengths", lengths), *_pair("block_size", block_size)
        if (torch := sys.modules.get("torch")) and torch.compiler.is_compiling():
            return BlockMask(
                torch.ops.foveal.list_blocks(lists, counts, sizes), lengths, block_size
            )
        lists = np.asarray(lists) if isinstance(lists, (list, tuple)) else lists
        return BlockMask(_core.list_blocks(lists, counts, sizes), lengths, block_size)

    @staticmethod
    def from_flex(mask: Any, batch: int | None = None, heads: int | None = None) -> "BlockMask":
        """From FlexAttention's `BlockMask`, as its `mask_mod` stands now. It waits for the device.

        `batch` and `heads` are the queries'. Each is needed only if the mask was made for one, and
        its `mask_mod` reads that index all the same.
        """
        from foveal._flex_mask import from_flex  # It imports PyTorch.

        converted: BlockMask = from_flex(mask, batch, heads)
        return converted
