"""A rig is a device under test: it makes arrays there, and measures calls' time and memory."""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from foveal.bench.timing import Call, Timer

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

    def timer(self, calls: Sequence[Call]) -> Timer: ...

    def wait(self) -> None:
        """Returns once the device is idle."""

    def release(self) -> None:
        """Gives back the memory of arrays that are gone."""

    def peak_bytes(self, call: Call) -> int:
        """The most memory that `call` holds beyond what was held before it."""
