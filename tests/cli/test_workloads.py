"""Workload tables, and the work that a row stands for."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from foveal.bench.cpu_rig import CpuRig
from foveal.bench.operands import stored, working_set
from foveal.bench.recorded import recording_for
from foveal.bench.workload import Workload, visible_pairs
from foveal.bench.workload_table import SHIPPED_TABLE, load, select

TABLE = load(SHIPPED_TABLE)
ROWS = {w.name: w for w in TABLE}
ROW = 'b = 1, sq = 2, sk = 2, h = 2, d = 8, dtype = "f32"'
SMALL = Workload(b=3, sq=6, sk=40, h=4, hkv=2, d=32, dv=32, dtype="f16", causal=True)


@pytest.mark.parametrize(
    ("row", "tflops", "gigabytes"),
    [
        ("gpu-prefill/llama-8k", 743, 227),
        ("gpu-prefill/gemma-window", 605, 915),
        ("gpu-prefill/mla-prefill", 694, 678),
        ("gpu-serving/packed-prompts", 500, 901),
        ("gpu-serving/paged-mixed", 217, 1967),
        ("gpu-wide/mla-decode", 592, 2592),
        ("gpu-wide/bert-bias", 197, 900),
        ("gpu-quantized/llama-8k-fp8", 967, 206.4),
    ],
)
def test_work_and_traffic_give_the_rates_that_were_recorded(row, tflops, gigabytes):
    w = ROWS[row]
    seconds = recording_for("NVIDIA H100 80GB HBM3").rows[w].best_us / 1e6
    assert w.flops() / seconds / 1e12 == pytest.approx(tflops, rel=0.003)
    assert w.traffic() / seconds / 1e9 == pytest.approx(gigabytes, rel=0.003)


def test_recorded_times_apply_only_to_their_device_and_shape():
    assert recording_for("NVIDIA H100 PCIe") is None
    recorded = recording_for("NVIDIA H100 80GB HBM3").rows
    assert len(recorded) == 78
    assert replace(ROWS["gpu-prefill/vit"], b=1) not in recorded


def test_rows_are_chosen_by_group_name_or_pattern():
    def chosen(*names):
        return [w.name for w in select(TABLE, names, [w for w in TABLE if w.group == "edge"])]

    assert chosen("bert-bias") == ["edge/bert-bias"]
    assert chosen("siglip", "gpu-wide/bert-bias", "siglip") == [
        "gpu-prefill/siglip",
        "gpu-wide/bert-bias",
    ]
    assert chosen("full-*") == ["gpu-prefill/full-d64", "gpu-prefill/full-d128"]
    assert len(chosen("gpu-decode,gpu-serving")) == 10


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_table_saved_on_windows_is_read(tmp_path, encoding):
    path = tmp_path / "table.toml"
    path.write_text(f"['café']\r\nr = {{ {ROW.replace('f32', 'Float32')} }}\r\n", encoding)
    sizes = {"b": 1, "sq": 2, "sk": 2, "h": 2, "hkv": 2, "d": 8, "dv": 8}
    assert load(path) == [Workload(group="café", row="r", dtype="f32", **sizes)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no rows"),
        ("[g", "not valid TOML"),
        ("[g.r]\nb =\xa01", r"(at line 2, column 4) in 'b =\xa01'"),
        ('[g.r]\nb = "1"', "without quotes"),
        (f"r = {{ {ROW} }}", "not a group"),
        ("[g]\nr = { b = 1 }", "g/r: the row lacks sq"),
        (f"[g]\nr = {{ {ROW}, casual = true }}", "'casual' is not a field"),
        (f"[g]\nr = {{ {ROW}, fp8_q = true }}", "expected bf16 with fp8_q"),
        (f'[g]\nr = {{ {ROW}, causal = "no" }}', "expected true or false"),
        (f"[g]\nr = {{ {ROW}, hkv = 3 }}", "multiple of hkv"),
        (f"[g]\nr = {{ {ROW}, dv = 2000 }}", "from 1 to 1024"),
        (f"[g]\nr = {{ {ROW}, topk = 3 }}", "expected at most sk"),
        (f'[g]\nr = {{ {ROW}, out_format = "fp8" }}', "multiple of 128"),
        (f"[g]\nr = {{ {ROW}, tree = true }}", "tree, which needs page"),
        (f"[g]\nr = {{ {ROW}, page = 2, prefix = 1 }}", "multiple of page"),
        (f'[g]\nr = {{ {ROW}, pattern = "frames" }}', "needs a span"),
        (f"[g]\nr = {{ {ROW}, sdpa = true, ragged = true }}", "does not go with ragged"),
        (f"[g]\nllama-3.1 = {{ {ROW} }}", "put quotes"),
    ],
)
def test_a_bad_table_is_refused(cli, text, cause):
    Path("table.toml").write_text(text, "utf-8")
    cli("bench", "--table", "table.toml").assert_refused("table.toml", cause)


def test_input_sets_exceed_the_caches_and_share_no_memory():
    w = replace(SMALL, sk=1 << 16, kv_shared=True)
    sets = working_set(w, CpuRig())
    assert sum(s.q.nbytes + stored(s.k).nbytes for s in sets) > 200e6
    assert not np.may_share_memory(sets[0].k, sets[-1].k)
    assert np.may_share_memory(sets[-1].k, sets[-1].v)


@pytest.mark.parametrize(
    "fields",
    [{"causal": False, "topk": 1024}, {"window": 64}, {"sk": 16, "page": 8192}],
    ids=str,
)
def test_a_row_that_reads_little_of_its_cache_takes_no_more_memory(fields):
    w = replace(SMALL, **{"b": 1, "sq": 1, "sk": 8192, "d": 64, "dv": 64} | fields)
    assert 200e6 < sum(s.k.nbytes + s.v.nbytes for s in working_set(w, CpuRig())) < 210e6


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 4, (2, 5), (100, 0)])
def test_visible_pairs_are_those_of_the_mask(causal, window):
    queries, keys, starts = np.random.default_rng(0).integers([0, 0, -15], 15, (50, 3)).T
    before, after = (window - 1,) * 2 if isinstance(window, int) else window or (99, 99)
    expected = sum(
        p - before <= j <= p + (0 if causal else after)
        for sq, sk, start in zip(queries, keys, starts, strict=True)
        for p in range(start, start + sq)
        for j in range(sk)
    )
    assert visible_pairs(queries, keys, starts, causal, window) == expected
