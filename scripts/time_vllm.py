"""Runs a Llama with dummy weights in vLLM on a GPU, with TRITON_ATTN and with FOVEAL.

It compares their logits, and gives the tokens a second, prompts included, of the fastest run.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import LlamaConfig
from vllm import LLM, SamplingParams

#: Llama 3.2 3B.
SIZES = {
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": True,
}
#: Requests, the tokens that they share, each one's own, and each one's output.
WORKLOADS = {
    "chat": (64, 0, 256, 64),
    "long prompts": (4, 0, 8192, 8),
    "shared system prompt": (128, 8192, 32, 64),
}
#: It has chunked prompts, mixed and padded batches, and a shared prefix.
COMPARED = (61, 4096, 100, 6)
#: Without torch.compile, the two engines differ in nothing but attention.
GRAPHS = {
    "mode": "NONE",
    "cudagraph_mode": "FULL_DECODE_ONLY",
    "cudagraph_capture_sizes": [4, 64, 128],
}
IN_THIS_PROCESS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def widen_weights(model: torch.nn.Module) -> None:
    """vLLM's dummy weights lie within 1e-3, where attention would hardly reach the logits."""
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.data.fill_(1)
        else:
            weight.data.mul_(1 if "embed" in name else 2e3 / weight.shape[-1] ** 0.5)


def start(backend: str, config: Any, **options: Any) -> LLM:
    os.environ.update(IN_THIS_PROCESS)
    plain = {"compilation_config": GRAPHS, "kv_cache_memory_bytes": 5 << 30, "max_num_seqs": 128}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        llm = LLM(
            folder,
            attention_backend=backend,
            load_format="dummy",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            **plain | options,
        )
    llm.apply_model(widen_weights)
    return llm


def rate(llm: LLM, requests: int, shared: int, own: int, output: int) -> float:
    rng = np.random.default_rng(0)
    prefix = rng.integers(1000, size=shared).tolist()
    owns = rng.integers(1000, size=(requests, own)).tolist()
    prompts = [{"prompt_token_ids": prefix + tokens} for tokens in owns]
    greedy = SamplingParams(temperature=0, max_tokens=output, ignore_eos=True)
    llm.reset_prefix_cache()
    begin = time.perf_counter()
    llm.generate(prompts, greedy, use_tqdm=False)
    return (shared + requests * (own + output)) / (time.perf_counter() - begin)


def logits(llm: LLM) -> torch.Tensor:
    """Those of each step. The tokens are dictated, so that two engines see the same text."""
    (model,) = llm.apply_model(lambda model: model)
    compute, steps = model.compute_logits, []

    def record(*arguments: Any) -> torch.Tensor:
        computed = compute(*arguments)
        steps.append(computed[:, :4096].float())
        computed[:, len(steps)] = 1e4
        return computed

    with mock.patch.object(model, "compute_logits", record):
        rate(llm, *COMPARED)
    return torch.cat(steps).cpu()


def measure(backend: str, is_eager: bool, runs: int) -> tuple[Any, list[float]]:
    config = LlamaConfig(architectures=["LlamaForCausalLM"], **SIZES)
    llm = start(backend, config, enforce_eager=is_eager)
    rates = [max(rate(llm, *sizes) for _ in range(runs)) for sizes in WORKLOADS.values()]
    return logits(llm).numpy(), rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true", help="without CUDA graphs")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    engines = [(backend, options.eager, options.runs) for backend in ("TRITON_ATTN", "FOVEAL")]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        (expected, theirs), (found, ours) = pool.starmap(measure, engines, chunksize=1)
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    print(f"The logits differ by {errors.mean():.1e} on average and {errors.max():.1e} at most.")
    print("| Work | TRITON_ATTN, tokens/s | FOVEAL | Ratio |\n|---|--:|--:|--:|")
    for work, their, our in zip(WORKLOADS, theirs, ours, strict=True):
        print(f"| {work} | {their:,.0f} | {our:,.0f} | {our / their:.2f} |")


if __name__ == "__main__":
    main()
