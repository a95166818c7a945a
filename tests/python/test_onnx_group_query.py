"""GroupQueryAttention inside ONNX Runtime, against that runtime's CPU provider."""

import numpy as np
import pytest
from onnx_support import OUTPUTS, assert_all_close, run_in_place, run_node
from support import int32, normal

import foveal

OPERATOR = "GroupQueryAttention"


def step(totals, s, capacity, heads=4, kv_heads=2, d=16):
    """A step of `s` tokens after which the sequences have `totals`."""
    b = len(totals)
    inputs = {
        "query": normal(b, s, heads * d, seed=1),
        "key": normal(b, s, kv_heads * d, seed=2),
        "value": normal(b, s, kv_heads * d, seed=3),
        "seqlens_k": int32(totals) - 1,
        "total_sequence_length": int32([max(*totals, s)]),
    }
    if capacity is not None:
        inputs["past_key"] = normal(b, kv_heads, capacity, d, seed=4)
        inputs["past_value"] = normal(b, kv_heads, capacity, d, seed=5)
    return inputs, {"num_heads": heads, "kv_num_heads": kv_heads}


def random_node(seed):
    rng = np.random.default_rng(seed)
    totals, s, past = [
        ([40, 23, 1], 40, 0),  # A first prompt, padded on the right.
        ([150], 150, 0),
        ([140, 7], 1, 139),
        ([45], 6, 39),
    ][seed % 4]
    in_place = rng.random() < 0.5
    heads, d = int(rng.choice([2, 6])), int(rng.choice([32, 64]))
    inputs, attributes = step(totals, s, 160 if in_place else past or None, heads, 2, d)
    b, total = len(totals), max(totals)
    if rng.random() < 0.3:
        inputs["query"] = np.concatenate([inputs.pop(n) for n in ("query", "key", "value")], 2)
    if rng.random() < 0.6:
        angles = normal(200, rng.choice([d // 2, 8]))
        inputs |= {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
        attributes |= {"do_rotary": 1, "rotary_interleaved": int(rng.integers(2))}
        if rng.random() < 0.5:
            inputs["position_ids"] = rng.integers(0, 50, (b, s))
    if rng.random() < 0.3:
        inputs["attention_bias"] = normal(rng.choice([1, b]), rng.choice([1, heads]), s, total)
    if rng.random() < 0.3:
        inputs["head_sink"] = normal(heads)
    for name, value in ("scale", 0.1), ("softcap", 1.5), ("smooth_softmax", 1):
        if rng.random() < 0.3:
            attributes[name] = value
    if rng.random() < 0.5:
        attributes |= [{"local_window_size": 1}, {"local_window_size": 20}, {"causal": 0}][seed % 3]
    return inputs, attributes, in_place


def specified(results, inputs):
    """Each sequence's rows without the padding, whose values the operator leaves open."""
    out, keys, values, *scores = results
    totals = inputs["seqlens_k"] + 1
    for i, tokens in enumerate(inputs.get("query_seqlens", totals)):
        yield from (out[i, :tokens], keys[i, :, : totals[i]], values[i, :, : totals[i]])
        yield from (x[i, :, :tokens] for x in scores)


def assert_matches(run, inputs, atol=2e-5, **options):
    results, expected = (run(OPERATOR, inputs, with_foveal=x, **options) for x in (True, False))
    assert [x.shape for x in results] == [x.shape for x in expected]
    assert all(np.isfinite(x).all() for x in results)
    assert_all_close(specified(results, inputs), specified(expected, inputs), atol)


@pytest.mark.parametrize("seed", range(100))
def test_random_nodes(seed):
    inputs, attributes, in_place = random_node(seed)
    if in_place:
        assert_matches(run_in_place, inputs, **attributes)
    assert_matches(run_node, inputs, outputs=OUTPUTS[:3], **attributes)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 1.0, "smooth_softmax": 1}, {"local_window_size": 3}]
)
def test_scores(stage, options):
    inputs, attributes = step([9], 4, 5)
    inputs["attention_bias"] = normal(1, 1, 4, 9)
    options = attributes | options | {"qk_output": stage}
    expected = run_node(OPERATOR, inputs, OUTPUTS, False, **options)
    # Foveal computes scores where the runtime does not, as for several chunks with a past.
    twice = {n: x if n.startswith("total") else np.concatenate([x, x]) for n, x in inputs.items()}
    with foveal.trace() as calls:
        assert_all_close([x[1:] for x in run_node(OPERATOR, twice, OUTPUTS, **options)], expected)
    assert [bool(call.route) for call in calls] == [True]


def test_any_negative_window_is_none():
    inputs, attributes = step([9], 4, 5)
    assert_matches(run_node, inputs, outputs=OUTPUTS[:3], local_window_size=-2, **attributes)


def test_float16():
    inputs, attributes = step([30, 8], 1, 32)
    inputs = {name: x.astype("float16") if x.ndim > 1 else x for name, x in inputs.items()}
    assert_matches(run_in_place, inputs, atol=2e-3, **attributes)


def test_padded_chunks():
    pytest.importorskip("onnxruntime", "1.32", reason="needs ONNX Runtime's query_seqlens")
    inputs, attributes = step([12, 3, 7], 4, 16)
    angles = normal(16, 8)
    inputs |= {
        "query_seqlens": int32([4, 2, 0]),
        "cos_cache": np.cos(angles),
        "sin_cache": np.sin(angles),
    }
    assert_matches(run_in_place, inputs, do_rotary=1, **attributes)


@pytest.mark.parametrize("width", [1, 3])
def test_positions_have_a_column_for_each_query(width):
    inputs, attributes = step([4, 6], 2, 8)
    inputs |= {"cos_cache": normal(8, 8), "sin_cache": normal(8, 8)}
    inputs["position_ids"] = np.ones((2, width), np.int64)
    with pytest.raises(Exception, match=f"position_ids has {2 * width} entries"):
        run_node(OPERATOR, inputs, OUTPUTS[:3], do_rotary=1, **attributes)


def test_a_layer_that_reads_another_ones_cache():
    inputs, attributes = step([9], 3, 9)
    inputs["key"] = inputs["value"] = normal(1, 0, 32)
    assert_matches(run_node, inputs, outputs=OUTPUTS[:3], **attributes)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"q_norm_weight": normal(16)}, {}, "only one of q_norm_weight and k_norm_weight"),
        ({}, {"sliding_window_cache": 1}, "local_window_size is -1, expected 1 to past_key's 5"),
        ({"seqlens_k": int32([9])}, {}, r"INVALID_ARGUMENT .* seqlens_k\[0\] is 9, expected 0 to"),
        ({"seqlens_k": int32([-1])}, {}, r"seqlens_k\[0\] is -1"),
        ({"seqlens_k": int32([19]), "total_sequence_length": int32([20])}, {}, "needs 16 past"),
        ({"query_seqlens": int32([5])}, {}, r"query_seqlens\[0\] is 5"),
        ({}, {"do_rotary": 1}, "expected cos_cache and sin_cache"),
        ({"cos_cache": normal(8, 8), "sin_cache": normal(8, 8)}, {"do_rotary": 1}, "position 8"),
        ({}, {"kv_num_heads": 3}, "multiple of kv_num_heads = 3"),
    ],
)
def test_refusals_name_the_cause(change, options, message):
    inputs, attributes = step([9], 4, 5)
    with pytest.raises(Exception, match=message):
        run_node(OPERATOR, inputs | change, OUTPUTS[:3], **attributes | options)
