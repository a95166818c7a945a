"""`foveal bench`: what is timed, what is reported, and what a failure costs."""

import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from foveal.bench import memory, timing
from foveal.bench.check import Check
from foveal.bench.contender import DeclinedError, Entry, enter_foveal
from foveal.bench.cpu_rig import CpuRig
from foveal.bench.operands import random_operands
from foveal.bench.peers import libggml, peer_named
from foveal.bench.race import Case, contenders_on, race
from foveal.bench.results import Measurement
from foveal.bench.supervisor import Supervisor
from foveal.bench.worker import Worker
from foveal.bench.workload import Workload

SMALL = Workload(b=1, sq=6, sk=40, h=4, hkv=2, d=32, dv=32, dtype="f32", causal=True)
ROW = 'b = 1, sq = 4, sk = 32, h = 2, d = 32, dtype = "f16"'
TABLE = f"""[mine]
"a|<b>[bold]$x_" = {{ {ROW} }}
vast = {{ b = 1000000, sq = 1, sk = 16000000, h = 64, d = 512, dtype = "f32" }}
small-cache = {{ {ROW}, cache = "q8_0" }}
"""


def test_a_run_writes_its_files_and_a_failed_row_loses_no_other(cli):
    Path("table.toml").write_text(TABLE)
    outcome = cli("bench", "--table", "table.toml", "--peers", "none", "-o", "results")
    assert outcome.status == 1
    stored = json.loads(Path("results/results.json").read_text())
    first, vast, cached = (row["contenders"] for row in stored["rows"])
    assert stored["complete"]
    assert len(first["foveal"]["round_seconds"]) == 5
    assert 0 < first["foveal"]["error"] < 4.5e-4
    assert vast["foveal"]["status"] == "failed"
    assert "at most half" in vast["foveal"]["reason"]
    assert [m["status"] for m in cached.values()] == ["ok", "ok"]
    assert stored["geometric_means"] == {"mine": None}
    assert "[3/3] mine/small-cache" in outcome.err
    assert "a|<b>[bold]$x_" in outcome.out
    assert r"| a\|\<b\>\[bold\]\$x\_ |" in Path("results/results.md").read_text()
    assert Path("results/results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("lama-8k", "no group or row"),
        ("--backend cpu --peers cudnn", "not a peer on cpu"),
        ("--backend cpu --decomposed", "needs a CUDA GPU"),
        ("--decomposed --peers cudnn", "its own route and peer"),
    ],
)
def test_a_mistyped_name_is_refused_before_anything_runs(cli, flags, cause):
    cli("bench", *flags.split()).assert_refused(cause)
    assert not Path("bench-results").exists()


def test_only_right_results_are_timed(monkeypatch):
    def off_by_a_little(w, sets):
        return replace(enter_foveal(w, sets), restore=lambda out: out * 1.001)

    def unwritten(w, sets):
        return Entry([lambda: np.full_like(sets[0].q, np.nan)])

    def unwilling(w, sets):
        raise DeclinedError("not today")

    monkeypatch.setattr(timing, "MAX_INPUT_SETS", 2)
    case = Case(SMALL, CpuRig())
    field = {f.__name__: (f, case) for f in (enter_foveal, off_by_a_little, unwritten, unwilling)}
    results = race(field, timing.EagerTimer, lambda _: None).values()
    assert [m.status for m in results] == ["ok", "wrong", "wrong", "declined"]
    assert [len(m.round_seconds) for m in results] == [5, 0, 0, 0]


def test_a_quantized_row_is_raced_against_the_peers_that_read_its_cache():
    def rivals(**fields):
        return contenders_on(replace(SMALL, **fields), ["torch", "ggml"])[1:]

    assert rivals() == ["torch", "ggml"]
    assert rivals(cache="q4_0") == ["foveal-plain", "ggml"]
    assert rivals(cache="fp8") == rivals(cache="q4_0", batch_invariant=True) == ["foveal-plain"]


def test_ggml_says_what_is_wrong_with_its_setting(cli, monkeypatch):
    monkeypatch.delenv("FOVEAL_GGML", raising=False)
    cli("bench", "--backend", "cpu", "--peers", "ggml").assert_refused("FOVEAL_GGML")
    monkeypatch.setenv("FOVEAL_GGML", "absent.so")
    with pytest.raises(ValueError, match=r"FOVEAL_GGML is 'absent\.so', expected libggml-cpu"):
        libggml.library.__wrapped__()


def eventful_race(progress, names, backend, route):
    for name in names:
        progress(name)
        if name == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "raises":
            raise RuntimeError("illegal address\nand advice")
    return dict.fromkeys(names, Measurement())


def lineage(_):
    return os.getppid(), sys.orig_argv


def test_a_worker_is_a_new_program():
    """On macOS a process that comes from a fork can lose its connection to Metal's compiler."""
    with Worker(time_limit=60) as child:
        parent, command = child.run(lineage)
    assert parent == os.getpid(), "it comes from a fork server"
    assert command != sys.orig_argv, "it is a fork"


def test_a_peer_that_crashes_or_raises_costs_only_its_own_result():
    names = ["foveal", "crashes", "raises", "sound"]
    with Worker(time_limit=60) as child:
        results = Supervisor(child, "cpu", None).race(eventful_race, names, progress=print)
    assert [m.status for m in results.values()] == ["ok", "failed", "failed", "ok"]
    assert "signal 9" in results["crashes"].reason
    assert results["raises"].reason == "RuntimeError: illegal address"


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_the_memory_figure_sees_memory_that_a_call_gives_back():
    assert 90e6 < CpuRig().peak_bytes(lambda: np.ones(100_000_000, np.uint8).size) < 110e6
    point = memory.measure(print, "decode", 40960, "cpu", None)
    assert point.input_bytes == (2 + 2 * 40960) * 64 * 4
    assert point.peak_bytes < point.input_bytes


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("torch", {"sq": 40}),
        ("torch", {"window": 5, "bias": True, "dtype": "bf16"}),
        ("torch", {"b": 3, "sq": 40, "causal": False, "pattern": "causal-padded"}),
        ("torch-fold", {}),
        ("torch-fold", {"b": 2, "bias": "heads"}),
        ("gemms", {"b": 2, "bias": "all"}),
        ("gemms", {"sq": 40, "causal": False, "pattern": "frames", "span": 7}),
        ("gemms", {"b": 2, "kv_shared": True, "dv": 16, "bias": True}),
        ("ort", {"window": 5}),
        ("ort", {"hkv": 4, "causal": False, "bias": True}),
        ("ggml", {"b": 2, "window": 5}),
        ("ggml", {"sq": 70, "sk": 90, "dtype": "f16", "bias": True, "dv": 64}),
        ("ggml", {"sq": 1, "sk": 600, "dtype": "bf16", "kv_shared": True}),
        ("ggml", {"sq": 1, "dtype": "f16", "cache": "q8_0"}),
        ("ggml", {"dtype": "f16", "cache": "q4_0"}),
    ],
    ids=str,
)
def test_peers_compute_the_same_function(name, fields):
    peer, w = peer_named(name), replace(SMALL, **fields)
    if missing := peer.missing():
        pytest.skip(f"needs {' and '.join(missing)}")
    call = random_operands(w, CpuRig())
    entry = peer.enter(w, [call])
    accuracy = Check(call, 48)(entry.restore(entry.calls[0]()))
    assert accuracy.worst_error < (1e-5 if w.dtype == "f32" else entry.error_bound or 1e-2)
