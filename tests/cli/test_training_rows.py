"""The shipped rows with a backward pass, shrunk."""

from dataclasses import replace

import pytest

from foveal.bench import timing, training
from foveal.bench.cpu_rig import CpuRig
from foveal.bench.race import Case, contenders_on, race_row
from foveal.bench.workload_table import SHIPPED_TABLE, load

ROWS = {w.row: replace(w, sq=40, sk=40) for w in load(SHIPPED_TABLE) if w.train}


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


@pytest.mark.parametrize("wrong", [1, 2, 3])
@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_gradient_is_noticed(wrong, factor):
    case = Case(ROWS["smol"], CpuRig())
    results = list(training.enter(case.workload, case.sets).calls[0]())
    results[wrong] *= factor
    assert not case.check(results).share <= 1
