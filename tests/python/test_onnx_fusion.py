"""foveal.onnx.prepare on attention that ONNX Runtime's optimizer leaves spelled out."""

import numpy as np
import pytest
from onnx_support import assert_all_close, onnx, open_session
from support import normal

import foveal.onnx

LOWEST = np.finfo(np.float32).min
CONSTANTS = "float half = {0.5}, float zero = {0}, float low = {-1e30}, float mild = {-2}"
END = "w = Softmax <axis = -1> (s) y = MatMul (w, v)"
SCALED = "p = MatMul (q, kt) r = Mul (half, p)"
EAGER = f"{SCALED} s = Add (r, bias) {END}"
SDPA = """a = Mul (q, half) b = Div (kt, half) p = MatMul (a, b) s = Add (bias, p)
    w = Softmax (s) nan = IsNaN (w) safe = Where (nan, zero, w) y = MatMul (safe, v)"""
FOUR = "four = Constant <value_ints = [2, 3, 4, 6]> ()"
THREE = "three = Constant <value_ints = [6, 4, 6]> ()"
BART = f"""{FOUR} {THREE} p = MatMul (q, kt) a = Reshape (p, four) b = Add (a, bias)
    s = Reshape (b, three) w = Softmax (s) c = Reshape (w, four) d = Reshape (c, three)
    y = MatMul (d, v)"""


def feeds_of(q=(2, 3), k=(2, 3), fill=LOWEST):
    bias = normal(4, 6)
    bias[1], bias[2, 3:] = fill, -np.inf
    arrays = {"q": normal(*q, 4, 8), "kt": normal(*k, 8, 6), "v": normal(*k, 6, 5), "bias": bias}
    return arrays | {"shown": normal(6) > 0, "factor": np.float32([-0.3]), "flag": np.array(True)}


def model_of(body, feeds, opset=17, outputs=("y",)):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}]> g () => () <{CONSTANTS}> {{ {body} }}'
    )
    helper = onnx.helper
    for name, x in feeds.items():
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, x.shape))
    for name in outputs:
        model.graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    return model


def count_served(model, feeds):
    """The prepared model gives the original's results, with Foveal and without."""
    expected = open_session(model, with_foveal=False).run(None, feeds)
    prepared = foveal.onnx.prepare(model)
    library = foveal.onnx.library_path(prepared.model)
    with foveal.trace() as calls:
        for with_foveal in False, True:
            session = open_session(prepared.model, with_foveal, library=library)
            assert_all_close(session.run(None, feeds), expected)
    assert [bool(call.route) for call in calls] == [True] * bool(prepared.served)
    return len(prepared.served), len(prepared.left)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (EAGER, {}),
        (SDPA, {}),
        (SDPA, {"fill": -np.inf}),
        (EAGER, {"q": (3,), "k": (3,)}),
        (EAGER, {"q": (), "k": ()}),
        (EAGER, {"q": (1, 3)}),
        (EAGER, {"q": (2, 1)}),
        (EAGER, {"k": (1, 1)}),
        (f"{SCALED} s = Where (shown, r, low) {END}", {}),
        (f"{SCALED} t = Add (r, bias) s = Where (shown, low, t) {END}", {"fill": 0}),
        (f"p = MatMul (q, kt) r = Div (p, factor) s = Cast <to = 1> (r) {END}", {}),
    ],
)
def test_it_becomes_one_node(body, options):
    feeds = feeds_of(**options)
    assert count_served(model_of(body, feeds), feeds) == (1, 0)


def test_heads_that_are_in_the_batch_except_at_the_mask():
    feeds = feeds_of(q=(6,), k=(6,)) | {"bias": normal(2, 1, 4, 6)}
    assert count_served(model_of(BART, feeds), feeds) == (1, 0)
    feeds["bias"] = normal(2, 1, 6, 4)
    turned = BART.replace("[2, 3, 4, 6]", "[2, 3, 6, 4]")
    assert count_served(model_of(turned, feeds), feeds) == (0, 1)


def test_a_softmax_of_an_old_opset_and_large_weights():
    feeds = feeds_of(q=(8, 3), k=(8, 3))
    values = onnx.numpy_helper.from_array(feeds.pop("v"), "v")
    model = model_of(EAGER.replace("-1", "3").replace("(q,", "(x,"), feeds, opset=11)
    model.graph.initializer.append(values)
    # Its rank shows only in the later opset.
    for text in "x = Reshape (q, size)", "size = Shape (q)":
        model.graph.node.insert(0, onnx.parser.parse_node(text))
    assert count_served(model, feeds) == (1, 0)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (EAGER, ("y", "w")),
        (EAGER.replace("-1", "1"), ("y",)),
        (f"{SCALED} s = Where (shown, r, mild) {END}", ("y",)),
        (f"{SCALED} t = Add (r, bias) s = Mul (t, half) {END}", ("y",)),
        (f"{SCALED} s = Tanh (r) {END}", ("y",)),
    ],
)
def test_other_arithmetic_stays(body, outputs):
    feeds = feeds_of(fill=0)
    feeds["bias"] = normal(4, 6)
    assert count_served(model_of(body, feeds, outputs=outputs), feeds) == (0, 1)


def test_a_decoder_that_is_merged_with_an_if():
    branch = f"() => (float[2, 3, 4, 5] y) {{ {EAGER} }}"
    body = f"y = If (flag) <then_branch = first {branch}, else_branch = later {branch}>"
    feeds = feeds_of()
    assert count_served(model_of(body, feeds), feeds) == (2, 0)


def test_a_softmax_between_two_linear_layers_stays():
    feeds = feeds_of(k=())
    assert count_served(model_of(EAGER, feeds), feeds) == (0, 1)
