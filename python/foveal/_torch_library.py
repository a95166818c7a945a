"""What Foveal's operators have in common: their registration, and PyTorch's threads."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from foveal import _core
from foveal._schema import Options

_GOMP_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
#: Its address, or 0 for a PyTorch without OpenMP.
PARALLEL = ctypes.cast(_GOMP_PARALLEL, ctypes.c_void_p).value or 0


def register(name: str, schema: str, compute: Any, shapes: Any) -> None:
    """Piece by piece, since the checks that `custom_op` adds cost more than a small call."""
    torch.library.define(name, schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(name, "default", compute)
    torch.library.register_fake(name, shapes)


def is_intercepted() -> bool:
    """Whether a compiler, a tracer, a mode or a transform wants to see PyTorch's operators."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )


def with_threads(options: Options, like: Tensor) -> Options:
    if not like.is_cpu:
        return options
    return {**options, "_threads": _pytorch_threads(torch.get_num_threads())}


@functools.cache
def _pytorch_threads(count: int) -> _core.OpenMpPool | None:
    """None, which is Foveal's own pool, for a PyTorch without OpenMP."""
    return _core.OpenMpPool(PARALLEL, count) if PARALLEL else None
