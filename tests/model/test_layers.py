"""Attention layers of Gemma 4 and DeepSeek V4 on random weights, beside transformers' own.

Foveal gets the layer's queries and keys, and is told which are visible by the model's rules and
not by its masks.
"""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch_support import on_each_device
from transformers.models.deepseek_v4 import DeepseekV4Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from transformers.models.gemma4 import Gemma4TextConfig
from transformers.models.gemma4 import modeling_gemma4 as gemma

import foveal

TOKENS, WINDOW = 150, 16
POSITIONS = torch.arange(TOKENS)
IMAGES = [(10, 40), (41, 50), (140, 150)]
WORST_ROW = {torch.float32: 1e-4, torch.bfloat16: 5e-3}

pytestmark = [on_each_device, pytest.mark.parametrize("dtype", WORST_ROW, ids=str)]


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def observe(modeling, projection, run, device, dtype):
    """What eager attention is given while `run` runs, and what then enters `projection`. The layer
    computes in f32, on queries, keys and values that are rounded to `dtype`."""
    seen, eager = SimpleNamespace(), modeling.eager_attention_forward

    def on_rounded(module, q, k, v, mask, **options):
        q, k, v = (x.to(dtype) for x in (q, k, v))
        seen.q, seen.k, seen.v = (x.transpose(1, 2).to(device) for x in (q, k, v))
        seen.mask, seen.scale = mask.to(device), options["scaling"]
        return eager(module, q.float(), k.float(), v.float(), mask, **options)

    projection.register_forward_pre_hook(lambda _, inputs: setattr(seen, "out", inputs[0]))
    with mock.patch.object(modeling, "eager_attention_forward", on_rounded):
        run()
    return seen


def assert_matches(ours, theirs):
    ours, theirs, dtype = ours.float().cpu(), theirs.reshape(ours.shape), ours.dtype
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
    assert errors.max() < WORST_ROW[dtype]


def gemma_layer(kind, device, dtype):
    config = Gemma4TextConfig(
        hidden_size=64,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        sliding_window=WINDOW,
        use_bidirectional_attention="vision",
        attn_implementation="eager",
    )
    layer = gemma.Gemma4TextAttention(config, config.layer_types.index(kind)).eval()
    hidden = torch.randn(2, TOKENS, config.hidden_size)
    positions = POSITIONS.expand(2, -1)
    spans = torch.full((2, TOKENS), -1)
    for number, (start, end) in enumerate(IMAGES):
        spans[:, start:end] = number
    masks = gemma.create_masks_for_vision_model(config, hidden, None, None, positions, spans)
    angles = gemma.Gemma4TextRotaryEmbedding(config)(hidden, positions, kind)
    return observe(
        gemma, layer.o_proj, lambda: layer(hidden, angles, masks[kind], {}), device, dtype
    )


def test_gemma_sliding_layer_with_image_spans(device, dtype):
    seen = gemma_layer("sliding_attention", device, dtype)
    ranges = torch.stack([POSITIONS - WINDOW + 1, POSITIONS + 1], -1).int()
    for start, end in IMAGES:
        ranges[start:end, 1] = end
    ranges = ranges.to(device).expand(2, -1, -1)
    out = foveal.attention(seen.q, seen.k, seen.v, scale=seen.scale, key_ranges=ranges)
    assert_matches(out, seen.out)


def test_gemma_global_layer(device, dtype):
    seen = gemma_layer("full_attention", device, dtype)
    assert seen.q.shape[-1] == 512
    out = foveal.attention(seen.q, seen.k, seen.v, scale=seen.scale, causal=True)
    assert_matches(out, seen.out)


@pytest.mark.parametrize("kind", ["compressed_sparse_attention", "heavily_compressed_attention"])
def test_deepseek_v4_layer(device, dtype, kind):
    config = DeepseekV4Config(
        vocab_size=50,
        hidden_size=64,
        num_hidden_layers=1,
        layer_types=[kind],
        num_attention_heads=16,
        q_lora_rank=32,
        o_groups=2,
        o_lora_rank=16,
        sliding_window=WINDOW,
        index_n_heads=2,
        index_topk=8,
        n_routed_experts=2,
        num_experts_per_tok=1,
        moe_intermediate_size=16,
        initializer_range=0.2,
        attn_implementation="eager",
    )
    model = deepseek.DeepseekV4Model(config).eval()
    layer = model.layers[0].self_attn
    layer.sinks.normal_(1)
    tokens = torch.randint(config.vocab_size, (2, TOKENS))
    seen = observe(deepseek, layer.o_a_proj, lambda: model(tokens, use_cache=False), device, dtype)

    # The indexer's choice of entries comes as a mask.
    chosen, order = (seen.mask[:, 0, :, TOKENS:] == 0).sort(descending=True)
    listed = torch.where(chosen, order, -1)[..., : config.index_topk].int()
    assert 0 < (listed >= 0).sum() == chosen.sum()
    window, entries = seen.k[:, :TOKENS], seen.k[:, TOKENS:]
    angles = model.rotary_emb(layer.sinks, POSITIONS.expand(2, -1), layer.rope_layer_type)
    # Some versions list each pair's angle twice.
    cos, sin = (x.unflatten(-1, (config.qk_rope_head_dim // 2, -1))[..., 0] for x in angles)
    out = foveal.attention(
        seen.q,
        window,
        window,
        causal=True,
        window=WINDOW,
        extra=(entries, entries, listed),
        sinks=layer.sinks.to(device),
        out_rotary=(cos.contiguous().to(device), sin.contiguous().to(device)),
    )
    assert_matches(out, seen.out)
