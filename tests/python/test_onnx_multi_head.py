"""MultiHeadAttention, from Python and inside ONNX Runtime, against that runtime's CPU provider."""

import numpy as np
import pytest
from onnx_support import OUTPUTS, assert_all_close, run_in_place, run_node
from support import BF16, assert_close, int32, normal, plain_attention

from foveal.onnx import multi_head_attention

OPERATOR = "MultiHeadAttention"
B, S, HEADS, D = 2, 5, 3, 8


def plain_inputs(b=B, s=S, keys=S, heads=HEADS, d=D, dv=D, seed=0):
    return {
        "query": normal(b, s, heads * d, seed=seed + 1),
        "key": normal(b, keys, heads * d, seed=seed + 2),
        "value": normal(b, keys, heads * dv, seed=seed + 3),
    }


def past_of(tokens, b=B, heads=HEADS, d=D, dv=D):
    return {
        "past_key": normal(b, heads, tokens, d, seed=4),
        "past_value": normal(b, heads, tokens, dv, seed=5),
    }


def random_mask(rng, b, s, keys):
    """Each form, with key 0 kept: rows that are all padding have a test of their own."""
    lengths = rng.integers(1, keys + 1, b)
    scattered = rng.integers(0, 2, (b, s, keys)) | (np.arange(keys) == 0)
    forms = [
        lengths,
        np.concatenate([lengths, np.zeros(2 * b + 2)]),
        np.arange(keys) < lengths[:, None],
        scattered[:, 0],
        scattered,
    ]
    return int32(forms[rng.integers(len(forms))])


def random_node(seed):
    rng = np.random.default_rng(seed)
    b, heads, s = (int(rng.choice(sizes)) for sizes in ([1, 2, 3], [1, 2, 5], [1, 4, 37, 150]))
    d = int(rng.choice([3, 8, 32, 64]))
    cache = rng.choice(["none", "none", "none", "past", "past", "projected"])
    # ONNX Runtime takes values of another width only without a cache.
    dv = int(rng.choice([d, 16])) if cache == "none" else d
    attributes = {"num_heads": heads, "unidirectional": int(rng.random() < 0.4)}
    keys = s if attributes["unidirectional"] else int(rng.choice([s, 1, 9, 140]))
    inputs = plain_inputs(b, s, keys, heads, d, dv, seed)
    if cache == "projected":
        inputs["key"], inputs["value"] = past_of(keys, b, heads, d, dv).values()
    elif cache == "past":
        inputs |= past_of(int(rng.choice([0, 3, 130])), b, heads, d, dv)
        keys += inputs["past_key"].shape[2]
    if rng.random() < 0.6:
        inputs["bias"] = normal(heads * (2 * d + dv), seed=seed) / 2
    if rng.random() < 0.5:
        inputs["key_padding_mask"] = random_mask(rng, b, s, keys)
    if rng.random() < 0.4:
        inputs["attention_bias"] = normal(rng.choice([1, b]), rng.choice([1, heads]), s, keys)
    if rng.random() < 0.3:
        attributes["scale"] = float(rng.choice([0, 0.125, -0.0625]))
    if rng.random() < 0.2:
        attributes["mask_filter_value"] = float(rng.choice([-2, -1e30]))
    return inputs, attributes


@pytest.mark.parametrize("seed", range(120))
def test_random_nodes(seed):
    inputs, attributes = random_node(seed)
    has_present = "past_key" in inputs or seed % 3 == 0
    outputs = OUTPUTS[: 3 if has_present else 1]
    expected = run_node(OPERATOR, inputs, outputs, with_foveal=False, **attributes)
    assert_all_close(run_node(OPERATOR, inputs, outputs, **attributes), expected)
    assert_all_close([multi_head_attention(**inputs, **attributes)], expected[:1])
    if has_present:
        results = multi_head_attention(**inputs, **attributes, return_present=True)
        assert_all_close(results, expected)


@pytest.mark.parametrize("dtype", ["float16", BF16])
def test_narrow_dtypes(dtype):
    inputs = plain_inputs(d=64, dv=64) | {"bias": normal(HEADS * 192) / 2}
    narrow = {name: x.astype(dtype) for name, x in inputs.items()}
    wide = {name: x.astype(np.float32) for name, x in narrow.items()}
    out = multi_head_attention(**narrow, num_heads=HEADS)
    (expected,) = run_node(OPERATOR, wide, with_foveal=False, num_heads=HEADS)
    assert out.dtype == dtype
    assert_close(out, expected, out.dtype.name)


