"""A cache folder that Foveal 0.1.0 wrote opens whole. Its files never change."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "cache_of_0.1.0"

# The calls that were tuned, and the route that was recorded.
PROGRAM = """
import numpy as np
import foveal

def report(*operands, **options):
    plan = foveal.explain(*operands, **options)
    print(plan.route, any("tuning measured" in verdict.reason for verdict in plan.verdicts))

q, k = np.ones((1, 40, 4, 64), np.float16), np.ones((1, 300, 2, 64), np.float16)
report(q, k, k, causal=True)
q, k = np.ones((4, 1, 32, 128), np.float32), np.ones((64, 16, 2, 128), np.float32)
table, lengths = np.arange(64, dtype=np.int32).reshape(4, 16), np.full(4, 200, np.int32)
report(q, k, k + 1, page_table=table, kv_lengths=lengths)
print(foveal.has_passed("cpu.decode"), foveal.has_passed("cpu.prefill"))
"""


@pytest.mark.skipif(
    platform.machine() not in {"x86_64", "AMD64"}, reason="the files name an x86 CPU"
)
def test_typical_calls_find_their_winners_and_a_route_its_pass(tmp_path):
    settings = {
        "FOVEAL_CACHE_DIR": str(shutil.copytree(FOLDER, tmp_path / "cache")),
        "FOVEAL_CPU_ISA": "ssse3",
        "FOVEAL_NUM_THREADS": "4",
    }
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, check=True
    )
    assert done.stderr == ""
    assert done.stdout.splitlines() == ["cpu.prefill True", "cpu.decode True", "True False"]
