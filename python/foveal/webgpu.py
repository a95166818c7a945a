"""Arrays that stay on a WebGPU device between calls."""

import importlib
import importlib.util
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import EllipsisType
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, DTypeLike, NDArray

from foveal import _core

__all__ = ["Array", "array", "empty", "kernel_seconds", "library_name"]

_Index = int | slice | EllipsisType | None


@dataclass(frozen=True, eq=False, repr=False)
class Array:
    """A view of a buffer on the device. `array` and `empty` make one, and so do calls on them."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: In bytes, as NumPy's are.
    strides: tuple[int, ...]
    device: int
    _buffer: "_core.WebGpuBuffer"
    _offset: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. It waits for the calls before it."""
        if self.nbytes == 0:
            return np.empty(self.shape, self.dtype)
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + self.dtype.itemsize, np.uint8)
        self._buffer.read(span, self._offset - before)
        return np.asarray(np.ndarray(self.shape, self.dtype, span, before, self.strides), order="C")

    def transpose(self, *axes: int) -> Self:
        return self._view(lambda layout: layout.transpose(*axes))

    def __getitem__(self, key: _Index | tuple[_Index, ...]) -> Self:
        parts = key if isinstance(key, tuple) else (key,)
        for part in parts:
            if isinstance(part, bool) or not isinstance(part, _Index | np.integer):
                raise TypeError(
                    f"an index has type {type(part).__name__}, expected int, slice, None or ..."
                )
        # With an ellipsis NumPy gives a view even of one element.
        return self._view(lambda layout: layout[parts if ... in parts else (*parts, ...)])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an array on a WebGPU device reaches the host only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"foveal.webgpu.Array({self.shape}, {self.dtype.name}, device={self.device})"

    def _view(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> Self:
        """NumPy works out the new layout, on an array whose elements are never touched."""
        layout = as_strided(np.empty(1, np.uint8), self.shape, self.strides)
        view = change(layout)
        offset = self._offset + view.ctypes.data - layout.ctypes.data
        return replace(self, shape=view.shape, strides=view.strides, _offset=offset)


def empty(shape: Sequence[int], dtype: DTypeLike, device: int = 0) -> Array:
    """An uninitialized, row-major array on the device `webgpu:<device>`."""
    if not hasattr(_core, "WebGpuBuffer"):
        raise _core.UnsupportedError("this build of Foveal has no webgpu back end")
    sizes, kind = tuple(map(int, shape)), np.dtype(dtype)
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape is {sizes}, expected no negative size")
    if kind.hasobject or not kind.isnative or kind.itemsize == 0:
        raise TypeError(f"dtype is {kind}, expected numbers in this machine's byte order")
    strides = tuple(math.prod(sizes[axis + 1 :]) * kind.itemsize for axis in range(len(sizes)))
    nbytes = math.prod(sizes) * kind.itemsize
    if nbytes >= 2**63:
        raise MemoryError(f"an array of shape {sizes} needs {nbytes} bytes")
    return Array(sizes, kind, strides, device, _core.WebGpuBuffer(nbytes, device))


def array(values: ArrayLike, device: int = 0) -> Array:
    """A row-major copy of a host array on the device."""
    host = np.asarray(values, order="C")
    copy = empty(host.shape, host.dtype, device)
    copy._buffer.write(host.reshape(-1).view(np.uint8))
    return copy


def kernel_seconds(calls: Callable[[], object], device: int = 0) -> float:
    """Runs `calls()` and returns the time of its kernels, by the device's own timestamps."""
    empty((), np.uint8, device)  # Says so if there is no device.
    return _core.webgpu_kernel_seconds(device, calls)


def library_name() -> str:
    """Which of "Dawn" and "wgpu-native" the back end calls. This loads it."""
    return _core.webgpu_library_name()


def _folder_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def _dawns_entry() -> int:
    """The address of `wgpuGetProcAddress` in wgpudawn, whose extension module hides its symbols."""
    # Loading that module without its package is faster, but breaks a later import of the package.
    module = importlib.import_module("wgpudawn._lib")
    return int(module.ffi.cast("uintptr_t", module.ffi.addressof(module.lib, "wgpuGetProcAddress")))


def _use_packaged_library() -> None:
    """wgpudawn carries Dawn, and wgpu wgpu-native. No GPU is touched until the back end is used."""
    if not hasattr(_core, "WebGpuBuffer"):
        return
    if package := _folder_of("wgpu"):
        for library in package.glob("resources/*wgpu_native-release.*"):
            _core.use_webgpu_library(library)
    if _folder_of("wgpudawn"):
        try:
            _core.use_dawn(_dawns_entry())
        except (ImportError, AttributeError) as error:
            warnings.warn(f"WebGPU cannot use wgpudawn: {error}", stacklevel=1)


_use_packaged_library()
