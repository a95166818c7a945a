"""`foveal tune`, and what `foveal bench` says of settings and of the decomposed route."""

from pathlib import Path

import pytest

import foveal
from foveal.bench import report
from foveal.bench.results import DecomposedPoint, Measurement, Results

ROW = 'b = 1, sq = 8, sk = 200, h = 2, d = 32, dtype = "f16"'
TUNE = ("tune", "--table", "table.toml", "--backend", "cpu")


@pytest.fixture(autouse=True)
def _table(cli):
    Path("table.toml").write_text(
        f'[mine]\n"[bold]a" = {{ {ROW} }}\nfixed = {{ {ROW}, batch_invariant = true }}\n'
    )
    yield
    cli("tune", "--clear")


def test_tune_shows_before_and_after_and_clear_removes_the_winners(cli):
    outcome = cli(*TUNE, "--all")
    assert outcome.status == 0
    assert "[2/2] mine/fixed: not tuned: batch-invariant" in outcome.err
    candidates, winners = outcome.out.split("Before and after")
    assert "cpu.prefill" in candidates
    assert "cpu.decode" in candidates
    assert all(word in winners for word in ("before", "after", "mine/[bold]a", "Stored in"))
    assert len(list(Path("cache/tuning/routes").iterdir())) == 1
    assert cli("tune", "--clear").status == 0
    assert not Path("cache/tuning/routes").exists()


def test_tune_says_when_nothing_could_be_stored(cli):
    Path("cache").write_text("a file")
    outcome = cli(*TUNE)
    assert outcome.status == 1
    assert "Nothing is stored" in outcome.out


def test_tune_refuses_bad_requests(cli):
    cli(*TUNE, "--time-limit", "nan").assert_refused("--time-limit")
    cli(*TUNE, "absent").assert_refused("absent")
    cli(*TUNE, "--clear").assert_refused("--clear")
    with foveal.configure(tuning=False):
        cli(*TUNE).assert_refused("FOVEAL_TUNING")


def test_bench_prints_a_setting_that_leaked_in(cli, monkeypatch):
    monkeypatch.setenv("FOVEAL_LEFT_OVER", "1")
    with foveal.configure(f16_scores=True):
        cli("bench", "fixed", *TUNE[1:], "--peers", "none", "--no-chart", "-o", "results")
    written = Path("results/results.md").read_text()
    assert "tuning=on, decomposed_tuning=auto, score_budget=2GiB, f16_scores=on" in written
    assert "FOVEAL_LEFT_OVER=1" in written
    cli("bench", "--decomposed", "--backend", "cpu").assert_refused("--decomposed needs")


def test_the_decomposed_table_compares_the_right_times():
    times = {"foveal-untuned": 0.012, "foveal": 0.010, "gemms": 0.030}
    timed = {name: Measurement(error=2e-3, round_seconds=[t]) for name, t in times.items()}
    wrong = {"foveal": Measurement("wrong", "error 1.0")}
    points = [
        DecomposedPoint("g/a", True, 256 << 20, timed, 0.5, 300 << 20),
        DecomposedPoint("g/b", False, 256 << 20, wrong),
    ]
    results = Results("gpu", {}, decomposed=points)
    table, faults = report.summary(results)
    assert " ".join(table.rows[0]) == (
        "g/a f16 256 12.00 ms 10.00 ms 1.20x 500.00 ms 300 2.0e-03 30.00 ms 3.00x"
    )
    assert faults.rows == [["g/b", "foveal", "wrong", "error 1.0"]]
    assert results.has_faults()
    assert '"score_budget": 268435456' in results.as_json()
