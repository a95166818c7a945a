"""The rig for the CPU, whose arrays are NumPy's."""

import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import foveal
from foveal.bench.dtypes import DTYPES
from foveal.bench.rig import Array
from foveal.bench.timing import Call, EagerTimer, Timer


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


def _peak_resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
