"""What the build makes of a machine: its CMake modules, run over stand-ins for the tools."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import foveal

MODULES = Path(__file__).parents[2] / "cmake"
CMAKE = shutil.which("cmake")
pytestmark = pytest.mark.skipif(not CMAKE or sys.platform == "win32", reason="needs CMake and sh")

CHOOSE = """
foveal_choose_architectures(cuda FOVEAL_CUDA_ARCHITECTURES foveal_detect_nvidia_gpus
  foveal_adapt_to_nvcc)
foveal_choose_architectures(hip FOVEAL_HIP_ARCHITECTURES foveal_detect_amd_gpus
  foveal_adapt_to_rocm)
foveal_choose_metal()
foveal_describe_backends()
message("${report} nvcc=${CMAKE_CUDA_COMPILER} clang=${FOVEAL_HIP_COMPILER}")
"""


class Machine:
    """Has only the tools and variables that a test gives it."""

    def __init__(self, folder):
        self.folder = folder
        self.variables = {"PATH": str(folder / "bin")}

    def add(self, path, script):
        tool = self.folder / path
        tool.parent.mkdir(parents=True, exist_ok=True)
        tool.write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o755)

    def add_nvidia(self, gpus, release="13.0", newest=121, compiles="true"):
        self.add("bin/nvidia-smi", f"echo {gpus}")
        known = [n for n in (75, 80, 86, 89, 90, 100, 103, 120, 121) if n <= newest]
        answers = f"""case $1 in
            --version) echo "Cuda compilation tools, release {release}, V0" ;;
            --list-gpu-arch) printf 'compute_%s\\n' {" ".join(map(str, known))} ;;
            *) {compiles} ;; esac"""
        self.add("cuda/bin/nvcc", answers)
        self.variables["CUDA_PATH"] = str(self.folder / "cuda")

    def add_rocm(self, gpus, compiles="true"):
        self.add("rocm/lib/llvm/bin/amdgpu-arch", f"echo {gpus}")
        self.add("rocm/lib/llvm/bin/amdclang++", compiles)
        self.add("rocm/include/hip/hip_runtime_api.h", "")

    def run(self, script=CHOOSE, system="Linux", processor="x86_64", fails=False):
        (self.folder / "test.cmake").write_text(f"""
            cmake_minimum_required(VERSION 3.22)
            set(CMAKE_SYSTEM_NAME {system})
            set(CMAKE_SYSTEM_PROCESSOR {processor})
            include("{MODULES}/backends.cmake")
            {script}""")
        done = subprocess.run(
            [CMAKE, "-P", "test.cmake"], cwd=self.folder, env=self.variables, capture_output=True
        )
        assert (done.returncode != 0) == fails, done.stderr
        return " ".join(os.fsdecode(done.stderr).split())


@pytest.fixture
def machine(tmp_path):
    folder = tmp_path / "a machine"
    folder.mkdir()
    return Machine(folder)


def test_a_bare_machine_gets_the_reason_for_each_gpu(machine):
    report = machine.run()
    assert "Without cuda: no NVIDIA GPU was found" in report
    assert "Without hip: no AMD GPU with ROCm was found" in report
    assert "Without metal: it needs macOS" in report


@pytest.mark.parametrize(
    ("gpus", "newest", "built"),
    [("9.0 8.0 9.0 7.5", 121, "80 90"), ("10.3", 121, "100"), ("12.1", 120, "120")],
)
def test_cuda_is_built_by_an_nvcc_off_the_path(machine, gpus, newest, built):
    machine.add_nvidia(gpus, newest=newest)
    report = machine.run()
    assert f"cuda ({built})" in report
    assert f"nvcc={machine.folder}/cuda/bin/nvcc" in report


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ({"release": "12.0"}, "nvcc is of CUDA 12.0, expected 12.8 or newer"),
        ({"release": ""}, "nvcc does not run"),
        ({"compiles": "echo 'error: unsupported GNU' >&2; false"}, "(error: unsupported GNU)"),
        ({"gpus": "7.5"}, "Without cuda: the GPU has compute capability 7.5, expected 8.0"),
    ],
)
def test_an_unusable_toolkit_leaves_cuda_out(machine, flaw, reason):
    machine.add_nvidia(**{"gpus": "9.0"} | flaw)
    report = machine.run()
    assert "back ends: cpu, webgpu." in report
    assert reason in report


def test_a_back_end_that_was_asked_for_is_never_left_out(machine):
    machine.add_nvidia("9.0", release="12.6")
    machine.variables["FOVEAL_CUDA_ARCHITECTURES"] = "90"
    assert "is of CUDA 12.6, expected 12.8" in machine.run(fails=True)
    machine.variables["FOVEAL_CUDA_ARCHITECTURES"] = ""
    assert "Without cuda: FOVEAL_CUDA_ARCHITECTURES was empty" in machine.run()
    machine.variables["FOVEAL_HIP_ARCHITECTURES"] = "gfx1030"
    assert "is 'gfx1030', but the kernels need gfx110x" in machine.run(fails=True)


@pytest.mark.parametrize("place", ["ROCM_PATH", "pip"])
def test_rocm_is_found(machine, place):
    machine.add_rocm("gfx90a gfx1036 gfx950 gfx90a")
    if place == "pip":
        machine.add("bin/rocm-sdk", f"echo '{machine.folder}/rocm'")
    else:
        machine.variables[place] = str(machine.folder / "rocm")
    report = machine.run()
    assert "hip (gfx90a gfx950)" in report
    assert f"clang={machine.folder}/rocm/lib/llvm/bin/amdclang++" in report


def test_an_unusable_toolkit_leaves_hip_out(machine):
    machine.variables["ROCM_PATH"] = str(machine.folder / "rocm")
    machine.add_rocm("gfx1030")
    assert "Without hip: the GPU is gfx1030, expected gfx110x" in machine.run()
    machine.add_rocm("gfx942", compiles="echo 'error: unknown builtin' >&2; false")
    assert "cannot compile the kernels (error: unknown builtin)" in machine.run()


def test_a_mac_with_apple_silicon_gets_metal(machine):
    machine.add("_deps/Metal.hpp/Metal/Metal.hpp", '#include "MTLDevice.hpp"')
    assert "back ends: cpu, webgpu, metal." in machine.run(system="Darwin", processor="arm64")
    assert "Without metal: it needs Apple silicon" in machine.run(system="Darwin")


def test_a_download_is_checked_and_unpacked(machine):
    machine.add("made/part-1.0/include/part/part.h", "part_version")
    archive = machine.folder.parent / "part.tar.gz"
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(machine.folder / "made/part-1.0", "part-1.0")
    right = hashlib.sha256(archive.read_bytes()).hexdigest()

    def find(digest):
        return machine.run(f"""
            foveal_find_header(part part/part.h NEEDS part_version URL {archive.as_uri()}
              SHA256 {digest})
            message("${{part}}${{part_failure}}")""")

    assert f"has the SHA-256 {right}, expected {right[::-1]}" in find(right[::-1])
    folder = find(right)
    assert "part_version" in Path(folder, "part/part.h").read_text()
    archive.unlink()
    assert find(right) == folder
    shutil.rmtree(folder)
    assert "part.tar.gz cannot be downloaded" in find(right)


def test_the_library_keeps_the_reason():
    q = np.ones((1, 1, 1, 32), np.float32)
    backend, reason = ("cuda", "") if sys.platform == "darwin" else ("metal", "it needs macOS")
    with pytest.raises(foveal.UnsupportedError, match=f"no {backend} back end: {reason}"):
        foveal.attention(q, q, q, backend=backend)