@pytest.mark.parametrize("mask", [int32([0, 2]), int32([[0] * 5, [0, 0, 1, 1, 1]])])
def test_a_row_of_padding_alone_has_an_ordinary_softmax(mask):
    inputs = plain_inputs() | {"key_padding_mask": mask}
    attributes = {"num_heads": HEADS, "unidirectional": 1}
    expected = run_node(OPERATOR, inputs, with_foveal=False, **attributes)
    # Beside -10000 an f32 score has steps of 0.001.
    assert_all_close([multi_head_attention(**inputs, **attributes)], expected, atol=3e-3)


@pytest.mark.parametrize(("s", "keys"), [(3, 5), (5, 3), (1, 4)])
def test_unidirectional_is_aligned_top_left(s, keys):
    inputs = plain_inputs(s=s, keys=keys)
    split = (x.reshape(B, -1, HEADS, D) for x in inputs.values())
    expected, _ = plain_attention(*split, visible=np.tri(s, keys))
    attributes = {"num_heads": HEADS, "unidirectional": 1}
    assert_all_close([multi_head_attention(**inputs, **attributes)], [expected.reshape(B, s, -1)])


@pytest.mark.parametrize(("s", "keys"), [(3, 5), (5, 3), (1, 7), (40, 150)])
@pytest.mark.parametrize("more", ["nothing", "past", "padding", "projected"])
def test_registering_keeps_onnx_runtimes_unidirectional(s, keys, more):
    inputs = (
        plain_inputs(s=s, keys=keys)
        | {
            "nothing": {},
            "past": past_of(2),
            "padding": {"key_padding_mask": int32([keys - 1, 2])},
            "projected": dict(zip(("key", "value"), past_of(keys).values(), strict=True)),
        }[more]
    )
    attributes = {"num_heads": HEADS, "unidirectional": 1}
    for outputs in OUTPUTS[:3], OUTPUTS:
        expected = run_node(OPERATOR, inputs, outputs, with_foveal=False, **attributes)
        assert_all_close(run_node(OPERATOR, inputs, outputs, **attributes), expected)


@pytest.mark.parametrize("parts", [("query", "key", "value"), ("key", "value")])
def test_packed_inputs(parts):
    inputs = plain_inputs() | {"bias": normal(3 * HEADS * D)}
    expected = run_node(OPERATOR, inputs, with_foveal=False, num_heads=HEADS)
    packed = np.stack([inputs.pop(name).reshape(B, S, HEADS, D) for name in parts], axis=3)
    inputs[parts[0]] = packed
    assert_all_close([multi_head_attention(**inputs, num_heads=HEADS)], expected)
    assert_all_close(run_node(OPERATOR, inputs, num_heads=HEADS), expected)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_scores(unidirectional):
    inputs = plain_inputs() | past_of(2) | {"bias": normal(3 * HEADS * D)}
    inputs |= {"key_padding_mask": int32([7, 2]), "attention_bias": normal(1, HEADS, S, 7)}
    attributes = {"num_heads": HEADS, "unidirectional": unidirectional}
    expected = run_node(OPERATOR, inputs, OUTPUTS, False, **attributes)
    assert_all_close(run_node(OPERATOR, inputs, OUTPUTS, **attributes), expected)
    results = multi_head_attention(**inputs, **attributes, return_qk=True)
    assert_all_close(results, expected[::3])


def test_steps_over_a_past_with_wider_values_match_the_whole_prompt():
    inputs = plain_inputs(dv=20)
    options = {"bias": normal(HEADS * (2 * D + 20)), "num_heads": HEADS, "unidirectional": True}
    (expected,) = run_node(
        OPERATOR,
        inputs | {"bias": options["bias"]},
        with_foveal=False,
        num_heads=HEADS,
        unidirectional=1,
    )
    keys = values = None
    for tokens in slice(0, 2), slice(2, 3), slice(3, 5):
        new = (x[:, tokens] for x in inputs.values())
        out, keys, values = multi_head_attention(
            *new, **options, past_key=keys, past_value=values, return_present=True
        )
        assert_all_close([out], [expected[:, tokens]])


