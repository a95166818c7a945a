"""Models of one node, run by ONNX Runtime's own kernels or by Foveal's."""

import numpy as np
import pytest

import foveal.onnx

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

INPUTS = {
    "MultiHeadAttention": "query key value bias key_padding_mask attention_bias past_key "
    "past_value past_sequence_length cache_indirection",
    "GroupQueryAttention": "query key value past_key past_value seqlens_k total_sequence_length "
    "cos_cache sin_cache position_ids attention_bias head_sink k_scale v_scale q_norm_weight "
    "k_norm_weight query_seqlens",
    "Attention": "Q K V attn_mask past_key past_value nonpad_kv_seqlen",
}
OUTPUTS = ("output", "present_key", "present_value", "qk")


def open_session(model, with_foveal=True, threads=1, library=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if with_foveal:
        options.register_custom_ops_library(library or foveal.onnx.library_path())
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def model_of(operator, inputs, outputs=OUTPUTS[:1], **attributes):
    """An output that is named "" is left out."""
    helper = onnx.helper
    names = [name if name in inputs else "" for name in INPUTS[operator].split()]
    while not names[-1]:
        names.pop()
    domain = "" if operator == "Attention" else "com.microsoft"
    types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in inputs.items()}

    def type_of(output):
        return types.get(output.replace("present", "past"), types[names[0]])

    graph = helper.make_graph(
        [helper.make_node(operator, names, outputs, domain=domain, **attributes)],
        operator,
        [helper.make_tensor_value_info(name, types[name], x.shape) for name, x in inputs.items()],
        [helper.make_tensor_value_info(name, type_of(name), None) for name in outputs if name],
    )
    opset = 25 if {"left_window_size", "right_window_size"} & set(attributes) else 24
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def run_node(operator, inputs, outputs=OUTPUTS[:1], with_foveal=True, **attributes):
    model = model_of(operator, inputs, outputs, **attributes)
    return open_session(model, with_foveal).run(None, inputs)


def run_in_place(operator, inputs, with_foveal=True, **attributes):
    """Binds each present to a copy of its past. Returns the output and the presents."""
    session = open_session(model_of(operator, inputs, OUTPUTS[:3], **attributes), with_foveal)
    values = {n: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for n, x in inputs.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("output")
    binding.bind_ortvalue_output("present_key", values["past_key"])
    binding.bind_ortvalue_output("present_value", values["past_value"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def assert_all_close(results, expected, atol=2e-5):
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, rtol=1e-6, atol=atol, equal_nan=False)
