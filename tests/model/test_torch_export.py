"""foveal.torch under torch.fx and torch.onnx.export."""

import contextlib

import pytest
from torch_support import assert_same, qkv, randn, torch

import foveal.torch

pytestmark = pytest.mark.filterwarnings("ignore")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


def heads_first(sdpa):
    return lambda *x: sdpa(*(y.transpose(1, 2) for y in x), is_causal=True, enable_gqa=True)


def with_options(**options):
    return lambda *x: foveal.torch.attention(*x, **options)


PROGRAMS = {
    "switch": heads_first(torch.nn.functional.scaled_dot_product_attention),
    "sdpa": heads_first(foveal.torch.scaled_dot_product_attention),
    "decoding": with_options(causal=True, softcap=3.0, bias=randn(4, 1, 1)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_fx_records_one_call(name):
    traced = torch.fx.symbolic_trace(Calling(PROGRAMS[name]))
    assert sum(node.op == "call_function" for node in traced.graph.nodes) == 1
    assert torch.equal(traced(*qkv()), PROGRAMS[name](*qkv()))


def exported(program):
    pytest.importorskip("onnxscript")
    sizes = [{1: name} for name in ("sq", "sk", "sk")]
    options = {"opset_version": 23, "dynamic_shapes": sizes, "verbose": False}
    return torch.onnx.export(Calling(program).eval(), tuple(qkv()), **options).model_proto


@pytest.mark.parametrize("name", PROGRAMS)
def test_onnx_gets_a_standard_node(name):
    from onnx.reference import ReferenceEvaluator

    with foveal.torch.enable() if name == "switch" else contextlib.nullcontext():
        model = exported(PROGRAMS[name])
    assert [node.domain for node in model.graph.node if node.op_type == "Attention"] == [""]
    inputs = qkv(sq=3)
    feeds = {name: x.numpy() for name, x in zip("qkv", inputs, strict=True)}
    (out,) = ReferenceEvaluator(model).run(None, feeds)
    assert_same(torch.from_numpy(out), PROGRAMS[name](*inputs))


def test_an_option_that_onnx_lacks_is_refused_by_name():
    with pytest.raises(Exception, match="ONNX's Attention has no window"):
        exported(with_options(window=3))


def test_the_older_onnx_exporter_takes_sdpa(tmp_path):
    from onnx.reference import ReferenceEvaluator

    sdpa = foveal.torch.scaled_dot_product_attention
    path, options = str(tmp_path / "model.onnx"), {"dynamo": False, "input_names": list("qkv")}
    torch.onnx.export(Calling(sdpa), tuple(qkv(sk=5, hkv=4)), path, **options)
    inputs = [-x for x in qkv(sk=5, hkv=4)]
    feeds = {name: x.numpy() for name, x in zip("qkv", inputs, strict=True)}
    (out,) = ReferenceEvaluator(path).run(None, feeds)
    assert_same(torch.from_numpy(out), sdpa(*inputs))
