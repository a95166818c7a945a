"""What the tests of foveal.transformers share."""

import inspect
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import create_causal_mask

import foveal
import foveal.transformers
from foveal._eager import EAGER

# The keyword was renamed.
CACHE = (
    "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"
)


@contextmanager
def recorded_calls():
    """The options of each call that reaches the library. Tensors keep only their shapes, since
    the compiler's CUDA graphs let nobody hold on to their memory."""
    calls, attention = [], foveal.attention

    def note(options):
        given = {name: value for name, value in options.items() if value is not None}
        calls.append(tree_map_only(torch.Tensor, lambda x: x.to("meta"), given))

    def record(*operands, **options):
        note(options)
        return attention(*operands, **options)

    class ShortCut:
        @staticmethod
        def attention(q, k, v, options, heads_first):
            if (result := EAGER.attention(q, k, v, options, heads_first)) is not None:
                note(options)
            return result

    with (
        mock.patch.object(foveal, "attention", record),
        mock.patch("foveal._operators.EAGER", ShortCut),
    ):
        yield calls
    foveal.check()  # A device reports bad lengths and offsets only later.


def assert_no_square(calls):
    """A mask or bias for each query and key."""
    for options in calls:
        assert all(options[name].shape[-2] == 1 for name in ("mask", "bias") if name in options)


@torch.no_grad()
def both_ways(model, run):
    """What `run()` gives with Foveal and with eager attention, and Foveal's calls."""
    with recorded_calls() as calls:
        model.set_attn_implementation("eager")
        eager = run()
        assert not calls
        model.set_attn_implementation("foveal")
        ours = run()
    assert calls
    return ours, eager, calls


def assert_rows_match(ours, eager, limit=1e-4):
    assert ours.shape == eager.shape
    assert ((ours - eager).norm(dim=-1) / eager.norm(dim=-1)).max() < limit


def greedy(model, tokens, **inputs):
    """The logits of each generated token, as [b, tokens, vocabulary]."""
    result = model.generate(
        **inputs,
        max_new_tokens=tokens,
        min_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(result.logits, 1)
