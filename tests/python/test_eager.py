"""The eager calls that skip PyTorch's dispatcher give what its operators give."""

import weakref

import pytest
from torch_support import assert_same, captured, needs_gpu, on_each_device, qkv, randn, torch

import foveal
from foveal.torch import attention, enable, scaled_dot_product_attention

LAYOUTS = {
    "heads": lambda x: x.transpose(1, 2).contiguous(),
    "tokens": lambda x: x.transpose(1, 2),
    "sliced": lambda x: torch.cat([x, x], -1).transpose(1, 2)[..., :16],
    "expanded": lambda x: x[:1].transpose(1, 2).expand(2, -1, -1, -1),
    "channels": lambda x: x.permute(0, 2, 3, 1).contiguous().mT,
    "negated": lambda x: x.transpose(1, 2)._neg_view(),
}


def through_the_dispatcher():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            return operator(*arguments, **options or {})

    return Passing()


def switched(*arguments, **options):
    with enable():
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)


def with_gradients(function, inputs, **options):
    out = function(*inputs, **options)
    varied = [x for x in inputs if x.requires_grad]
    return out, *torch.autograd.grad(out, varied, randn(*out.shape).to(out))


@on_each_device
@pytest.mark.parametrize("function", [scaled_dot_product_attention, switched])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mask", ["causal", "bool", "bias", "learned"])
def test_sdpa_trains_as_the_operator_does(device, function, layout, mask):
    kind = {"device": device, "dtype": torch.float32 if device == "cpu" else torch.bfloat16}
    inputs = [LAYOUTS[layout](x).detach().requires_grad_() for x in qkv(sq=9, **kind)]
    bias = randn(9, 9, **kind).requires_grad_(mask == "learned")
    inputs += {"causal": [], "bool": [bias > -1]}.get(mask, [bias])
    options = {"is_causal": mask == "causal", "scale": 0.3, "enable_gqa": True}
    with through_the_dispatcher():
        expected = with_gradients(scaled_dot_product_attention, inputs, **options)
    with foveal.trace() as calls:
        results = with_gradients(function, inputs, **options)
    torch.testing.assert_close(results, expected)
    assert [call.is_backward for call in calls if call.route] == [False, True]


@on_each_device
@pytest.mark.parametrize("function", [scaled_dot_product_attention, switched])
@pytest.mark.parametrize("layout", ["heads", "tokens"])
def test_sdpa_is_one_node_whose_gradients_lie_as_its_inputs(device, function, layout):
    operands = qkv(hkv=4, device=device, dtype=torch.bfloat16)
    inputs = [torch.nn.Parameter(LAYOUTS[layout](x)) for x in operands]
    with torch.autocast(device, torch.bfloat16):
        out, *gradients = with_gradients(function, inputs)
    before = [node.variable for node, _ in out.grad_fn.next_functions if node]
    assert list(map(id, before)) == list(map(id, inputs))
    assert [x.stride() for x in gradients] == [x.stride() for x in inputs]


@on_each_device
def test_options_of_the_forward_pass_do_not_reach_the_backward_pass(device):
    inputs = [x.requires_grad_() for x in qkv(device=device)]
    route = foveal.explain(*(x.detach() for x in inputs)).route
    given = with_gradients(attention, inputs, route=route, step=foveal.Step())
    torch.testing.assert_close(given, with_gradients(attention, inputs))


def test_symbolic_tracing_gets_the_operator():
    from torch.fx.experimental.proxy_tensor import make_fx

    inputs = [LAYOUTS["heads"](x) for x in qkv(hkv=4)]
    trace = make_fx(lambda *x: scaled_dot_product_attention(*x), tracing_mode="symbolic")
    assert torch.ops.foveal.attention.default in [x.target for x in trace(*inputs).graph.nodes]


def test_an_additive_mask_that_has_changed_is_noticed():
    q, k, v = (x.transpose(1, 2).requires_grad_() for x in qkv(hkv=4))
    mask = randn(5, 9)
    out = scaled_dot_product_attention(q, k, v, mask)
    mask.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_result_that_is_dropped_frees_what_it_saved():
    q, k, v = (x.requires_grad_() for x in qkv(sq=9, hkv=4))
    for function in attention, scaled_dot_product_attention:
        out = function(q, k, v)
        memory = weakref.ref(out.untyped_storage())
        del out
        assert memory() is None


@needs_gpu
def test_scratch_memory_on_cuda_stays_a_graphs_own():
    inputs = [x.requires_grad_() for x in qkv(sq=300, sk=300, device="cuda", dtype=torch.half)]

    def step():
        return torch.autograd.grad(attention(*inputs, causal=True), inputs, inputs[0])

    # Autograd's own thread may hold the gradients a moment longer than the caller.
    with torch.autograd.set_multithreading_enabled(False):
        expected, before = step(), torch.cuda.memory_allocated()
        step()
        assert torch.cuda.memory_allocated() == before
    graph, gradients = captured(step)
    others = [torch.full((2**n,), 7, dtype=torch.uint8, device="cuda") for n in range(8, 24)]
    graph.replay()
    assert all(map(torch.equal, gradients, expected))
    assert all((x == 7).all() for x in others)


def test_a_block_mask_that_has_changed_is_noticed():
    q = randn(1, 6, 2, 16).requires_grad_()
    mask = foveal.BlockMask(torch.eye(2, dtype=torch.bool)[None, None], 6, 3)
    out = attention(q, q, q, block_mask=mask)
    mask.blocks.fill_(True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_window_that_has_changed_does_not_reach_the_backward_pass():
    q, window = randn(1, 6, 2, 16).requires_grad_(), [1, 0]
    outs = [attention(q, q, q, window=given) for given in (window, (1, 0))]
    window[0] = 4
    assert_same(*(torch.autograd.grad(out.square().sum(), q)[0] for out in outs))
