"""Writes smollm2.safetensors: what one layer of a real model passes to its attention.

Needs torch and transformers, and downloads the model.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 15
TOKENS = 384
PROMPT = "Explain in detail how the eye sees, and why only the centre of the view is sharp."


def main() -> None:
    captured = {"causal": torch.tensor(True)}

    def recording_attention(module: Any, *arguments: Any, **options: Any) -> Any:
        if module.layer_idx == LAYER:
            for name, tensor in zip("qkv", arguments, strict=False):
                captured[name] = tensor.transpose(1, 2).to(torch.bfloat16).contiguous()
        return sdpa_attention_forward(module, *arguments, **options)

    AttentionInterface.register("recording", recording_attention)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chat = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        [{"role": "user", "content": PROMPT}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    with torch.inference_mode():
        text = model.generate(**chat, min_length=TOKENS, max_length=TOKENS, do_sample=False)
        model.set_attn_implementation("recording")
        model(text)
    credit = {"model": MODEL, "licence": "Apache-2.0", "layer": str(LAYER), "layout": "bshd"}
    save_file(captured, Path(__file__).with_name("smollm2.safetensors"), credit)


if __name__ == "__main__":
    main()
