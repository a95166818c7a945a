"""foveal.onnx.prepare and `foveal onnx`, on small models. tests/model has a real one."""

import numpy as np
import pytest
from onnx_support import assert_all_close, onnx, open_session
from support import int32, normal

import foveal.onnx
from foveal.cli import main


def fused(names, dtype="f4", outputs=("y",), **attributes):
    """A com.microsoft.Attention of two heads with these optional inputs, and its feeds."""
    width = sum(attributes.get("qkv_hidden_sizes", [16] * 3))
    keys = 5 + 3 * ("past" in names)
    optional = {
        "mask": int32(np.arange(keys) < [[keys], [4]]),
        "past": normal(2, 2, 2, 3, 8),
        "added": normal(1, 2, 5, keys),
    }
    feeds = {"x": normal(2, 5, 16)} | {name: x for name, x in optional.items() if name in names}
    feeds = {name: x if name == "mask" else x.astype(dtype) for name, x in feeds.items()}
    inputs = ["x", "weights", "bias", *(name * (name in names) for name in optional)]
    helper = onnx.helper
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        [
            helper.make_node(
                "Attention",
                inputs,
                outputs,
                "layer",
                domain="com.microsoft",
                num_heads=2,
                **attributes,
            )
        ],
        "graph",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in feeds.items()
        ],
        [helper.make_tensor_value_info(name, element, None) for name in outputs],
        [
            onnx.numpy_helper.from_array(normal(16, width).astype(dtype) / 4, "weights"),
            onnx.numpy_helper.from_array(normal(width).astype(dtype), "bias"),
        ],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), feeds


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize(
    ("names", "options"),
    [
        ((), {"scale": 0.2}),
        (("mask", "added"), {"qkv_hidden_sizes": [8, 8, 32], "mask_filter_value": -3.0}),
        (("mask", "past"), {"unidirectional": 1, "outputs": ("y", "present")}),
    ],
)
def test_a_node_with_its_projection_is_taken_over(dtype, names, options):
    model, feeds = fused(names, dtype, **options)
    before = model.SerializeToString()
    prepared = foveal.onnx.prepare(model)
    assert (prepared.served, prepared.left, model.SerializeToString()) == (("layer",), (), before)
    assert served_as_it_is(model, feeds) == [True]


def served_as_it_is(model, feeds):
    """Which calls Foveal computes. The results are those without it."""
    expected = open_session(model, with_foveal=False).run(None, feeds)
    with foveal.trace() as calls:
        results = open_session(model, threads=2).run(None, feeds)
    assert_all_close(results, expected, 1e-4 if results[0].dtype == "f4" else 4e-3)
    return [bool(call.route) for call in calls]


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize(
    ("mask", "is_served"),
    [
        ([5, 2], True),
        ([5, 2, 0, 5, 10, 0, 5, 7], True),
        (normal(2, 5) > 0, True),
        (normal(2, 5, 5) > 0, True),
        ([5, 4, 1, 2], False),
        ([[1], [0]], False),
    ],
)
def test_each_kind_of_mask_index(mask, is_served, unidirectional):
    sizes = {"qkv_hidden_sizes": [8, 8, 32], "unidirectional": unidirectional}
    model, feeds = fused(("mask",), **sizes)
    model.graph.input[1].type.tensor_type.ClearField("shape")
    assert served_as_it_is(model, feeds | {"mask": int32(mask)}) == [is_served]


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_a_node_with_a_past_is_handed_over(dtype):
    model, feeds = fused(("mask", "past"), dtype, outputs=("y", "present"))
    model.graph.input[1].type.tensor_type.ClearField("shape")
    assert served_as_it_is(model, feeds | {"mask": int32([8, 7, 1, 2])}) == [False]


@pytest.mark.parametrize("tokens", [1, 7, 101])
def test_weights_of_any_size_that_are_given_with_each_run(tokens):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1]>
        graph (float[2, s, 37] x, float[37, 450] w, float[450] b) => (float[2, s, 150] y) {
            y = com.microsoft.Attention <num_heads = 5> (x, w, b)
        }""")
    feeds = {"x": normal(2, tokens, 37), "w": normal(37, 450) / 6, "b": normal(450)}
    assert served_as_it_is(model, feeds) == [True]


def test_each_node_that_is_left_has_a_reason():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>
        graph (float[1, 2, 3, 8] x, float[1, 3, 16] t, float[16, 48] w, float[48] b, int32[n] ends,
               bool chosen) => (float[1, 2, 3, 8] y) {
            a, , , scores = Attention (x, x, x)
            ranged = com.microsoft.Attention <num_heads = 2> (t, w, b, ends)
            weights = Softmax (scores)
            product = MatMul (weights, a)
            y = If (chosen) <
                then_branch = yes () => (float[1, 2, 3, 8] nested) { nested = Attention (x, x, x) },
                else_branch = no () => (float[1, 2, 3, 8] same) { same = Identity (product) }>
        }""")
    prepared = foveal.onnx.prepare(model)
    assert prepared.served == ("nested", "ranged")
    causes = {"a": "scores", "weights": "spelled out"}
    assert [(name, causes[name] in reason) for name, reason in prepared.left] == [
        (name, True) for name in causes
    ]
    assert str(prepared).startswith("Foveal serves 2 of 4 attention nodes.")


def test_the_command(tmp_path, capsys):
    model, feeds = fused(())
    given, written = str(tmp_path / "model.onnx"), str(tmp_path / "prepared.onnx")
    onnx.save(model, given, save_as_external_data=True, size_threshold=0)
    assert main(["onnx", given, "-o", given]) == 2
    assert main(["onnx", given, "-o", str(tmp_path / "absent" / "prepared.onnx")]) != 0
    assert f"no folder {tmp_path / 'absent'}" in capsys.readouterr().err
    assert main(["onnx", given, "-o", written]) == 0
    assert "Foveal serves 1 of 1 attention nodes." in capsys.readouterr().out
    expected = open_session(onnx.load(given), with_foveal=False).run(None, feeds)
    assert_all_close(open_session(onnx.load(written)).run(None, feeds), expected)
