"""Attention layers of Gemma 4 and DeepSeek V4 on random weights, beside transformers' own.

Foveal gets the layer's queries and keys, and is told which are visible by the model's rules and
not by its masks.
"""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers.models.deepseek_v4 import DeepseekV4Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from transformers.models.gemma4 import Gemma4TextConfig
from transformers.models.gemma4 import modeling_gemma4 as gemma

import foveal

TOKENS, WINDOW = 150, 16
POSITIONS = torch.arange(TOKENS)
IMAGES = [(10, 40), (41, 50), (140, 150)]
DEVICES = [d.device for d in foveal.devices() if d.device == "cpu" or torch.cuda.is_available()]


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=DEVICES)
def backend(request):
    return request.param.partition(":")[0]


def observe(modeling, projection, run):
    """What eager attention is given while `run` runs, and what then enters `projection`."""
    seen = SimpleNamespace()
    projection.register_forward_pre_hook(lambda _, inputs: setattr(seen, "out", inputs[0]))
    eager = modeling.eager_attention_forward
    with mock.patch.object(modeling, "eager_attention_forward", wraps=eager) as spy:
        run()
    spy.assert_called_once()
    seen.q, seen.k, seen.v = (x.transpose(1, 2) for x in spy.call_args.args[1:4])
    seen.scale = spy.call_args.kwargs["scaling"]
    return seen


def assert_matches(ours, theirs):
    errors = (ours - theirs.reshape(ours.shape)).norm(dim=-1) / ours.norm(dim=-1)
    assert errors.max() < 1e-4


def gemma_layer(kind):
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
    return observe(gemma, layer.o_proj, lambda: layer(hidden, angles, masks[kind], {}))


def test_gemma_sliding_layer_with_image_spans(backend):
    seen = gemma_layer("sliding_attention")
    ranges = torch.stack([POSITIONS - WINDOW + 1, POSITIONS + 1], -1).int()
    for start, end in IMAGES:
        ranges[start:end, 1] = end
    ranges = ranges.expand(2, -1, -1)
    out = foveal.attention(
        seen.q, seen.k, seen.v, scale=seen.scale, key_ranges=ranges, backend=backend
    )
    assert_matches(out, seen.out)


def test_gemma_global_layer(backend):
    seen = gemma_layer("full_attention")
    assert seen.q.shape[-1] == 512
    out = foveal.attention(seen.q, seen.k, seen.v, scale=seen.scale, causal=True, backend=backend)
    assert_matches(out, seen.out)


@pytest.mark.parametrize("kind", ["compressed_sparse_attention", "heavily_compressed_attention"])
def test_deepseek_v4_layer(backend, kind):
    config = DeepseekV4Config(
        vocab_size=50,
        hidden_size=64,
        num_hidden_layers=1,
        layer_types=[kind],
        num_attention_heads=8,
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
    compressed = []
    layer.compressor.register_forward_hook(lambda *call: compressed.extend(call[2]))
    tokens = torch.randint(config.vocab_size, (2, TOKENS))
    seen = observe(deepseek, layer.o_a_proj, lambda: model(tokens, use_cache=False))

    # The indexer's choice of entries comes as a mask.
    chosen, order = compressed[1].sort(descending=True)
    listed = torch.where(chosen, order, -1)[..., : config.index_topk].int()
    assert 0 < (listed >= 0).sum() == chosen.sum()
    window, entries = seen.k[:, :TOKENS], seen.k[:, TOKENS:]
    cos, sin = model.rotary_emb(seen.q, POSITIONS.expand(2, -1), layer.rope_layer_type)
    out = foveal.attention(
        seen.q,
        window,
        window,
        causal=True,
        window=WINDOW,
        extra=(entries, entries, listed),
        sinks=layer.sinks,
        out_rotary=(cos[..., ::2], sin[..., ::2]),
        backend=backend,
    )
    assert_matches(out, seen.out)
