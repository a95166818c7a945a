"""foveal.torch.attention as an operator: tracing, autocast, gradients, threads and graphs."""

import subprocess
import sys

import pytest
from torch_support import (
    assert_same,
    captured,
    compiled,
    ints,
    needs_gpu,
    on_each_device,
    qkv,
    randn,
    torch,
)

import foveal
import foveal.torch
from foveal._options import KINDS
from foveal._schema import flatten
from foveal.flash_attn import flash_attn_with_kvcache
from foveal.onnx import multi_head_attention
from foveal.torch import attention, scaled_dot_product_attention


def calls(device):
    """Every option, in calls of `(q, k, v, options)`."""
    q, k, v = qkv(device=device)
    heads = randn(4, device=device).abs()
    scores = randn(2, 1, 5, 9, device=device)
    ranges = ints([1, 7], device).expand(2, 5, 2)
    packed = {"q_offsets": ints([0, 3, 10], device), "max_q": 7, "causal": True}
    pages = {"page_table": ints([[1], [0]], device), "kv_lengths": ints([9, 7], device)}
    flat = [x.flatten(0, 1) for x in (q, k, v)]
    return [
        (q, k, v[..., :8], {"scale": 0.3, "causal": True, "q_start": 1, "return_lse": True}),
        (q, k, v, {"window": 3, "q_start": ints([2, 3], device), "alibi": heads}),
        (q, k, v, {"window": (1, 2), "key_ranges": ranges, "softcap": 2.0, "sinks": heads}),
        (q, k, v, {"mask": scores > 0, "bias": scores, "batch_invariant": True}),
        (q, k, v, {"indices": ranges}),
        (q, k, v, {"dropout": 0.25, "dropout_seed": ints([1, 2], device)}),
        (q, k, v, {"tree_mask": scores[:, 0, :, :5] > 0}),
        (q, k, v, {"block_mask": foveal.BlockMask.from_dense(scores > 0, (2, 4))}),
        (*flat, {**packed, "kv_offsets": ints([0, 8, 18], device), "return_lse": True}),
        (flat[0], k, v, {**packed, **pages}),
        (q, k, v, {"extra": (v, k, ranges), "out_rotary": (q[:, :, 0, :4], q[:, :, 1, :4])}),
        (q, k, v, {"qkv_bias": (q[0, 0], None, v[0, 0]), "backend": device.partition(":")[0]}),
    ]


def wide_qkv(device):
    """Every format can hold this head size."""
    return [randn(2, n, heads, 128, device=device) for n, heads in ((5, 4), (9, 2), (9, 2))]


def quantized_calls(device):
    q, k, v = wide_qkv(device)
    listed = ints([1, 7], device).expand(2, 5, 2)
    fp8 = [foveal.quantize(x, "fp8") for x in (q, k, v)]
    return [
        *((q, k, foveal.quantize(v, f), {}) for f in ("q8_0", "q4_0", "nvfp4", "fp8_bf16")),
        (*fp8, {"return_lse": True}),
        (q, k, v, {"extra": (*fp8[1:], listed)}),
        (q, k, v, {"out_format": "fp8", "return_lse": True}),
        (q, k, v * 1e4, {"out_format": "nvfp4"}),
        (q, k, v, {"out_format": "nvfp4", "out_swizzle": True}),
        (q, k, v, {"out_format": "nvfp4", "out_global_scale": q.new_full((), 300)}),
    ]


def numbers(result):
    if isinstance(result, tuple):
        return [numbers(part) for part in result]
    if isinstance(result, foveal.Quantized):
        return [result.data, result.scales, foveal.dequantize(result)]
    return result


def test_the_calls_have_every_option():
    given = {name for *_, options in calls("cpu") + quantized_calls("cpu") for name in options}
    assert KINDS.keys() - given == {"route"}


@on_each_device
def test_quantized_arrays_and_outputs_are_traced(device):
    for *operands, options in quantized_calls(device):
        expected = numbers(foveal.attention(*operands, **options))
        for function in attention, compiled(attention, device):
            torch.testing.assert_close(numbers(function(*operands, **options)), expected)
        flat = flatten({**dict(zip("qkv", operands, strict=True)), **options})
        name = "quantized_attention" if "out_format" in options else "attention"
        checks = ("test_schema", "test_faketensor")
        torch.library.opcheck(getattr(torch.ops.foveal, name).default, (), flat, test_utils=checks)


