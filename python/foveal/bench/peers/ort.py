"""ONNX Runtime's fused CPU operators, with inputs and outputs bound in place."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import helper

import foveal
from foveal.bench.contender import DeclinedError, Entry
from foveal.bench.operands import Operands
from foveal.bench.timing import Call
from foveal.bench.workload import Workload

Arrays = dict[str, NDArray[Any]]

_DOMAIN = "com.microsoft"


def enter(w: Workload, sets: Sequence[Operands]) -> Entry:
    node, arrays = operator_for(w, sets)
    session = session_for(node, arrays[0], "CPUExecutionProvider", onnxruntime.SessionOptions())
    calls = [_bind(session, named) for named in arrays]
    return Entry(calls, lambda out: out.reshape(w.b, w.sq, w.h, w.dv), node.op_type)


def operator_for(w: Workload, sets: Sequence[Operands]) -> tuple[Any, list[Arrays]]:
    """The node that serves the row, and its arrays for each set."""
    if not w.is_dense or w.dtype == "bf16" or w.pattern:
        raise DeclinedError("takes no bf16, no mask and no packed or paged batch")
    if w.h == w.hkv and w.dtype == "f32" and not w.hides_keys:
        node, arrange = _multi_head_node(w), _multi_head_arrays
    else:
        node, arrange = _group_query_node(w), _group_query_arrays
    return node, [arrange(w, call) | {"out": _blank_output(w, call)} for call in sets]


def _multi_head_node(w: Workload) -> Any:
    inputs = ["q", "k", "v", *(["", "", "bias"] if w.bias else [])]
    return helper.make_node("MultiHeadAttention", inputs, ["out"], domain=_DOMAIN, num_heads=w.h)


def _multi_head_arrays(w: Workload, call: Operands) -> Arrays:
    # Head-major keys would take the operator off its tiled kernel.
    arrays = {"q": _joined(call.q), "k": _joined(call.k), "v": _joined(call.v)}
    return arrays | ({"bias": call.options["bias"]} if w.bias else {})


def _group_query_node(w: Workload) -> Any:
    if (w.sq > 1 and not w.causal) or w.sq > w.sk or w.bias or w.d != w.dv or w.d % 8:
        raise DeclinedError("neither MultiHeadAttention nor GroupQueryAttention fits this row")
    if w.b > 1 and 1 < w.sq < w.sk:
        raise DeclinedError("continues a prompt only in a batch of one")
    return helper.make_node(
        "GroupQueryAttention",
        ["q", "k", "v", "past_k", "past_v", "last_keys", "total_keys"],
        ["out", "present_k", "present_v"],
        domain=_DOMAIN,
        num_heads=w.h,
        kv_num_heads=w.hkv,
        local_window_size=w.window or -1,
    )


def _group_query_arrays(w: Workload, call: Operands) -> Arrays:
    """The cache is both past and present, so the operator copies only the new keys into it."""
    arrays = {
        "q": _joined(call.q),
        "last_keys": np.full(w.b, w.sk - 1, np.int32),
        "total_keys": np.array([w.sk], np.int32),
    }
    for name, cache in (("k", call.k), ("v", call.v)):
        arrays[name] = _joined(cache[:, -w.sq :])
        arrays[f"past_{name}"] = arrays[f"present_{name}"] = cache.swapaxes(1, 2).copy()
    return arrays


def _joined(array: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(array).reshape(*array.shape[:2], -1)


def _blank_output(w: Workload, call: Operands) -> NDArray[Any]:
    return np.full((w.b, w.sq, w.h * w.dv), np.nan, call.q.dtype)


def session_for(node: Any, arrays: Arrays, provider: str, options: Any) -> Any:
    def declared(names: Sequence[str]) -> list[Any]:
        types = {
            name: helper.np_dtype_to_tensor_dtype(arrays[name].dtype) for name in names if name
        }
        return [helper.make_tensor_value_info(n, t, arrays[n].shape) for n, t in types.items()]

    graph = helper.make_graph([node], "attention", declared(node.input), declared(node.output))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options.intra_op_num_threads = foveal.num_threads()
    options.log_severity_level = 4  # Errors are raised too, and reported with the results.
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[provider])


def _bind(session: Any, arrays: Arrays) -> Call:
    binding = session.io_binding()
    for bind, ports in (
        (binding.bind_input, session.get_inputs()),
        (binding.bind_output, session.get_outputs()),
    ):
        for port in ports:
            array = arrays[port.name]
            bind(port.name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
    return partial(_run, session, binding, arrays)


def _run(session: Any, binding: Any, arrays: Arrays) -> NDArray[Any]:
    session.run_with_iobinding(binding)
    return arrays["out"]
