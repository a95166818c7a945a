"""Device arrays: streams, allocators and graphs. The kernels have their own suite."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, int32, operands

import foveal

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

pytestmark = pytest.mark.skipif(
    all(info.device != "cuda:0" for info in foveal.devices()), reason="needs a CUDA device"
)

HOST = operands(b=2, sq=130, sk=200, d=64, dtype="float16")
BUSY_CYCLES = 200_000_000


def assert_right(out):
    assert_close(out, foveal.reference(*HOST, causal=True), "float16")


def test_host_arrays_are_copied_there_and_back():
    assert foveal.explain(*HOST, backend="cuda").device == "cuda:0"
    assert_right(foveal.attention(*HOST, causal=True, backend="cuda"))


def test_a_quantized_output_is_copied_back_with_its_scales():
    host = operands(d=512, dtype="bfloat16")
    out = foveal.attention(*host, backend="cuda", out_format="nvfp4", out_swizzle=True)
    expected = foveal.reference(*host)
    assert np.linalg.norm(foveal.dequantize(out) - expected) < 0.11 * np.linalg.norm(expected)


class TestPyTorch:
    @pytest.fixture
    def torch(self):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("needs a PyTorch that can use the GPU")
        return torch

    @pytest.fixture
    def tensors(self, torch):
        return [torch.tensor(x, device="cuda") for x in HOST]

    def test_result(self, torch, tensors):
        out, lse = foveal.attention(*tensors, causal=True, return_lse=True)
        assert out.device == lse.device == tensors[0].device
        assert_right(out.cpu())
        _, expected = foveal.reference(*HOST, causal=True, return_lse=True)
        np.testing.assert_allclose(lse.cpu(), expected, atol=1e-3)

    def test_work_is_queued_on_the_current_stream(self, torch, tensors):
        q, k, v = tensors
        late_q = torch.zeros_like(q)
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            foveal.attention(q, k, v, causal=True)  # Loading a kernel may wait for the device.
            torch.cuda.synchronize()
            torch.cuda._sleep(BUSY_CYCLES)
            late_q.copy_(q)
            out = foveal.attention(late_q, k, v, causal=True)
            assert not stream.query()
            assert_right(out.cpu())

    def test_first_call_of_a_thread(self, tensors):
        with ThreadPoolExecutor(1) as pool:
            assert_right(pool.submit(foveal.attention, *tensors, causal=True).result().cpu())

    def test_graph_replays_with_new_values(self, torch, tensors):
        q, k, v = tensors
        static_q = torch.zeros_like(q)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = foveal.attention(static_q, k, v, causal=True)
        static_q.copy_(q)
        graph.replay()
        assert_right(out.cpu())

    def test_graph_replays_with_other_lengths(self, torch):
        host = operands(b=2, sq=1, sk=4096, d=128, dtype="float16")
        tensors = [torch.tensor(x, device="cuda") for x in host]
        lengths = torch.full((2,), 128, dtype=torch.int32, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = foveal.attention(*tensors, kv_lengths=lengths)
        for replayed in (int32([4096, 77]), int32([1, 2048])):
            lengths.copy_(torch.tensor(replayed))
            graph.replay()
            assert_close(out.cpu(), foveal.reference(*host, kv_lengths=replayed), "float16")

    def test_a_step_follows_the_lengths_with_or_without_reset(self, torch):
        host = [torch.tensor(x).bfloat16() for x in operands(b=2, sq=300, sk=4096, d=128)]
        tensors = [x.cuda() for x in host]
        lengths = torch.tensor(int32([4096, 77]), device="cuda")
        step = foveal.Step()
        first = foveal.attention(*tensors, kv_lengths=lengths)
        assert torch.equal(foveal.attention(*tensors, kv_lengths=lengths, step=step), first)
        lengths.copy_(torch.tensor([1, 2048]))
        stale = foveal.attention(*tensors, kv_lengths=lengths, step=step)
        expected = foveal.reference(*host, kv_lengths=int32([1, 2048]))
        assert_close(stale.float().cpu(), expected, "bfloat16")
        step.reset()
        fresh = foveal.attention(*tensors, kv_lengths=lengths, step=step)
        assert torch.equal(fresh, foveal.attention(*tensors, kv_lengths=lengths))

    @pytest.mark.parametrize(
        ("format", "swizzle"), [("nvfp4", False), ("nvfp4", True), ("fp8_bf16", False)]
    )
    def test_scale_bytes_are_the_host_s(self, torch, format, swizzle):
        x = operands(sq=70, h=3, d=192)[0]
        expected = foveal.quantize(x, format, swizzle=swizzle)
        cache = foveal.quantize(torch.tensor(x, device="cuda"), format, swizzle=swizzle)
        assert np.array_equal(cache.data.cpu(), expected.data)
        assert np.array_equal(cache.scales.cpu(), expected.scales)
        assert np.array_equal(foveal.dequantize(cache).cpu(), foveal.dequantize(expected))

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_extra_reports_indices_that_name_no_key(self, torch, dtype):
        q, k, _ = (torch.tensor(x, dtype=getattr(torch, dtype)).cuda() for x in operands(d=512))
        wild, tame = (
            torch.tensor(int32(keys)).cuda().expand(2, 5, 5)
            for keys in ([4, 9, 2**31 - 1, -(2**31), 0], [4, -1, -1, -1, 0])
        )
        expected = foveal.attention(q, k, k, extra=(k, k, tame))
        assert torch.equal(foveal.attention(q, k, k, extra=(k, k, wild)), expected)
        with pytest.raises(ValueError, match="extra listed a key that is neither -1 nor"):
            foveal.check()

    def test_workspace_comes_from_the_caching_allocator(self, torch):
        host = operands(b=1, sq=1, sk=16384, d=128, dtype="float16")
        tensors = [torch.tensor(x, device="cuda") for x in host]
        out = torch.empty_like(tensors[0])
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        foveal.attention(*tensors, out=out)
        assert torch.cuda.max_memory_allocated() - before >= foveal.workspace_bytes(*tensors) > 0
        assert torch.cuda.memory_allocated() == before

    @pytest.mark.parametrize("format", ["fp8", "q8_0", "q4_0"])
    def test_quantized_cache_has_the_host_s_bytes(self, torch, tensors, format):
        q, k, v = tensors
        options = {"per": "token"} if format == "fp8" else {}
        caches = [foveal.quantize(x, format, **options) for x in (k, v)]
        on_host = [foveal.quantize(x, format, **options) for x in HOST[1:]]
        for cache in caches:
            cache.data[:, 150:] = 0
        lengths = torch.full((2,), 150, dtype=torch.int32, device="cuda")
        foveal.append(*caches, k[:, 150:], v[:, 150:], kv_lengths=lengths)
        for cache, expected in zip(caches, on_host, strict=True):
            assert np.array_equal(cache.data.cpu(), expected.data)
            assert np.array_equal(foveal.dequantize(cache).cpu(), foveal.dequantize(expected))
        out = foveal.attention(q, *caches)
        assert_close(out.cpu(), foveal.reference(HOST[0], *on_host), "float16")

    def test_mixed_devices_are_refused(self, tensors):
        with pytest.raises(ValueError, match="k is on cpu, expected cuda:0"):
            foveal.attention(tensors[0], *HOST[1:])
        with pytest.raises(ValueError, match="q is on cuda:0, expected cpu"):
            foveal.reference(*tensors)


def test_cupy_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    busy = cupy.RawKernel(
        'extern "C" __global__ void busy(long long cycles) {'
        "  for (long long end = clock64() + cycles; clock64() < end;) {} }",
        "busy",
    )
    with cupy.cuda.Stream(non_blocking=True):
        q, k, v = map(cupy.asarray, HOST)
        late_q = cupy.zeros_like(q)
        foveal.attention(q, k, v, causal=True)
        busy((1,), (1,), (np.int64(BUSY_CYCLES),))
        late_q[...] = q
        out = foveal.attention(late_q, k, v, causal=True)
        assert isinstance(out, cupy.ndarray)
        assert_right(out.get())


def test_jax_sees_finished_work():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    q, k, v = map(jax.numpy.asarray, HOST)
    out = foveal.attention(q + 0, k, v, causal=True)
    assert isinstance(out, jax.Array)
    assert out.device == q.device
    assert_right(out)
    # Long enough that a result handed over too early would be read before it is written.
    ones = jax.numpy.ones((1, 32768, 16, 128), "float16")
    for _ in range(3):
        assert abs(foveal.attention(ones, ones, ones) - 1).max() < 1e-3
