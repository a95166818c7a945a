"""The `Attention` nodes that ONNX Runtime has no kernel for, and runs as their function."""

import numpy as np
import pytest
from onnx_support import OUTPUTS, assert_all_close, model_of, open_session
from support import normal

import foveal

pytest.importorskip("onnxruntime", "1.32", reason="needs opset 25")


def operands(dtype, b=2, kv_batch=2, d=8, past=0):
    shapes = {"Q": (b, 4, 3, d), "K": (kv_batch, 2, 5, d), "V": (kv_batch, 2, 5, 6)}
    if past:
        shapes |= {"past_key": (b, 2, past, d), "past_value": (b, 2, past, 6)}
    return {x: normal(*shapes[x], seed=seed).astype(dtype) for seed, x in enumerate(shapes)}


def assert_as_without_foveal(opset, inputs, is_fused, outputs=OUTPUTS[:1], **attributes):
    model = model_of("Attention", inputs, outputs, **attributes)
    model.opset_import[0].version = opset
    for given in model.graph.input:  # The runtime would refuse odd sizes that it sees at once.
        for axis in given.type.tensor_type.shape.dim:
            axis.Clear()
    expected = open_session(model, with_foveal=False).run(None, inputs)
    with foveal.trace() as calls:
        results = open_session(model).run(None, inputs)
    assert [x.dtype for x in results] == [x.dtype for x in expected]
    assert_all_close(results, expected, 5e-3 if results[0].dtype == "f2" else 2e-5)
    assert [bool(call.route) for call in calls] == [is_fused]


@pytest.mark.parametrize("opset", [23, 25])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("mask", ["?", "f2", "f4", "f8", "i1", "u1", "i4", "i8"])
def test_masks_of_every_dtype(opset, dtype, mask):
    inputs = operands(dtype) | {"attn_mask": abs(2 * normal(3, 5)).astype("i4").astype(mask)}
    assert_as_without_foveal(opset, inputs, dtype != "f8")


def test_a_wider_mask_keeps_its_range():
    mask = np.where(np.tri(3, 5, -1), 0, -1e9).astype("f4")
    assert_as_without_foveal(24, operands("f2") | {"attn_mask": mask}, True)


@pytest.mark.parametrize("seed", range(24))
def test_float64_with_every_option(seed):
    rng = np.random.default_rng(seed)
    inputs = operands("f8", past=2 * (seed % 3 == 0))
    attributes = {"is_causal": seed % 2, "qk_matmul_output_mode": seed // 6}
    if seed % 3 == 1:
        inputs["nonpad_kv_seqlen"] = rng.integers(0, 6, 2)
    if rng.integers(2):
        inputs["attn_mask"] = normal(2, 1, 3, int(rng.integers(3, 6))) > -1
    optional = {"softcap": 1.5, "scale": 0.7, "left_window_size": 2, "right_window_size": 1}
    attributes |= {name: x for name, x in optional.items() if rng.integers(2)}
    outputs = OUTPUTS if "past_key" in inputs else ("output", "", "", "qk")
    if rng.integers(2):
        inputs |= {x: inputs[x].swapaxes(1, 2).reshape(2, inputs[x].shape[2], -1) for x in "QKV"}
        attributes |= {"q_num_heads": 4, "kv_num_heads": 2}
    assert_as_without_foveal(25, inputs, False, outputs, **attributes)


def test_float64_keeps_its_precision():
    inputs = operands("f8", d=16)
    results = open_session(model_of("Attention", inputs)).run(None, inputs)
    exact = foveal.reference(*(x.swapaxes(1, 2) for x in inputs.values()))
    np.testing.assert_allclose(results[0].swapaxes(1, 2), exact, rtol=0, atol=1e-13)


ODD = {
    "wide heads": operands("f4", d=1040),
    "shared keys": operands("f4", kv_batch=1),
    "other value heads": operands("f4") | {"V": normal(2, 1, 5, 6)},
    "more masks than sequences": operands("f4", 1, 1) | {"attn_mask": normal(2, 1, 3, 5)},
    "a long mask": operands("f4") | {"attn_mask": normal(3, 7)},
    "lengths out of range": operands("f4") | {"nonpad_kv_seqlen": np.array([9, -1])},
    "one length": operands("f4") | {"nonpad_kv_seqlen": np.array([4])},
}


@pytest.mark.parametrize("name", ODD)
def test_what_only_the_function_allows(name):
    assert_as_without_foveal(25, ODD[name], False, is_causal=1)


def test_values_of_another_dtype():
    """ONNX allows them, although the runtime does not load such a node."""
    inputs = operands("f4")
    expected = open_session(model_of("Attention", inputs)).run(None, inputs)
    inputs["V"] = inputs["V"].astype("f8")
    model = model_of("Attention", inputs)
    assert_all_close(open_session(model).run(None, inputs), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attn_mask": normal(7, 5)}, "attn_mask has 7 entries for the queries"),
        ({"K": normal(3, 2, 5, 8)}, "K has 3 sequences"),
        ({"V": normal(2, 2, 4, 8)}, "expected V's 4 tokens"),
        ({"past_key": normal(2, 2, 4, 7), "past_value": normal(2, 2, 4, 6)}, "the past of K"),
    ],
)
def test_what_the_function_cannot_take_is_refused(change, message):
    inputs = {name: x.astype("f8") for name, x in (operands("f8") | change).items()}
    with pytest.raises(Exception, match=message):
        open_session(model_of("Attention", inputs)).run(None, inputs)