def test_a_buffer_is_extended_in_place():
    inputs = plain_inputs(s=2, keys=2) | {"bias": normal(3 * HEADS * D)}
    attributes = {"num_heads": HEADS, "unidirectional": 1}
    buffers = past_of(9)
    used = {name: x[:, :, :4].copy() for name, x in buffers.items()}
    out, *presents = run_node(OPERATOR, inputs | used, OUTPUTS[:3], False, **attributes)
    expected = [
        out,
        *(
            np.concatenate([new, old[:, :, 6:]], 2)
            for new, old in zip(presents, buffers.values(), strict=True)
        ),
    ]
    shared = inputs | buffers | {"past_sequence_length": int32([4])}
    assert_all_close(run_in_place(OPERATOR, shared, **attributes), expected)
    assert_all_close(run_node(OPERATOR, shared, OUTPUTS[:3], **attributes), expected)
    out = multi_head_attention(**inputs, **buffers, **attributes, past_sequence_length=4)
    assert_all_close([out, *buffers.values()], expected)


def test_beams():
    inputs = plain_inputs(b=4, s=1, keys=1) | past_of(9, b=4)
    inputs["past_sequence_length"] = int32([6])
    inputs["cache_indirection"] = int32(np.random.default_rng(0).integers(0, 2, (2, 2, 9)))
    attributes = {"num_heads": HEADS, "unidirectional": 1}
    expected = run_in_place(OPERATOR, inputs, with_foveal=False, **attributes)
    assert_all_close(run_in_place(OPERATOR, inputs, **attributes), expected)


def test_cross_attention_ignores_the_beams():
    inputs = {
        "query": normal(2, 1, HEADS * D),
        "key": normal(2, HEADS, 5, D, seed=1),
        "value": normal(2, HEADS, 5, D, seed=2),
    }
    expected = run_node(OPERATOR, inputs, with_foveal=False, num_heads=HEADS)
    inputs |= {"past_sequence_length": int32([3]), "cache_indirection": int32(np.ones((1, 2, 9)))}
    assert_all_close(run_node(OPERATOR, inputs, num_heads=HEADS), expected)


@pytest.mark.parametrize(("b", "s", "keys"), [(0, 2, 2), (2, 0, 2), (2, 2, 0)])
def test_empty(b, s, keys):
    inputs = plain_inputs(b, s, keys) | {"key_padding_mask": int32(np.ones((b, keys)))}
    out, *presents = multi_head_attention(**inputs, num_heads=HEADS, return_present=True)
    np.testing.assert_array_equal(out, np.zeros((b, s, HEADS * D), np.float32), strict=True)
    assert [present.shape for present in presents] == [(b, HEADS, keys, D)] * 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_heads": 0}, ValueError, "num_heads is 0"),
        ({"num_heads": 5}, ValueError, "query has hidden size 24, expected a multiple of num_h"),
        ({"query": normal(B, S, HEADS, D)}, ValueError, r"query has shape \[2, 5, 3, 8\]"),
        ({"key": None}, ValueError, "query has shape .* no key is given"),
        ({"value": normal(B, 4, 24)}, ValueError, "value has shape"),
        ({"key": normal(B, S, 24, dtype="float16")}, TypeError, "key has dtype f16"),
        ({"bias": normal(24)}, ValueError, r"bias has shape \[24\], expected .* \[72\]"),
        ({"attention_bias": normal(2, 2, 5, 14)}, ValueError, "attention_bias has shape"),
        ({"key_padding_mask": int32([1] * 4)}, ValueError, r"key_padding_mask has shape \[4\]"),
        ({"key_padding_mask": np.ones(2, np.float32)}, TypeError, "key_padding_mask .* int32"),
        ({"past_value": None}, ValueError, "only one of past_key and past_value"),
        ({"past_sequence_length": 5}, ValueError, "past_sequence_length is 5, expected 0 to 4"),
        ({"cache_indirection": int32(np.full((1, 2, 9), 2))}, ValueError, "names beam 2"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"route": "cpu.none"}, ValueError, "route is 'cpu.none'"),
    ],
)
def test_bad_input_leaves_the_cache_alone(change, error, message):
    buffers = past_of(9)
    arguments = plain_inputs() | buffers | {"num_heads": HEADS, "past_sequence_length": 1}
    with pytest.raises(error, match=message):
        multi_head_attention(**arguments | change)
    assert_all_close(buffers.values(), past_of(9).values(), atol=0)
