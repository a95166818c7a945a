"""What people pass without reading the manual gives the bits of the exact types."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support import int32, normal, operands, plain_attention
from torch_support import compiled, on_each_device, qkv, randn, torch

import foveal
import foveal.torch

NATURAL = {
    "kv_lengths": [7, 9],
    "q_start": (1, 2),
    "key_ranges": [[[1, sys.maxsize]] * 5] * 2,
    "mask": [True] * 8 + [False],
    "alibi": [0.5, 0.25, 0.125, 1],
    "sinks": range(4),
    "bias": [0.5] * 8 + [-np.inf],
}
EXACT = {name: np.asarray(x, "f") for name, x in NATURAL.items()}
EXACT |= {name: int32(NATURAL[name]) for name in ("kv_lengths", "q_start")}
EXACT |= {"key_ranges": int32([[[1, 9]] * 5] * 2), "mask": np.array(NATURAL["mask"])}
WIDE = {name: np.asarray(x, float if name == "sinks" else None) for name, x in NATURAL.items()}


@pytest.mark.parametrize("options", [NATURAL, WIDE], ids=["lists", "wide"])
@pytest.mark.parametrize("function", [foveal.attention, foveal.reference])
def test_numpy(options, function):
    assert np.array_equal(function(*operands(), **options), function(*operands(), **EXACT))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "uint64"])
def test_other_integers(dtype):
    outs = [foveal.attention(*operands(), kv_lengths=np.array([7, 9], t)) for t in (dtype, "i")]
    assert np.array_equal(*outs)


@pytest.mark.parametrize("name", ["jax.numpy", "array_api_strict"])
def test_other_frameworks(name):
    xp = pytest.importorskip(name)
    arrays = [xp.asarray(x) for x in operands()]
    out = foveal.attention(*arrays, kv_lengths=xp.asarray([7, 9], dtype=xp.int16), sinks=range(4))
    exact = foveal.attention(*operands(), kv_lengths=EXACT["kv_lengths"], sinks=EXACT["sinks"])
    assert np.allclose(
        np.from_dlpack(out, device="cpu") if name[0] == "a" else out, exact, atol=1e-5
    )


@on_each_device
@pytest.mark.parametrize("is_compiled", [False, True])
def test_pytorch(device, is_compiled):
    def on_device(options):
        return {name: torch.from_numpy(x).to(device) for name, x in options.items()}

    def program(options, window):
        return foveal.torch.attention(*inputs, window=window, **options)

    inputs = qkv(device=device)
    exact = program(on_device(EXACT), (3, 99))
    for options in NATURAL | {"sinks": [0.0, 1.0, 2.0, 3.0]}, on_device(WIDE):
        function = compiled(program, device) if is_compiled else program
        assert torch.equal(function(options, (3, None)), exact)


@on_each_device
@pytest.mark.parametrize("module", [foveal, foveal.torch])
def test_caches(device, module):
    cache, new = torch.zeros(3, 4, 2, 16, device=device), randn(1, 2, 2, 16, device=device)
    module.append(
        cache, None, new, None, kv_lengths=[3], page_table=torch.tensor([[2, 0]]).to(device)
    )
    module.copy_pages(cache, None, [2], [1])
    assert torch.equal(torch.stack([cache[1, 3], cache[0, 0]]), new[0])


def test_a_window_may_have_one_side():
    keys, queries = np.arange(9), np.arange(4, 9)[:, None]
    for window, visible in ((2, None), keys >= queries - 2), ((None, 1), keys <= queries + 1):
        out = foveal.attention(*operands(), window=window)
        assert np.allclose(out, plain_attention(*operands(), visible)[0], atol=1e-5)


def test_the_reference_keeps_all_of_float64():
    q, k, v = operands(d=24, dtype="float64")
    out, lse = foveal.reference(q[:, ::-1], k, v.astype("f"), return_lse=True)
    for actual, exact in zip(
        (out, lse), plain_attention(q[:, ::-1], k, v.astype("f")), strict=True
    ):
        assert np.allclose(actual, exact, rtol=0, atol=1e-13)


def test_the_references_gradients_keep_all_of_float64():
    arrays = operands(d=24, dtype="float64")
    q, k, v = inputs = [torch.from_numpy(x).requires_grad_() for x in arrays]
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bihj", q, k) * 24**-0.5
    results = torch.einsum("bihj,bjhd->bihd", scores.softmax(-1), v), scores.logsumexp(-1)
    incoming = [x.detach().sin() for x in results]
    ours = foveal.reference_backward(*arrays, *incoming)
    for actual, exact in zip(ours[:3], torch.autograd.grad(results, inputs, incoming), strict=True):
        assert np.allclose(actual, exact.numpy(), rtol=0, atol=1e-13)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs PyTorch 2.8")
def test_pytorchs_own_narrow_dtypes():
    x = torch.from_numpy(normal(1, 3, 2, 128))
    fp4, mixed = foveal.quantize(x, "nvfp4"), foveal.quantize(x, "fp8_bf16")
    data, scales = fp4.data.view(torch.float4_e2m1fn_x2), fp4.scales.view(torch.float8_e4m3fn)
    typed = foveal.Quantized(data, "nvfp4", scales, fp4.global_scale)
    assert torch.equal(foveal.dequantize(typed[:, 1:]), foveal.dequantize(fp4)[:, 1:])
    typed = foveal.Quantized(mixed.data, "fp8_bf16", mixed.scales.view(torch.float8_e8m0fnu))
    assert torch.equal(foveal.dequantize(typed), foveal.dequantize(mixed))
    with pytest.raises(TypeError, match="q4_0 data of dtype float4_e2m1fn_x2"):
        foveal.dequantize(foveal.Quantized(data, "q4_0"))


def test_the_terminal_says_why_a_device_is_missing():
    def run(*arguments):
        command = [sys.executable, "-m", "foveal", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    missing = json.loads(run("devices", "--json").stdout)["missing"]
    backend = "hip" if "hip" in missing else "metal"
    assert backend in missing[backend].lower()
    assert missing[backend] in run("run", "--backend", backend).stderr


@pytest.mark.parametrize("kind", [list, np.int64, torch.tensor])
def test_lists_of_blocks(kind):
    blocks = foveal.BlockMask.from_lists(kind([[[[2, -1], [0, 1]]]]), (4, 6), 2).blocks
    assert blocks.tolist() == [[[[False, False, True], [True, True, False]]]]