@on_each_device
def test_a_traced_call_writes_into_out(device):
    q, k, v = wide_qkv(device)
    step = foveal.Step()

    def layer(out):
        return attention(q, k, v, out=out, return_lse=True, step=step)[1]

    for make in torch.zeros_like, lambda x: foveal.attention(x, k, 0 * v, out_format="fp8"):
        expected, out = make(q), make(q)
        lse = foveal.attention(q, k, v, out=expected, return_lse=True)[1]
        torch.testing.assert_close(compiled(layer, device)(out), lse)
        torch.testing.assert_close(numbers(out), numbers(expected))
    with pytest.raises(RuntimeError, match="requires grad"):
        attention(q.clone().requires_grad_(), k, v, out=torch.empty_like(q))


def test_a_gradient_inside_a_tuple_is_not_dropped():
    q, k, v = qkv()
    out = attention(q, k, v, qkv_bias=(q[0, 0].clone().requires_grad_(), None, None))
    with pytest.raises(NotImplementedError, match="no backward"):
        out.sum().backward()


def test_autocast_takes_the_extra_segment_along():
    q, k, v = qkv(2, 9, 9)
    listed = ints([1, 7]).expand(2, 9, 2)
    with torch.autocast("cpu", torch.bfloat16):
        out = attention(q, k, v, extra=(v, k, listed))
    q, k, v = (x.bfloat16() for x in (q, k, v))
    assert torch.equal(out, foveal.attention(q, k, v, extra=(v, k, listed)))


@on_each_device
def test_options_mean_what_they_do_in_the_library(device):
    for *operands, options in calls(device):
        traced = compiled(attention, device)
        expected = foveal.attention(*operands, **options)
        torch.testing.assert_close(attention(*operands, **options), expected)
        torch.testing.assert_close(traced(*operands, **options), expected)


@on_each_device
def test_opcheck(device):
    q, k, v = qkv(device=device)
    operator = torch.ops.foveal.attention.default
    lengths = ints([4, 5], device)
    torch.library.opcheck(operator, (q, k, v))
    torch.library.opcheck(operator, (q, k, v[..., :8]), {"heads_first": True, "q_start": 0})
    torch.library.opcheck(operator, (q, k, v), {"kv_lengths": lengths, "return_lse": True})


@on_each_device
def test_one_compiled_graph_serves_every_length(device):
    def layer(q, k, v):
        return scaled_dot_product_attention(q * 2, k, v, is_causal=True, enable_gqa=True) + 1

    traced = compiled(layer, device, dynamic=True)
    for n, length in enumerate([7, 12, 33]):
        operands = [x.transpose(1, 2) for x in qkv(3, length, length + 3, device=device)]
        with torch._dynamo.config.patch(error_on_recompile=n > 0):
            torch.testing.assert_close(traced(*operands), layer(*operands))


def test_export():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v, causal=True)

    program = torch.export.export(Layer(), tuple(qkv()))
    assert torch.ops.foveal.attention.default in [node.target for node in program.graph.nodes]
    assert torch.equal(program.module()(*qkv()), Layer()(*qkv()))


@pytest.mark.filterwarnings("ignore:.*(torch.jit|performance drop)")
def test_no_tracer_or_transform_misses_a_call():
    from torch.fx.experimental.proxy_tensor import make_fx

    def layer(q, k, v):
        return attention(q, k, v, causal=True)

    others = [x.flip(1) for x in qkv()]
    assert torch.equal(make_fx(layer)(*qkv())(*others), layer(*others))
    if hasattr(torch.jit, "trace"):
        assert torch.equal(torch.jit.trace(layer, qkv())(*others), layer(*others))
    assert torch.equal(torch.vmap(layer)(*(x[None] for x in others))[0], layer(*others))
    assert layer(*qkv(device="meta")).shape == others[0].shape


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    q, k, v = qkv(device=device)
    bias, sinks = randn(5, 9, device=device), randn(4, device=device, dtype=torch.bfloat16)

    def layer():
        with torch.autocast(device, dtype):
            return attention(q, k.to(dtype), v, bias=bias, sinks=sinks)

    rounded = (x.to(dtype).float() for x in (q, k, v))
    expected = foveal.attention(*rounded, bias=bias, sinks=sinks.float())
    for out in layer(), compiled(layer, device)():
        assert out.dtype == dtype
        assert_same(out, expected)


