"""foveal.torch.enable(): an unchanged program gives PyTorch's results, and Foveal computes them."""

import threading

import pytest
from torch_support import assert_same, compiled, on_each_device, randn, torch

import foveal
from foveal.torch import disable, enable, is_enabled

nn = torch.nn
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
# Taken before the switch, as `from torch.nn.functional import ...` does.
sdpa = nn.functional.scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings("ignore:.*nested")


def operands(sq=5, sk=9, hkv=4, d=16, dv=16, **kind):
    shapes = [(2, 4, sq, d), (2, hkv, sk, d), (2, hkv, sk, dv)]
    return [randn(*shape, seed=seed, **kind) for seed, shape in enumerate(shapes)]


def both(function):
    """PyTorch's result, the one with the switch on, and that run's calls."""
    theirs = function()
    with enable(), foveal.trace() as calls:
        return theirs, function(), calls


def served(calls):
    return [call.route is not None for call in calls]


def test_it_turns_on_and_off():
    def count():
        with foveal.trace() as calls:
            sdpa(*operands())
        return len(calls)

    enable()
    try:
        with enable():
            with disable():
                assert (is_enabled(), count()) == (False, 0)
            assert (is_enabled(), count()) == (True, 1)
        assert count() == 1
    finally:
        disable()
    assert (is_enabled(), count()) == (False, 0)


def test_it_holds_on_other_threads():
    with enable(), foveal.trace() as calls:
        thread = threading.Thread(target=sdpa, args=operands())
        thread.start()
        thread.join()
    assert served(calls) == [True]


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "form", ["plain", "causal", "groups", "mask", "narrow", "3 axes", "tokens"]
)
def test_sdpa_keeps_its_values_and_strides(device, dtype, mode, form):
    sizes = {"groups": {"hkv": 2}, "narrow": {"dv": 8}}.get(form, {})
    inputs = operands(device=device, dtype=dtype, **sizes)
    if form == "3 axes":
        inputs = [x[0] for x in inputs]
    if form == "tokens":
        inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    options = {"is_causal": form == "causal", "enable_gqa": form == "groups"}
    options["attn_mask"] = randn(5, 9, device=device) > -1 if form == "mask" else None
    with mode():
        theirs, ours, calls = both(lambda: sdpa(*inputs, **options))
    assert served(calls) == [True]
    assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
    assert_same(ours, sdpa(*(x.double() for x in inputs), **options))


def left_cases():
    q, k, v = operands()
    nested = torch.nested.nested_tensor([q[0], q[1, :, :2]], layout=torch.strided)
    wide = randn(1, 1, 2, 1040)
    math = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
    return {
        "f64": lambda: sdpa(q.double(), k.double(), v.double()),
        "1040": lambda: sdpa(wide, wide, wide),
        "nested": lambda: sdpa(nested, nested, nested).to_padded_tensor(0),
        "meta": lambda: torch.tensor(sdpa(q.to("meta"), k.to("meta"), v.to("meta")).shape),
        "sdpa_kernel": math(lambda: sdpa(q, k, v)),
        "torch.func": lambda: torch.func.grad(lambda x: sdpa(x, k, v).sum())(q),
    }


@pytest.mark.parametrize("cause", ["f64", "1040", "nested", "meta", "sdpa_kernel", "torch.func"])
def test_what_foveal_refuses_goes_to_pytorch(cause):
    theirs, ours, calls = both(left_cases()[cause])
    assert torch.equal(ours, theirs)
    assert served(calls) == [False]
    assert cause in calls[0].reason


def test_bad_input_gets_pytorchs_error():
    q, k, v = operands()
    for inputs in (q, k[:, :3], v[:, :3]), (q, k.half(), v.half()), (q[0, 0, 0], k, v):
        with pytest.raises(RuntimeError) as theirs:
            sdpa(*inputs)
        with enable(), pytest.raises(RuntimeError) as ours:
            sdpa(*inputs)
        assert str(ours.value) == str(theirs.value)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_gradients(device, dtype, has_bias):
    """Whichever of the two computes them: a device may lack the backward pass."""

    def gradients(dtype):
        inputs = [*operands(device=device), randn(5, 9, device=device)][: 3 + has_bias]
        inputs = [x.bfloat16().to(dtype).requires_grad_() for x in inputs]
        out = sdpa(*inputs)
        return torch.autograd.grad(out, inputs, randn(*out.shape).bfloat16().to(out))

    with enable(), foveal.trace() as calls:
        ours = gradients(dtype)
    for actual, exact in zip(ours, gradients(torch.float64), strict=True):
        assert (actual - exact).norm() / exact.norm() < (1e-5 if dtype == torch.float32 else 1e-2)
    assert served(calls) == [True, True] or (device != "cpu" and served(calls) == [False])


