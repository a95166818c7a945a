"""Small models with random weights in a real engine, against Transformers' eager attention."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from engine_support import PLAIN, SMOLLM2, assert_greedy, deep, engine, generate, recorded_calls

SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    # Large enough that attention decides the tokens.
    "initializer_range": 0.2,
}
GQA = {"num_key_value_heads": 2, "head_dim": 32}
MLA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 2,
}
PROMPTS = [
    torch.randint(3, 128, (n,), generator=torch.Generator().manual_seed(n)).tolist()
    for n in (50, 5, 23)
]
UNTOKENIZED = {"skip_tokenizer_init": True}
CHUNKED = {"max_num_batched_tokens": 32, "max_num_seqs": 4, **UNTOKENIZED}


def saved(folder, model_type, head=transformers.AutoModelForCausalLM, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | sizes)
    model = head.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    return model


def test_gemma2_has_windows_and_softcap(tmp_path):
    model = saved(tmp_path, "gemma2", sliding_window=20, attn_logit_softcapping=1.0, **GQA)
    with engine(tmp_path, **CHUNKED) as llm, recorded_calls() as calls:
        assert_greedy(model, PROMPTS, generate(llm, PROMPTS, 20))
    assert {(call.get("window"), call["softcap"]) for call in calls} == {(20, 1.0), (None, 1.0)}


@deep
def test_bloom_has_alibi(tmp_path):
    model = saved(tmp_path, "bloom")
    with engine(tmp_path, **CHUNKED) as llm, recorded_calls() as calls:
        assert_greedy(model, PROMPTS, generate(llm, PROMPTS, 8))
    assert calls[0]["alibi"].shape == (4,)


def test_deepseek_has_mla(tmp_path):
    model = saved(tmp_path, "deepseek_v3", **MLA)
    with engine(tmp_path, max_num_seqs=2, **UNTOKENIZED) as llm, recorded_calls() as calls:
        # Requests end at different steps, so that the third prompt joins a decoding one.
        assert_greedy(model, PROMPTS, generate(llm, PROMPTS, [4, 12, 6]))
    latent = ["page_table" in call for call in calls]
    assert latent[:3] == [False, False, True]
    assert any(latent[i : i + 4] == [False, True, False, True] for i in range(len(calls)))


def test_bert_is_an_encoder(tmp_path):
    model = saved(tmp_path, "bert", transformers.AutoModel)
    with engine(tmp_path, runner="pooling", tokenizer=SMOLLM2) as llm, recorded_calls() as calls:
        results = llm.embed([{"prompt_token_ids": ids} for ids in PROMPTS], use_tqdm=False)
    assert "kv_offsets" in calls[-1]
    for prompt, result in zip(PROMPTS, results, strict=True):
        first = model(torch.tensor([prompt])).last_hidden_state[0, 0]
        assert result.outputs.embedding == pytest.approx((first / first.norm()).tolist(), abs=1e-5)


class Repeater:
    """A speculator whose draft repeats the last token."""

    def __init__(self, config):
        self.count = config.speculative_config.num_speculative_tokens

    def load_model(self, model):
        pass

    def propose(self, sampled, *_, **__):
        return [tokens[-1:] * self.count for tokens in sampled]


def test_speculative_decoding(tmp_path):
    model = saved(tmp_path, "llama", **GQA)
    drafts = {
        "method": "custom_class",
        "model": f"{__name__}.Repeater",
        "num_speculative_tokens": 3,
    }
    with engine(tmp_path, speculative_config=drafts, **CHUNKED) as llm, recorded_calls() as calls:
        assert_greedy(model, PROMPTS, generate(llm, PROMPTS, 12, logprobs=None))
    assert any(call["q_offsets"].diff().tolist() == [4, 4, 4] for call in calls)


@deep
def test_two_tensor_parallel_ranks(tmp_path):
    """Each rank is a spawned process, and only Foveal can serve it here."""
    model = saved(tmp_path, "llama", **GQA)
    with engine(tmp_path, tensor_parallel_size=2, **CHUNKED) as llm:
        assert_greedy(model, PROMPTS, generate(llm, PROMPTS, 8))


@deep
def test_the_manuals_example(tmp_path):
    """With the settings of an engine that has no compiled code."""
    page = (Path(__file__).parents[2] / "docs/guide/vllm.md").read_text()
    (example,) = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    program = tmp_path / "example.py"
    program.write_text(example.replace('"FOVEAL"', f'"FOVEAL", **{PLAIN!r}'))
    subprocess.run([sys.executable, program], check=True)
