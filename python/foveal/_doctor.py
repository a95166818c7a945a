"""Checking a route on this machine's own device, and the records of those that passed."""

from dataclasses import dataclass
from pathlib import Path

from foveal import _core


@dataclass(frozen=True)
class Checkup:
    """`error` is the largest mean error of a case, as a share of the contract's tolerance."""

    route: str
    device: str
    cases: int
    error: float
    failures: tuple[str, ...]
    passed: bool


def _device_index(route: str, device: str | None) -> int:
    if device is None:
        return 0
    backend = route.partition(".")[0]
    kind, colon, index = device.partition(":")
    if kind != backend or (colon and not (index.isdecimal() and len(index) < 10)):
        raise ValueError(f"device is {device!r}, expected a {backend} device for route {route!r}")
    return int(index or 0)


def check_route(route: str, device: str | None = None) -> Checkup:
    """Holds a route against the reference for a few seconds, and records nothing.

    A faulty route may hang or crash, so `foveal doctor` calls this in a child process.
    """
    name, cases, error, failures, passed = _core.check_route(route, _device_index(route, device))
    return Checkup(route, name, cases, error, tuple(failures), passed)


def record_check(route: str, device: str | None = None, *, passed: bool) -> None:
    """Records that a route passed, for this version and model of device, or withdraws that."""
    _core.record_check(route, _device_index(route, device), passed)


def has_passed(route: str, device: str | None = None) -> bool:
    """Whether a record says so. The planner then trusts the route as if tested on hardware."""
    return _core.has_passed(route, _device_index(route, device))


def cache_dir() -> Path | None:
    """Holds doctor's records and tuning: FOVEAL_CACHE_DIR, else the user's cache folder if any."""
    return _core.cache_dir()
