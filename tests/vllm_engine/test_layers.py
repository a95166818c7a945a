"""The back end's classes on vLLM's metadata, against float64, for what no small model has."""

import logging
import pickle
import subprocess
import sys
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import vllm
from support import assert_close, normal, plain_attention
from vllm.config import AttentionConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention.cross_attention import create_cross_attention_backend
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import foveal.vllm
from foveal.vllm.attention import FovealBackend
from foveal.vllm.mla import FovealMLABackend

HEADS, KV_HEADS, D, PAGE, SCALE = 4, 2, 32, 8, 0.2
#: A decoding step, a draft to verify, a later chunk, a prompt, and a graph's padding.
QUERIES, KEYS = [1, 4, 9, 21, 0], [30, 17, 40, 21, 0]
STARTS = [0, *accumulate(QUERIES)]
PADDED = STARTS[-1] + 3
CONFIG = SimpleNamespace(model_config=SimpleNamespace(rswa_window=None))


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def tensor(*shape, seed):
    return torch.from_numpy(normal(*shape, seed=seed))


class Layer:
    """One layer, with a cache of scattered pages whose free slots hold NaN."""

    kv_sharing_target_layer_name = None
    mm_prefix_clamp_sliding_window = False

    def __init__(self, backend=FovealBackend, *, heads_first=False, dv=D, fp8=None, **options):
        self.backend, self.dv = backend, dv
        cache_dtype = "auto" if fp8 is None else "fp8"
        self._k_scale, self._v_scale = (None, None) if fp8 is None else (fp8, 2 * fp8)
        self.impl = backend.get_impl_cls()(
            HEADS, D, SCALE, KV_HEADS, kv_cache_dtype=cache_dtype, **options
        )
        pages = torch.randperm(5 * len(KEYS), generator=torch.Generator().manual_seed(0))
        self.table = pages.int().view(len(KEYS), 5)
        cache = torch.full((len(pages), PAGE, KV_HEADS, D + dv), torch.nan).transpose(1, 2)
        cache = cache.contiguous() if heads_first else cache
        self.cache = cache if fp8 is None else cache.to(torch.float8_e4m3fn).view(torch.uint8)
        self.q = tensor(PADDED, HEADS, D, seed=1)
        self.k = [tensor(n, KV_HEADS, D, seed=2) for n in KEYS]
        self.v = [tensor(n, KV_HEADS, dv, seed=3) for n in KEYS]

    def slots(self):
        places = [torch.arange(n) for n in KEYS]
        return torch.cat([self.table[b, j // PAGE] * PAGE + j % PAGE for b, j in enumerate(places)])

    def fill_cache(self):
        """With a padding token that has the slot -1, and one that has none."""
        k, v = (torch.cat([*x, x[0][:2]]) for x in (self.k, self.v))
        slots = torch.cat([self.slots(), torch.tensor([-1])])
        self.impl.do_kv_cache_update(self, k, v, self.cache, slots)
        return self

    def batch(self, **fields):
        common = {
            "query_start_loc": int32(STARTS),
            "query_start_loc_cpu": int32(STARTS),
            "seq_lens": int32(KEYS),
            "seq_lens_cpu_upper_bound": int32(KEYS),
            "num_reqs": len(KEYS),
            "num_actual_tokens": PADDED,
            "max_query_len": max(QUERIES),
            "max_seq_len": max(KEYS),
            "block_table_tensor": self.table,
            "slot_mapping": torch.full((PADDED,), -1),
        }
        builder = self.backend.get_builder_cls()(
            SimpleNamespace(block_size=PAGE), [], CONFIG, "cpu"
        )
        return builder.build(0, CommonAttentionMetadata(**common | fields))

    def forward(self, batch, k=None, v=None):
        out = torch.full((PADDED, HEADS, self.dv), torch.nan)
        self.impl.forward(self, self.q, k, v, self.cache, batch, out)
        return out

    def check(self, out, sees, adjust=lambda scores, distance: scores, sinks=None):
        """`sees(b, p, j)` says whether the query at position p of sequence b sees key j."""
        for b, start in enumerate(STARTS[:-2]):
            rows = slice(start, STARTS[b + 1])
            j = np.arange(len(self.k[b]))
            p = np.arange(len(j) - QUERIES[b], len(j))[:, None]
            operands = self.q[None, rows], self.k[b][None], self.v[b][None]
            expected, _ = plain_attention(
                *operands, sees(b, p, j), lambda s, d=p - j: adjust(s, d), SCALE, sinks
            )
            assert_close(out[None, rows], expected)
        assert not out[STARTS[-1] :].any()


def causal(b, p, j):
    return j <= p


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("dv", [D, 48])
def test_a_mixed_batch_in_either_layout(heads_first, dv):
    layer = Layer(heads_first=heads_first, dv=dv).fill_cache()
    layer.check(layer.forward(layer.batch()), causal)
    assert layer.cache.isfinite().sum() == sum(KEYS) * KV_HEADS * (D + dv)


def test_window_softcap_alibi_and_sinks():
    slopes, sinks = [0.5, 0.25, 0.1, 0.0], torch.nn.Parameter(tensor(HEADS, seed=4), False)
    layer = Layer(sliding_window=6, logits_soft_cap=2.0, alibi_slopes=slopes, sinks=sinks)
    layer.check(
        layer.fill_cache().forward(layer.batch()),
        lambda b, p, j: (j <= p) & (p - j < 6),
        lambda s, distance: 2 * np.tanh(s / 2) - np.array(slopes)[:, None, None] * distance,
        sinks.numpy(),
    )


@pytest.mark.parametrize("scale", [torch.tensor(1.0), torch.tensor([0.02, 0.004])])
def test_fp8_with_the_layers_scales(scale):
    """The smallest of the scales saturates, as in vLLM's own back ends."""
    layer = Layer(fp8=scale).fill_cache()
    for values, factor in (layer.k, scale.view(-1, 1)), (layer.v, 2 * scale.view(-1, 1)):
        codes = [(x / factor).clamp(-448, 448).to(torch.float8_e4m3fn) for x in values]
        values[:] = [x.float() * factor for x in codes]
    layer.check(layer.forward(layer.batch()), causal)


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("flags", [False, [True, False, True, False, True]])
def test_sequences_that_are_not_causal(window, flags):
    layer = Layer(sliding_window=window).fill_cache()
    out = layer.forward(layer.batch(causal=flags and torch.tensor(flags)))
    layer.check(
        out, lambda b, p, j: (abs(p - j) < (window or 99)) & ((j <= p) | (not (flags and flags[b])))
    )


@pytest.mark.parametrize(("window", "clamps"), [(None, False), (4, False), (4, True)])
def test_an_image_sees_itself_whole(window, clamps):
    spans = {0: [(2, 9)], 2: [(25, 34), (37, 50)], 3: [(0, 7), (10, 18)]}

    def sees(b, p, j):
        near = p - j < (window or 99)
        images = sum((a <= p) & (p <= z) & (a <= j) & (j <= z) for a, z in spans.get(b, []))
        return (j <= p) & near | (images > 0) & (near | (not clamps))

    layer = Layer(sliding_window=window).fill_cache()
    layer.mm_prefix_clamp_sliding_window = clamps
    layer.check(layer.forward(layer.batch(mm_req_doc_ranges=spans)), sees)


def test_a_second_run_reads_the_arrays_anew():
    """As the replay of a graph does."""
    layer, flags = Layer().fill_cache(), torch.zeros(len(KEYS), dtype=torch.bool)
    batch = layer.batch(causal=flags, seq_lens=int32([1] * len(KEYS)), max_query_len=1)
    layer.forward(batch)
    flags.fill_(True)
    batch.seq_lens.copy_(int32(KEYS))
    layer.check(layer.forward(batch), causal)


@pytest.mark.parametrize("window", [None, 5])
def test_an_encoder(window):
    layer = Layer(attn_type=AttentionType.ENCODER_ONLY, sliding_window=window)
    k, v = tensor(PADDED, KV_HEADS, D, seed=2), tensor(PADDED, KV_HEADS, D, seed=3)
    layer.k, layer.v = k[: STARTS[-1]].split(QUERIES), v[: STARTS[-1]].split(QUERIES)
    out = layer.forward(layer.batch(causal=False), k, v)
    layer.check(out, lambda b, p, j: abs(p - j) < (window or 99))


def test_cross_attention_stores_the_encoders_keys_once():
    layer = Layer(
        create_cross_attention_backend(FovealBackend), attn_type=AttentionType.ENCODER_DECODER
    )
    encoder = {"encoder_seq_lens": int32(KEYS), "encoder_seq_lens_cpu": np.array(KEYS)}
    first = layer.batch(seq_lens_cpu_upper_bound=int32(QUERIES), **encoder)
    layer.check(layer.forward(first, torch.cat(layer.k), torch.cat(layer.v)), lambda *_: True)
    later = layer.batch(seq_lens_cpu_upper_bound=int32(QUERIES) + 1, **encoder)
    layer.check(layer.forward(later), lambda *_: True)


def test_batch_invariance(monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True, raising=False)
    layer = Layer().fill_cache()
    together = layer.forward(layer.batch())[STARTS[3] - 1]
    layer.q[0] = layer.q[STARTS[3] - 1]
    alone = layer.batch(
        query_start_loc=int32([0, 1]),
        seq_lens=int32(KEYS[2:3]),
        block_table_tensor=layer.table[2:3],
        max_query_len=1,
    )
    assert torch.equal(layer.forward(alone)[0], together)


def test_refusals():
    with pytest.raises(NotImplementedError, match="--kv-cache-dtype is fp8_e5m2"):
        FovealBackend.get_impl_cls()(HEADS, D, SCALE, kv_cache_dtype="fp8_e5m2")
    with pytest.raises(NotImplementedError, match="layers with chunk_lookback"):
        Layer(chunk_lookback=2)


@pytest.mark.parametrize("use_mla", [False, True])
def test_what_vllm_asks_on_a_gpu(use_mla):
    def objections(backend):
        flags = {"use_mla": use_mla, "has_sink": not use_mla, "use_mm_prefix": not use_mla}
        flags |= {"use_sparse": False, "use_per_head_quant_scales": True, "use_non_causal": True}
        flags |= {"has_sliding_window": True, "use_batch_invariant": True}
        return backend.validate_configuration(
            576, torch.bfloat16, "fp8", 16, device_capability=None, attn_type="decoder", **flags
        )

    wrong, right = (FovealBackend, FovealMLABackend)[:: 1 if use_mla else -1]
    assert objections(right) == []
    assert f"this model's back end is {right.get_name()}" in objections(wrong)


@pytest.mark.parametrize("chosen", [None, "CPU_ATTN", "FOVEAL"])
def test_the_cpu_platform_keeps_its_back_end_unless_foveal_is_chosen(chosen):
    foveal.vllm.register()
    with set_current_vllm_config(VllmConfig(attention_config=AttentionConfig(backend=chosen))):
        assert AttentionBackendEnum.CPU_ATTN.get_class().get_name() == (chosen or "CPU_ATTN")


@pytest.mark.parametrize(("chosen", "for_windows"), [(None, "FOVEAL"), ("FOVEAL", "CPU_ATTN")])
def test_the_cpu_platform_does_not_ignore_a_choice_for_one_kind(chosen, for_windows):
    foveal.vllm.register()
    choices = AttentionConfig(backend=chosen, backend_per_kind={"sliding_window": for_windows})
    with (
        set_current_vllm_config(VllmConfig(attention_config=choices)),
        pytest.raises(ValueError, match="backend_per_kind gives Foveal only some"),
    ):
        AttentionBackendEnum.CPU_ATTN.get_class()


def test_a_spawned_worker_can_unpickle_the_choice():
    foveal.vllm.register()
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).name)"
    choice = pickle.dumps(AttentionBackendEnum.FOVEAL)
    output = subprocess.check_output([sys.executable, "-c", program], input=choice)
    assert output.split()[-1] == b"FOVEAL"


def test_another_version_is_refused_by_name(monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", "0.330.1")
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    foveal.vllm.register()
    assert "FOVEAL is left out: this is vLLM 0.330.1, expected 0.33" in caplog.text
