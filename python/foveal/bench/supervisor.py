"""Has a worker take each measurement, and turns its failures into results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from foveal.bench import call_cost, decomposed, memory
from foveal.bench.race import contenders_on, race_row
from foveal.bench.results import DecomposedPoint, Measurement, MemoryPoint
from foveal.bench.rigs import open_rig
from foveal.bench.worker import Progress, TaskError, Worker
from foveal.bench.workload import Workload

Measurements = dict[str, Measurement]


@dataclass
class Supervisor:
    worker: Worker
    backend: str
    route: str | None

    def describe_device(self) -> tuple[str, dict[str, str]]:
        return self.worker.run(_describe, self.backend)

    def row(self, w: Workload, peers: Sequence[str], progress: Progress) -> Measurements:
        return self.race(race_row, contenders_on(w, peers), w, progress=progress)

    def call_cost(self, progress: Progress) -> Measurements:
        return self.race(
            call_cost.race_calls, call_cost.contenders(self.backend), progress=progress
        )

    def memory(self, progress: Progress) -> Iterator[MemoryPoint]:
        for phase in ("prefill", "decode"):
            for tokens in memory.TOKENS:
                progress(f"{phase}, {tokens} tokens")
                if self.backend == "cpu":
                    self.worker.stop()  # A used heap would serve the call from what it has freed.
                try:
                    yield self.worker.run(memory.measure, phase, tokens, self.backend, self.route)
                except TaskError as error:
                    yield MemoryPoint(phase, tokens, "failed", str(error))

    def decomposed(self, w: Workload, progress: Progress) -> Iterator[DecomposedPoint]:
        run = partial(self.worker.run, progress=progress)
        try:
            peer = run(decomposed.measure_peer, w, self.backend)
        except TaskError as error:
            peer = Measurement("failed", str(error))
        for budget, f16_scores in product(decomposed.BUDGETS, (False, True)):
            try:
                point = run(decomposed.measure, w, self.backend, f16_scores, budget)
            except TaskError as error:
                failure = {"foveal": Measurement("failed", str(error))}
                point = DecomposedPoint(w.name, f16_scores, budget, failure)
            point.contenders["gemms"] = peer
            yield point

    def race(
        self,
        task: Callable[..., Measurements],
        names: Sequence[str],
        *arguments: Any,
        progress: Progress,
    ) -> Measurements:
        """When a peer fails, the others start again without it. Foveal's failure ends the race."""
        results: Measurements = {}
        while "foveal" not in results and (left := [n for n in names if n not in results]):
            try:
                results |= self.worker.run(
                    task, left, *arguments, self.backend, self.route, progress=progress
                )
            except TaskError as error:
                results[error.step or left[0]] = Measurement("failed", str(error))
        return {name: results[name] for name in names if name in results}


def _describe(_: Progress, backend: str) -> tuple[str, dict[str, str]]:
    rig = open_rig(backend)
    return rig.device_name, rig.settings()