def test_dropout_keeps_the_mean_whoever_computes_it():
    q, k, v = operands(sq=500, sk=64)
    with enable():
        out = sdpa(q, k, torch.ones_like(v), dropout_p=0.5)
    assert abs(out.mean() - 1) < 0.02 < out.std()


def test_what_only_pytorchs_unfused_kernel_allows_still_works():
    def penalty():
        q, k, v = (x.requires_grad_() for x in operands(dv=8))
        out = sdpa(q, k, v, is_causal=True).mul_(2)
        first = torch.autograd.grad(out.square().sum(), (q, k), create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), (q, k, v))

    theirs, ours, calls = both(penalty)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-2)
    assert set(served(calls)) == {True}


@pytest.mark.parametrize("dv", [16, 8])
def test_a_mask_from_inference_mode_serves_for_training(dv):
    with torch.inference_mode():
        mask = torch.ones(5, 9, dtype=torch.bool).tril()

    def gradients():
        inputs = [x.requires_grad_() for x in operands(dv=dv)]
        return torch.autograd.grad(sdpa(*inputs, mask).var(), inputs)

    theirs, ours, calls = both(gradients)
    torch.testing.assert_close(ours, theirs)
    assert served(calls) == [True, True]


@pytest.mark.parametrize("dv", [16, 8])
def test_a_boolean_mask_may_be_refilled_before_the_backward_pass(dv):
    def gradients():
        inputs = [x.requires_grad_() for x in operands(dv=dv)]
        mask = torch.ones(5, 9, dtype=torch.bool).tril()
        out = sdpa(*inputs, mask.expand(2, 1, 5, 9))
        mask.fill_(True)
        return torch.autograd.grad(out.var(), inputs)

    theirs, ours, calls = both(gradients)
    torch.testing.assert_close(ours, theirs)
    assert served(calls) == [True, True]


def test_batched_gradients_and_checkpoints():
    def jacobian():
        q, k, v = operands(sq=2, d=4, dv=4)
        return torch.autograd.functional.jacobian(lambda x: sdpa(x, k, v), q, vectorize=True)

    def recomputed():
        q, k, v = (x.requires_grad_() for x in operands())
        return torch.autograd.grad(checkpoint(sdpa, q, k, v, use_reentrant=False).var(), (q, k, v))

    for function in jacobian, recomputed:
        theirs, ours, calls = both(function)
        torch.testing.assert_close(ours, theirs)
        assert set(served(calls)) == {True}


def test_autocast_and_the_flop_counter():
    from torch.utils.flop_counter import FlopCounterMode

    def run():
        q, k, v = (x.requires_grad_() for x in operands())
        with torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
            out = sdpa(q, k, v)
            out.sum().backward()
        return out.dtype, counter.get_total_flops()

    _, ours, calls = both(run)
    assert ours == (torch.bfloat16, 7 * 2 * (2 * 4 * 5 * 9 * 16))
    assert served(calls) == [True, True]


def encoder(device="cpu", **options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, **{"batch_first": True} | options)
    return nn.TransformerEncoder(layer, 2).to(device)


@on_each_device
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("masks", ["none", "padding", "holes", "causal", "both"])
@pytest.mark.parametrize("options", [{}, {"norm_first": True}], ids=str)
def test_transformer_encoder(device, is_training, masks, options):
    model, x = encoder(device, **options).train(is_training), randn(3, 6, 32, device=device)
    padding = torch.arange(6, device=device) >= torch.tensor([[6], [2], [4]], device=device)
    causal = torch.ones(6, 6, dtype=torch.bool, device=device).triu(1)
    given = {
        "none": {},
        "padding": {"src_key_padding_mask": padding},
        "holes": {"src_key_padding_mask": padding.roll(2, 1)},
        "causal": {"mask": causal},
        "both": {"mask": causal, "src_key_padding_mask": padding},
    }[masks]
    with torch.no_grad():
        theirs, ours, calls = both(lambda: model(x, **given))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert served(calls) == [True, True]
    is_packed = masks == "padding" and not is_training and not options
    assert ("q_offsets" in calls[0].features) == is_packed


