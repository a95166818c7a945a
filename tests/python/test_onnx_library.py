"""The operator library as a whole, and the node tests of Attention that ship with `onnx`."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx_support import (
    OUTPUTS,
    assert_all_close,
    model_of,
    onnx,
    onnxruntime,
    open_session,
    run_node,
)
from support import BF16, normal

import foveal


def need_schema_for(attributes):
    """ONNX Runtime refuses attributes that are newer than its own copy of ONNX."""
    schemas = onnxruntime.capi._pybind_state.get_all_operator_schema()
    known = {name for s in schemas if s.name == "Attention" for name in s.attributes}
    if unknown := set(attributes) - known:
        pytest.skip(f"this ONNX Runtime does not know {unknown}")


def node_tests():
    # Importing the module lists its cases. `collect_testcases` would make every operator's.
    importlib.import_module("onnx.backend.test.case.node.attention")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    found = [case for case in cases if [n.op_type for n in case.model.graph.node] == ["Attention"]]
    assert found
    return found


def run_bound(session, inputs, like_outputs):
    """Through raw memory, since ONNX Runtime does not know NumPy's bfloat16."""
    inputs = [np.ascontiguousarray(x) for x in inputs]
    outputs = [np.full(x.shape, np.nan, x.dtype) for x in like_outputs]
    binding = session.io_binding()
    for bind, ports, arrays in (
        (binding.bind_input, session.get_inputs(), inputs),
        (binding.bind_output, session.get_outputs(), outputs),
    ):
        for port, x in zip(ports, arrays, strict=True):
            element = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            bind(port.name, "cpu", 0, element, x.shape, x.ctypes.data)
    session.run_with_iobinding(binding)
    return outputs


@pytest.mark.parametrize("case", node_tests(), ids=lambda case: case.name)
def test_node(case):
    ((inputs, expected),) = case.data_sets
    if case.model.opset_import[0].version >= 25:
        need_schema_for(attribute.name for attribute in case.model.graph.node[0].attribute)
    results = run_bound(open_session(case.model), inputs, expected)
    for result, wanted in zip(results, expected, strict=True):
        # The tolerances of that package's own runner.
        rtol = max(case.rtol, 2**-6) if wanted.dtype == BF16 else case.rtol
        np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol, case.atol)


HEAD_MAJOR = {"Q": normal(1, 4, 300, 64), "K": normal(1, 2, 300, 64), "V": normal(1, 2, 300, 32)}


@pytest.mark.parametrize("opset", [23, 24, 25])
def test_the_result_is_foveals_own(opset):
    model = model_of("Attention", HEAD_MAJOR, is_causal=1)
    model.opset_import[0].version = opset
    (out,) = open_session(model).run(None, HEAD_MAJOR)
    own = foveal.attention(*(x.swapaxes(1, 2) for x in HEAD_MAJOR.values()), causal=True)
    np.testing.assert_array_equal(out, own.swapaxes(1, 2))


@pytest.mark.parametrize("opset", [23, 24, 25])
@pytest.mark.parametrize("mask", [np.zeros((5, 1), np.float32), np.ones((1, 1, 1, 1), bool)])
def test_a_mask_of_one_column_broadcasts_in_opset_23_and_is_padded_later(opset, mask):
    inputs = {"Q": normal(1, 2, 5, 8), "K": normal(1, 2, 7, 8), "V": normal(1, 2, 7, 8, seed=1)}
    seen = {name: x if opset == 23 or name == "Q" else x[:, :, :1] for name, x in inputs.items()}
    expected = run_node("Attention", seen, with_foveal=False)
    inputs["attn_mask"] = mask
    model = model_of("Attention", inputs)
    model.opset_import[0].version = opset
    assert_all_close(open_session(model).run(None, inputs), expected)


