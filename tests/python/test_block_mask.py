"""`foveal.BlockMask` against the dense mask that it stands for."""

import numpy as np
import pytest
from support import assert_close, int32, operands, plain_attention

import foveal
from foveal import BlockMask


def banded(b, h, sq, sk):
    """It has hidden, full and partial blocks, and each row sees key 0."""
    rng = np.random.default_rng(sq)
    edges = rng.integers(0, sk, (b, h, 1, 1)) + np.arange(sq)[:, None]
    mask = (np.arange(sk) <= edges) & (np.arange(sk) > edges - sk // 2)
    mask[..., 0] = True
    return mask


@pytest.mark.parametrize("block_size", [128, 32, (1, 7), (50, 100), (16, 1000)])
@pytest.mark.parametrize("planes", [(2, 4), (1, 2), (1, 1)])
def test_from_dense(block_size, planes):
    q, k, v = operands(sq=150, sk=700)
    mask = banded(*planes, 150, 700)
    blocks = BlockMask.from_dense(mask, block_size)
    exact, _ = plain_attention(q, k, v, mask.repeat(4 // planes[1], 1))
    assert_close(foveal.attention(q, k, v, block_mask=blocks), exact)
    np.testing.assert_allclose(foveal.reference(q, k, v, block_mask=blocks), exact, atol=1e-12)


def test_only_partial_blocks_take_bits():
    causal = BlockMask.from_dense(np.tri(300, dtype=bool))
    assert causal.blocks.tolist() == [[[[2, 0, 0], [1, 3, 0], [1, 1, 4]]]]
    assert causal.bits.shape == (3, 128, 4)
    assert causal.bits[0, 33].tolist() == [-1, 3, 0, 0]
    assert BlockMask.from_dense(np.ones((3, 300), bool)).bits.shape == (0, 128, 4)


def test_a_view_is_read_as_its_values():
    mask = banded(1, 1, 70, 90)[0, 0]
    plain, viewed = BlockMask.from_dense(mask, 64), BlockMask.from_dense(mask.T.copy().T, 64)
    np.testing.assert_array_equal(plain.blocks, viewed.blocks)
    np.testing.assert_array_equal(plain.bits, viewed.bits)


def test_from_lists():
    q, k, v = operands(b=1, sq=20, sk=100)
    lists = int32([[[[3, 0, 3], [-1, 1, 99]], [[2, 99, 99], [0, 1, 2]]]])
    blocks = BlockMask.from_lists(lists, (20, 100), (16, 32), counts=int32([[[3, 2], [1, 3]]]))
    shown = np.array([[[[1, 0, 0, 1], [0, 1, 0, 0]], [[0, 0, 1, 0], [1, 1, 1, 0]]]], bool)
    dense = shown.repeat(2, 1).repeat(16, 2).repeat(32, 3)[..., :20, :100]
    assert_close(foveal.attention(q, k, v, block_mask=blocks), plain_attention(q, k, v, dense)[0])


@pytest.mark.parametrize(
    ("lists", "counts", "cause"),
    [
        ([[[[0, 4]]]], None, "lists has 4 for query block 0 of sequence 0, expected -1 to 3"),
        ([[[[-2, 0]]]], None, "lists has -2"),
        ([[[[0, 1]]]], [[[3]]], "counts has 3 for query block 0 of sequence 0, expected 0 to 2"),
        ([[[[0], [1]]]], None, r"lists has shape \[1, 1, 2, 1\]"),
    ],
)
def test_bad_lists_are_refused(lists, counts, cause):
    with pytest.raises(ValueError, match=cause):
        BlockMask.from_lists(int32(lists), (9, 100), 32, counts and int32(counts))


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((1, 1, 6, 9), "made for 6 queries, expected the call's 5"),
        ((1, 1, 1, 9), "made for 1 queries"),
        ((1, 1, 5, 10), "made for 10 keys, expected the call's 9"),
        ((3, 1, 5, 9), "made for 3 sequences, expected the call's 2"),
        ((1, 3, 5, 9), "made for 3 heads, expected a divisor of q's 4"),
    ],
)
def test_the_wrong_size_is_refused(shape, cause):
    with pytest.raises(ValueError, match=cause):
        foveal.attention(*operands(), block_mask=BlockMask.from_dense(np.ones(shape, bool)))


def test_other_bad_masks_are_refused():
    dense, one = np.ones((5, 9), bool), np.ones((1, 1, 1, 1), np.int32)
    for error, cause, options in [
        (TypeError, "expected a foveal.BlockMask", {"block_mask": dense}),
        (ValueError, "both given", {"block_mask": BlockMask(one > 0, (5, 9)), "mask": dense}),
        (ValueError, "blocks has shape", {"block_mask": BlockMask(one > 0, (5, 9), 4)}),
        (ValueError, "bits has shape", {"block_mask": BlockMask(one, (5, 9), bits=one[0])}),
        (ValueError, "block_queries = 0", {"block_mask": BlockMask(one > 0, (5, 9), 0)}),
    ]:
        with pytest.raises(error, match=cause):
            foveal.attention(*operands(), **options)
    with pytest.raises(TypeError, match="mask has dtype f32"):
        BlockMask.from_dense(dense.astype(np.float32))
