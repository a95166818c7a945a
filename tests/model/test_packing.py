"""Sequences that share a row, beside each of them alone with eager attention."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import shrink
import torch
import transformers
from any_inputs import images
from model_support import CACHE, assert_no_square, assert_rows_match, both_ways
from tiny_models import COMMON, TOKENS, batch, tiny
from torch_support import on_each_device

LENGTHS = [9, 12]


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def packed(lengths, device):
    """A row's position_ids, and its other marks."""
    positions = torch.cat([torch.arange(n, device=device) for n in lengths])[None]
    starts = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    marks = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": max(lengths)}
    return positions, marks


@on_each_device
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4_text", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("marked_by", ["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize(("kept", "use_cache"), [(TOKENS, True), (TOKENS, False), (13, True)])
def test_packed_sequences_are_as_if_alone(device, name, marked_by, kept, use_cache):
    model, lengths = tiny(name, device), [9, 1, 11]
    tokens = batch("none", device)["input_ids"][:1]
    positions, marks = packed(lengths, device)
    marks = {} if marked_by == "position_ids" else marks
    marks |= {"use_cache": use_cache, "logits_to_keep": kept}

    def run():
        if model.config._attn_implementation == "eager":
            return torch.cat([model(part).logits for part in tokens.split(lengths, 1)], 1)
        return model(tokens, position_ids=positions, **marks).logits

    ours, eager, calls = both_ways(model, run)
    assert_rows_match(ours, eager[:, -kept:])
    assert_no_square(calls)
    if (name, marked_by, use_cache) == ("llama", "cu_seq_lens", True):
        assert all("q_offsets" in options for options in calls)


@pytest.mark.parametrize("compiled", [False, True])
def test_packed_sequences_before_padding(compiled):
    model, tokens = tiny("llama", "cpu"), batch("none", "cpu")["input_ids"][:1]
    model.set_attn_implementation("eager")
    alone = torch.cat([model(part).logits for part in tokens[:, :18].split([7, 11], 1)], 1)
    model.set_attn_implementation("foveal")
    torch.compiler.reset()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    positions, marks = packed([7, 11, 3], "cpu")[0], packed([7, 11], "cpu")[1]
    is_real = (torch.arange(TOKENS) < 18).long()[None]
    ours = run(tokens, attention_mask=is_real, position_ids=positions, **marks).logits
    assert_rows_match(ours[:, :18], alone)


def row_and_logits(model, lengths=LENGTHS, **inputs):
    """A row of tokens, and the logits of its sequences alone. The model is left with Foveal."""
    tokens = batch("none", "cpu")["input_ids"][:1]
    model.set_attn_implementation("eager")
    alone = torch.cat([model(part, **inputs).logits for part in tokens.split(lengths, 1)], 1)
    model.set_attn_implementation("foveal")
    return tokens, alone


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


def in_a_thread(model):
    return lambda *args, **named: ThreadPoolExecutor(1).submit(model, *args, **named).result()


def without_hooks(model):
    return lambda *args, **named: model.lm_head(model.model.forward(*args, **named)[0])


@pytest.mark.parametrize(
    "way", [compiled, copy.deepcopy, in_a_thread, without_hooks], ids=lambda way: way.__name__
)
def test_positions_restart_however_the_model_is_called(way):
    model = tiny("llama", "cpu")
    tokens, alone = row_and_logits(model)
    ours = way(model)(tokens, position_ids=packed(LENGTHS, "cpu")[0])
    assert_rows_match(getattr(ours, "logits", ours), alone)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("beside", ["a mask of ones", "a static cache"])
def test_positions_restart_beside(name, beside):
    model = tiny(name, "cpu")
    tokens, alone = row_and_logits(model)
    inputs = {
        "a mask of ones": {"attention_mask": torch.ones_like(tokens)},
        "a static cache": {CACHE: transformers.StaticCache(model.config, max_cache_len=32)},
    }[beside]
    ours = model(tokens, position_ids=packed(LENGTHS, "cpu")[0], **inputs).logits
    assert_rows_match(ours, alone)
    # Nothing of that call is left for the next.
    ours, eager, _ = both_ways(model, lambda: model(tokens).logits)
    assert_rows_match(ours, eager)


