"""The shipped rows for engines, masks and other scores, shrunk to run on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import foveal
from foveal.bench import timing
from foveal.bench.contender import enter_foveal
from foveal.bench.cpu_rig import CpuRig
from foveal.bench.operands import CAPTURE, dense_mask, random_operands, stored, working_set
from foveal.bench.race import contenders_on, race_row
from foveal.bench.workload_table import SHIPPED_TABLE, load

GROUPS = ("gpu-engine", "gpu-masks", "gpu-block-masks", "gpu-scores")
ROWS = {w.row: w for w in load(SHIPPED_TABLE) if w.group in GROUPS}


def shrunk(row):
    w = ROWS[row]
    return replace(
        w,
        b=min(w.b, 4),
        sq=70 if w.sq == w.sk else min(w.sq, 7),
        sk=70,
        h=2 * min(w.h // w.hkv, 2),
        hkv=min(w.hkv, 2),
        window=w.window and 9,
        span=w.span and 8,
        prefix=w.prefix and 32,
        prefixes=w.prefixes and 2,
    )


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(timing, "MAX_INPUT_SETS", 2)
    monkeypatch.setattr(timing, "BURST_SECONDS", 1e-6)
    monkeypatch.setattr(timing.EagerTimer, "rest", lambda _: None)


@pytest.mark.parametrize("row", ROWS)
def test_a_shrunken_row_is_checked_and_timed(row):
    w = shrunk(row)
    if w.sdpa:
        pytest.importorskip("torch")
    names = contenders_on(w, ["torch"] if w.sdpa else [])
    results = race_row(lambda _: None, names, w, "cpu", None)
    assert {name: m.status for name, m in results.items()} == dict.fromkeys(names, "ok")
    assert "foveal-plain" not in names


@pytest.mark.parametrize("row", [row for row, w in ROWS.items() if w.pattern])
def test_a_pattern_s_work_is_that_of_its_mask(row):
    w = shrunk(row)
    pairs = np.broadcast_to(dense_mask(w), (w.b, w.h, w.sq, w.sk)).sum()
    assert w.flops() == 2 * (w.d + w.dv) * pairs


@pytest.mark.parametrize(
    ("row", "microseconds"),
    [
        ("fp8-decode", 179),
        ("mla-fp8", 51),
        ("oss-decode", 23),
        ("system-prompt", 56),
        ("rollouts", 177),
        ("padded-prompts", 137),
        ("documents", 250),
        ("video-frames", 1121),
        ("sparse-blocks", 282),
        ("t5-bias", 25),
        ("sam-global", 190),
    ],
)
def test_work_and_traffic_give_an_h100_s_floor(row, microseconds):
    w = ROWS[row]
    floor = max(w.flops() / 800e6, w.traffic() / 3050e3)
    assert floor == pytest.approx(microseconds, abs=0.6)


def test_the_sequences_of_a_group_share_their_prefix_and_no_other_page():
    call = random_operands(shrunk("rollouts"), CpuRig())
    table, lengths = call.options["page_table"], call.options["kv_lengths"]
    assert lengths.tolist() == [42, 51, 61, 70]
    pages = [set(row[: -(-keys // 16)]) for row, keys in zip(table, lengths, strict=True)]
    assert (pages[0] & pages[1], pages[2] & pages[3]) == (set(table[0, :2]), set(table[3, :2]))
    assert not pages[1] & pages[2]
    assert set.union(*pages) == set(range(len(call.k)))


def test_a_draft_token_sees_the_context_and_its_ancestors():
    w = shrunk("draft-tree")
    mask = random_operands(w, CpuRig()).options["mask"][..., : w.sk]
    assert np.flatnonzero(mask[1, 0, 5]).tolist() == [*range(63), 63, 65, 68]
    assert w.flops() == 2 * (w.d + w.dv) * w.h * mask.sum()


def test_every_copy_of_a_cache_keeps_its_layout():
    last = working_set(shrunk("heads-first"), CpuRig())[-1]
    assert last.k.swapaxes(1, 2).flags.c_contiguous
    last = working_set(shrunk("mla-fp8"), CpuRig())[-1]
    assert last.k.scales.size == 1
    assert np.shares_memory(stored(last.k), stored(last.v))


def test_a_captured_row_has_the_layer_in_each_sequence():
    w = replace(next(w for w in load(SHIPPED_TABLE) if w.captured), b=2)
    call, layer = random_operands(w, CpuRig()), load_file(CAPTURE)
    assert (call.q == layer["q"]).all()
    assert (call.k == layer["k"]).all()


def test_other_scores_change_only_what_they_name():
    normal, peaked, rising = (
        random_operands(replace(shrunk(row), dtype="f32"), CpuRig())
        for row in ("normal", "q-times-4", "rising")
    )
    assert np.array_equal(peaked.q, 4 * normal.q)
    assert np.array_equal(rising.k[..., 1:], normal.k[..., 1:])
    assert (rising.q[..., 0] == 16).all()
    assert rising.k[0, [0, -1], 1, 0].tolist() == [-32, 32]


def test_the_layers_of_an_engine_row_share_one_step():
    w = shrunk("chat-8")
    first, second = enter_foveal(w, working_set(w, CpuRig())).calls
    assert isinstance(first.keywords["step"], foveal.Step)
    assert first.keywords["step"] is second.keywords["step"]
