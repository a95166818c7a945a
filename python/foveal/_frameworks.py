"""What differs between array frameworks. The binding makes one adapter for each array type.

No framework is imported here before the caller has imported it.
"""

import functools
import sys
from typing import Any, NamedTuple, TypeAlias, cast

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bf16 and fp8)
import numpy as np

from foveal import webgpu

Array: TypeAlias = Any
"""An array of NumPy, PyTorch, JAX, CuPy or anything else with DLPack."""

Shape: TypeAlias = tuple[int, ...]

# DLPack's device types, and its number for CUDA's default stream, which CUDA itself calls 0.
_CUDA = (2, 13)
_ROCM = 10
_CUDA_DEFAULT_STREAM = 1


def _is_on_gpu(array: Array) -> bool:
    return array.__dlpack_device__()[0] in (*_CUDA, _ROCM)


class Adapter:
    """Any array with DLPack. On a GPU its work goes on the default stream."""

    is_mutable = True
    lends_workspace = False
    """Whether memory that `empty` gave may be dropped once its work is queued."""
    screens = False
    """Whether an array that is neither `requires_grad` nor `is_neg()` needs no `admit`."""
    awaits_metal = False
    """Whether `export` waits for the writes to a Metal buffer, for which DLPack has no stream."""
    exchange: object = None
    """A DLPack C exchange API, which then replaces `stream` and `export`."""

    def admit(self, name: str, array: Array) -> Array:
        """Refuses the argument `name`, or returns an array whose memory holds its values."""
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"{name} has type {type(array).__name__}, expected an array")
        return array

    def stream(self, array: Array) -> int:
        """The stream to work on."""
        return 0

    def is_capturing(self, array: Array) -> bool:
        """Whether that stream's work goes into a graph."""
        return False

    def export(self, array: Array, stream: int) -> object:
        """A DLPack capsule whose memory is ready for work on `stream`."""
        options = {}
        if _is_on_gpu(array):
            is_cuda = array.__dlpack_device__()[0] in _CUDA
            options["stream"] = stream or (_CUDA_DEFAULT_STREAM if is_cuda else 0)
        try:
            return array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # Before DLPack 1.0 there was no `max_version`.
            return array.__dlpack__(**options)

    def empty(self, like: Array, shape: Shape, dtype: str) -> Array:
        """An uninitialized array of the kind and device of `like`."""
        if hasattr(like, "__array_namespace__"):
            namespace = like.__array_namespace__()
            return namespace.empty(shape, dtype=getattr(namespace, dtype), device=like.device)
        if _is_on_gpu(like):
            raise TypeError(
                f"{type(like).__name__} has no __array_namespace__ to make a result with on its "
                "GPU, expected an array that has, or out="
            )
        return np.empty(shape, dtype)

    def from_list(self, name: str, values: Any, dtype: str, like: Array) -> Array:
        """An array on the device of `like`."""
        try:
            host = np.asarray(values)
        except ValueError:
            raise ValueError(f"{name} has rows of different lengths, expected equal ones") from None
        if host.size and host.dtype.kind not in {"int32": "iu", "bool": "b"}.get(dtype, "iuf"):
            raise TypeError(f"{name} is a list of {host.dtype}, expected {dtype}")
        return self.upload(_narrowed(np, host, dtype), like)

    def upload(self, host: Array, like: Array) -> Array:
        if not _is_on_gpu(like):
            return host
        return like.__array_namespace__().asarray(host, device=like.device)

    def narrow(self, array: Array, dtype: str) -> Array:
        """A copy in int32 or float32. Integers saturate, so one out of range stays so."""
        return _narrowed(array.__array_namespace__(), array, dtype)


def _narrowed(namespace: Any, array: Array, dtype: str) -> Array:
    if dtype == "int32" and "int" in str(array.dtype):
        limits = namespace.iinfo(array.dtype)
        array = namespace.clip(array, max(limits.min, -(2**31)), min(limits.max, 2**31 - 1))
    return namespace.asarray(array, dtype=getattr(namespace, dtype))


class NumPy(Adapter):
    """Read as buffers, since NumPy's DLPack has no bf16."""

    def admit(self, name: str, array: Array) -> Array:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, expected a plain one and mask=")
        # A field of a record may lie a fraction of an element from the next.
        if array.flags.forc or not any(step % (array.itemsize or 1) for step in array.strides):
            return array
        return array.copy()

    def upload(self, host: Array, like: Array) -> Array:
        return host

    def narrow(self, array: Array, dtype: str) -> Array:
        return _narrowed(np, array, dtype)

    def dtype_name(self, array: Array) -> str:
        return _name_of(array.dtype)

    def empty(self, like: Array, shape: Shape, dtype: str) -> Array:
        return np.empty(shape, dtype)


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


