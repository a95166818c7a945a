"""What tuning, the type of the scores and their budget are worth on the decomposed route."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import foveal
from foveal.bench.contender import Contender, Entry, enter_foveal
from foveal.bench.operands import Operands
from foveal.bench.peers import peer_named
from foveal.bench.race import Case, race
from foveal.bench.results import DecomposedPoint, Measurement
from foveal.bench.rigs import open_rig
from foveal.bench.timing import Call
from foveal.bench.worker import Progress
from foveal.bench.workload import Workload

ROWS = ("gpu-prefill/gemma-d256", "gpu-wide/gemma-global")
#: One that the route's own choice of blocks stays within, and one that cuts them down.
BUDGETS = (2 << 30, 256 << 20)
DESCRIPTION = (
    "Untuned takes the library's first pick for each GEMM. Tuning is what the first call takes "
    "beyond a later one, from an empty tuning cache. Peak is measured, beyond the inputs and the "
    "output. The speedup is of the tuned route over the gemms peer."
)


def measure(
    progress: Progress, w: Workload, backend: str, f16_scores: bool, budget: int
) -> DecomposedPoint:
    rig = open_rig(backend)
    rig.release()
    case = Case(w, rig)
    route = f"{backend}.decomposed"
    point = DecomposedPoint(w.name, f16_scores, budget)

    def seconds_of(call: Call) -> float:
        rig.wait()
        start = time.perf_counter()
        call()
        rig.wait()
        return time.perf_counter() - start

    def contender(tuning: bool) -> Contender:
        # The race captures a contender's calls before it enters the next.
        def enter(w: Workload, sets: Sequence[Operands]) -> Entry:
            foveal.configure(decomposed_tuning=tuning)
            entry = enter_foveal(w, sets, route)
            if tuning:
                first, *later = (seconds_of(entry.calls[0]) for _ in range(4))
                point.tuning_seconds = max(first - statistics.median(later), 0)
            return entry

        return enter

    field = {"foveal-untuned": (contender(False), case), "foveal": (contender(True), case)}
    changes = {"f16_scores": f16_scores, "score_budget": budget, "decomposed_tuning": None}
    with _empty_tuning_cache(), foveal.configure(**changes):
        point.contenders = race(field, rig.timer, progress)
        if point.contenders["foveal"].status == "ok":
            call = case.sets[0]
            attend = partial(foveal.attention, call.q, call.k, call.v, **call.options, route=route)
            point.peak_bytes = rig.peak_bytes(partial(attend, out=attend()))
    return point


def measure_peer(progress: Progress, w: Workload, backend: str) -> Measurement:
    """The gemms peer, allowed all the scores that the device has room for."""
    rig = open_rig(backend)
    rig.release()
    peer = replace(peer_named("gemms"), arguments={"most_scores": rig.memory_bytes // 16})
    return race({"gemms": (peer.enter, Case(w, rig))}, rig.timer, progress)["gemms"]


@contextmanager
def _empty_tuning_cache() -> Iterator[None]:
    """Leaves the user's own as it is. The worker that runs this ends with the benchmark."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FOVEAL_CACHE_DIR"] = folder
        foveal.clear_tuning()
        yield
