"""A rig is a device under test: it makes arrays there, and times and weighs calls on them."""

import functools
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import foveal
from foveal.bench.dtypes import DTYPES
from foveal.bench.timing import Call, EagerTimer, Timer

#: A NumPy array on the CPU, a PyTorch tensor on CUDA, a `foveal.webgpu.Array` on WebGPU.
Array = Any


class Rig(Protocol):
    backend: str
    device_name: str
    memory_bytes: int

    def settings(self) -> dict[str, str]:
        """What else bears on the times."""

    def normal(self, shape: Sequence[int], dtype: str, seed: int) -> Array: ...

    def upload(self, array: NDArray[Any]) -> Array: ...

    def download(self, array: Array) -> NDArray[Any]: ...

    def copy(self, array: Array) -> Array:
        """Keeps the order of the axes in memory."""

    def heads_first(self, pages: Array) -> Array:
        """The same `[pages, page, hkv, d]` values, stored as `[pages, hkv, page, d]`."""

    def indexable(self, value: Any) -> Any:
        """An array, or a record of arrays, in a form that takes NumPy's every index."""

    def timer(self, calls: Sequence[Call]) -> Timer: ...

    def wait(self) -> None:
        """Returns once the device is idle."""

    def release(self) -> None:
        """Gives back the memory of arrays that are gone."""

    def peak_bytes(self, call: Call) -> int:
        """The most memory that `call` holds beyond what was held before it."""


class CpuRig:
    backend = "cpu"

    def __init__(self) -> None:
        self.device_name = next(d.name for d in foveal.devices() if d.device == "cpu")
        self.memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def settings(self) -> dict[str, str]:
        load, cpus = os.getloadavg()[0], os.cpu_count() or 1
        is_busy = load > cpus - foveal.num_threads() + 1
        return {
            "threads": f"{foveal.num_threads()} for every contender, of {cpus} CPUs",
            "load average": f"{load:.1f} at the start"
            + (": other work is running, which distorts the times" if is_busy else ""),
        }

    def normal(self, shape: Sequence[int], dtype: str, seed: int) -> Array:
        values = np.random.default_rng(seed).standard_normal(tuple(shape), np.float32)
        return values.astype(DTYPES[dtype], copy=False)

    def upload(self, array: NDArray[Any]) -> Array:
        return array

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def copy(self, array: Array) -> Array:
        return array.copy(order="K")

    def heads_first(self, pages: Array) -> Array:
        return pages.swapaxes(1, 2).copy().swapaxes(1, 2)

    def indexable(self, value: Any) -> Any:
        return value

    def timer(self, calls: Sequence[Call]) -> Timer:
        return EagerTimer(calls)

    def wait(self) -> None:
        """A CPU call is done when it returns."""

    def release(self) -> None:
        """NumPy keeps no large blocks."""

    def peak_bytes(self, call: Call) -> int:
        if platform.system() != "Linux":
            raise ValueError("peak memory on the CPU can be measured only on Linux")
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
        before = _peak_resident_bytes()
        call()
        return max(_peak_resident_bytes() - before, 0)


@functools.cache
def open_rig(backend: str) -> Rig:
    if backend == "cpu":
        return CpuRig()
    if backend == "webgpu":
        from foveal.bench.webgpu_rig import WebGpuRig

        return WebGpuRig()
    from foveal.bench.cuda_rig import CudaRig

    return CudaRig()


def _peak_resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