class PyTorch(Adapter):
    screens = True
    lends_workspace = True
    awaits_metal = True

    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.empty_like = torch.empty_like
        # Autograd then refuses a backward pass that saved the old values.
        self.mark_written = torch.autograd.graph.increment_version
        self.exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

    def admit(self, name: str, array: Array) -> Array:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, but this function records no gradients: use foveal.torch, "
                "detach it, or call under torch.no_grad()"
            )
        return array.resolve_neg() if array.is_neg() else array

    def stream(self, array: Array) -> int:
        return self.torch.cuda.current_stream(array.device).cuda_stream if array.is_cuda else 0

    def is_capturing(self, array: Array) -> bool:
        return bool(array.is_cuda and self.torch.cuda.is_current_stream_capturing())

    def export(self, array: Array, stream: int) -> object:
        if array.is_mps:
            version = self.torch.__version__
            # Until then a view's offset was added to the address of the MTLBuffer object.
            if tuple(map(int, version.split(".")[:2])) < (2, 10):
                raise BufferError(f"it is an mps tensor of PyTorch {version}, expected 2.10 on")
            self.torch.mps.synchronize()
        with self.torch.cuda.device_of(array):
            return super().export(array.detach(), stream)

    def empty(self, like: Array, shape: Shape, dtype: str) -> Array:
        return like.new_empty(shape, dtype=getattr(self.torch, dtype))

    def upload(self, host: Array, like: Array) -> Array:
        return self.torch.from_numpy(host).to(like.device)

    def narrow(self, array: Array, dtype: str) -> Array:
        if dtype == "float32":
            return array.float()
        return array.long().clamp(-(2**31), 2**31 - 1).int()


class CuPy(Adapter):
    lends_workspace = True

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy

    def stream(self, array: Array) -> int:
        with array.device:
            return int(self.cupy.cuda.get_current_stream().ptr)

    def is_capturing(self, array: Array) -> bool:
        return bool(self.cupy.cuda.get_current_stream().is_capturing())

    def export(self, array: Array, stream: int) -> object:
        with array.device:
            return super().export(array, stream)

    def empty(self, like: Array, shape: Shape, dtype: str) -> Array:
        with like.device:
            return self.cupy.empty(shape, np.dtype(dtype))

    def upload(self, host: Array, like: Array) -> Array:
        with like.device:
            return self.cupy.asarray(host)

    def narrow(self, array: Array, dtype: str) -> Array:
        with array.device:
            return _narrowed(self.cupy, array, dtype)


class Jax(Adapter):
    """JAX has no current stream, but it has one for taking in other libraries' results."""

    is_mutable = False
    lends_workspace = True

    def __init__(self, jax: Any) -> None:
        self.jax = jax

    def admit(self, name: str, array: Array) -> Array:
        if isinstance(array, self.jax.core.Tracer):
            raise TypeError(f"{name} is traced, expected a concrete array: use foveal.jax")
        return array

    def stream(self, array: Array) -> int:
        return array.device.get_stream_for_external_ready_events() if _is_on_gpu(array) else 0

    def empty(self, like: Array, shape: Shape, dtype: str) -> Array:
        with self.jax.ensure_compile_time_eval():
            return self.jax.numpy.empty(shape, dtype, device=like.device)

    def adopt(self, result: Array) -> Array:
        """Waits for the work, or JAX would reuse the memory of operands that are dropped."""
        return self.jax.dlpack.from_dlpack(result).block_until_ready()


class Description(NamedTuple):
    """Where an array is. On its own it serves to ask the planner, which reads no values but
    those of index arrays on the host."""

    address: int
    backend: str
    device: int
    dtype: str
    shape: Shape
    strides: Shape
    """In elements."""


class Described(Adapter):
    def admit(self, name: str, array: Array) -> Array:
        return array

    def describe(self, array: Array) -> Description:
        return cast(Description, array)


class WebGpu(Described):
    def describe(self, array: Array) -> Description:
        steps = tuple(step // array.dtype.itemsize for step in array.strides)
        address = array._buffer.address + array._offset
        return Description(
            address, "webgpu", array.device, _name_of(array.dtype), array.shape, steps
        )

    def empty(self, like: Array, shape: Shape, dtype: str) -> Array:
        return webgpu.empty(shape, dtype, like.device)

    def upload(self, host: Array, like: Array) -> Array:
        return webgpu.array(host, like.device)

    def narrow(self, array: Array, dtype: str) -> Array:
        return self.upload(_narrowed(np, np.asarray(array), dtype), array)


def adapter_for(kind: type) -> Adapter:
    if kind is Description:
        return Described()
    if issubclass(kind, webgpu.Array):
        return WebGpu()
    if issubclass(kind, np.ndarray):
        return NumPy()
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        return PyTorch(torch)
    if (cupy := sys.modules.get("cupy")) and issubclass(kind, cupy.ndarray):
        return CuPy(cupy)
    if (jax := sys.modules.get("jax")) and issubclass(kind, (jax.Array, jax.core.Tracer)):
        return Jax(jax)
    return Adapter()
