"""The results of `foveal bench`: their ratios, their chart, and opening them again."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from foveal.bench import chart, report
from foveal.bench.recorded import recording_for
from foveal.bench.results import DecomposedPoint, Measurement, Results, RowResult, load
from foveal.bench.workload import Workload

SMALL = Workload(b=1, sq=6, sk=40, h=4, hkv=2, d=32, dv=32, dtype="f32", causal=True)
RELEASED = Path(__file__).with_name("results_of_0.1.0.json")


def test_measured_and_recorded_speedups_are_kept_apart(tmp_path):
    device = "NVIDIA H100 80GB HBM3"
    recorded = recording_for(device).rows
    w = next(w for w in recorded if w.row == "llama-8k")
    contenders = {
        "foveal": Measurement(round_seconds=[9, 740.1e-6, 1e-6]),
        "cudnn": Measurement(round_seconds=[901.5e-6 * 1.1]),
        "fa2": Measurement(round_seconds=[1600e-6]),
        "gemms": Measurement("wrong", error=float("inf")),
    }
    results = Results(device, {}, rows=[RowResult(w, contenders, recorded[w])])
    report.save(results, tmp_path)
    chart.draw(results, tmp_path / "results.png")
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert (row["best_peer"], row["speedup"]) == ("cudnn", pytest.approx(1.34, abs=0.005))
    assert (row["recorded"]["best"], row["recorded"]["speedup"]) == ("fa3", pytest.approx(1))
    markdown = (tmp_path / "results.md").read_text()
    assert load(tmp_path / "results.json").rows[0].recorded == recorded[w]
    assert "| fa3 | 740.1 us | 1.00x | cudnn | 1.10x |" in markdown


def test_the_plain_row_beside_a_quantized_one_is_rated_by_its_own_bytes(tmp_path):
    w = replace(SMALL, sq=1, sk=1_000_000, dtype="f16", cache="fp8")
    second = Measurement(round_seconds=[1.0])
    row = RowResult(w, {"foveal": second, "foveal-plain": second})
    report.save(Results("a device", {}, rows=[row]), tmp_path)
    markdown = (tmp_path / "results.md").read_text()
    assert "| foveal | 1.00 s | 0.512 | 0.128 |" in markdown
    assert "| foveal-plain | 1.00 s | 0.512 | 0.256 |" in markdown


def test_a_row_that_no_peer_serves_is_in_no_mean_and_has_no_bar():
    one, two, eight = (Measurement(round_seconds=[seconds]) for seconds in (1.0, 2.0, 8.0))
    rows = [
        RowResult(SMALL, {"foveal": one, "torch": two}),
        RowResult(replace(SMALL, cache="fp8"), {"foveal": one, "foveal-plain": eight}),
    ]
    stored = json.loads(Results("a device", {}, rows=rows).as_json())
    assert stored["geometric_means"] == {"": pytest.approx(2)}
    alone = stored["rows"][1]
    assert (alone["best_peer"], alone["speedup"], alone["plain_speedup"]) == (None, None, 8)
    axes = Figure().add_subplot()
    chart._draw_group("group", rows, axes)
    assert [bar.get_width() for bar in axes.patches] == [1, 2, 0]
    assert axes.get_title() == "group: geometric mean (1 of 2) 2.00x"


def test_a_chart_of_other_results_does_not_stay(tmp_path):
    (tmp_path / "results.png").write_text("an earlier run")
    report.save(load(RELEASED), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["results.json", "results.md"]


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, part in parts for at, leaf in leaves(part, (*path, key)).items()}


def test_a_released_results_file_opens_whole():
    then = leaves(json.loads(RELEASED.read_text()))
    now = leaves(json.loads(load(RELEASED).as_json()))
    # That release counted Foveal's plain run as a peer.
    changed = {("rows", 1, "best_peer"), ("rows", 1, "speedup"), ("geometric_means", "mine")}
    assert {path for path, value in then.items() if now[path] != value} == changed
    assert now["rows", 1, "plain_speedup"] == then["rows", 1, "speedup"]


def test_decomposed_points_are_read_back(tmp_path):
    point = DecomposedPoint("row", True, 1 << 28, {"gemms": Measurement("failed", "why")}, 0.5, 9)
    results = Results("a device", {}, decomposed=[point])
    report.save(results, tmp_path)
    assert load(tmp_path / "results.json") == results


def test_without_matplotlib_the_tables_are_printed_and_the_chart_can_follow(cli, monkeypatch):
    shutil.copy(RELEASED, "results.json")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        outcome = cli("bench", "--show", "results.json")
    assert outcome.status == 0
    for text in ("24.1 us", "1.75x", "Extra memory", "foveal-numpy", "pip install matplotlib"):
        assert text in outcome.out
    assert not Path("results.png").exists()
    assert cli("bench", "--show", ".").status == 0
    assert Path("results.png").read_bytes().startswith(b"\x89PNG")
    assert Path("results.json").read_bytes() == RELEASED.read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("}", "", "is not JSON"),
        ("foveal-bench", "foveal-doctor", "is not a results.json"),
        ('"version": 1', '"version": 2', "has version 2, expected 1"),
        ('"round_seconds"', '"rounds"', "is damaged"),
        ('"sk": 64', '"sk": "many"', "is damaged"),
    ],
)
def test_a_bad_results_file_is_refused(cli, old, new, cause):
    Path("results.json").write_text(RELEASED.read_text().replace(old, new))
    cli("bench", "--show", "results.json").assert_refused("results.json", cause)
