"""check_mps_tensors.py LIBFOVEAL: PyTorch's `mps` tensors are read and written in place.

They need a Mac, so the little of PyTorch that Foveal calls is stood in for.
"""

import contextlib
import copy
import ctypes
import math
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np

import foveal

METAL = 8
new_buffer = ctypes.CDLL(sys.argv[1]).foveal_new_metal_buffer
new_buffer.restype, new_buffer.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
queued_writes = []


class MetalArray:
    def __init__(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.buffer = new_buffer(size)
        self.start = ctypes.c_void_p.from_address(self.buffer).value
        self.values = np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(self.start))

    def __getitem__(self, key):
        view = copy.copy(self)
        view.values = self.values[key]
        return view

    def __dlpack_device__(self):
        return METAL, 0

    def __dlpack__(self):
        capsule = self.values.__dlpack__()
        # DLTensor's data, device, and after three more words its offset.
        words = (ctypes.c_uint64 * 6).from_address(pointer_in(capsule, b"dltensor"))
        words[0], words[1], words[5] = self.buffer, METAL, self.values.ctypes.data - self.start
        return capsule


class Tensor(MetalArray):
    is_cuda, is_mps, requires_grad = False, True, False

    def is_neg(self):
        return False

    def detach(self):
        return self

    def new_empty(self, shape, dtype):
        return Tensor(shape, dtype)


def synchronize():
    while queued_writes:
        np.copyto(*queued_writes.pop())


def refusal(*operands):
    try:
        foveal.attention(*operands)
    except ValueError as error:
        return str(error)
    return "none"


sys.modules["torch"] = torch = SimpleNamespace(
    __version__="2.10.0",
    Tensor=Tensor,
    int32=np.int32,
    float32=np.float32,
    autograd=SimpleNamespace(graph=SimpleNamespace(increment_version=lambda _: None)),
    empty_like=lambda like: Tensor(like.values.shape, like.values.dtype),
    cuda=SimpleNamespace(device_of=contextlib.nullcontext),
    mps=SimpleNamespace(synchronize=synchronize),
)

# Three views of one buffer, which PyTorch has yet to fill. The split keys need a workspace.
fused = Tensor((1, 900, 6, 64), np.float32)
values = np.random.default_rng(0).standard_normal(fused.values.shape, np.float32)
queued_writes.append((fused.values, values))
views = [np.s_[:, 7:8, :4], np.s_[:, :, 4:5], np.s_[:, :, 5:]]
operands = [fused[view] for view in views]
out = foveal.attention(*operands)
on_cpu = foveal.attention(*(values[view] for view in views))
np.testing.assert_allclose(out.values, on_cpu, atol=1e-6)
foveal.attention(*operands, out=fused[:, 9:10, :4])
np.testing.assert_array_equal(fused.values[:, 9:10, :4], out.values)

assert "q is in a Metal buffer" in refusal(*[MetalArray((1, 1, 1, 64), np.float32)] * 3)
torch.__version__ = "2.9.1"
assert "PyTorch 2.9.1" in refusal(*operands)

script = (
    "import foveal, numpy; foveal.attention(*numpy.ones((3, 1, 1, 1, 8), 'f'), backend='metal')"
)
old = os.environ | {"FOVEAL_MODEL_MACOS": "13"}
said = subprocess.run(
    [sys.executable, "-c", script], env=old, capture_output=True, text=True
).stderr
assert "it needs macOS 14 or later, and this is macOS 13" in said, said
