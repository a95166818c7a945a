"""A record of attention calls. docs/guide/trace.md is its manual."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from foveal import _core


@dataclass(frozen=True)
class TracedCall:
    """One call. If it was left to the framework, `route` is None and `reason` says why."""

    route: str | None
    reason: str | None
    is_backward: bool
    device: str
    dtype: str
    b: int
    sq: int
    sk: int
    h: int
    hkv: int
    d: int
    dv: int
    features: tuple[str, ...]
    hints: tuple[str, ...]


class Trace(Sequence[TracedCall]):
    """The calls so far, in order. It prints as a table with a line for each kind of call."""

    def __init__(self, recorder: _core.Trace) -> None:
        self._recorder = recorder
        self._calls: list[TracedCall] = []

    def _updated(self) -> list[TracedCall]:
        known = len(self._calls)
        self._calls[known:] = [TracedCall(*call) for call in self._recorder.calls(known)]
        return self._calls

    def __len__(self) -> int:
        return len(self._updated())

    def __getitem__(self, index: Any) -> Any:
        return self._updated()[index]

    def __repr__(self) -> str:
        return self._recorder.summary()

    def write_table(self, path: str | PathLike[str]) -> None:
        """Writes the shapes of Foveal's calls as a table for `foveal bench` and `foveal tune`."""
        if not (table := self._recorder.workload_table()):
            raise ValueError("the trace has no call that Foveal computed, expected at least one")
        Path(path).write_text(table, encoding="utf-8")


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Records the attention calls of all threads and front ends, until the block ends."""
    recorder = _core.Trace()
    try:
        yield Trace(recorder)
    finally:
        recorder.stop()