def test_an_interrupted_call_leaves_nothing_behind():
    model, (positions, marks) = copy.deepcopy(tiny("llama", "cpu")), packed(LENGTHS, "cpu")
    other = tiny("gemma2", "cpu")
    (tokens, _), (_, alone) = row_and_logits(model), row_and_logits(other)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(tokens, position_ids=positions, **marks)
    assert_rows_match(other(tokens, position_ids=positions, **marks).logits, alone)
    ours, eager, _ = both_ways(model, lambda: model(tokens).logits)
    assert_rows_match(ours, eager)


def test_each_row_has_its_own_sequences():
    model, rows = tiny("llama", "cpu"), [[9, 12], [21], [1, 1, 19]]
    tokens, alone = zip(*[row_and_logits(model, lengths) for lengths in rows], strict=True)
    positions = torch.cat([packed(lengths, "cpu")[0] for lengths in rows])
    assert_rows_match(model(torch.cat(tokens), position_ids=positions).logits, torch.cat(alone))


def test_positions_that_only_skip_are_one_sequence():
    model, tokens = tiny("llama", "cpu"), batch("none", "cpu")["input_ids"]
    positions = 3 * torch.arange(TOKENS)[None]
    ours, eager, _ = both_ways(model, lambda: model(tokens, position_ids=positions).logits)
    assert_rows_match(ours, eager)


def test_sequences_do_not_cut_cross_attention():
    config = transformers.BertConfig(**COMMON, is_decoder=True, add_cross_attention=True)
    model = transformers.BertLMHeadModel(config).eval()
    encoded = {"encoder_hidden_states": torch.randn(1, TOKENS, config.hidden_size)}
    tokens, alone = row_and_logits(model, **encoded)
    positions, marks = packed(LENGTHS, "cpu")
    assert_rows_match(model(tokens, position_ids=positions, **marks, **encoded).logits, alone)


# With 16 and 17 tokens, the text is as long as Qwen2-VL's and LLaVA's patches.
@pytest.mark.parametrize(("name", "slots"), [("qwen2_vl", 4), ("llava", 16)])
@pytest.mark.parametrize("tokens", [17, 16, 30])
def test_the_sequences_of_the_text_do_not_cut_an_image(name, slots, tokens):
    model = shrink.tiny_model(name, shrink.model_classes()[name], "foveal")
    image, lengths = images(model, 1), [slots, max(tokens - slots, 1)]
    first, second = (
        torch.full((1, slots), model.config.image_token_id),
        torch.randint(4, 24, (1, lengths[1])),
    )
    positions, marks = packed(lengths, "cpu")

    def run():
        if model.config._attn_implementation == "eager":
            alone = model(first, position_ids=positions[:, :slots], **image), model(second)
            return torch.cat([output.logits for output in alone], 1)
        return model(torch.cat([first, second], 1), position_ids=positions, **marks, **image).logits

    ours, eager, _ = both_ways(model, run)
    assert_rows_match(ours, eager)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_a_vision_layer_makes_one_call_for_all_images(name):
    model = shrink.tiny_model(name, shrink.model_classes()[name], "foveal")
    tower, (pixels, grids) = model.model.visual, images(model, 3).values()

    def run():
        out = tower(pixels, grid_thw=grids)
        return getattr(out, "last_hidden_state", out)

    ours, eager, calls = both_ways(model, run)
    assert_rows_match(ours, eager)
    assert ["q_offsets" in options for options in calls] == [True] * len(tower.blocks)


@pytest.mark.parametrize(("name", "cause"), [("deepseek_v4", "keys for 21"), ("lfm2", "convol")])
@pytest.mark.parametrize("marked_by", ["position_ids", "cu_seq_lens_q"])
def test_sequences_that_cannot_be_kept_apart_are_refused(name, cause, marked_by):
    model, (positions, marks) = tiny(name, "cpu"), packed(LENGTHS, "cpu")
    marks = {} if marked_by == "position_ids" else marks
    model.set_attn_implementation("foveal")
    with pytest.raises(NotImplementedError, match=f"{marked_by} packs sequences, but .*{cause}"):
        model(batch("none", "cpu")["input_ids"][:1], position_ids=positions, **marks)


def test_sequences_after_cached_tokens_are_refused():
    model = tiny("llama", "cpu")
    tokens, _ = row_and_logits(model)
    kept = {CACHE: transformers.DynamicCache(config=model.config)}
    model(tokens, **kept)
    with pytest.raises(NotImplementedError, match="cached"):
        model(tokens, position_ids=packed(LENGTHS, "cpu")[0], **kept)
    assert kept[CACHE].get_seq_length() == TOKENS
