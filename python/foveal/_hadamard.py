"""The rotation that q4_0 and q8_0 caches gain from. docs/guide/caches.md shows its use."""

import numpy as np
from numpy.typing import NDArray


def hadamard(size: int) -> NDArray[np.float32]:
    """An orthogonal [size, size] matrix that is its own inverse, and spreads outliers.

    It is the Walsh-Hadamard matrix over the square root of its size, repeated along the diagonal if
    `size` is not a power of two.
    """
    if size <= 0 or size % 16 != 0:
        raise ValueError(f"size is {size}, expected a head size that is a multiple of 16")
    block: NDArray[np.floating] = np.ones((1, 1))
    while size % (2 * len(block)) == 0:
        block = np.kron([[1, 1], [1, -1]], block)
    return np.kron(np.eye(size // len(block)), block / np.sqrt(len(block))).astype(np.float32)
