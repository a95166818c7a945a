"""A real model in stock llama.cpp, by the manual's commands."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from foveal.cli import main

ROOT = Path(__file__).parents[2]
PAGE = "docs/guide/llama-cpp.md"
FOVEAL = [sys.executable, "-m", "foveal"]
LAYERS = 30
IS_FULL = os.environ.get("FOVEAL_TEST_FULL") == "1"


def run(*words, cwd=None):
    result = subprocess.run(words, cwd=cwd, text=True, capture_output=True, input="")
    assert result.returncode == 0, result.stderr
    return result


def manual_command(tool):
    line = re.search(rf"^foveal (llama {tool} .*)", (ROOT / PAGE).read_text(), re.M)
    return [*FOVEAL, *shlex.split(line[1])]


def test_completion_gives_every_layer_to_foveal(tools, model, monkeypatch):
    monkeypatch.setenv("GGML_SCHED_DEBUG", "1")
    result = run(*manual_command("llama-completion"), "-v", cwd=model.parent)
    assert "The capital of France is Paris" in result.stdout
    assert re.search(r"system_info.*Foveal : FLASH_ATTN_EXT", result.stderr)
    assert f"SPLIT #{2 * LAYERS - 1}: Foveal" in result.stderr


def test_bench_turns_flash_attention_on(tools, model):
    header, *rows = run(*manual_command("llama-bench"), cwd=model.parent).stdout.splitlines()
    row = dict(zip(*(map(str.strip, line.split("|")) for line in (header, rows[1])), strict=True))
    assert "Foveal" in row["backend"]
    assert row["fa"] == "1"


@pytest.mark.parametrize("cache", ["q8_0", "f16"] if IS_FULL else ["q8_0"])
def test_perplexity_is_that_of_ggml(tools, model, cache):
    """Two sequences a batch."""
    command = ["llama-perplexity", "-m", model, "-f", ROOT / "README.md", "--no-warmup"]
    command += ["-c", "128", "-b", "256", "--chunks", "2", "-ctk", cache, "-ctv", cache]
    ours, theirs = run(*FOVEAL, "llama", *command), run(*command, "-fa", "on")
    assert "Foveal :" in ours.stderr
    assert "Foveal :" not in theirs.stderr
    ours, theirs = (
        float(re.search(r"PPL = (\S+)", r.stdout + r.stderr)[1]) for r in (ours, theirs)
    )
    assert ours == pytest.approx(theirs, rel=0.02)


@pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="the deep run builds it")
def test_llama_cpp_python(model):
    """In a process of its own, since this one has another ggml."""
    (example,) = re.findall(r"^```python\n(.*?)^```", (ROOT / PAGE).read_text(), re.M | re.S)
    run(
        sys.executable,
        "-c",
        f"{example}\nassert foveal.ggml.calls() == 8 * {LAYERS}",
        cwd=model.parent,
    )


@pytest.mark.parametrize(
    ("words", "other_back_end", "cause"),
    [
        ([], "", "there is no tool"),
        (["llama-nothing"], "", "'llama-nothing' is neither a program nor on the PATH"),
        (["llama-cli", "-fa", "auto"], "", "--flash-attn is 'auto', expected 'on'"),
        (["llama-cli", "-fa", "on", "-fa", "off"], "", "--flash-attn is 'off', expected 'on'"),
        (["llama-bench", "--flash-attn", "0"], "", "--flash-attn is '0', expected 'on'"),
        (["llama-cli"], "libggml-other.so", "GGML_BACKEND_PATH is 'libggml-other.so'"),
    ],
)
def test_refusals(tools, monkeypatch, capsys, words, other_back_end, cause):
    monkeypatch.setenv("GGML_BACKEND_PATH", other_back_end)
    monkeypatch.setattr("os.execve", lambda *_: pytest.fail("it started the tool"))
    assert main(["llama", *words]) == 2
    assert cause in capsys.readouterr().err


def test_the_tool_gets_its_arguments_as_they_are():
    echo = "import sys; print(sys.argv[1:])"
    result = run(
        *FOVEAL, "llama", sys.executable, "-c", echo, "--seed", "-1", "--help", "--", "a b"
    )
    assert result.stdout == "['--seed', '-1', '--help', '--', 'a b']\n"
