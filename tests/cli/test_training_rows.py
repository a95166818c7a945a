"""The shipped rows with a backward pass, shrunk."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from foveal.bench import timing, training
from foveal.bench.cpu_rig import CpuRig
from foveal.bench.race import Case, contenders_on, race_row
from foveal.bench.workload_table import SHIPPED_TABLE, load

SHRUNK = [replace(w, b=3, sq=40, sk=40) for w in load(SHIPPED_TABLE) if w.train]
ROWS = {w.row: w for w in SHRUNK if w.group == "edge-train"}
GPU_ROWS = {w.row: replace(w, window=w.window and 9) for w in SHRUNK if w.group == "gpu-train"}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(timing, "MAX_INPUT_SETS", 2)
    monkeypatch.setattr(timing, "BURST_SECONDS", 1e-6)
    monkeypatch.setattr(timing.EagerTimer, "rest", lambda _: None)


@pytest.mark.parametrize("row", ROWS)
def test_foveal_and_pytorch_are_checked_and_timed(row):
    pytest.importorskip("torch")
    names = contenders_on(ROWS[row], ["torch", "torch-fold", "ort"])
    results = race_row(lambda _: None, names, ROWS[row], "cpu", None)
    assert {name: m.status for name, m in results.items()} == {"foveal": "ok", "torch": "ok"}


@pytest.mark.parametrize("row", ["llama-8k-same", "packed", "oss-window", "triangle"])
def test_a_gpus_row_runs_on_the_device_that_is_present(row):
    torch = pytest.importorskip("torch")
    backend, peer = ("cuda", "cudnn") if torch.cuda.is_available() else ("cpu", "torch")
    stream = torch.cuda.stream(torch.cuda.Stream()) if backend == "cuda" else nullcontext()
    with stream:  # The rig changes the stream.
        results = race_row(lambda _: None, ["foveal", peer], GPU_ROWS[row], backend, None)
    assert results["foveal"].status == "ok"
    assert results[peer].status in ("ok", "declined")


@pytest.mark.parametrize("row", ["packed", "oss-window", "t5-bias"])
def test_a_gpus_exact_gradients_are_the_references(row):
    pytest.importorskip("torch")
    from foveal.bench.cuda_rig import TorchArrays

    rig = TorchArrays("cpu")
    rig.memory_bytes = 1 << 30
    exact = {}
    for rig.backend in "cpu", "cuda":
        exact[rig.backend] = Case(GPU_ROWS[row], rig).check._exact
    for ours, reference in zip(exact["cuda"], exact["cpu"], strict=True):
        np.testing.assert_allclose(ours, reference, atol=1e-6)


@pytest.mark.parametrize("wrong", [1, 2, 3])
@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_gradient_is_noticed(wrong, factor):
    case = Case(ROWS["smol"], CpuRig())
    results = list(training.enter(case.workload, case.sets).calls[0]())
    results[wrong] *= factor
    assert not case.check(results).share <= 1
