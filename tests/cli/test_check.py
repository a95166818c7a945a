"""The library's judge, as `foveal run --check` and `foveal bench` use it."""

from dataclasses import replace

import numpy as np
import pytest

import foveal
from foveal.bench.check import Check
from foveal.bench.cpu_rig import CpuRig
from foveal.bench.operands import Operands, random_operands
from foveal.bench.workload import Workload

SMALL = Workload(b=3, sq=6, sk=40, h=4, hkv=2, d=32, dv=32, dtype="f16", causal=True)
ROWS = 3 * 6 * 4


def exact(call):
    return foveal.reference(call.q, call.k, call.v, **call.options).astype(np.float32)


def operands(**fields):
    return random_operands(replace(SMALL, **fields), CpuRig())


@pytest.mark.parametrize(
    "fields",
    [
        {"window": 7, "bias": True},
        {"ragged": True, "dtype": "bf16"},
        {"ragged": True, "page": 4, "sq": 1, "prompt": 9, "bias": True},
        {"kv_shared": True, "dv": 16},
        {"cache": "fp8", "page": 16},
        {"cache": "q8_0"},
        {"cache": "fp8", "fp8_q": True, "dtype": "bf16", "ragged": True},
        {"cache": "nvfp4", "page": 16},
        {"cache": "fp8_bf16", "d": 128, "dv": 128, "causal": False, "topk": 9, "out_rotary": 8},
    ],
    ids=str,
)
def test_sampled_rows_equal_those_of_the_whole_reference(fields):
    call = operands(**fields)
    check = Check(call, 20)
    assert 20 <= check(exact(call)).rows <= 22
    assert check(exact(call)).worst_error < 1e-7
    assert check(np.roll(exact(call), 1, axis=-2)).mean_error > 0.5


RNG = np.random.default_rng(0)
OPTIONS = {
    "q_start": np.array([9, 20, 31], np.int32),
    "kv_lengths": np.array([40, 25, 33], np.int32),
    "window": (12, 3),
    "scale": 0.3,
    "softcap": 2.0,
    "alibi": RNG.random(4, np.float32),
    "sinks": RNG.random(4, np.float32),
    "mask": RNG.random((4, 1, 40)) < 0.8,
    "key_ranges": np.sort(RNG.integers(0, 40, (3, 6, 2), np.int32)),
    "indices": RNG.integers(-1, 25, (3, 6, 30), np.int32),
    "qkv_bias": (RNG.random((4, 32), np.float32), None, RNG.random((2, 32), np.float32)),
    "extra": (
        *RNG.random((2, 3, 5, 2, 32)).astype(np.float16),
        RNG.integers(-1, 5, (3, 6, 3), np.int32),
    ),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_result_that_leaves_out_an_option_fails(name):
    plain = operands()
    call = replace(plain, options=plain.options | {name: OPTIONS[name]})
    check = Check(call, 20)
    assert check(exact(call)).worst_error < 1e-7
    assert check(exact(plain)).share > 1


def test_an_unknown_option_and_an_output_of_another_shape_are_refused():
    call = operands()
    with pytest.raises(TypeError, match="'dropout_p' is not an option"):
        Check(replace(call, options={"dropout_p": 0.1}), 20)
    with pytest.raises(ValueError, match="out has shape"):
        Check(call, 20)(exact(call)[:2])


@pytest.mark.parametrize(
    ("fields", "options", "bound"),
    [
        ({"dtype": "f32"}, {}, 2e-6),
        ({"dtype": "f16"}, {}, 4.5e-4),
        ({"dtype": "bf16", "cache": "fp8"}, {}, 3.5e-3),
        ({"dtype": "bf16", "fp8_q": True}, {}, 3.6e-2),
        ({"dtype": "bf16", "dv": 128}, {"out_format": "fp8"}, 3.35e-2),
        ({"dtype": "bf16"}, {"out_format": "nvfp4"}, 0.1135),
    ],
    ids=str,
)
def test_the_bounds_are_the_contract_s(fields, options, bound):
    call = operands(**fields)
    check = Check(replace(call, options=call.options | options), ROWS)
    out = exact(call)
    assert check(out).bound == pytest.approx(bound)
    assert check(out * np.float32(1 + 0.9 * bound)).share < 1
    assert check(out * np.float32(1 + 1.1 * bound)).share > 1


@pytest.mark.parametrize("size", [1e-12, 1e-4, 1e6])
def test_the_size_of_the_values_changes_no_verdict(size):
    call = operands(dtype="f32")
    call = replace(call, v=call.v * np.float32(size))
    out, check = foveal.attention(call.q, call.k, call.v, **call.options), Check(call, ROWS)
    assert check(out).share < 1
    assert check(out * np.float32(1 + 3e-6)).share > 1


def test_one_wrong_row_fails_though_the_mean_is_within_its_bound():
    call = operands(dtype="bf16")
    out = exact(call)
    out[1, 2, 3] *= 1.05
    found = Check(call, ROWS)(out)
    assert found.mean_error < found.bound
    assert found.share > 1


def test_a_row_that_is_finite_on_one_side_only_has_an_infinite_error():
    clean = operands()
    spoiled = replace(clean, q=clean.q.copy())
    spoiled.q[1, 2, 3, 0] = np.nan
    assert Check(spoiled, ROWS)(exact(spoiled)).worst_error < 1e-7
    assert Check(spoiled, ROWS)(exact(clean)).worst_error == np.inf
    assert Check(clean, ROWS)(exact(spoiled)).mean_error == np.inf


def test_padding_and_rows_without_keys_have_to_be_zero():
    q, k = (np.ones((tokens, 1, 8), np.float32) for tokens in (3, 1))
    offsets = {"q_offsets": np.array([0, 1, 2], np.int32), "kv_offsets": np.int32([0, 1, 1])}
    check = Check(Operands(q, k, k, offsets), 2)
    assert check(q * np.float32([1, 0, 0])[:, None, None]).share == 0
    for factors in ([1, 1e-9, 0], [1, 0, 1e-9]):
        assert check(q * np.float32(factors)[:, None, None]).share == np.inf


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "bf16", "bias": True, "q_gain": 4},
        {"cache": "fp8", "engine": True, "heads_first": True, "tree": True},
        {"dtype": "bf16", "fp8_q": True, "out_rotary": 8},
        {"cache": "nvfp4"},
    ],
    ids=str,
)
def test_tensors_as_a_gpu_benchmark_makes_them_are_checked_too(fields):
    pytest.importorskip("torch")
    from foveal.bench.cuda_rig import TorchArrays

    rig = TorchArrays("cpu")
    rig.memory_bytes = 1 << 30
    call = random_operands(replace(SMALL, ragged=True, page=4, **fields), rig)
    out = foveal.attention(call.q, call.k, call.v, **call.options)
    check = Check(call, 20, rig.download)
    assert check(out).mean_error < 3.5e-3
    assert check(out.roll(1, -2)).mean_error > 0.5
