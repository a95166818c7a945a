"""The masks of transformers as Foveal's options, beside the squares that transformers makes."""

import random

import pytest
import torch
from model_support import assert_no_square, recorded_calls
from transformers import AttentionInterface, AttentionMaskInterface
from transformers import masking_utils as utils

make_mask, attend = AttentionMaskInterface()["foveal"], AttentionInterface()["foveal"]
BATCH, LENGTH = 3, 14


def visible_keys(mask, queries, keys):
    """Which keys the kernels let each query see: value j is 1 in channel j."""
    q, k = torch.zeros(BATCH, 1, queries, 4), torch.zeros(BATCH, 1, keys, 4)
    out, _ = attend(None, q, k, torch.eye(keys).expand(BATCH, 1, -1, -1), mask, is_causal=False)
    return out.transpose(1, 2) > 0


def draw_function(rng, depth=2):
    runs = (torch.rand(BATCH, LENGTH) < 0.3).cumsum(1)
    width = rng.randint(1, 6)
    leaves = [
        utils.causal_mask_function,
        utils.bidirectional_mask_function,
        utils.sliding_window_overlay(width),
        utils.sliding_window_bidirectional_overlay(width - 1),
        utils.chunked_overlay(width, torch.randint(5, (BATCH,))),
        utils.packed_sequence_mask_function(runs),
        utils.blockwise_overlay(runs.where(runs % 2 == 1, -1)),
    ]
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(leaves)
    parts = [draw_function(rng, depth - 1) for _ in range(2)]
    return rng.choice([utils.and_masks, utils.or_masks])(*parts)


def draw_request(rng):
    kv_offset = rng.randint(0, 4)
    keys = rng.randint(1, LENGTH - kv_offset)
    queries = rng.choice([1, rng.randint(1, keys)])
    q_offset = rng.randint(kv_offset, kv_offset + keys - queries)
    tokens, edge = torch.arange(q_offset + queries), torch.randint(LENGTH, (BATCH, 1))
    paddings = [None, tokens >= edge, tokens < edge, torch.rand(BATCH, len(tokens)) < 0.7]
    return {
        "batch_size": BATCH,
        "q_length": queries,
        "kv_length": keys,
        "q_offset": rng.choice([q_offset, torch.tensor(q_offset)]),
        "kv_offset": kv_offset,
        "mask_function": draw_function(rng),
        "attention_mask": rng.choice(paddings),
        "allow_is_causal_skip": rng.random() < 0.5,
    }


def test_random_masks():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(400):
        request = draw_request(rng)
        square, mask = utils.eager_mask(**request), make_mask(**request)
        with recorded_calls() as calls:
            seen = visible_keys(mask, request["q_length"], request["kv_length"])
        assert torch.equal(seen, square == 0), request
        assert_no_square(calls)
        assert torch.equal(mask + 0, square), request


@pytest.mark.skipif(
    not hasattr(utils, "remap_positions_for_packed_sequence"), reason="needs a newer transformers"
)
def test_chunks_restart_with_each_packed_sequence():
    positions = torch.cat([torch.arange(5), torch.arange(9)]).expand(BATCH, -1)
    chunks = utils.chunked_causal_mask_function(3, torch.zeros(BATCH, dtype=torch.long))
    request = square_request(
        utils.and_masks(
            utils.remap_positions_for_packed_sequence(chunks, positions),
            utils.packed_sequence_mask_function(utils.find_packed_sequence_indices(positions)),
        )
    )
    seen = visible_keys(make_mask(**request), LENGTH, LENGTH)
    assert torch.equal(seen, utils.eager_mask(**request) == 0)


def square_request(function=utils.causal_mask_function):
    return {"batch_size": BATCH, "q_length": LENGTH, "kv_length": LENGTH, "mask_function": function}


ALTERNATING = (torch.arange(LENGTH) % 2).expand(BATCH, -1)


@pytest.mark.parametrize(
    "function",
    [
        lambda batch, head, query, key: (query - key) % 3 == 0,
        utils.blockwise_overlay(ALTERNATING),
        utils.packed_sequence_mask_function(ALTERNATING),
    ],
    ids=["unknown", "blocks with gaps", "sequences with gaps"],
)
def test_masks_that_are_not_ranges_stay_squares(function):
    request = square_request(utils.or_masks(utils.causal_mask_function, function))
    seen = visible_keys(make_mask(**request), LENGTH, LENGTH)
    assert torch.equal(seen, utils.eager_mask(**request) == 0)


def in_masking_utils(source):
    """A mask function as another version of transformers might make it."""
    names = {"__name__": utils.__name__}
    exec(source, names)
    return names["function"]


@pytest.mark.parametrize(
    "function",
    [
        in_masking_utils(
            "def sliding_window_overlay(width): return lambda b, h, q, k: k > q - width\n"
            "function = sliding_window_overlay(3)"
        ),
        in_masking_utils(
            "def sliding_window_overlay(sliding_window, sinks):\n"
            "    return lambda b, h, q, k: (k > q - sliding_window) | (k < sinks)\n"
            "function = sliding_window_overlay(3, 2)"
        ),
        in_masking_utils(
            "def sliding_window_overlay(sliding_window):\n"
            "    return lambda b, h, q, k: k > q - sliding_window[0]\n"
            "function = sliding_window_overlay((3, 0))"
        ),
        in_masking_utils(
            "class Window:\n"
            "    def __call__(self, b, h, q, k): return k > q - 3\n"
            "function = Window()"
        ),
    ],
    ids=["renamed", "one more", "another type", "an object"],
)
def test_closures_of_unknown_forms_stay_squares(function):
    request = square_request(utils.and_masks(utils.causal_mask_function, function))
    seen = visible_keys(make_mask(**request), LENGTH, LENGTH)
    assert torch.equal(seen, utils.eager_mask(**request) == 0)


def test_a_model_can_compute_with_the_mask():
    square = utils.eager_mask(**square_request())
    for use in [
        lambda mask: torch.cat([mask, mask], -1),
        lambda mask: torch.ones(LENGTH) + mask,
        lambda mask: mask[:, :, -2:, 3:],
        lambda mask: mask[:, :, -2:, :],
        lambda mask: mask[0],
        lambda mask: mask.mT,
        lambda mask: mask.data,
        lambda mask: mask.to(torch.bool),
        lambda mask: torch.zeros(mask.shape, dtype=mask.dtype),
    ]:
        assert torch.equal(use(make_mask(**square_request())), use(square))


def test_a_change_to_the_mask_counts():
    mask = make_mask(**square_request())
    mask[:, :, 0] = 0
    mask.to("cpu")[:, :, 1:2, :].zero_()
    assert visible_keys(mask, LENGTH, LENGTH)[:, :, :2].all()


def test_moving_or_cutting_a_mask_does_not_write_it_out():
    mask = make_mask(**square_request()).contiguous().to("cpu", torch.float16)
    with recorded_calls() as calls:
        visible_keys(mask[:, :, -3:, :], 3, LENGTH)
        visible_keys(mask, LENGTH, LENGTH)
    assert_no_square(calls)


def test_keywords_that_would_be_lost_are_refused():
    q = torch.zeros(1, 1, 2, 4)
    with pytest.raises(NotImplementedError, match="Identity passes block_indices"):
        attend(torch.nn.Identity(), q, q, q, None, block_indices=q)
