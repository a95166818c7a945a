"""Times a model of transformers end to end, with Foveal and with the default attention, sdpa.

    python examples/time_models.py smollm2 --prompt 4096
    python examples/time_models.py gemma4 --prompt 16384 --device cuda --dtype bfloat16

The weights are random, so nothing is downloaded. The two take turns, and medians are printed.
"""

import argparse
import statistics
import time
from collections import defaultdict
from typing import Any

import torch
import transformers

import foveal.transformers  # noqa: F401  (registers attn_implementation="foveal")

Seconds = dict[tuple[str, str], list[float]]

IMPLEMENTATIONS = ["sdpa", "foveal"]
COLUMNS = ["first token", "in attention", "next token"]
CONFIGS: dict[str, dict[str, Any]] = {
    # SmolLM2-135M.
    "smollm2": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
    },
    # The heads, windows and layers of Gemma 4 26B-A4B, with a dense MLP in place of its experts.
    "gemma4": {
        "model_type": "gemma4_text",
        "hidden_size": 2816,
        "intermediate_size": 7744,
        "hidden_size_per_layer_input": 0,
        "num_hidden_layers": 30,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "sliding_window": 1024,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
    },
}


def now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


class StepTimer:
    """A streamer for `generate`, which hands it the prompt and then each token. `name` serves the
    prompt. Then the attentions take turns by the token, since a machine's speed drifts."""

    def __init__(self, model: Any, name: str, seconds: Seconds) -> None:
        self.model, self.name, self.seconds = model, name, seconds
        self.attend = transformers.AttentionInterface()[name]
        self.steps = 0
        self.start = self.in_attention = 0.0

    def timed_attend(self, *arguments: Any, **options: Any) -> Any:
        start = now(self.model.device)
        result = self.attend(*arguments, **options)
        self.in_attention += now(self.model.device) - start
        return result

    def put(self, tokens: torch.Tensor) -> None:
        elapsed = now(self.model.device) - self.start
        if self.steps == 0:
            transformers.AttentionInterface.register(self.name, self.timed_attend)
        elif self.steps == 1:
            transformers.AttentionInterface.register(self.name, self.attend)
            self.seconds[self.name, "first token"].append(elapsed)
            self.seconds[self.name, "in attention"].append(self.in_attention)
        else:
            self.seconds[self.name, "next token"].append(elapsed)
        if self.steps > 0:
            self.name = "sdpa" if self.name == "foveal" else "foveal"
        self.model.set_attn_implementation(self.name)
        self.steps += 1
        self.start = now(self.model.device)

    def end(self) -> None:
        pass


def time_rounds(model: Any, prompt: torch.Tensor, tokens: int, rounds: int) -> Seconds:
    seconds: Seconds = defaultdict(list)
    for name in IMPLEMENTATIONS * rounds:
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=1 + tokens,
            min_new_tokens=1 + tokens,
            do_sample=False,
            streamer=StepTimer(model, name, seconds),
        )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("--prompt", type=int, default=4096, help="tokens in the prompt")
    parser.add_argument("--tokens", type=int, default=16, help="tokens to decode after it")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    if min(args.prompt, args.tokens, args.repeats) < 1:
        parser.error("expected --prompt, --tokens and --repeats of at least 1")

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIGS[args.model])
    with torch.device(args.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=args.dtype).eval()
        prompt = torch.randint(config.vocab_size, (1, args.prompt))
    time_rounds(model, prompt, args.tokens, rounds=1)  # A warm-up.
    seconds = time_rounds(model, prompt, args.tokens, args.repeats)
    print(f"{'ms':8}" + "".join(f"{column:>14}" for column in COLUMNS))
    for name in IMPLEMENTATIONS:
        medians = (statistics.median(seconds[name, column]) for column in COLUMNS)
        print(f"{name:8}" + "".join(f"{median * 1e3:14.1f}" for median in medians))


if __name__ == "__main__":
    main()
