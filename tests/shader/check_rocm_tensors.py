"""check_rocm_tensors.py LIBAMDHIP64: tensors are read in place, on the caller's stream.

A ROCm build of PyTorch needs such a GPU, so the little of it that Foveal calls is stood in for.
"""

import contextlib
import ctypes
import math
import sys
from types import SimpleNamespace

import numpy as np

import foveal

ROCM, DEVICE, STREAM = 10, 1, 0x5000
hip = ctypes.CDLL(sys.argv[1])
pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    device, is_cuda, is_mps, requires_grad = DEVICE, True, False, False

    def __init__(self, shape, dtype):
        size, memory = math.prod(shape) * np.dtype(dtype).itemsize, ctypes.c_void_p()
        hip.hipMallocAsync(ctypes.byref(memory), ctypes.c_size_t(size), ctypes.c_void_p(STREAM))
        self.values = np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(memory.value))

    def __dlpack_device__(self):
        return ROCM, DEVICE

    def __dlpack__(self, stream):
        assert stream == STREAM
        capsule = self.values.__dlpack__()
        device = (ctypes.c_int32 * 2).from_address(pointer_in(capsule, b"dltensor") + 8)
        device[:] = self.__dlpack_device__()
        return capsule

    def is_neg(self):
        return False

    def detach(self):
        return self

    def new_empty(self, shape, dtype):
        return Tensor(shape, dtype)


sys.modules["torch"] = SimpleNamespace(
    Tensor=Tensor,
    int32=np.int32,
    autograd=SimpleNamespace(graph=SimpleNamespace(increment_version=lambda _: None)),
    empty_like=lambda like: Tensor(like.values.shape, like.values.dtype),
    cuda=SimpleNamespace(
        current_stream=lambda _: SimpleNamespace(cuda_stream=STREAM),
        device_of=contextlib.nullcontext,
    ),
)

# Its keys are split, so the workspace is a tensor too.
operands = [Tensor((1, *shape, 64), np.float32) for shape in [(1, 4), (900, 1), (900, 1)]]
random = np.random.default_rng(0)
for tensor in operands:
    tensor.values[...] = random.standard_normal(tensor.values.shape)
out = foveal.attention(*operands)
on_cpu = foveal.attention(*(tensor.values for tensor in operands))
np.testing.assert_allclose(out.values, on_cpu, atol=1e-6)
assert hip.foveal_has_used_only(ctypes.c_void_p(STREAM))
