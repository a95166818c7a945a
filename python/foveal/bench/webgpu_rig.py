"""The rig for a WebGPU device. Its times are the device's own timestamps."""

import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

from numpy.typing import NDArray

import foveal
from foveal import webgpu
from foveal.bench.rig import Array, CpuRig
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
        return {"FOVEAL_WEBGPU": os.environ.get("FOVEAL_WEBGPU") or "not set"}

    def normal(self, shape: Sequence[int], dtype: str, seed: int) -> Array:
        return webgpu.array(super().normal(shape, dtype, seed))

    def upload(self, array: NDArray[Any]) -> Array:
        return webgpu.array(array)

    def copy(self, array: Array) -> Array:
        return webgpu.array(array.numpy())

    def heads_first(self, pages: Array) -> Array:
        raise foveal.UnsupportedError("the benchmark's WebGPU arrays have no heads_first layout")

    def indexable(self, value: Any) -> Any:
        if isinstance(value, webgpu.Array):
            return value.numpy()
        if isinstance(value, dict):
            return {name: self.indexable(each) for name, each in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self.indexable, value))
        if is_dataclass(value) and not isinstance(value, type):
            parts = {field.name: getattr(value, field.name) for field in fields(value)}
            return replace(value, **self.indexable(parts))
        return value

    def timer(self, calls: Sequence[Call]) -> Timer:
        return TimestampTimer(calls)

    def wait(self) -> None:
        webgpu.empty((1,), "int32").numpy()

    def peak_bytes(self, call: Call) -> int:
        raise ValueError("WebGPU does not tell how much memory is in use")
