"""Exact, fused attention for inference."""

from foveal import _core
from foveal._attention import attention, merge, reference, workspace_bytes
from foveal._cache import Quantized
from foveal._core import UnsupportedError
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
    "RouteInfo",
    "UnsupportedError",
    "Verdict",
    "attention",
    "cache_dir",
    "check_route",
    "devices",
    "explain",
    "has_passed",
    "merge",
    "num_threads",
    "record_check",
    "reference",
    "routes",
    "set_num_threads",
    "workspace_bytes",
]
