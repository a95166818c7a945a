"""The memory that a call takes beyond its inputs and output, as sequences grow."""

from dataclasses import replace
from functools import partial

import foveal
from foveal.bench.contender import DeclinedError, chosen_route
from foveal.bench.operands import random_operands
from foveal.bench.results import MemoryPoint
from foveal.bench.rigs import open_rig
from foveal.bench.worker import Progress
from foveal.bench.workload import Workload

TOKENS = (4096, 10240, 20480, 40960)
DESCRIPTION = (
    "One causal sequence: 2 heads over 1 of size 64 in f32 on the CPU, and 32 over 8 of size 128 "
    "in bf16 on a GPU. Peak is measured, beyond the inputs and the output; workspace is what "
    "`foveal.workspace_bytes` announces."
)

_SHAPES = {
    "cpu": Workload(b=1, sq=1, sk=1, h=2, hkv=1, d=64, dv=64, dtype="f32", causal=True),
    "cuda": Workload(b=1, sq=1, sk=1, h=32, hkv=8, d=128, dv=128, dtype="bf16", causal=True),
}


def measure(_: Progress, phase: str, tokens: int, backend: str, route: str | None) -> MemoryPoint:
    def workload(length: int) -> Workload:
        return replace(_SHAPES[backend], sq=length if phase == "prefill" else 1, sk=length)

    rig = open_rig(backend)
    call = random_operands(workload(tokens), rig)
    try:
        chosen = chosen_route(call, route=route)
    except DeclinedError as refusal:
        return MemoryPoint(phase, tokens, "declined", str(refusal))
    options = {**call.options, "route": route}
    # A short call first, so that loading code and starting threads are not counted.
    short = random_operands(workload(256), rig)
    foveal.attention(short.q, short.k, short.v, **options)
    attend = partial(foveal.attention, call.q, call.k, call.v, out=rig.copy(call.q), **options)
    return MemoryPoint(
        phase,
        tokens,
        route=chosen,
        input_bytes=call.q.nbytes + call.k.nbytes + call.v.nbytes,
        workspace_bytes=foveal.workspace_bytes(call.q, call.k, call.v, **options),
        peak_bytes=rig.peak_bytes(attend),
    )
