"""What a call from Python costs when it has almost nothing to compute."""

import importlib.util
from collections.abc import Sequence
from functools import partial

import foveal
from foveal.bench.contender import Contender, Entry, chosen_route
from foveal.bench.operands import Operands, random_operands
from foveal.bench.peers import peer_named
from foveal.bench.race import Case, race
from foveal.bench.results import Measurement
from foveal.bench.rigs import open_rig
from foveal.bench.timing import EagerTimer
from foveal.bench.worker import Progress
from foveal.bench.workload import Workload

DESCRIPTION = "One query over 16 keys, 2 heads of 64, f32 on the CPU and bf16 on a GPU."


def contenders(backend: str) -> list[str]:
    with_tensors = ["foveal", "torch"] if importlib.util.find_spec("torch") else []
    return with_tensors + (["foveal-numpy"] if backend == "cpu" else [])


def race_calls(
    progress: Progress, names: Sequence[str], backend: str, route: str | None
) -> dict[str, Measurement]:
    rig = open_rig(backend)
    dtype = "f32" if backend == "cpu" else "bf16"
    case = Case(Workload(b=1, sq=1, sk=16, h=2, hkv=2, d=64, dv=64, dtype=dtype), rig)
    case.sets = [random_operands(case.workload, rig)]
    known: dict[str, Contender] = {
        "foveal": partial(_enter_with_tensors, route=route),
        "torch": peer_named("torch").enter,
        "foveal-numpy": partial(_enter, route=route),
    }
    field = {name: (known[name], case) for name in names}
    return race(field, partial(EagerTimer, wait=rig.wait), progress)


def _enter(_: Workload, sets: Sequence[Operands], route: str | None) -> Entry:
    (call,) = sets
    attend = partial(foveal.attention, call.q, call.k, call.v, route=route)
    return Entry([attend], route=chosen_route(call, route=route))


def _enter_with_tensors(w: Workload, sets: Sequence[Operands], route: str | None) -> Entry:
    from foveal.bench.peers.torch_inputs import as_tensor

    return _enter(w, [Operands(*map(as_tensor, (s.q, s.k, s.v))) for s in sets], route)
