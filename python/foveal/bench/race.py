"""Checks contenders against float64, and then times the right ones in turns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from foveal import UnsupportedError
from foveal.bench import training
from foveal.bench.check import Check
from foveal.bench.contender import Contender, DeclinedError, enter_foveal
from foveal.bench.operands import Operands, working_set
from foveal.bench.peers import peer_named
from foveal.bench.results import Measurement
from foveal.bench.rig import Rig
from foveal.bench.rigs import open_rig
from foveal.bench.timing import ENGINE_LAYERS, Call, Timer, take_turns
from foveal.bench.worker import Progress, first_line
from foveal.bench.workload import Workload

SAMPLED_ROWS = 48
#: A peer that rounds more often than Foveal may is still a peer.
PEER_ERROR_ALLOWANCE = 4


@dataclass
class Case:
    """A workload's inputs and expected result, made when the first contender needs them."""

    workload: Workload
    rig: Rig

    @cached_property
    def sets(self) -> list[Operands]:
        return working_set(self.workload, self.rig)

    @cached_property
    def check(self) -> Check | training.TrainingCheck:
        first = self.sets[0]
        options = first.options | {"out_format": self.workload.out_format}
        check = Check(replace(first, options=options), SAMPLED_ROWS, self.rig.download)
        if self.workload.train:
            return training.TrainingCheck(self.workload, first, check, self.rig)
        return check


def contenders_on(w: Workload, peers: Sequence[str]) -> list[str]:
    """Where a row quantizes or promises invariance, what that gains or costs counts too."""
    if w.topk or (w.sinks and not w.train) or w.out_rotary or w.out_format:
        peers = []
    if w.train:
        peers = [name for name in peers if peer_named(name).trains]
    if w == w.plain():
        return ["foveal", *peers]
    able = [] if w.batch_invariant else [n for n in peers if w.cache in peer_named(n).caches]
    return ["foveal", *([] if w.engine else ["foveal-plain"]), *able]


def race_row(
    progress: Progress, names: Sequence[str], w: Workload, backend: str, route: str | None
) -> dict[str, Measurement]:
    rig = open_rig(backend)
    rig.release()
    case = Case(w, rig)
    own: Contender = partial(training.enter if w.train else enter_foveal, route=route)
    if w.sdpa and route is None and backend != "webgpu":
        from foveal.bench import drop_in  # Only these rows need PyTorch.

        own = drop_in.enter
    ours = {"foveal": (own, case), "foveal-plain": (own, Case(w.plain(), rig))}
    field = {name: ours.get(name) or (peer_named(name).enter, case) for name in names}
    return race(field, rig.timer, progress)


def race(
    field: Mapping[str, tuple[Contender, Case]],
    make_timer: Callable[[Sequence[Call]], Timer],
    progress: Progress,
) -> dict[str, Measurement]:
    """`progress` hears the name of each contender before it runs."""
    results: dict[str, Measurement] = {}
    timers: dict[str, Timer] = {}
    for name, (contender, case) in field.items():
        progress(name)
        try:
            entry = contender(case.workload, case.sets)
            layers = math.ceil(ENGINE_LAYERS / len(entry.calls)) if case.workload.engine else 1
            timer = (entry.timer or make_timer)([*entry.calls] * layers)
        except (DeclinedError, UnsupportedError) as refusal:
            results[name] = Measurement("declined", first_line(refusal))
            continue
        accuracy = case.check(entry.restore(timer.output))
        error = accuracy.mean_error
        allowance = 1 if name.startswith("foveal") else PEER_ERROR_ALLOWANCE
        if error <= entry.error_bound if entry.error_bound else accuracy.share <= allowance:
            results[name] = Measurement(route=entry.route, error=error)
            timers[name] = timer
        else:
            bound = entry.error_bound or accuracy.bound * allowance
            reason = f"mean error {error:.1e} (bound {bound:.1e}), worst {accuracy.worst_error:.1e}"
            results[name] = Measurement("wrong", reason, entry.route, error)
    for name, seconds in take_turns(timers, progress).items():
        results[name].round_seconds = seconds
    return results
