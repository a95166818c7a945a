"""`foveal.tune` and the settings. tests/tuning checks the decisions and the cache."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import assert_close

import foveal


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path))
    yield
    foveal.clear_tuning()


def operands(keys=300, d=128):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((1, n, 2, d), np.float32) for n in (20, keys, keys)]


def python(code, **variables):
    command = [sys.executable, "-c", f"import foveal, numpy as np\n{code}"]
    return subprocess.Popen(
        command,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize(
    "options",
    [{"causal": True, "return_lse": True}, {"out_format": "fp8"}, {"out_format": "nvfp4"}],
)
def test_tune_times_every_candidate_and_the_winner_is_used(options):
    reports = []
    tuning = foveal.tune(*operands(), **options, progress=lambda *report: reports.append(report))
    count = len(tuning.candidates)
    assert count > 1
    assert reports == [(done, count) for done in range(count + 1)]
    assert [c.skipped for c in tuning.candidates] == [""] * count
    assert tuning.saved
    assert 0 < tuning.winner.seconds <= tuning.untuned.seconds
    assert foveal.explain(*operands(), **options).route == tuning.winner.route


def test_tune_keeps_to_a_forced_route_and_leaves_out_alone():
    q, k, v = operands()
    out = np.full_like(q, 7)
    tuning = foveal.tune(q, k, v, out=out, route="cpu.decode")
    assert {candidate.route for candidate in tuning.candidates} == {"cpu.decode"}
    assert (out == 7).all()


@pytest.mark.parametrize("queries", [1, 200])
def test_tune_on_a_gpu_leaves_a_cache_alone_and_its_winner_is_captured(queries):
    torch = pytest.importorskip("torch")
    if not (torch.cuda.is_available() and any(d.device == "cuda:0" for d in foveal.devices())):
        pytest.skip("needs a CUDA device, and a PyTorch that can use it")
    arrays = [
        torch.randn(2, n, heads, 128, device="cuda", dtype=torch.float16)
        for n, heads in ((queries, 8), (3000, 2), (3000, 2))
    ]
    copies = [x.cpu() for x in arrays]
    tuning = foveal.tune(*arrays, causal=True, time_limit=100)
    assert {c.skipped for c in tuning.candidates} == {""}
    assert "cuda.decomposed" in {c.route for c in tuning.candidates}
    assert foveal.explain(*arrays, causal=True).route == tuning.winner.route
    assert all(torch.equal(x.cpu(), copy) for x, copy in zip(arrays, copies, strict=True))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [foveal.attention(*arrays, causal=True, route=r) for r in (None, "cuda.decomposed")]
        with pytest.raises(ValueError, match="capturing"):
            foveal.tune(*arrays)
    graph.replay()
    expected = foveal.reference(*(x.numpy() for x in copies), causal=True)
    for out in outs:
        assert_close(out.cpu().numpy(), expected, "float16")


def test_an_interrupted_tuning_stores_nothing(tmp_path):
    def interrupt(done, _total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        foveal.tune(*operands(), progress=interrupt)
    assert not list(tmp_path.iterdir())


def test_eight_processes_tune_at_once(tmp_path):
    code = "x = np.ones((1, 8, 1, {}), np.float32); assert foveal.tune(x, x, x).saved"
    children = [python(code.format(8 + n)) for n in range(8)]
    assert [child.communicate()[1] for child in children] == [""] * 8
    assert len(list((tmp_path / "tuning" / "routes").iterdir())) == 8


def test_configure_for_a_while_or_not_at_all():
    before = foveal.settings()
    with foveal.configure(score_budget="512MiB", decomposed_tuning=False, f16_scores=True):
        now = foveal.settings()
        assert (now.score_budget, now.decomposed_tuning, now.f16_scores) == (1 << 29, False, True)
    assert foveal.settings() == before
    with pytest.raises(ValueError, match="score_budget is '-1'"):
        foveal.configure(tuning=False, score_budget=-1)
    with pytest.raises(ValueError, match="'budget', expected one of"):
        foveal.configure(budget=1)
    assert foveal.settings() == before


def test_a_malformed_variable_fails_the_first_call_and_not_the_import():
    code = "print('imported'); x = np.ones((1, 1, 1, 8), np.float32); foveal.attention(x, x, x)"
    printed, errors = python(code, FOVEAL_SCORE_BUDGET="lots").communicate()
    assert printed == "imported\n"
    assert "ValueError: FOVEAL_SCORE_BUDGET is 'lots', expected" in errors