@on_each_device
@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autocast_copies_no_cache(device, cache_dtype):
    q, (_, k, v) = randn(2, 1, 4, 16, device=device), qkv(sk=300, device=device, dtype=cache_dtype)
    lengths = ints([300, 17], device)
    with torch.autocast(device, torch.bfloat16), torch.profiler.profile(record_shapes=True) as run:
        out = attention(q, k, v, kv_lengths=lengths)
        plain = scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), enable_gqa=True
        )
    copied = [event.input_shapes[0] for event in run.events() if event.name == "aten::copy_"]
    assert copied
    assert not any(300 in shape for shape in copied)
    assert out.dtype == plain.dtype == torch.bfloat16
    assert_same(out, foveal.attention(q.to(cache_dtype).float(), k, v, kv_lengths=lengths))


def writers(device):
    """For each function that writes to a caller's tensor, that tensor and a call."""
    q, k, v = qkv(device=device)
    new, lengths = randn(2, 1, 2, 16, device=device), ints([1, 2], device)
    out, other_k, other_v = torch.zeros_like(q), k.clone(), v.clone()
    fp8 = foveal.quantize(k, "fp8", per="token")
    past, token = torch.zeros(2, 2, 2, 9, 16, device=device), new.flatten(2)
    layer = {"num_heads": 2, "past_key": past[0], "past_value": past[1], "past_sequence_length": 1}
    return [
        (out, lambda: foveal.attention(q, k, v, out=out)),
        (k, lambda: foveal.append(k[:, :4], v[:, :4], new, new, kv_lengths=lengths)),
        (v, lambda: foveal.append(other_k, v, new, new, kv_lengths=lengths)),
        (fp8.scales, lambda: foveal.append(fp8, None, new, None, kv_lengths=lengths)),
        (other_v, lambda: flash_attn_with_kvcache(q, k, other_v, new, new, cache_seqlens=lengths)),
        (past, lambda: multi_head_attention(token, token, token, **layer)),
    ]


@on_each_device
def test_autograd_learns_that_a_saved_tensor_was_written(device):
    weight = torch.ones((), device=device, requires_grad=True)
    for saved, write in writers(device):
        loss = (weight * saved).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():  # Its tensors have no version.
        for _, write in writers(device):
            write()


def test_a_tensor_that_is_not_written_keeps_its_version():
    q, k, v = qkv()
    out = torch.empty_like(q)
    foveal.explain(q, k, v, out=out)
    with pytest.raises(ValueError, match="window is 0"):
        foveal.attention(q, k, v, out=out, window=0)
    foveal.attention(q, k, v)
    assert [x._version for x in (q, k, v, out)] == [0] * 4


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_differentiation_raises():
    q, k, v = qkv()
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(q, torch.ones_like(q))
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            attention(dual, k, v)


def test_bad_input_keeps_the_message_of_the_library():
    q, k, v = qkv()
    with pytest.raises(TypeError, match="kv_lengths has dtype f32"):
        attention(q, k, v, kv_lengths=torch.ones(2))
    with pytest.raises(ValueError, match="window is 0"):
        attention(q, k, v, window=0)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_work_runs_on_the_threads_of_pytorch():
    script = """
import os, torch, foveal.torch
torch.set_num_threads(3)
foveal.set_num_threads(3)
q = torch.randn(1, 512, 8, 64).exp()
count = lambda: len(os.listdir("/proc/self/task"))
before = count()
out = foveal.torch.attention(q, q, q)
assert count() == before
assert torch.equal(out, foveal.attention(q, q, q)) and count() > before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@needs_gpu
def test_a_graph_replays_with_other_lengths():
    q, k, v = qkv(sq=1, sk=2048, d=64, device="cuda", dtype=torch.bfloat16)
    lengths = ints([128, 5], "cuda")
    graph, out = captured(lambda: attention(q, k, v, kv_lengths=lengths))
    lengths.copy_(ints([2048, 700]))
    graph.replay()
    assert torch.equal(out, attention(q, k, v, kv_lengths=lengths))


@needs_gpu
def test_the_graphs_that_the_compiler_captures():
    q, k, v = qkv(sq=1, sk=2048, d=64, device="cuda", dtype=torch.bfloat16)
    traced = compiled(attention, "cuda", mode="reduce-overhead")
    for length in 10, 2048, 300, 1000:
        lengths = ints([length, 7], "cuda")
        out = traced(q, k, v, kv_lengths=lengths).clone()
        assert torch.equal(out, attention(q, k, v, kv_lengths=lengths))
