"""The manual's `vllm serve`, on loopback."""

import json
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import requests
from engine_support import PLAIN, SMOLLM2, deep


def flags(settings):
    for name, value in settings.items():
        yield "--" + name.replace("_", "-")
        if value is not True:
            yield value if isinstance(value, str) else json.dumps(value)


def is_listening(address):
    with socket.socket() as client:
        return client.connect_ex(address) == 0


@deep
def test_the_manuals_server():
    """With the settings of an engine that has no compiled code, so that only Foveal can serve."""
    page = (Path(__file__).parents[2] / "docs/guide/vllm.md").read_text()
    (words,) = re.findall(r"^vllm (serve .*)", page, re.M)
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", *shlex.split(words)]
    with subprocess.Popen([*command, *flags(PLAIN | {"port": port})]) as server:
        try:
            while not is_listening((host, port)):
                assert server.poll() is None
                time.sleep(1)
            session = requests.Session()
            session.trust_env = False
            question = {"model": SMOLLM2, "prompt": "The capital of France is", "temperature": 0}
            answer = session.post(
                f"http://{host}:{port}/v1/completions", json=question, timeout=600
            )
        finally:
            server.terminate()
    assert "Paris" in answer.json()["choices"][0]["text"]
