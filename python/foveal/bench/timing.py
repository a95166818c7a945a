"""How contenders are timed: in short turns, so that heat and neighbours affect all alike."""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

ROUNDS = 5
BURST_SECONDS = 0.020
REST_SECONDS = 0.050
#: Calls rotate over copies of their inputs that together exceed this, to defeat the caches.
WORKING_SET_BYTES = 200_000_000
MAX_INPUT_SETS = 1024
#: A graph makes its own schedule, so an engine's has a model's layers to share it.
ENGINE_LAYERS = 32


Call = Callable[[], Any]


class Timer(Protocol):
    #: The result of one of the calls that are timed.
    output: Any

    def rest(self) -> None:
        """Leaves the device idle for REST_SECONDS."""

    def burst(self) -> float:
        """Runs for about BURST_SECONDS and returns the seconds that a call took."""


class EagerTimer:
    """Times calls by the wall clock. `wait` returns once queued work is done."""

    def __init__(self, calls: Sequence[Call], wait: Call = lambda: None) -> None:
        self._calls = itertools.cycle(calls)
        self._wait = wait
        self.output = next(self._calls)()
        self._count = 1
        # The first guess comes from one cold call, so the second is much better.
        for _ in range(2):
            seconds = self.burst()
            self._count = repeats_in_burst(seconds)
            if self._count == 1:
                break

    def rest(self) -> None:
        """Also waits up to a second for another contender's thread pool to stop spinning."""
        time.sleep(REST_SECONDS - 0.01)
        for _ in range(100):
            before = time.process_time()
            time.sleep(0.01)
            if time.process_time() - before < 0.002:
                return

    def burst(self) -> float:
        self._wait()
        start = time.perf_counter()
        for call in itertools.islice(self._calls, self._count):
            call()
        self._wait()
        return (time.perf_counter() - start) / self._count


def repeats_in_burst(seconds: float) -> int:
    return math.ceil(BURST_SECONDS / max(seconds, 1e-7))


def input_sets(bytes_per_set: int) -> int:
    return min(WORKING_SET_BYTES // bytes_per_set + 1, MAX_INPUT_SETS)


def take_turns(
    timers: Mapping[str, Timer], progress: Callable[[str], None]
) -> dict[str, list[float]]:
    """Each round's seconds a call."""
    rounds: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(ROUNDS):
        for name, timer in timers.items():
            progress(name)
            timer.rest()
            rounds[name].append(timer.burst())
    return rounds