@pytest.mark.parametrize("attributes", [{"softcap": -1.5}, {"is_causal": 2}], ids=str)
def test_odd_attributes_mean_what_they_do_in_onnx_runtime(attributes):
    expected = run_node("Attention", HEAD_MAJOR, with_foveal=False, **attributes)
    assert_all_close(run_node("Attention", HEAD_MAJOR, **attributes), expected)


def assert_registering_changes_nothing(opset, inputs, outputs=OUTPUTS[:1], atol=2e-5, **attributes):
    pytest.importorskip("onnxruntime", minversion="1.32")
    model = model_of("Attention", inputs, outputs, **attributes)
    model.opset_import[0].version = opset
    expected = open_session(model, with_foveal=False).run(None, inputs)
    assert_all_close(open_session(model).run(None, inputs), expected, atol)


@pytest.mark.parametrize("opset", [23, 24, 25])
def test_a_negative_softcap_is_onnx_runtimes(opset):
    assert_registering_changes_nothing(opset, HEAD_MAJOR, softcap=-1.5)


@pytest.mark.parametrize("opset", [23, 24, 25])
def test_a_causal_query_with_a_past_and_several_new_keys_is_onnx_runtimes(opset):
    tokens = {"Q": 1, "K": 3, "V": 3, "past_key": 4, "past_value": 4}
    inputs = {name: normal(1, 2, n, 8, seed=i) for i, (name, n) in enumerate(tokens.items())}
    assert_registering_changes_nothing(opset, inputs, OUTPUTS[:3], is_causal=1)


def masked_with_the_lowest_value(dtype, mask_heads):
    inputs = {"Q": normal(2, 2, 5, 8), "K": normal(2, 2, 7, 8), "V": normal(2, 2, 7, 8, seed=1)}
    mask = np.zeros((2, mask_heads, 5, 7))
    mask[0, -1, :2] = mask[1, 0, :, :3] = mask[0, 0, 3, 0] = np.finfo(dtype).min
    mask[0, 0, 3, 1:] = -np.inf
    return {name: x.astype(dtype) for name, x in {**inputs, "attn_mask": mask}.items()}


@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("mask_heads", [1, 2])
@pytest.mark.parametrize(
    ("opset", "dtype", "atol"), [(23, "f4", 2e-5), (24, "f2", 4e-3), (25, "f4", 2e-5)]
)
def test_rows_masked_with_the_lowest_value_are_onnx_runtimes(
    opset, dtype, atol, mask_heads, is_causal
):
    inputs = masked_with_the_lowest_value(dtype, mask_heads)
    assert_registering_changes_nothing(opset, inputs, atol=atol, is_causal=is_causal)


def test_such_rows_count_only_the_keys_in_use_and_have_no_weights():
    inputs = {**masked_with_the_lowest_value("f4", 1), "nonpad_kv_seqlen": np.array([7, 3])}
    assert_registering_changes_nothing(24, inputs, OUTPUTS, qk_matmul_output_mode=3)


def test_a_standard_node_keeps_its_shape_inference():
    assert open_session(model_of("Attention", HEAD_MAJOR)).get_outputs()[0].shape == [1, 4, 300, 32]


def test_a_build_without_the_library_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setattr(foveal._core, "__file__", str(tmp_path / "_core.so"))
    with pytest.raises(FileNotFoundError, match="FOVEAL_ONNXRUNTIME_HEADERS"):
        foveal.onnx.library_path()


@pytest.mark.parametrize("form", ["proto", "bytes", "path"])
def test_a_standard_model_is_still_optimized(form, tmp_path):
    model = model_of("Attention", HEAD_MAJOR)
    del model.opset_import[1]
    # The optimizer makes these two a com.microsoft.QuickGelu.
    model.graph.node[0].output[0] = "attended"
    model.graph.node.append(onnx.helper.make_node("Sigmoid", ["attended"], ["gate"]))
    model.graph.node.append(onnx.helper.make_node("Mul", ["attended", "gate"], ["gated"]))
    model.graph.node.append(onnx.helper.make_node("Neg", ["gated"], ["output"]))
    onnx.save(model, tmp_path / "model.onnx")
    given = {"proto": model, "bytes": model.SerializeToString(), "path": tmp_path / "model.onnx"}
    session = open_session(model, library=foveal.onnx.library_path(given[form]))
    expected = open_session(model, with_foveal=False).run(None, HEAD_MAJOR)
    with foveal.trace() as calls:
        assert_all_close(session.run(None, HEAD_MAJOR), expected)
    assert [bool(call.route) for call in calls] == [True]


