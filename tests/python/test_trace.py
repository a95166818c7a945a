"""foveal.trace() and FOVEAL_TRACE."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import int32, normal, operands

import foveal
from foveal.bench import operands as bench_operands
from foveal.bench import workload_table
from foveal.bench.rigs import open_rig


def traced(*arrays, **options):
    with foveal.trace() as calls:
        foveal.attention(*arrays, **options)
    (call,) = calls
    return call


def test_a_call_has_its_shapes_and_route():
    arrays, options = operands(dv=8), {"causal": True, "kv_lengths": int32([7, 3])}
    call = traced(*arrays, **options)
    assert call.route == foveal.explain(*arrays, **options).route
    assert (call.b, call.sq, call.sk, call.h, call.hkv, call.d, call.dv) == (2, 5, 7, 4, 2, 16, 8)
    assert (call.device, call.dtype, call.features) == ("cpu", "f32", ("causal", "kv_lengths"))
    assert (call.reason, call.hints, call.is_backward) == (None, (), False)


def test_traces_nest_and_end():
    with foveal.trace() as outer:
        out, lse = foveal.attention(*operands(), return_lse=True)
        assert len(outer) == 1
        with foveal.trace() as inner:
            foveal.attention_backward(*operands(), out, lse, out)
        with pytest.raises(ValueError, match="softcap"):
            foveal.attention(*operands(), softcap=-1)
    foveal.attention(*operands())
    assert [call.is_backward for call in outer] == [False, True]
    assert list(inner) == outer[1:]


KEYS, QUERIES = np.arange(9), np.arange(5)[:, None]


@pytest.mark.parametrize("as_bias", [False, True])
@pytest.mark.parametrize(
    ("visible", "hint"),
    [
        (KEYS >= 0, "leave it out"),
        (KEYS <= QUERIES + 4, "causal=True"),
        (int32([4, 9]).reshape(2, 1, 1, 1) > KEYS, "kv_lengths"),
        (abs(KEYS - QUERIES) < 2, "key_ranges"),
        (KEYS % 2 == 0, None),
        (int32([4, 5, 6, 7]).reshape(4, 1, 1) > KEYS, None),
    ],
)
def test_a_mask_gets_the_hint_that_fits(visible, hint, as_bias):
    bias = np.where(visible, 0, np.finfo("f").min).astype("f")
    hints = traced(*operands(), **({"bias": bias} if as_bias else {"mask": visible})).hints
    assert [hint in text for text in hints] == ([True] if hint else [])


@pytest.mark.parametrize(
    ("visible", "options", "hint"),
    [
        (KEYS <= QUERIES, {"q_start": 0}, "causal=True"),
        (KEYS <= QUERIES + 4, {"q_start": 0}, "key_ranges"),
        (KEYS < 6, {"causal": True}, "key_ranges"),
        (KEYS < 6, {"causal": True, "q_start": 4}, "kv_lengths"),
    ],
)
def test_a_hint_leaves_the_queries_where_they_stand(visible, options, hint):
    (text,) = traced(*operands(), mask=visible, **options).hints
    assert hint in text


def test_other_hints():
    q, k, v = operands()
    assert traced(q, k, v, bias=normal(5, 9)).hints == ()
    assert "copies" in traced(q, k.repeat(2, 2), v.repeat(2, 2)).hints[0]
    assert "not contiguous" in traced(q, np.asfortranarray(k), v).hints[0]


def test_the_summary_has_a_line_for_each_kind():
    q, k, v = operands(sq=1, sk=70)
    with foveal.trace() as calls:
        assert "no attention call" in str(calls)
        for length in range(1, 71):
            foveal.attention(q, k[:, :length], v[:, :length], route="cpu.decode")
        foveal.attention(*operands(), mask=KEYS < 4)
    title, _, decode, prompt, note = str(calls).splitlines()
    assert title == "Foveal computed 71 of 71 attention calls."
    assert decode.split() == ["70", "2", "1", "1-70", "4/2", "16", "f32", "cpu", "cpu.decode"]
    assert prompt.split()[-3:] == ["mask", calls[-1].route, "[1]"]
    assert note == f"[1] {calls[-1].hints[0]}"


def test_lists_of_any_length_are_one_kind(tmp_path):
    with foveal.trace() as calls:
        for length in (5, 7, 6):
            foveal.attention(*operands(), indices=np.zeros((2, 5, length), np.int32))
    assert str(calls).count("indices") == 1
    calls.write_table(tmp_path / "mine.toml")
    assert [row.topk for row in workload_table.load(tmp_path / "mine.toml")] == [7]


def test_the_table_gives_the_benchmark_the_same_calls(tmp_path):
    q, k, v = operands(sq=9, d=32)
    pages = {"page_table": int32([[0], [1]]), "kv_lengths": int32([9, 9])}
    offsets = {"q_offsets": int32([0, 9, 18]), "kv_offsets": int32([0, 9, 18])}
    with foveal.trace() as calls:
        with pytest.raises(ValueError, match="no call that Foveal computed"):
            calls.write_table(tmp_path / "mine.toml")
        foveal.attention(q, k, v, causal=True, window=4, sinks=normal(4))
        foveal.attention(q, k, v, bias=normal(4, 9, 9))
        foveal.attention(q, k, v, mask=KEYS < 4)
        foveal.attention(q[:, :1], *(foveal.quantize(x, "q8_0") for x in (k, v)), **pages)
        foveal.attention(*(x.reshape(18, -1, 32) for x in (q, k, v)), causal=True, **offsets)
        foveal.attention(q, k, v, indices=np.zeros((2, 9, 3), np.int32))
        out, lse = foveal.attention(q, k, v, return_lse=True)
        foveal.attention_backward(q, k, v, out, lse, out)
    calls.write_table(tmp_path / "mine.toml")
    *rows, training = workload_table.load(tmp_path / "mine.toml")
    assert training.train
    for row, call in zip(rows, calls[:-1], strict=True):
        made = bench_operands.random_operands(row, open_rig("cpu"))
        again = traced(made.q, made.k, made.v, **made.options)
        assert (again.b, again.sq, again.sk, again.d) == (call.b, call.sq, call.sk, call.d)
        assert set(call.features) <= set(again.features)


@pytest.mark.parametrize("setting", ["on", "off", "mine.toml"])
def test_the_variable_prints_at_exit(setting, tmp_path):
    script = "import foveal, numpy; x = numpy.ones((1, 3, 2, 8), 'f'); foveal.attention(x, x, x)"
    environment = os.environ | {"FOVEAL_TRACE": setting}
    command = [sys.executable, "-c", script]
    run = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, check=True)
    assert (b"Foveal computed 1 of 1 attention call." in run.stderr) == (setting != "off")
    assert [len(workload_table.load(x)) for x in tmp_path.iterdir()] == [1] * ("." in setting)
