"""The WebGPU back end from Python. The conformance suite judges its kernels."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, int32, normal, operands, plain_attention

import foveal
from foveal import webgpu

is_built = any(route.name.startswith("webgpu.") for route in foveal.routes())
pytestmark = pytest.mark.skipif(not is_built, reason="this build has no WebGPU back end")
on_device = pytest.mark.skipif(
    not any(each.device == "webgpu:0" for each in foveal.devices()), reason="no WebGPU adapter"
)


def python(code, **settings):
    environment = os.environ | settings
    return subprocess.run(
        [sys.executable, *code], env=environment, capture_output=True, text=True, check=False
    )


@on_device
def test_host_arrays_go_there_and_back():
    q, k, v = operands(d=64, dtype="float16")
    out = foveal.attention(q, k, v, backend="webgpu")
    assert isinstance(out, np.ndarray)
    assert_close(out, plain_attention(q, k, v)[0], "float16")


@on_device
def test_the_reference_names_the_device_that_it_refuses():
    with pytest.raises(ValueError, match="q is on webgpu:0, expected cpu"):
        foveal.reference(*map(webgpu.array, operands(d=64, dtype="float16")))


@on_device
def test_views_of_a_cache_on_the_device():
    q = normal(2, 5, 4, 64, dtype="float16")
    both = normal(2, 2, 2, 12, 64, dtype="float16")
    k, v = (webgpu.array(both)[n].transpose(0, 2, 1, 3)[:, 1:10] for n in range(2))
    out, lse = foveal.attention(webgpu.array(q), k, v, return_lse=True)
    assert isinstance(out, webgpu.Array)
    want, want_lse = plain_attention(q, *(x.transpose(0, 2, 1, 3)[:, 1:10] for x in both))
    assert_close(out.numpy(), want, "float16")
    np.testing.assert_allclose(lse, want_lse, atol=1e-5)


@on_device
@pytest.mark.parametrize("block_size", [(2, 4), 1], ids=["partial", "whole"])
def test_a_block_mask_is_made_on_the_host_and_copied(block_size):
    q, k, v = operands()
    dense = (np.arange(9) + np.arange(5)[:, None]) % 7 < 4
    want, _ = plain_attention(q, k, v, dense)
    host = foveal.BlockMask.from_dense(dense, block_size)
    assert_close(foveal.attention(q, k, v, block_mask=host, backend="webgpu"), want)
    copy = foveal.BlockMask(webgpu.array(host.blocks), (5, 9), block_size, webgpu.array(host.bits))
    assert_close(foveal.attention(*map(webgpu.array, (q, k, v)), block_mask=copy).numpy(), want)


@on_device
def test_append_writes_the_bytes_of_the_cpu():
    new, lengths = normal(1, 3, 2, 64), int32([2])
    host = foveal.quantize(np.zeros((1, 8, 2, 64), np.float32), "q8_0")
    cache = foveal.Quantized(webgpu.array(host.data), "q8_0")
    foveal.append(host, None, new, None, kv_lengths=lengths)
    foveal.append(cache, None, webgpu.array(new), None, kv_lengths=webgpu.array(lengths))
    assert host.data.any()
    np.testing.assert_array_equal(cache.data, host.data)


@on_device
@pytest.mark.parametrize(
    "key", [1, (1, 2, 3), (..., slice(None, None, -2)), (None, slice(1, 1)), (slice(1, None), -1)]
)
def test_indexing_is_numpys(key):
    host = normal(3, 4, 7, dtype="float16")
    np.testing.assert_array_equal(webgpu.array(host)[key].numpy(), host[key], strict=True)


@on_device
def test_bad_input_is_named():
    q, k, v = operands()
    with pytest.raises(ValueError, match="k is on cpu, expected webgpu:0"):
        foveal.attention(webgpu.array(q), k, v)
    with pytest.raises(TypeError, match="an index has type list"):
        webgpu.array(q)[[0]]
    with pytest.raises(foveal.UnsupportedError, match="webgpu:99 is not among"):
        webgpu.array(q, device=99)
    with pytest.raises(MemoryError, match="this device's buffers hold"):
        webgpu.empty((2**30, 2**30), "float32")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"FOVEAL_WEBGPU_LIBRARY": "absent.so"}, "could not be loaded (absent.so"),
        ({"VK_DRIVER_FILES": "absent.json", "VK_ICD_FILENAMES": "absent.json"}, "no GPU with"),
        ({"FOVEAL_WEBGPU": "sofware"}, "FOVEAL_WEBGPU has 'sofware'"),
    ],
)
def test_without_an_adapter_nothing_moves_to_the_cpu(settings, cause):
    call = "x = numpy.ones((1, 1, 1, 8), 'f'); foveal.attention(x, x, x, backend='webgpu')"
    result = python(["-c", f"import foveal, numpy; {call}"], **settings)
    assert result.returncode == 1
    assert "UnsupportedError" in result.stderr
    assert result.stderr.count(cause) == 1


@on_device
def test_dawn_is_preferred_and_wgpu_native_can_be_named():
    pytest.importorskip("wgpudawn")
    wgpu = Path(pytest.importorskip("wgpu").__file__).parent
    (native,) = wgpu.glob("resources/*wgpu_native-release.*")
    call = "x = numpy.ones((1, 1, 1, 8), 'f'); out = foveal.attention(x, x, x, backend='webgpu')"
    code = f"import foveal, numpy; {call}; print(foveal.webgpu.library_name(), out.sum())"
    assert python(["-c", code], FOVEAL_WEBGPU_LIBRARY="").stdout == "Dawn 8.0\n"
    assert python(["-c", code], FOVEAL_WEBGPU_LIBRARY=str(native)).stdout == "wgpu-native 8.0\n"


def test_wgpudawn_can_be_imported_afterwards():
    pytest.importorskip("wgpudawn")
    result = python(["-c", "import foveal, wgpudawn.backends.dawn"])
    assert result.returncode == 0, result.stderr


def test_an_unusable_wgpudawn_is_only_a_warning(tmp_path):
    (tmp_path / "wgpudawn").mkdir()
    for file in "__init__.py", "_lib.py":
        (tmp_path / "wgpudawn" / file).touch()
    result = python(["-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import foveal"])
    assert result.returncode == 0, result.stderr
    assert "WebGPU cannot use wgpudawn" in result.stderr


@on_device
def test_bench_times_by_timestamps(tmp_path):
    table = tmp_path / "rows.toml"
    row = 'b = 64, sq = 1, sk = 1024, h = 4, hkv = 2, d = 64, dtype = "f16"'
    table.write_text(f"[mine]\nrow = {{ {row} }}\n")
    options = f"--backend webgpu --peers none --no-chart --table {table} -o {tmp_path}"
    result = python(["-m", "foveal", "bench", *options.split()])
    assert result.returncode == 0, result.stdout + result.stderr
    saved = (tmp_path / "results.json").read_text()
    assert "GPU timestamps" in json.loads(saved)["settings"]["method"]
    assert "webgpu.decode" in saved


@on_device
def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs/backends/webgpu.md").read_text()
    (example,) = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    exec(example, {})
