"""MultiHeadAttention on each GPU back end, against ONNX Runtime's CPU provider."""

import numpy as np
import pytest
from onnx_support import OUTPUTS, assert_all_close, run_node
from support import BF16, assert_close, int32, normal
from test_onnx_multi_head import OPERATOR, past_of, plain_inputs, random_node

import foveal
from foveal import webgpu
from foveal.onnx import multi_head_attention

DEVICES = {info.device for info in foveal.devices()}


def needs(backend):
    return pytest.mark.skipif(f"{backend}:0" not in DEVICES, reason=f"needs a {backend} device")


def on(*backends):
    params = [pytest.param(name, marks=needs(name)) for name in backends]
    return pytest.mark.parametrize("backend", params)


def upload(inputs, backend):
    if backend == "webgpu":
        return {name: webgpu.array(x) for name, x in inputs.items()}
    torch = pytest.importorskip("torch")
    return {
        name: torch.tensor(x.astype("f" if x.dtype == BF16 else x.dtype), device="cuda").to(
            getattr(torch, x.dtype.name)
        )
        for name, x in inputs.items()
    }


def download(arrays):
    return [x.numpy() if isinstance(x, webgpu.Array) else x.float().cpu().numpy() for x in arrays]


def expected_of(inputs, **attributes):
    wide = {name: x if x.dtype == np.int32 else x.astype("f") for name, x in inputs.items()}
    return run_node(OPERATOR, wide, OUTPUTS[:3], with_foveal=False, **attributes)


@on("cuda", "webgpu", "hip", "metal")
@pytest.mark.parametrize("seed", range(10))
def test_host_arrays(backend, seed):
    inputs, attributes = random_node(seed)
    results = multi_head_attention(**inputs, **attributes, return_present=True, backend=backend)
    assert_all_close(results, expected_of(inputs, **attributes))


@on("cuda", "webgpu")
@pytest.mark.parametrize("seed", range(120))
def test_random_nodes(backend, seed):
    inputs, attributes = random_node(seed)
    results = multi_head_attention(**upload(inputs, backend), **attributes, return_present=True)
    assert_all_close(download(results), expected_of(inputs, **attributes))


@on("cuda", "webgpu")
@pytest.mark.parametrize("dtype", ["float16", BF16])
@pytest.mark.parametrize(("s", "keys", "d"), [(1, 700, 128), (24, 24, 64), (300, 300, 64)])
@pytest.mark.parametrize("lengths", [None, [20, 9]])
def test_narrow_dtypes(backend, dtype, s, keys, d, lengths):
    inputs = plain_inputs(s=s, keys=keys, heads=4, d=d, dv=d) | {"bias": normal(12 * d) / 2}
    inputs = {name: x.astype(dtype) for name, x in inputs.items()}
    if lengths:
        inputs["key_padding_mask"] = int32(lengths)
    results = multi_head_attention(**upload(inputs, backend), num_heads=4, return_present=True)
    for result, wanted in zip(download(results), expected_of(inputs, num_heads=4), strict=True):
        assert_close(result, wanted, np.dtype(dtype).name)


@on("webgpu")
def test_both_biases_on_subgroup_matrices(backend):
    if not any("webgpu.matrix" in info.routes for info in foveal.devices()):
        pytest.skip("needs subgroup matrices")
    inputs = plain_inputs(b=2, s=40, keys=72, heads=2, d=64, dv=64)
    inputs |= {"bias": normal(6 * 64) / 2, "attention_bias": normal(1, 2, 40, 72)}
    inputs = {name: x.astype("float16") for name, x in inputs.items()}
    out = multi_head_attention(**upload(inputs, backend), num_heads=2, route="webgpu.matrix")
    assert_close(out.numpy(), expected_of(inputs, num_heads=2)[0], "float16")


@on("cuda", "webgpu")
@pytest.mark.parametrize("parts", [["query", "key", "value"], ["key", "value"]])
@pytest.mark.parametrize("d", [1, 8])
def test_packed_inputs(backend, parts, d):
    inputs = plain_inputs(b=2, s=5, heads=3, d=d, dv=d) | {"bias": normal(9 * d)}
    expected = expected_of(inputs, num_heads=3)[:1]
    packed = np.stack([inputs.pop(name).reshape(2, 5, 3, d) for name in parts], axis=3)
    inputs = upload(inputs | {parts[0]: np.concatenate([packed * 2, packed], axis=1)}, backend)
    inputs[parts[0]] = inputs[parts[0]][:, 5:]
    assert_all_close(download([multi_head_attention(**inputs, num_heads=3)]), expected)


@needs("webgpu")
def test_packed_parts_that_lie_apart_are_refused_on_webgpu():
    packed = webgpu.array(normal(2, 5, 3, 3, 16))[..., :8]
    with pytest.raises(ValueError, match=r"query has strides .* follow one another"):
        multi_head_attention(packed, num_heads=3)


@on("cuda", "webgpu")
def test_a_buffer_is_extended_in_place(backend):
    bias = normal(2, 3, 2, 6)
    bias[..., 1] = -np.inf
    inputs = plain_inputs(s=2, keys=2) | {"bias": normal(72), "attention_bias": bias}
    inputs["key_padding_mask"] = int32([[1, 0, 1, 0, 1, 1], [1, 1, 1, 1, 1, 0]])
    attributes = {"num_heads": 3, "unidirectional": 1}
    pasts = past_of(9)
    used = {name: x[:, :, :4].copy() for name, x in pasts.items()}
    expected, *presents = expected_of(inputs | used, **attributes)

    buffers = upload(pasts, backend)
    out = multi_head_attention(
        **upload(inputs, backend), **buffers, **attributes, past_sequence_length=4
    )
    assert_all_close(download([out]), [expected])
    after = download(buffers.values())
    assert_all_close([x[:, :, :6] for x in after], presents)
    assert_all_close([x[:, :, 6:] for x in after], [x[:, :, 6:] for x in pasts.values()], atol=0)


@needs("cuda")
def test_a_cuda_graph_replays_with_another_mask():
    torch = pytest.importorskip("torch")
    inputs = plain_inputs() | past_of(3) | {"bias": normal(72), "key_padding_mask": int32([8, 2])}
    tensors = upload(inputs, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = multi_head_attention(**tensors, num_heads=3)
    for lengths in [1, 8], [5, 3]:
        tensors["key_padding_mask"].copy_(torch.tensor(lengths))
        graph.replay()
        expected = expected_of(inputs | {"key_padding_mask": int32(lengths)}, num_heads=3)
        assert_all_close(download([out]), expected[:1])
