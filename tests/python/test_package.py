"""Importing, threads and the lists of routes and devices."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import operands

import foveal


def test_import_loads_no_framework_and_no_driver():
    script = """
import ctypes, os, sys
import foveal
assert not {"torch", "jax", "cupy"} & set(sys.modules)
try:
    driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_NOW)
except OSError:
    sys.exit()
NOT_INITIALIZED = 3
assert driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == NOT_INITIALIZED
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_explain_covers_the_routes_of_the_device():
    cpu = foveal.devices()[0]
    explanation = foveal.explain(*operands())
    assert cpu.device == explanation.device == "cpu"
    assert explanation.route in cpu.routes
    listed = [route.name for route in foveal.routes() if route.name.startswith("cpu.")]
    listed.remove("cpu.backward")
    assert [verdict.route for verdict in explanation.verdicts] == listed
    for verdict in explanation.verdicts:
        assert (verdict.reason == "") == (verdict.route == explanation.route)
        assert verdict.route in str(explanation)
        assert verdict.reason in str(explanation)


def test_a_route_can_be_forced():
    for verdict in foveal.explain(*operands()).verdicts:
        if verdict.accepts:
            assert foveal.explain(*operands(), route=verdict.route).route == verdict.route
        else:
            with pytest.raises(foveal.UnsupportedError, match=verdict.route):
                foveal.attention(*operands(), route=verdict.route)


def test_thread_count():
    default = foveal.num_threads()
    foveal.set_num_threads(default + 1)
    assert foveal.num_threads() == default + 1
    foveal.set_num_threads(0)
    assert foveal.num_threads() == default
    with pytest.raises(ValueError, match="count is -1"):
        foveal.set_num_threads(-1)


def test_calls_from_many_threads_agree():
    arrays = operands(sq=70, sk=200)
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda _: foveal.attention(*arrays), range(32)))
    assert all(np.array_equal(out, outs[0]) for out in outs)


def test_the_gil_is_released():
    arrays = operands(sq=64, sk=256)
    out = np.empty_like(arrays[0])
    woken = threading.Event()
    ran = []
    other = threading.Thread(target=lambda: ran.append(woken.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The other thread now runs only if this one lets go.
    try:
        foveal.attention(*arrays, out=out)
        other.start()
        woken.set()
        assert any(foveal.attention(*arrays, out=out) is out and ran for _ in range(10_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()
