"""Start one of llama.cpp's tools with Foveal as its attention."""

import argparse
import os
import shutil
import signal
from itertools import pairwise
from pathlib import Path

from foveal import ggml

_FLASH_ATTENTION_FLAGS = ("-fa", "--flash-attn", "--flash_attn")
_ON = {"on", "enabled", "true", "1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tool",
        nargs=argparse.REMAINDER,
        metavar="TOOL [ARGUMENT...]",
        help="such as: llama-server -m model.gguf",
    )


def execute(options: argparse.Namespace) -> int:
    if not options.tool:
        raise ValueError("there is no tool, expected one such as `llama-server -m model.gguf`")
    program = shutil.which(options.tool[0])
    if program is None:
        raise ValueError(f"the tool {options.tool[0]!r} is neither a program nor on the PATH")
    environment = _environment()
    command = _command(options.tool)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a program inherits.
    os.execve(program, command, environment)


def _command(words: list[str]) -> list[str]:
    """llama-bench reads no settings from the environment, so it gets a flag."""
    given = [value for flag, value in pairwise(words) if flag in _FLASH_ATTENTION_FLAGS]
    is_bench = Path(words[0]).name == "llama-bench" or words[1:2] == ["bench"]
    # llama-bench runs with each value in turn, and the other tools take the last.
    used = ",".join(given).split(",") if is_bench else given[-1:]
    if given and not _ON.intersection(used):
        raise ValueError(
            f"--flash-attn is {given[-1]!r}, expected 'on': otherwise llama.cpp never calls Foveal"
        )
    return [*words, "-fa", "1"] if is_bench and not given else words


def _environment() -> dict[str, str]:
    library = ggml.library_path()
    other = os.environ.get("GGML_BACKEND_PATH")
    if other and Path(other).name != Path(library).name:
        raise ValueError(f"GGML_BACKEND_PATH is {other!r}, and ggml loads only one such back end")
    return {
        # A tool whose back ends are linked in loads others only to parse an option such as this.
        # The pattern matches no tensor.
        "LLAMA_ARG_OVERRIDE_TENSOR": "^$=CPU",
        **os.environ,
        "GGML_BACKEND_PATH": library,
        # Under the default, llama.cpp turns flash attention off when another back end takes it.
        "LLAMA_ARG_FLASH_ATTN": "on",
    }
