"""Choosing a route and its variant by measurement. docs/guide/tuning.md describes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from foveal import _core
from foveal._cache import Quantized
from foveal._frameworks import Array


@dataclass(frozen=True)
class Candidate:
    """A variant of a route, with the seconds of one call or the reason why it was `skipped`."""

    route: str
    tile: int
    splits: int
    seconds: float | None
    skipped: str

    @property
    def name(self) -> str:
        return f"{self.route} ({self.tile}, {self.splits})"


@dataclass(frozen=True)
class Tuning:
    """`seconds` is what the tuning took. Unless `saved`, only this process knows the winner."""

    candidates: tuple[Candidate, ...]
    winner: Candidate
    seconds: float
    saved: bool

    @property
    def untuned(self) -> Candidate:
        """What the call ran before."""
        return self.candidates[0]


def tune(
    q: Array | Quantized,
    k: Array | Quantized,
    v: Array | Quantized,
    *,
    time_limit: float = 10.0,
    progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> Tuning:
    """Times every way to serve this call of `attention`, and stores the winner for calls like it.

    No array is written, not even `out`. No candidate is started after `time_limit` seconds.
    `progress(done, total)` is told of each candidate.
    """
    rows, winner, seconds, saved = _core.tune(q, k, v, options, time_limit, progress)
    candidates = tuple(Candidate(*row) for row in rows)
    return Tuning(candidates, candidates[winner], seconds, saved)


def clear_tuning() -> None:
    """Removes every stored winner, from this process and from the cache folder."""
    _core.clear_tuning()
