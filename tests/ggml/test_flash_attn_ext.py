"""The back end's one operation against float64, and that definition against ggml's own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ggml_graph import stored
from support import assert_close, normal, operands, plain_attention

SCALE = 0.2
TYPES = ["f32", "f16", "bf16", "q8_0", "q4_0"]


def additive(visible):
    return np.where(visible, 0, -np.inf)


def causal(sq, sk, used=None):
    """The keys past `used` are the padding that llama.cpp adds."""
    positions = np.arange(sq)[:, None] + (used or sk) - sq
    return additive(np.arange(sk) <= positions)[None, None]


def distances(sq, sk, used):
    """llama.cpp's mask under ALiBi."""
    return causal(sq, sk, used) - abs(np.arange(sk) - np.arange(used - sq, used)[:, None])


def slopes(heads, max_bias):
    whole = 2 ** int(np.log2(heads))
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    return 2.0 ** (-max_bias * steps / whole)


def check(ggml, q, k, v, types=("f16", "f16"), mask=None, sinks=None, threads=2, **numbers):
    k_data, k = stored(k, types[0])
    v_data, v = (v, k[..., :v]) if isinstance(v, int) else stored(v, types[1])

    def adjust(scores):
        if softcap := numbers.get("softcap"):
            scores = softcap * np.tanh(scores / softcap)
        if mask is None:
            return scores
        b, h = scores.shape[:2]
        bias = np.tile(mask.astype(np.float16), (b // len(mask), h // mask.shape[1], 1, 1))
        return scores + slopes(h, numbers.get("max_bias", 0))[:, None, None] * bias

    with np.errstate(all="ignore"):
        expected = np.nan_to_num(plain_attention(q, k, v, True, adjust, SCALE, sinks)[0])
    call = q, k_data, v_data, types, mask, sinks
    ours, name = ggml.attend(*call, threads=threads, scale=SCALE, **numbers)
    assert name == "Foveal"
    assert_close(ours, expected)
    if q.size < 1 << 16:
        # ggml rounds the queries to the keys' type, and may sum the values in f16.
        theirs, _ = ggml.attend(*call, alone=True, scale=SCALE, **numbers)
        assert np.linalg.norm(theirs - expected) <= 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize(
    "types", [*((name, name) for name in TYPES), ("q8_0", "q4_0"), ("f16", "bf16"), ("q8_0", "f16")]
)
def test_caches(ggml, types, queries):
    q, k, v = operands(b=1, sq=queries, sk=256, h=6, hkv=2, d=64)
    check(ggml, q, k, v, types, causal(queries, 256, used=200))


def masks():
    sq, sk = 9, 300
    rows, keys = np.arange(sq)[:, None], np.arange(sk)
    one_row_empty = causal(sq, sk)
    one_row_empty[..., 4, :] = -np.inf
    return {
        "none": None,
        "window": additive(abs(keys - 200 - rows) < 40)[None, None],
        "a length for each sequence": np.concatenate([causal(sq, sk, n) for n in (9, 300, 70, 33)]),
        "two sequences in turns": np.concatenate([causal(sq, sk, 50), causal(sq, sk, 260)]),
        "interleaved sequences in one cache": additive(keys % 3 == rows % 3)[None, None],
        "one hole": additive(keys != 150 + rows)[None, None],
        "a range for each head": np.concatenate([causal(sq, sk, n) for n in (20, 280)], 1),
        "the same range for each head": np.concatenate([causal(sq, sk, 99)] * 6, 1),
        "numbers": normal(4, 3, sq, sk) + causal(sq, sk, 290),
        "an empty row": one_row_empty,
        "nothing": np.full((1, 1, sq, sk), -np.inf),
    }


@pytest.mark.parametrize("name", masks())
def test_masks(ggml, name):
    check(ggml, *operands(b=4, sq=9, sk=300, h=6, hkv=2, d=32), mask=masks()[name])


@pytest.mark.parametrize("heads", [4, 6])
@pytest.mark.parametrize("mask_heads", [1, 2])
def test_alibi(ggml, heads, mask_heads):
    mask = np.concatenate([distances(5, 200, 155) * (1 + head) for head in range(mask_heads)], 1)
    check(ggml, *operands(sq=5, sk=200, h=heads, hkv=2, d=32), mask=mask, max_bias=8.0)


@pytest.mark.parametrize("name", ["none", "window", "numbers", "nothing"])
def test_sinks_and_softcap(ggml, name):
    q, k, v = operands(b=4, sq=9, sk=300, h=6, hkv=2, d=32)
    check(ggml, q, k, v, mask=masks()[name], sinks=3 * normal(6), softcap=1.5)


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_mla_reads_the_values_from_the_keys(ggml, kind):
    q, k, _ = operands(b=1, sq=3, sk=256, h=16, hkv=1, d=576)
    check(ggml, q / 4, k, 512, (kind, kind), causal(3, 256, 140))


def test_a_bias_that_is_widened_in_bands(ggml):
    q, k, v = operands(b=1, sq=140, sk=1024, h=64, hkv=8, d=8)
    check(ggml, q, k, v, mask=distances(140, 1024, 1024), max_bias=8.0, threads=3)


def one_cache():
    """llama-server's masks where its slots share a cache, and the options beside ranges."""
    rows, keys = np.arange(48)[:, None], np.arange(1024)
    slots = (keys % 12 == rows % 12) & (keys < 900 + rows) & (rows != 5)
    prompt = (keys >= 950) & (keys <= 950 + rows)
    return {
        "a prompt": (causal(48, 1024), {""}),
        "a prompt in two runs": (additive(prompt | (keys < 300)), {"bias"}),
        "slots that have taken turns": (additive(slots), {"indices"}),
        "one of those slots": (additive(slots[:1]), {"indices"}),
        "a run for each slot": (additive(keys // 200 == rows[:5]), {"indices"}),
        "slots with distances": (additive(slots) - keys / 300, {"bias indices"}),
        "slots around a prompt": (
            additive(np.where(rows // 16 == 1, prompt, slots)),
            {"indices", ""},
        ),
    }


@pytest.mark.parametrize("name", one_cache())
@pytest.mark.parametrize("types", [("f16", "f16"), ("q8_0", "q4_0")])
def test_slots_in_one_cache(ggml, name, types):
    """The second sequence has the mask of the first, upside down."""
    mask = one_cache()[name][0].reshape(1, 1, -1, 1024)
    q, k, v = operands(b=2, sq=mask.shape[2], sk=1024, h=4, hkv=2, d=32)
    mask = np.concatenate([mask, mask[:, :, ::-1]])
    max_bias = 8.0 if "distances" in name else 0.0
    check(ggml, q, k, v, types, mask, normal(4), threads=3, softcap=5.0, max_bias=max_bias)


def test_only_scattered_keys_are_listed(ggml, tmp_path):
    """A process prints its trace as it ends. The count of key heads tells the masks apart."""
    masks, expected = zip(*one_cache().values(), strict=True)
    np.savez(tmp_path / "masks.npz", *masks)
    program = f"""
import numpy as np
from ggml_graph import Ggml
ggml = Ggml({str(ggml.lib._name)!r})
for heads, mask in enumerate(np.load({str(tmp_path / "masks.npz")!r}).values(), 1):
    mask = mask.reshape(1, 1, -1, 1024)
    q, k = (np.ones((1, n, heads, 8), np.float32) for n in mask.shape[2:])
    ggml.attend(q, k, k, ("f32", "f32"), mask)
"""
    trace = subprocess.check_output(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parent,
        env=os.environ | {"FOVEAL_TRACE": "1"},
        stderr=subprocess.STDOUT,
        text=True,
    )
    for heads, options in enumerate(expected, 1):
        lines = re.findall(rf" {heads} +8 +f32 .*", trace)
        assert {" ".join(sorted(re.findall("bias|indices", line))) for line in lines} == options


@pytest.mark.parametrize("shown", [np.arange(256) % 5 > 0, np.arange(256) % 5 == 1])
def test_hidden_cells_of_the_cache_may_hold_anything(ggml, shown):
    q, k, v = operands(b=1, sq=4, sk=256, d=32)
    mask = causal(4, 256, 200) + additive(shown)
    clean, _ = ggml.attend(q, k, v, ("f32", "f32"), mask, scale=SCALE)
    for cache in k, v:
        cache[:, ::5] = cache[:, 200:] = np.nan
    assert_close(ggml.attend(q, k, v, ("f32", "f32"), mask, scale=SCALE)[0], clean)


@pytest.mark.parametrize(("kind", "d"), [("q5_0", 64), ("f16", 1056)])
def test_what_foveal_does_not_serve_stays_with_ggml(ggml, kind, d):
    q, k, v = operands(d=d)
    call = q, stored(k, kind)[0], stored(v, kind)[0], (kind, kind)
    result, name = ggml.attend(*call, scale=SCALE)
    assert name == "CPU"
    assert np.array_equal(result, ggml.attend(*call, alone=True, scale=SCALE)[0])
