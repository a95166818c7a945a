"""Opens the rig of a back end."""

import functools

from foveal.bench.cpu_rig import CpuRig
from foveal.bench.rig import Rig
from foveal.bench.webgpu_rig import WebGpuRig


@functools.cache
def open_rig(backend: str) -> Rig:
    if backend == "cpu":
        return CpuRig()
    if backend == "webgpu":
        return WebGpuRig()
    from foveal.bench.cuda_rig import CudaRig  # It needs PyTorch.

    return CudaRig()
