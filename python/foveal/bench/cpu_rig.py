"""The rig for the CPU, whose arrays are NumPy's."""

import ctypes
import os
import platform
import sys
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
        self.memory_bytes = _physical_bytes()

    def settings(self) -> dict[str, str]:
        cpus = os.cpu_count() or 1
        settings = {"threads": f"{foveal.num_threads()} for every contender, of {cpus} CPUs"}
        if sys.platform != "win32":
            load = os.getloadavg()[0]
            settings["load average"] = f"{load:.1f} at the start"
            if load > cpus - foveal.num_threads() + 1:
                settings["load average"] += ": other work is running, which distorts the times"
        return settings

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


def _physical_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, then the total.
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _peak_resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
