"""Tensors on each device that PyTorch and Foveal share, and a judge that is plain PyTorch."""

import pytest
from support import assert_close

import foveal

torch = pytest.importorskip("torch")

HAS_GPU = torch.cuda.is_available() and any(d.device == "cuda:0" for d in foveal.devices())
on_each_device = pytest.mark.parametrize("device", ["cpu", "cuda"] if HAS_GPU else ["cpu"])
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")


def randn(*shape, device="cpu", dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(device, dtype)


def qkv(b=2, sq=5, sk=9, h=4, hkv=2, d=16, **kind):
    shapes = [(b, sq, h, d), (b, sk, hkv, d), (b, sk, hkv, d)]
    return [randn(*shape, seed=seed, **kind) for seed, shape in enumerate(shapes)]


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_same(actual, exact):
    """Within the library's accuracy for the dtype of `actual`."""
    dtype = str(actual.dtype).removeprefix("torch.")
    assert_close(actual.detach().double().cpu(), exact.detach().double().cpu().numpy(), dtype)


def compiled(function, device, **options):
    """Inductor would spend most of its time on the CPU in trying out the C++ compiler."""
    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def captured(function):
    """A CUDA graph of `function`, and the tensor that replaying it fills."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function()
    return graph, out
