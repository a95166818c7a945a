"""Times llama.cpp with ggml's attention and with Foveal's, in turns and in one process.

It needs llama-cpp-python. Each figure is from the fastest of its runs, and a generated token counts
as a run. With one thread it reads the CPU time, which other programs disturb less.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from llama_cpp import Llama

import foveal.ggml
from foveal.bench.peers.libggml import TYPES


def seconds(llm: Any, depth: int, tokens: list[int]) -> float:
    clock = time.process_time if llm.n_threads == 1 else time.perf_counter
    llm.n_tokens = depth
    start = clock()
    llm.eval(tokens)
    return clock() - start


def rates(pair: list[Any], depth: int, tokens: list[int], runs: int) -> list[float]:
    times = [[seconds(llm, depth, tokens) for llm in pair] for _ in range(runs)]
    return list(len(tokens) / np.min(times, axis=0))


def rows(pair: list[Any], options: argparse.Namespace) -> Iterator[tuple[str, list[float]]]:
    rng = np.random.default_rng(0)
    tokens = rng.integers(pair[0].n_vocab(), size=options.depth + 512).tolist()
    yield "prompt, depth 0", rates(pair, 0, tokens[:512], options.runs)
    yield "generation, depth 0", rates(pair, 16, tokens[:1], 100 * options.runs)
    seconds(pair[1], 0, tokens[: options.depth])
    pair[0].load_state(pair[1].save_state())
    depth = options.depth
    yield f"prompt, depth {depth}", rates(pair, depth, tokens[depth:], options.runs)
    yield f"generation, depth {depth}", rates(pair, depth, tokens[:1], 20 * options.runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--caches", nargs="+", choices=TYPES, default=["f16", "q8_0"])
    parser.add_argument("--depth", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=foveal.num_threads())
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    def context(cache: str) -> Any:
        return Llama(
            options.model,
            n_ctx=options.depth + 512,
            n_threads=options.threads,
            n_threads_batch=options.threads,
            type_k=TYPES[cache],
            type_v=TYPES[cache],
            flash_attn=True,
            verbose=False,
        )

    # A context has the back ends that were loaded before it.
    plain = [context(cache) for cache in options.caches]
    foveal.ggml.load()
    print("| Cache | Work | ggml, tokens/s | Foveal | Ratio |\n|---|---|--:|--:|--:|")
    for cache, llm in zip(options.caches, plain, strict=True):
        for work, (theirs, ours) in rows([llm, context(cache)], options):
            print(
                f"| {cache} | {work} | {theirs:.0f} | {ours:.0f} | {ours / theirs:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
