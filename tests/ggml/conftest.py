"""`scripts/test ggml` prepares the folders that the variables name."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from ggml_graph import Ggml


def folder(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def ggml():
    return Ggml(folder("FOVEAL_TEST_GGML") / "libggml.so")


@pytest.fixture
def tools(monkeypatch):
    """Puts llama.cpp's tools on the path."""
    monkeypatch.setenv("PATH", str(folder("FOVEAL_TEST_LLAMA_TOOLS") / "bin"), os.pathsep)


@pytest.fixture(scope="session")
def model():
    """SmolLM2 in q8_0, which is kept beside the converter that made it."""
    source = folder("FOVEAL_TEST_LLAMA_SOURCE")
    path = source.parent / "model.gguf"
    if not path.exists():
        from huggingface_hub import snapshot_download

        weights = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"],
        )
        converter = source / "vendor/llama.cpp/convert_hf_to_gguf.py"
        partial = path.with_suffix(".partial")
        command = [sys.executable, converter, weights, "--outtype", "q8_0", "--outfile", partial]
        subprocess.run(command, check=True)
        partial.rename(path)
    return path
