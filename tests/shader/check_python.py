"""check_python.py BACKEND: the package and its command line, with the back end on the model."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np

import foveal

(backend,) = sys.argv[1:]

random = np.random.default_rng(0)
for queries, route in [(70, "prefill"), (1, "decode")]:
    shapes = [(2, queries, 4, 64), (2, 600, 2, 64), (2, 600, 2, 64)]
    operands = [random.standard_normal(shape).astype(np.float16) for shape in shapes]
    assert foveal.explain(*operands, causal=True, backend=backend).route == f"{backend}.{route}"
    out = foveal.attention(*operands, causal=True, backend=backend)
    on_cpu = foveal.attention(*(x.astype(np.float32) for x in operands), causal=True)
    errors = np.linalg.norm(out - on_cpu, axis=-1) / np.linalg.norm(on_cpu, axis=-1)
    assert errors.mean() <= 4.5e-4, errors.mean()

evidence = {r.name: r.evidence for r in foveal.routes() if r.name.startswith(backend)}
assert set(evidence.values()) == {"emulated"}, evidence

root = Path(__file__).parents[2]
rows = runpy.run_path(str(root / "scripts/feature_table.py"))["rows"]()
stale = set(rows) - set((root / "docs/guide/features.md").read_text().splitlines())
assert not stale, stale

# One route stands for the others, which the conformance suite has judged on such cases.
route = f"{backend}.decode"
foveal.record_check(route, passed=False)
command = [sys.executable, "-m", "foveal", "doctor", route, "--json", "--time-limit", "3000"]
report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
(finding,) = (f for f in report["routes"] if f["device"] == f"{backend}:0")
assert finding["status"] == "passed", finding
assert finding["cases"] >= 100, finding
assert foveal.has_passed(route)
