"""Registering the library breaks no node that ONNX Runtime can run."""

import numpy as np
import pytest
from onnx_support import OUTPUTS, assert_all_close, model_of, open_session, run_in_place, run_node
from support import int32, normal
from test_onnx_group_query import step

import foveal

pytest.importorskip("onnxruntime", "1.32", reason="needs ONNX Runtime's newer options")

OPERATOR = "GroupQueryAttention"


def resident(total, capacity, window):
    """The rows of a windowed cache that are in use, as the operator's schema defines them."""
    step = capacity - window + 1
    return total if total <= capacity else total - step * -((capacity - total) // step)


@pytest.mark.parametrize("seed", range(40))
def test_a_windowed_cache_is_served(seed):
    rng = np.random.default_rng(seed)
    window, s = int(rng.choice([1, 4, 7])), int(rng.choice([1, 1, 3, 20]))
    capacity = window + int(rng.choice([0, 1, 5]))
    counts = rng.integers(0, s + 1, 3) if seed % 2 else np.array([s])
    totals = np.maximum(counts + rng.integers(0, 25, len(counts)) * (seed % 5 > 0), 1)
    inputs, attributes = step(totals.tolist(), s, capacity)
    attributes |= {"sliding_window_cache": 1, "local_window_size": window, "do_rotary": 1}
    inputs |= {"cos_cache": np.cos(normal(50, 8)), "sin_cache": np.sin(normal(50, 8))}
    if seed % 2:
        inputs["query_seqlens"] = int32(counts)
    elif seed % 4:
        inputs["attention_bias"] = normal(1, 4, s, totals[0])

    def specified(out, keys, values):
        for i, total in enumerate(totals):
            rows = resident(total, capacity, window)
            yield from (out[i, : counts[i]], keys[i, :, :rows], values[i, :, :rows])

    expected = list(specified(*run_in_place(OPERATOR, inputs, False, **attributes)))
    with foveal.trace() as calls:
        assert_all_close(specified(*run_in_place(OPERATOR, inputs, **attributes)), expected)
        assert_all_close(
            specified(*run_node(OPERATOR, inputs, OUTPUTS[:3], **attributes)), expected
        )
    assert [bool(call.route) for call in calls] == [True, True]


def test_norms_come_before_the_rotation():
    """The runtime's CPU provider refuses them."""
    inputs, attributes = step([9], 4, 5)
    inputs |= {"cos_cache": np.cos(normal(9, 8)), "sin_cache": np.sin(normal(9, 8))}
    attributes |= {"do_rotary": 1, "qk_norm_epsilon": 0.5, "k_norm_epsilon": 2.0}
    weights = same_for("q_norm_weight k_norm_weight", 16)
    results = run_node(OPERATOR, inputs | weights, OUTPUTS[:3], **attributes)
    for name, weight, epsilon in zip(("query", "key"), weights.values(), (0.5, 2), strict=True):
        rows = inputs[name].reshape(-1, 16)
        rows = rows / np.sqrt(np.square(rows).mean(1, keepdims=True) + epsilon) * weight
        inputs[name] = rows.reshape(inputs[name].shape)
    assert_all_close(results, run_node(OPERATOR, inputs, OUTPUTS[:3], False, **attributes))


def quantized(bits):
    inputs, attributes = step([9], 1, 12)
    codes = (normal(2, 1, 2, 12, 2 * bits) * 40).astype(np.int8)
    codes = codes if bits == 8 else codes.view(np.uint8)
    scale = np.float32([0.02])
    inputs |= {"past_key": codes[0], "past_value": codes[1], "k_scale": scale, "v_scale": scale}
    kinds = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": bits}
    return OPERATOR, inputs, OUTPUTS[:3], attributes | kinds


def changed(change, outputs=OUTPUTS[:3], **options):
    inputs, attributes = step([9], 1, 12)
    return OPERATOR, inputs | change, outputs, attributes | options


def same_for(names, *shape):
    return {name: normal(*shape, seed=seed) for seed, name in enumerate(names.split())}


HANDED_OVER = {
    "int8": quantized(8),
    "int4": quantized(4),
    "past the total": changed({"total_sequence_length": int32([8])}),
    "no window": changed({}, local_window_size=0),
    "scores": changed({}, OUTPUTS, qk_output=1),
    "wide heads": (
        "MultiHeadAttention",
        same_for("query key value", 1, 3, 1040),
        OUTPUTS[:3],
        {"num_heads": 1},
    ),
    "wide heads in f16": (
        "MultiHeadAttention",
        {name: x.astype("f2") for name, x in same_for("query key value", 1, 3, 1040).items()},
        OUTPUTS[:3],
        {"num_heads": 1},
    ),
    "wide standard heads": ("Attention", same_for("Q K V", 1, 1, 3, 1040), OUTPUTS[:1], {}),
    "standard scores": (
        "Attention",
        same_for("Q K V", 2, 3, 32),
        ("output", "", "", "qk"),
        {"q_num_heads": 2, "kv_num_heads": 2},
    ),
    "scores with a bias": (
        "Attention",
        same_for("Q K V", 2, 1, 3, 32) | same_for("attn_mask", 3, 3),
        ("output", "", "", "qk"),
        {"qk_matmul_output_mode": 2},
    ),
}


@pytest.mark.parametrize("name", HANDED_OVER)
def test_what_foveal_refuses_goes_to_the_runtime(name):
    operator, inputs, outputs, attributes = HANDED_OVER[name]
    expected = run_node(operator, inputs, outputs, False, **attributes)
    with foveal.trace() as calls:
        results = run_node(operator, inputs, outputs, **attributes)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected]
    # The rows of a cache past its length are unspecified.
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result[:, :, :8], wanted[:, :, :8])
    assert [call.reason[:20] for call in calls] == ["Left to ONNX Runtime"]


def test_a_cache_that_is_handed_over_is_extended_in_place():
    _, inputs, _, attributes = quantized(8)
    results, expected = (run_in_place(OPERATOR, inputs, x, **attributes) for x in (True, False))
    assert_all_close(results, expected, atol=0)
    assert not np.array_equal(results[1], inputs["past_key"])


def test_a_microsoft_node_keeps_its_shape_inference():
    model = model_of("MultiHeadAttention", same_for("query key value", 2, 3, 32), num_heads=2)
    assert open_session(model).get_outputs()[0].shape == [2, 3, 32]
