"""Fine-tunes a language model with LoRA, with Foveal as its attention.

    pip install '.[transformers]'
    python examples/lora.py notes.txt

The file's paragraphs are packed into one row, and none sees another. The default model is
SmolLM2-135M-Instruct by Hugging Face (Apache 2.0), a download of 270 MB.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import foveal.transformers  # noqa: F401  (registers attn_implementation="foveal")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 8
UNLABELLED = -100


class Lora(torch.nn.Module):  # type: ignore[misc]
    """A frozen layer, plus a product of low rank that starts as 0."""

    def __init__(self, frozen: torch.nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = torch.nn.Linear(frozen.in_features, RANK, bias=False)
        self.up = torch.nn.Linear(RANK, frozen.out_features, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Any:
        return self.frozen(x) + self.up(self.down(x))


def pack(sequences: list[list[int]]) -> dict[str, Tensor]:
    """One row. Positions that restart mark its sequences."""
    tokens = torch.tensor([[token for sequence in sequences for token in sequence]])
    positions = torch.cat([torch.arange(len(sequence)) for sequence in sequences])[None]
    labels = tokens.where(positions > 0, UNLABELLED)
    return {"input_ids": tokens, "position_ids": positions, "labels": labels}


def train(model: Any, row: dict[str, Tensor], steps: int) -> Iterator[float]:
    """Adapts the projections of queries and values, and yields the loss of each step."""
    torch.manual_seed(0)
    model.train().requires_grad_(False)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = Lora(attention.q_proj), Lora(attention.v_proj)
    model.to(device := model.device)  # The new layers too.
    row = {name: x.to(device) for name, x in row.items()}
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-3)
    for _ in range(steps):
        loss = model(**row, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a file whose paragraphs are the sequences")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--attention", default="foveal", help="or sdpa, to compare")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=1024, help="the length of the row")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    paragraphs = [part for part in options.text.read_text().split("\n\n") if part.strip()]
    if not paragraphs:
        parser.error(f"{options.text} has no text")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation=options.attention
    ).to(options.device)
    row = pack(tokenizer(paragraphs)["input_ids"])
    row = {name: x[:, : options.tokens] for name, x in row.items()}
    start = time.perf_counter()
    for step, loss in enumerate(train(model, row, options.steps)):
        print(f"step {step}: loss {loss:.4f}, after {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
