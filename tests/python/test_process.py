"""Exit, fork and signals, each in an interpreter of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import atexit, os, signal, sys, threading, time
import numpy as np
import foveal

# A shell's background job starts with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
foveal.set_num_threads(2)
small = np.ones((1, 64, 2, 64), np.float32)

def endless(queries, keys=1 << 29, dtype="float32"):
    '''Operands that take no memory, and hours to compute.'''
    row = np.ones(128, dtype)
    q, k = (np.broadcast_to(row, (1, n, 1, 128)) for n in (queries, keys))
    return q, k, k
"""


def run(program, before=""):
    command = [sys.executable, "-c", before + PRELUDE + textwrap.dedent(program)]
    # Dawn would print warnings of its own when the devices are listed.
    settings = os.environ | {"FOVEAL_WEBGPU_LIBRARY": "absent"}
    done = subprocess.run(
        command, env=settings, capture_output=True, text=True, timeout=120, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_daemon_threads_in_calls_let_the_interpreter_exit():
    run("""
        def loop(call, started):
            started.set()
            while True:
                call()

        for call in (
            lambda: foveal.attention(small, small, small),
            lambda: foveal.attention(*endless(64)),
            lambda: foveal.dequantize(foveal.quantize(small, "fp8")),
            lambda: foveal.explain(small, small, small),
        ):
            started = threading.Event()
            threading.Thread(target=loop, args=(call, started), daemon=True).start()
            started.wait()
        time.sleep(0.05)
    """)


def test_an_exit_handler_can_still_wait_for_a_thread_s_call():
    before = "import atexit\natexit.register(lambda: (go.set(), worker.join()))\n"
    program = """
        go = threading.Event()
        work = lambda: go.wait() and print(foveal.attention(small, small, small).mean())
        (worker := threading.Thread(target=work, daemon=True)).start()
    """
    assert run(program, before) == ["1.0"]


def test_a_signal_ends_a_long_call_and_the_next_call_is_right():
    """No call here would end by itself within the time limit."""
    outcomes = run("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())

        def interrupt(name, call, number=signal.SIGINT):
            threading.Timer(0.02, os.kill, (os.getpid(), number)).start()
            try:
                while True:
                    call()
            except (KeyboardInterrupt, SystemExit):
                print(name)

        for route in foveal.devices()[0].routes:
            # These calls are only long if their results are large.
            if route in ("cpu.short", "cpu.backward"):
                continue
            operands = endless(64, dtype="bfloat16")
            interrupt(route, lambda: foveal.attention(*operands, route=route))
        interrupt("SIGTERM", lambda: foveal.attention(*endless(4096)), signal.SIGTERM)
        interrupt("reference", lambda: foveal.reference(*endless(4096, 1 << 16)))
        interrupt("tune", lambda: foveal.tune(*endless(64)))
        assert (foveal.attention(small, small, small) == 1).all()
    """)
    assert {"cpu.prefill", "cpu.decode", "SIGTERM", "reference", "tune"} <= set(outcomes)


def test_fork_and_exit_on_pytorch_s_threads():
    pytest.importorskip("torch")
    program = """
        import warnings, torch, foveal.torch

        warnings.simplefilter("ignore", DeprecationWarning)
        torch.set_num_threads(2)
        x = torch.randn(1, 4, 256, 64)
        expected = foveal.torch.scaled_dot_product_attention(x, x, x).numpy()
        if os.fork() == 0:
            signal.alarm(30)
            out = foveal.torch.scaled_dot_product_attention(x, x, x).numpy()
            os._exit(0 if np.allclose(out, expected, atol=1e-5) else 1)
        print(os.wait()[1])

        # PyTorch's own operators abort an exit, so the thread has to be in the kernel by then.
        q, k = (torch.ones(64).expand(1, 1, n, 64) for n in (4096, 1 << 29))
        call = lambda: foveal.torch.scaled_dot_product_attention(q, k, k)
        threading.Thread(target=call, daemon=True).start()
        busy = time.process_time() + 0.3
        while time.process_time() < busy:
            time.sleep(0.01)
    """
    assert run(program) == ["0"]
