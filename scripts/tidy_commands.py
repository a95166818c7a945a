"""Rewrites CMake's compile commands, from standard input to standard output, for clang-tidy.

clang does not take nvcc's flags, so a CUDA source becomes clang's own device pass, which parses the
host code too. A source that is compiled in several parts is kept once. The argument is a file that
lists the sources to keep.
"""

import json
import re
import shlex
import sys
from pathlib import Path


def clang_command(nvcc_command: str, source: str) -> str:
    nvcc, *flags = shlex.split(nvcc_command.replace("-isystem ", "-isystem="))
    toolkit = Path(nvcc).resolve().parents[1]
    # clang knows no families of architectures, so it takes the first member's own target.
    architecture = re.findall(r"sm_\d+[af]?", nvcc_command)[-1].replace("f", "a")
    kept = [
        flag.replace("-isystem=", "-isystem")
        for flag in flags
        if flag.startswith(("-D", "-I", "-isystem=", "-std="))
    ]
    cuda = [
        f"--cuda-path={toolkit}",
        f"--cuda-gpu-arch={architecture}",
        "--cuda-device-only",
        f"-isystem{toolkit}/include/cccl",
        "-Wno-unknown-cuda-version",
    ]
    return shlex.join(["clang++", "-xcuda", *cuda, *kept, "-c", source])


def main() -> None:
    wanted = {Path(line).resolve() for line in Path(sys.argv[1]).read_text().splitlines()}
    entries = [entry for entry in json.load(sys.stdin) if Path(entry["file"]).resolve() in wanted]
    first_of_each = {entry["file"]: entry for entry in reversed(entries)}
    for source, entry in first_of_each.items():
        if source.endswith(".cu"):
            entry["command"] = clang_command(entry["command"], source)
    json.dump(list(first_of_each.values()), sys.stdout, indent=1)


if __name__ == "__main__":
    main()
