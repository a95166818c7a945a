"""The routes and devices of this build, and the planner's choice among them."""

from dataclasses import dataclass
from typing import Any

from foveal import _core
from foveal._cache import Quantized
from foveal._frameworks import Array


@dataclass(frozen=True)
class RouteInfo:
    """One way to compute attention. `evidence` is "hardware", "emulated" or "compiled", and
    `features` are the options and formats that it serves."""

    name: str
    summary: str
    evidence: str
    features: tuple[str, ...] = ()


@dataclass(frozen=True)
class DeviceInfo:
    """A device such as "cpu" or "cuda:0", its product name and the routes that it can run."""

    device: str
    name: str
    routes: tuple[str, ...]


@dataclass(frozen=True)
class Verdict:
    """A route's answer to a call. `reason` says why it declined or lost."""

    route: str
    evidence: str
    accepts: bool
    reason: str


@dataclass(frozen=True)
class Explanation:
    """The planner's choice. `route` is None if every route declined."""

    route: str | None
    device: str
    verdicts: tuple[Verdict, ...]

    def __str__(self) -> str:
        lines = [f"{self.route or 'no route'} on {self.device}"]
        for verdict in self.verdicts:
            outcome = f"{'lost' if verdict.accepts else 'declined'}: {verdict.reason}"
            chosen = verdict.route == self.route
            lines.append(
                f"  {verdict.route} ({verdict.evidence}) {'chosen' if chosen else outcome}"
            )
        return "\n".join(lines)


def explain(
    q: Array | Quantized, k: Array | Quantized, v: Array | Quantized, **options: Any
) -> Explanation:
    """The route that `attention` would take, and why each other route declined or lost."""
    route, device, verdicts = _core.explain(q, k, v, options)
    return Explanation(route or None, device, tuple(Verdict(*verdict) for verdict in verdicts))


def routes() -> list[RouteInfo]:
    """Every route in this build, whether or not its device is present."""
    return [
        RouteInfo(name, summary, evidence, tuple(features))
        for name, summary, evidence, features in _core.routes()
    ]


def devices() -> list[DeviceInfo]:
    """Every device that this build can use."""
    return [DeviceInfo(device, name, tuple(names)) for device, name, names in _core.devices()]


def check() -> None:
    """Waits for every GPU that Foveal has used, and raises what its kernels found out of range.

    Lengths, offsets, pages and indices in device memory are checked as a call runs. Without this,
    the device's next call raises the `ValueError`.
    """
    _core.check()


def num_threads() -> int:
    """How many threads the CPU routes use."""
    return _core.num_threads()


def set_num_threads(count: int) -> None:
    """Sets `num_threads()`. Zero restores the default: FOVEAL_NUM_THREADS, else the usable CPUs."""
    _core.set_num_threads(count)
