"""A real engine, and Transformers as its judge."""

import gc
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import foveal

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: What an engine without vLLM's compiled operators needs, and a small cache.
PLAIN = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kv_cache_memory_bytes": 64 << 20,
    "max_model_len": 256,
    "block_size": 16,
}
deep = pytest.mark.skipif(os.environ.get("FOVEAL_TEST_FULL") != "1", reason="in the deep run")


@contextmanager
def recorded_calls():
    """The options of each call that reaches Foveal. vLLM reuses its arrays, so they are copied."""
    calls, attention = [], foveal.attention

    def record(q, k, v, **options):
        copied = ("q_offsets", "kv_lengths", "page_table")
        calls.append(options | {name: options[name].clone() for name in copied if name in options})
        return attention(q, k, v, **options)

    with mock.patch.object(foveal, "attention", record):
        yield calls


@contextmanager
def engine(model, **options):
    # vLLM would import itself again in a child, to inspect each kind of model.
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda f: f()):
        llm = LLM(str(model), **{"attention_backend": "FOVEAL", **PLAIN, **options})
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
        cleanup_dist_env_and_memory()


def generate(llm, prompts, counts, logprobs=0):
    """The greedy output for each prompt."""
    counts = counts if isinstance(counts, list) else [counts] * len(prompts)
    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": logprobs}
    sampling = [SamplingParams(max_tokens=count, **greedy) for count in counts]
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
    return [result.outputs[0] for result in results]


@torch.no_grad()
def assert_greedy(model, prompts, outputs):
    """One pass of eager attention over each whole text predicts the same tokens."""
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = list(output.token_ids)
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        best = logits.log_softmax(-1).max(-1)
        assert tokens == best.indices.tolist()
        if output.logprobs:
            ours = [
                step[token].logprob for token, step in zip(tokens, output.logprobs, strict=True)
            ]
            assert ours == pytest.approx(best.values.tolist(), abs=1e-3)
