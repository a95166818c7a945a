"""Small models of several architectures on random weights, and batches for them."""

import functools

import torch
import transformers

IS_OLDEST = transformers.__version__.startswith("5.17.")
TOKENS = 21
COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {
    **EXPERTS,
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
MODELS = {
    "llama": {},
    "gemma2": {**MIXED, "head_dim": 16, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gemma4_text": {
        **MIXED,
        "layer_types": MIXED["layer_types"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "head_dim": 16,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": {**MIXED, "head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "llama4_text": {
        "head_dim": 16,
        "attention_chunk_size": 6,
        "intermediate_size_mlp": 32,
        "moe_layers": [],
        "no_rope_layers": [1, 0],
    },
    "deepseek_v3": LATENT,
    "deepseek_v32": {**LATENT, "index_n_heads": 16, "index_head_dim": 16, "index_topk": 5},
    "deepseek_v4": {
        **EXPERTS,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "num_key_value_heads": 1,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 16,
        "sliding_window": 6,
        "index_n_heads": 16,
        "index_topk": 3,
    },
    "minimax_m3_vl_text": {
        "layer_types": ["minimax_m3_sparse" if IS_OLDEST else "indexed_attention"] * 2,
        "mlp_layer_types": ["dense"] * 2,
        "head_dim": 16,
        "rotary_dim": 8,
        "dense_intermediate_size": 32,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
}
# PhiMoE's window and StableLM's `is_causal` reach only their masks.
OTHERS = {"phimoe": {"sliding_window": 6, "num_local_experts": 2}, "stablelm": {"is_causal": False}}


@functools.cache
def tiny(name, device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **{**COMMON, **(MODELS | OTHERS)[name]})
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="foveal", experts_implementation="eager"
    )
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("sinks"):
            parameter.data.normal_(1)
    return model.to(device).eval()


def batch(padding, device):
    tokens = torch.randint(3, 64, (3, TOKENS), generator=torch.Generator().manual_seed(1))
    is_real = torch.arange(TOKENS) < torch.tensor([[TOKENS], [12], [3]])
    is_real = {"none": torch.ones_like(is_real), "left": is_real.flip(1), "right": is_real}[padding]
    return {"input_ids": tokens.to(device), "attention_mask": is_real.long().to(device)}
