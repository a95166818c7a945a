"""vLLM on its CPU platform, on loopback and with its usage reports off."""

import os
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).parent
os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # vLLM compiles small functions even in eager mode, which takes longer than all the tests.
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CACHE_ROOT": str(HERE.parents[1] / "build/cache/vllm"),
}


def pytest_configure(config):
    """A checkout has no entry points, so those of pyproject.toml get a folder of their own."""
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    plugins = project["entry-points"]["vllm.general_plugins"] | {"stand_ins": "stand_ins:register"}
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    metadata = Path(folder.name, "plugins-0.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugins\nVersion: 0\n")
    lines = [f"{name} = {target}" for name, target in plugins.items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[vllm.general_plugins]", *lines]))
    sys.path.append(folder.name)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), folder.name, str(HERE)])
    )
