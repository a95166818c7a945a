"""Exact, fused attention for inference."""

from foveal import _core
from foveal._attention import attention, merge, reference, workspace_bytes
from foveal._cache import Quantized, Rotary, append, dequantize, quantize
from foveal._core import Step, UnsupportedError
from foveal._doctor import Checkup, cache_dir, check_route, has_passed, record_check
from foveal._routes import (
    DeviceInfo,
    Explanation,
    RouteInfo,
    Verdict,
    devices,
    explain,
    num_threads,
    routes,
    set_num_threads,
)

__version__: str = _core.version

__all__ = [
    "Checkup",
    "DeviceInfo",
    "Explanation",
    "Quantized",
    "Rotary",
    "RouteInfo",
    "Step",
    "UnsupportedError",
    "Verdict",
    "append",
    "attention",
    "cache_dir",
    "check_route",
    "dequantize",
    "devices",
    "explain",
    "has_passed",
    "merge",
    "num_threads",
    "quantize",
    "record_check",
    "reference",
    "routes",
    "set_num_threads",
    "workspace_bytes",
]
