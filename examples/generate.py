"""Runs a Hugging Face language model with Foveal as its attention.

    pip install '.[transformers]'
    python examples/generate.py "What is a fovea?"

The default model is SmolLM2-135M-Instruct by Hugging Face (Apache 2.0), a download of 270 MB.
"""

import argparse
import sys
import time
from typing import Any

import torch
import transformers

import foveal.transformers  # Registers attn_implementation="foveal".

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name: str, dtype: str = "float32", device: str = "cpu") -> tuple[Any, Any]:
    """A model whose attention is Foveal's, and its tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=getattr(torch, dtype), attn_implementation="foveal"
    )
    return model.to(device), tokenizer


def generate(
    model: Any, tokenizer: Any, prompts: list[str], max_tokens: int, **options: Any
) -> torch.Tensor:
    """The greedy continuations of `prompts`, as [len(prompts), tokens]."""
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
    else:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    tokens = model.generate(
        **inputs.to(model.device),
        max_new_tokens=max_tokens,
        do_sample=False,
        pad_token_id=tokenizer.pad_token_id,
        **options,
    )
    return tokens[:, inputs["input_ids"].shape[1] :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="What is the fovea of the eye?")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--device", default="cpu", choices=[d.device for d in foveal.devices()])
    args = parser.parse_args()
    if not args.prompt or args.max_tokens < 1:
        parser.error("expected a prompt that is not empty, and --max-tokens of at least 1")

    try:
        model, tokenizer = load(args.model, args.dtype, args.device)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {args.model}: {error}")
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    tokens = generate(model, tokenizer, [args.prompt], args.max_tokens, streamer=streamer)
    print(f"{tokens.numel()} tokens in {time.perf_counter() - start:.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
