"""What Foveal's operators have in common: their registration, and PyTorch's threads."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from foveal import _core
from foveal._schema import Options


def register(name: str, schema: str, compute: Any, shapes: Any) -> None:
    """Piece by piece, since the checks that `custom_op` adds cost more than a small call."""
    torch.library.define(name, schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(name, "default", compute)
    torch.library.register_fake(name, shapes)


def with_threads(options: Options, like: Tensor) -> Options:
    if not like.is_cpu:
        return options
    return {**options, "_threads": _pytorch_threads(torch.get_num_threads())}


@functools.cache
def _pytorch_threads(count: int) -> _core.OpenMpPool | None:
    """None, which is Foveal's own pool, for a PyTorch without OpenMP."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    address = ctypes.cast(parallel, ctypes.c_void_p).value if parallel else None
    return _core.OpenMpPool(address, count) if address else None
