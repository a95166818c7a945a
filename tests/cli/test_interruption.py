"""Ctrl-C ends each command in the middle of its work, with status 130 and no traceback."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

#: Far less than the interrupted work would take.
PATIENCE_SECONDS = 20


@pytest.fixture
def interrupted(tmp_path):
    """Signals the whole process group, as a terminal does, once a line starts with `marker`."""

    def run(arguments, marker, signal_number=signal.SIGINT, status=130):
        with subprocess.Popen(
            [sys.executable, "-m", "_foveal_command", *arguments.split()],
            cwd=tmp_path,
            env=os.environ | {"FOVEAL_CACHE_DIR": str(tmp_path), "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A shell starts its background jobs, and so perhaps pytest, with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            try:
                assert any(line.startswith(marker) for line in process.stdout)
                time.sleep(0.1)  # Into the next step.
                os.killpg(process.pid, signal_number)
                # The pipe closes only when the children have ended too.
                rest = process.communicate(timeout=PATIENCE_SECONDS)[0]
            finally:
                process.kill()
        assert process.returncode == status
        assert "Traceback" not in rest
        return rest

    return run


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_bench_keeps_what_it_measured(interrupted, tmp_path, signal_number):
    row = 'b = 1, h = 1, d = 16, dtype = "f32"'
    (tmp_path / "table.toml").write_text(
        f"[g]\nshort = {{ {row}, sq = 4, sk = 4 }}\nlong = {{ {row}, sq = 600000, sk = 600000 }}\n"
    )
    arguments = "bench --table table.toml --backend cpu --peers none --threads 1 -o ."
    assert "Stopped early" in interrupted(arguments, "[1/2]", signal_number)
    stored = json.loads((tmp_path / "results.json").read_text())
    assert not stored["complete"]
    assert stored["rows"][0]["contenders"]["foveal"]["status"] == "ok"


def test_start_up(interrupted, tmp_path):
    """The folder's own module takes the place of one that the package imports."""
    (tmp_path / "ml_dtypes.py").write_text("import time\nprint('importing')\ntime.sleep(60)\n")
    assert interrupted("devices", "importing", status=-signal.SIGINT) == ""


def test_doctor(interrupted):
    assert "Routes" not in interrupted("doctor cpu", "[1/")


def test_run_writes_nothing(interrupted, tmp_path):
    x = np.ones((1, 600_000, 1, 16), np.float16)
    np.savez(tmp_path / "in.npz", q=x, k=x, v=x)
    interrupted("run in.npz --threads 1", "route")
    assert [path.name for path in tmp_path.iterdir()] == ["in.npz"]
