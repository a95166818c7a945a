"""Exact, fused attention."""

from foveal import _core, webgpu
from foveal._attention import attention, merge, reference, workspace_bytes
from foveal._backward import Gradients, attention_backward, reference_backward
from foveal._block_mask import BlockMask
from foveal._cache import Quantized, Rotary, append, copy_pages, dequantize, move_tokens, quantize
from foveal._core import UnsupportedError
from foveal._doctor import Checkup, cache_dir, check_route, has_passed, record_check
from foveal._hadamard import hadamard
from foveal._installed import cmake_dir
from foveal._routes import (
    DeviceInfo,
    Explanation,
    RouteInfo,
    Verdict,
    check,
    devices,
    explain,
    num_threads,
    routes,
    set_num_threads,
)
from foveal._settings import Settings, configure, settings
from foveal._step import Step
from foveal._trace import Trace, TracedCall, trace
from foveal._tuning import Candidate, Tuning, clear_tuning, tune

__version__: str = _core.version

__all__ = [
    "BlockMask",
    "Candidate",
    "Checkup",
    "DeviceInfo",
    "Explanation",
    "Gradients",
    "Quantized",
    "Rotary",
    "RouteInfo",
    "Settings",
    "Step",
    "Trace",
    "TracedCall",
    "Tuning",
    "UnsupportedError",
    "Verdict",
    "append",
    "attention",
    "attention_backward",
    "cache_dir",
    "check",
    "check_route",
    "clear_tuning",
    "cmake_dir",
    "configure",
    "copy_pages",
    "dequantize",
    "devices",
    "explain",
    "hadamard",
    "has_passed",
    "merge",
    "move_tokens",
    "num_threads",
    "quantize",
    "record_check",
    "reference",
    "reference_backward",
    "routes",
    "set_num_threads",
    "settings",
    "trace",
    "tune",
    "webgpu",
    "workspace_bytes",
]
