"""The rig for a WebGPU device. Its times are the device's own timestamps."""

import itertools
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import foveal
from foveal import webgpu
from foveal.bench.cpu_rig import CpuRig
from foveal.bench.rig import Array
from foveal.bench.timing import REST_SECONDS, Call, Timer, repeats_in_burst

#: The host takes longer over a call than the device does over a small one.
MOST_CALLS_IN_BURST = 100


class TimestampTimer:
    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = itertools.cycle(calls)
        self.output = next(self._calls)()
        self._count = 1
        self._count = min(repeats_in_burst(self.burst()), MOST_CALLS_IN_BURST)

    def rest(self) -> None:
        time.sleep(REST_SECONDS)

    def burst(self) -> float:
        return webgpu.kernel_seconds(self._run) / self._count

    def _run(self) -> None:
        for call in itertools.islice(self._calls, self._count):
            call()


class WebGpuRig(CpuRig):
    """Values are drawn and judged on the host, whose memory therefore bounds a row too."""

    backend = "webgpu"

    def __init__(self) -> None:
        super().__init__()
        self.device_name = next(d.name for d in foveal.devices() if d.device == "webgpu:0")

    def settings(self) -> dict[str, str]:
        words = os.environ.get("FOVEAL_WEBGPU") or "not set"
        return {"FOVEAL_WEBGPU": words, "WebGPU library": webgpu.library_name()}

    def normal(self, shape: Sequence[int], dtype: str, seed: int) -> Array:
        return webgpu.array(super().normal(shape, dtype, seed))

    def upload(self, array: NDArray[Any]) -> Array:
        return webgpu.array(array)

    def copy(self, array: Array) -> Array:
        axes = np.argsort([-stride for stride in array.strides], kind="stable")
        return webgpu.array(array.transpose(*axes)).transpose(*np.argsort(axes))

    def heads_first(self, pages: Array) -> Array:
        return webgpu.array(pages.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)

    def timer(self, calls: Sequence[Call]) -> Timer:
        return TimestampTimer(calls)

    def wait(self) -> None:
        webgpu.empty((1,), "int32").numpy()

    def peak_bytes(self, call: Call) -> int:
        raise ValueError("WebGPU does not tell how much memory is in use")
