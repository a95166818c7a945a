"""Small models give the parameter gradients of their eager attention."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from model_support import recorded_calls
from tiny_models import COMMON, TOKENS, batch, tiny
from torch_support import on_each_device

ENCODERS = {
    "bert": (
        transformers.AutoModelForMaskedLM,
        {**COMMON, "attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0},
    ),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {
            "vocab_size": 64,
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 32,
            "num_layers": 2,
            "num_heads": 4,
            "dropout_rate": 0.0,
            "decoder_start_token_id": 0,
        },
    ),
}


def trainable(name, attention, device):
    if name not in ENCODERS:
        model = copy.deepcopy(tiny(name, device))
        model.set_attn_implementation(attention)
        return model.train()
    torch.manual_seed(0)
    kind, sizes = ENCODERS[name]
    config = transformers.AutoConfig.for_model(name, **sizes)
    return kind.from_config(config, attn_implementation=attention).to(device).train()


def gradients_of(model, loss):
    loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_gradients_match(ours, eager):
    assert ours.keys() == eager.keys()
    # Some are 0 but for rounding, such as that of a key's bias.
    noise = 1e-6 * max(x.norm() for x in eager.values())
    for name, expected in eager.items():
        assert (ours[name] - expected).norm() <= 1e-4 * expected.norm() + noise, name


@on_each_device
@pytest.mark.parametrize("name", ["bert", "t5", "gpt_oss", "gemma2", "gemma4_text"])
def test_a_padded_batch(device, name):
    inputs = batch("right", device)
    labels = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
    ours, eager = trainable(name, "foveal", device), trainable(name, "eager", device)
    with recorded_calls() as calls:
        loss = ours(**inputs, labels=labels).loss
    assert calls
    assert_gradients_match(
        gradients_of(ours, loss), gradients_of(eager, eager(**inputs, labels=labels).loss)
    )


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@on_each_device
def test_attention_dropout_is_on_in_training_and_survives_checkpointing(device):
    config = transformers.AutoConfig.for_model("llama", **COMMON, attention_dropout=0.5)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="foveal")
    inputs = batch("right", device)

    def loss(seed):
        torch.manual_seed(seed)
        model.zero_grad()
        return model(**inputs, labels=inputs["input_ids"], use_cache=False).loss

    model.to(device).eval()
    assert loss(0) == loss(1)
    model.train()
    assert loss(0) != loss(1)
    whole = gradients_of(model, loss(0))
    model.gradient_checkpointing_enable()
    assert_gradients_match(gradients_of(model, loss(0)), whole)


def decoder_with_cross_attention(attention):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        **ENCODERS["bert"][1], is_decoder=True, add_cross_attention=True
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_packed_sequences_under_gradient_checkpointing(is_reentrant):
    """Only the model's call tells that the offsets are not about the encoder's tokens."""
    ours, eager = (decoder_with_cross_attention(name).train() for name in ("foveal", "eager"))
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    tokens, lengths = batch("none", "cpu")["input_ids"][:1], [8, TOKENS - 8]
    given = {"encoder_hidden_states": torch.randn(1, TOKENS, 32), "use_cache": False}
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    offsets = torch.tensor([0, 8, TOKENS], dtype=torch.int32)
    marks = {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    packed = ours(tokens, **marks, **given).logits
    apart = torch.cat([eager(part, **given).logits for part in tokens.split(lengths, 1)], 1)
    assert_gradients_match(
        gradients_of(ours, packed.square().mean()), gradients_of(eager, apart.square().mean())
    )


@on_each_device
@pytest.mark.parametrize("peer", ["eager", "sdpa"])
def test_the_lora_example_learns_as_with_other_attention(device, peer):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/lora.py"))
    row = example["pack"]([part.tolist() for part in batch("none", "cpu")["input_ids"]])
    ours, theirs = (
        list(example["train"](trainable("llama", name, device), row, steps=4))
        for name in ("foveal", peer)
    )
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours[-1] < ours[0]
