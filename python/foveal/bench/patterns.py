"""The dense masks that a workload can name. docs/guide/cli.md defines them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

#: These differ between the sequences of a batch. The others have a span instead.
PADDINGS = ("padded", "causal-padded")
PATTERNS = (*PADDINGS, "documents", "frames", "blocks")
#: Pairs are counted on a grid of spans, which has to stay small.
MOST_SPANS = 4096


def is_visible(pattern: str, length: int, batch: int, span: int, s: Any, i: Any, j: Any) -> Any:
    """Whether query i of sequence s sees key j, for NumPy's or PyTorch's index arrays."""
    if pattern == "padded":
        return j < (s + 1) * length // batch
    if pattern == "causal-padded":
        return (j <= i) & ((j >= s * length // batch) | (j == i))
    row, column = i // span, j // span
    if pattern == "documents":
        return (j <= i) & (row == column)
    if pattern == "frames":
        return (abs(row - column) <= 1) | (column == 0)
    return ((7 * row + 13 * column + row * column) % 8 == 0) | (row == column)


def visible_pairs(pattern: str, length: int, batch: int, span: int) -> int:
    """The true entries of the whole batch's mask, counted without making it."""
    edges = (np.arange(batch + 1) * length // batch).astype(np.float64)
    if pattern == "padded":
        return int(length * edges[1:].sum())
    if pattern == "causal-padded":
        return int(_triangle(length - edges[:-1]).sum() + edges[:-1].sum())
    starts = np.arange(0, length, span)
    sizes = np.minimum(span, length - starts)
    if pattern == "documents":
        return batch * int(_triangle(sizes).sum())
    grid = is_visible(pattern, length, batch, span, 0, starts[:, None], starts)
    return batch * int(sizes @ grid @ sizes)


def draft_tree(tokens: int) -> NDArray[np.bool_]:
    """Each token of a binary tree sees itself and its ancestors."""
    seen = np.eye(tokens, dtype=np.bool_)
    for token in range(1, tokens):
        seen[token] |= seen[(token - 1) // 2]
    return seen


def _triangle(side: Any) -> Any:
    return side * (side + 1) // 2
