"""Published encoders and encoder-decoders, beside their eager attention."""

import pytest
import torch
import transformers
from model_support import CACHE, assert_no_square, assert_rows_match, both_ways, greedy

TEXTS = [
    "translate English to German: The fovea is a small pit in the retina, where sight is sharpest.",
    "translate English to French: Good morning.",
]


def load(kind, name):
    return kind.from_pretrained(name, attn_implementation="foveal", dtype=torch.float32)


def tokenize(name):
    return transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, return_tensors="pt"
    )


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_bert():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, inputs = load(transformers.BertModel, name), tokenize(name)
    ours, eager, calls = both_ways(model, lambda: model(**inputs).last_hidden_state)
    assert_rows_match(ours, eager)
    assert all("kv_lengths" in options for options in calls)
    assert_no_square(calls)


def test_vit():
    model = load(transformers.ViTForImageClassification, "google/vit-base-patch16-224")
    ours, eager, calls = both_ways(model, lambda: model(noise(1, 3, 224, 224)).logits)
    assert_rows_match(ours, eager)
    assert_no_square(calls)


def test_whisper():
    model = load(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny")
    start = torch.tensor([[model.config.decoder_start_token_id]])

    def run():
        cache = transformers.EncoderDecoderCache(
            transformers.DynamicCache(), transformers.DynamicCache()
        )
        kept = {"encoder_outputs": model.model.encoder(noise(1, 80, 3000)), CACHE: cache}
        logits = [model(decoder_input_ids=start, **kept).logits]
        for _ in range(6):
            logits.append(model(decoder_input_ids=logits[-1].argmax(-1), **kept).logits)
        return torch.cat(logits, 1)

    ours, eager, calls = both_ways(model, run)
    assert_rows_match(ours, eager)
    assert_no_square(calls)


@pytest.mark.parametrize("cache", [None, "static"])
def test_t5(cache):
    name = "google-t5/t5-small"
    model, inputs = load(transformers.T5ForConditionalGeneration, name), tokenize(name)
    ours, eager, calls = both_ways(
        model, lambda: greedy(model, 8, **inputs, cache_implementation=cache)
    )
    assert_rows_match(ours, eager)
    assert len(calls) == 6 + 8 * 12
    assert all("bias" in options and "mask" not in options for options in calls)