def test_a_domain_that_is_used_has_to_be_imported():
    model = model_of("MultiHeadAttention", {"query": normal(1, 2, 1, 3, 8)}, num_heads=1)
    assert foveal.onnx.library_path(model) == foveal.onnx.library_path()
    del model.opset_import[1]
    with pytest.raises(ValueError, match="has MultiHeadAttention but does not import its domain"):
        foveal.onnx.library_path(model)


def test_an_import_in_a_function_is_not_enough():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 17, "local" : 1]>
        layer (float[1, 7, 16] x) => (float[1, 7, 16] y) {
            attended = local.attend(x)
            gate = Sigmoid(attended)
            gated = Mul(attended, gate)
            y = Neg(gated)
        }
        <domain: "local", opset_import: ["" : 17, "com.microsoft" : 1]>
        attend (x) => (y) { y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x) }""")
    with pytest.raises(ValueError, match="has MultiHeadAttention but does not import its domain"):
        foveal.onnx.library_path(model)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    library, inputs = foveal.onnx.library_path(model), {"x": normal(1, 7, 16)}
    expected = open_session(model, with_foveal=False).run(None, inputs)
    assert_all_close(open_session(model, library=library).run(None, inputs), expected)


def test_a_file_in_another_format_is_named(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(model_of("Attention", HEAD_MAJOR).SerializeToString(), options)
    with pytest.raises(ValueError, match=r"not in ONNX's format, .* \.ort file"):
        foveal.onnx.library_path(tmp_path / "model.ort")


def test_an_output_may_be_skipped():
    model = model_of("Attention", HEAD_MAJOR, ("output", "", "present_value"))
    np.testing.assert_array_equal(open_session(model).run(None, HEAD_MAJOR)[1], HEAD_MAJOR["V"])


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads as Linux does")
def test_foveal_starts_no_threads():
    session = open_session(model_of("Attention", HEAD_MAJOR), threads=2)
    foveal.set_num_threads(16)
    try:
        before = set(Path("/proc/self/task").iterdir())
        results = session.run(None, HEAD_MAJOR)
        assert set(Path("/proc/self/task").iterdir()) <= before
    finally:
        foveal.set_num_threads(0)
    assert_all_close(results, run_node("Attention", HEAD_MAJOR, with_foveal=False))


def test_one_session_serves_many_threads():
    session = open_session(model_of("Attention", HEAD_MAJOR), threads=2)
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda _: session.run(None, HEAD_MAJOR)[0], range(8)))
    assert all(np.array_equal(out, outs[0]) for out in outs)


@pytest.mark.parametrize(
    ("change", "attributes", "message"),
    [
        ({"attn_mask": normal(7, 300)}, {}, r"attn_mask has shape \[7, 300\]"),
        ({"K": normal(1, 300, 128)}, {}, "K has shape"),
        ({"K": normal(1, 3, 300, 64), "V": normal(1, 3, 300, 8)}, {}, "multiple of k's 3 heads"),
        ({"nonpad_kv_seqlen": np.array([301])}, {}, "nonpad_kv_seqlen holds 301"),
        ({}, {"left_window_size": -2}, "left_window_size .* -2"),
    ],
)
def test_refusals_name_the_cause(change, attributes, message):
    need_schema_for(attributes)
    with pytest.raises(Exception, match=message):
        run_node("Attention", HEAD_MAJOR | change, **attributes)