def test_a_whole_transformer_trains():
    torch.manual_seed(0)
    model = nn.Transformer(32, 4, 1, 1, 48, dropout=0.0)
    source, target, mask = (
        randn(7, 2, 32),
        randn(5, 2, 32),
        model.generate_square_subsequent_mask(5),
    )

    def gradients():
        loss = (model(source, target, tgt_mask=mask) * target).sum()
        return torch.autograd.grad(loss, list(model.parameters()))

    theirs, ours, calls = both(gradients)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert served(calls) == [True] * 6


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_keeps_its_weights(need_weights):
    model, x = nn.MultiheadAttention(32, 4, batch_first=True).eval(), randn(3, 6, 32)
    with torch.no_grad():
        theirs, ours, calls = both(lambda: model(x, x, x, need_weights=need_weights))
    torch.testing.assert_close(ours, theirs)
    assert served(calls) == [not need_weights]
    assert not need_weights or "need_weights=False" in calls[0].reason


@on_each_device
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_programs(device, mode):
    def program(q, k, v):
        out = sdpa(q, k, v, is_causal=True)
        return out + sdpa(q.double(), k.double(), v.double())

    with enable(), mode():
        function = compiled(program, device, dynamic=True)
        for sq in 5, 7:
            inputs = operands(sq, device=device)
            inputs[0].requires_grad_(mode is torch.enable_grad and device == "cpu")
            function(*inputs)
            with foveal.trace() as calls:
                out = function(*inputs)
                if out.requires_grad:
                    out.sum().backward()
            assert served(calls) == [True] * (1 + out.requires_grad)
            with disable():
                torch.testing.assert_close(out, program(*inputs), rtol=1e-5, atol=1e-5)


def test_a_length_that_a_compiled_program_finds_in_its_data_stays_with_pytorch():
    def pruned(x, keeps):
        kept = x[:, :, keeps.nonzero()[:, 0]]
        return sdpa(kept, kept, kept)

    inputs = operands()[0], torch.tensor([1, 0, 1, 1, 0])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        try:
            compiled(pruned, "cpu")(*inputs)
        except torch._dynamo.exc.UserError:
            pytest.skip("this PyTorch cannot compile it without the switch either")
        with enable():
            ours = compiled(pruned, "cpu")(*inputs)
    torch.testing.assert_close(ours, pruned(*inputs))


def test_the_compilers_caches_keep_the_two_apart():
    tags = []
    with enable():
        thread = threading.Thread(target=lambda: tags.append(torch.compiler.config.cache_key_tag))
        thread.start()
        thread.join()
    assert tags != [torch.compiler.config.cache_key_tag]


class Attention(nn.Module):
    def forward(self, q, k, v):
        return sdpa(q, k, v, is_causal=True)


def test_exported_and_traced_programs_keep_pytorchs_operator():
    inputs = tuple(operands())
    with enable():
        exported = torch.export.export(Attention(), inputs)
        decomposed = exported.run_decompositions()
        traced = torch.fx.symbolic_trace(Attention())
        assert "foveal" not in str(exported.graph) + str(decomposed.graph)
        with foveal.trace() as calls:
            outs = [program(*inputs) for program in (exported.module(), traced)]
    assert served(calls) == [True] * 2
    for out in outs:
        assert_same(out, sdpa(*(x.double() for x in inputs), is_causal=True))


@pytest.mark.parametrize(("first", "second"), [(enable, disable), (disable, enable)])
def test_a_reentrant_checkpoint_drops_the_same_weights_across_a_flip(first, second):
    q, k, v = (x.requires_grad_() for x in operands())
    with first():
        out = checkpoint(lambda *given: sdpa(*given, dropout_p=0.5), q, k, v, use_reentrant=True)
    with second():
        out.square().sum().backward()
    # The result is linear in v.
    torch.testing.assert_close((v.grad * v).sum(), 2 * out.square().sum())


def test_other_checkpoints_keep_their_dropout_in_foveal():
    q, k, v = (x.requires_grad_() for x in operands())
    with enable(), foveal.trace() as calls:
        out = checkpoint(lambda *given: sdpa(*given, dropout_p=0.5), q, k, v, use_reentrant=False)
        out.square().sum().backward()
    assert set(served(calls)) == {True}
    torch.testing.assert_close((v.grad * v).sum(), 2 * out.square().sum())
