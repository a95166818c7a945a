"""ONNX Runtime's WebGPU provider, timed by the timestamps that its profiler puts on each kernel."""

import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from foveal.bench.contender import DeclinedError, Entry
from foveal.bench.operands import Operands
from foveal.bench.peers import ort
from foveal.bench.timing import REST_SECONDS, ROUNDS, Call
from foveal.bench.workload import Workload

_CALLS_IN_ROUND = 10
#: Its kernels keep f16 rows in f16 throughout.
_F16_ERROR_BOUND = 2e-2


def enter(w: Workload, sets: Sequence[Operands]) -> Entry:
    first = sets[0]
    options = {name: np.asarray(value) for name, value in first.options.items()}
    on_host = Operands(first.q.numpy(), first.k.numpy(), first.v.numpy(), options)
    node, (arrays,) = ort.operator_for(w, [on_host])
    folder = tempfile.TemporaryDirectory()
    settings = onnxruntime.SessionOptions()
    settings.enable_profiling = True
    settings.profile_file_prefix = str(Path(folder.name, "profile"))
    session = ort.session_for(node, arrays, "WebGpuExecutionProvider", settings)
    # Binding copies the inputs, so each set has memory of its own on the device.
    bindings = [_bind(session, arrays) for _ in sets]
    return Entry(
        [partial(session.run_with_iobinding, binding) for binding in bindings],
        lambda out: out.reshape(w.b, w.sq, w.h, w.dv),
        node.op_type,
        _F16_ERROR_BOUND if w.dtype == "f16" else None,
        partial(_ProfiledTimer, session, bindings[0], folder),
    )


def _bind(session: Any, arrays: ort.Arrays) -> Any:
    binding = session.io_binding()
    for port in session.get_inputs():
        binding.bind_cpu_input(port.name, arrays[port.name])
    for port in session.get_outputs():
        binding.bind_output(port.name, "webgpu")
    session.run_with_iobinding(binding)
    # From now on a cache is both past and present, so only the new keys are copied into it.
    for port, value in zip(session.get_outputs(), binding.get_outputs(), strict=True):
        binding.bind_ortvalue_output(port.name, value)
        if port.name.startswith("present_"):
            binding.bind_ortvalue_input(port.name.replace("present_", "past_"), value)
    return binding


class _ProfiledTimer:
    """A session gives its profile only once, so all rounds run at the start."""

    def __init__(
        self,
        session: Any,
        binding: Any,
        folder: tempfile.TemporaryDirectory[str],
        calls: Sequence[Call],
    ) -> None:
        turns = itertools.cycle(calls)
        for _ in range(ROUNDS):
            time.sleep(REST_SECONDS)
            for call in itertools.islice(turns, _CALLS_IN_ROUND):
                call()
        self.output: NDArray[Any] = binding.copy_outputs_to_cpu()[0]
        with folder:
            events = json.loads(Path(session.end_profiling()).read_text())
        self._rounds = iter(_round_seconds([e for e in events if e["cat"] == "Api"], len(calls)))

    def rest(self) -> None:
        """The rounds have had their rests."""

    def burst(self) -> float:
        return next(self._rounds)


def _round_seconds(kernels: list[dict[str, Any]], sets: int) -> list[float]:
    """A call's time is the sum of its kernels', without the gaps between them."""
    if not kernels:
        raise DeclinedError("ran no kernel on the GPU")
    # Every call ends with the same kernel, and each set had one call while it was bound.
    ends = [n + 1 for n, kernel in enumerate(kernels) if kernel["name"] == kernels[-1]["name"]]
    calls = [sum(k["dur"] for k in kernels[a:b]) / 1e6 for a, b in itertools.pairwise([0, *ends])]
    if len(calls) != sets + ROUNDS * _CALLS_IN_ROUND:
        raise DeclinedError("its profile does not tell its calls apart")
    firsts = range(sets, len(calls), _CALLS_IN_ROUND)
    return [statistics.fmean(calls[first : first + _CALLS_IN_ROUND]) for first in firsts]
