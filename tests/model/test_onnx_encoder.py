"""examples/onnx_encoder.py on a real model, beside ONNX Runtime's own attention."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

import foveal.onnx

EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_encoder.py"


def test_both_sessions_agree():
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
    path = example.hf_hub_download(example.MODEL, "onnx/model.onnx")
    model = onnx.load(path)
    model.graph.input.append(onnx.helper.make_tensor_value_info("unread", 1, []))
    prepared = foveal.onnx.prepare(model)
    assert prepared.model.graph.input.pop().name == "unread"
    assert (len(prepared.served), prepared.left) == (6, ())
    sessions = example.open_sessions(path, prepared, threads=2)
    padded_on_the_left = {name: x[:, ::-1] for name, x in example.random_batch([9, 4]).items()}
    for batch in *map(example.random_batch, ([200], [40, 17, 1])), padded_on_the_left:
        with foveal.trace() as calls:
            theirs, _, ours = (x.run(None, batch)[0] for x in sessions)
        np.testing.assert_allclose(ours, theirs, atol=1e-4, equal_nan=False)
        assert [bool(call.route) for call in calls] == [True] * 6


def test_the_optimizers_default_nodes_are_taken_over():
    from onnxruntime.transformers import optimizer

    example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
    path = example.hf_hub_download(example.MODEL, "onnx/model.onnx")
    model = optimizer.optimize_model(path, opt_level=0).model
    assert sum(node.op_type == "Attention" for node in model.graph.node) == 6
    sessions = example.open_sessions(path, foveal.onnx.prepare(model), threads=1)
    with foveal.trace() as calls:
        theirs, _, ours = (x.run(None, example.random_batch([20, 7]))[0] for x in sessions)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, equal_nan=False)
    assert [bool(call.route) for call in calls] == [True] * 6
