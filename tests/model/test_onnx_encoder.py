"""examples/onnx_encoder.py on a real model, beside ONNX Runtime's own attention."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_encoder.py"


def test_both_sessions_agree():
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
    model = example.load_model()
    assert sum(node.op_type == "MultiHeadAttention" for node in model.graph.node) == 6
    sessions = example.open_sessions(model, threads=2)
    for lengths in [200], [40, 17, 1]:
        theirs, ours = (x.run(None, example.random_batch(lengths))[0] for x in sessions)
        np.testing.assert_allclose(ours, theirs, atol=1e-4, equal_nan=False)
        assert not np.array_equal(ours, theirs)
