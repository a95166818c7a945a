"""check_rocm_loading.py LIBAMDHIP64: ROCm is found under ROCM_PATH, and a failure says why."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

runtime = Path(sys.argv[1])


def listing(root):
    command = [sys.executable, "-m", "foveal", "devices", "--json"]
    return subprocess.check_output(command, env=os.environ | {"ROCM_PATH": root}, text=True)


with tempfile.TemporaryDirectory() as root:
    library = Path(root, "lib", runtime.name)
    library.parent.mkdir()
    library.write_text("not a library")
    assert f"cannot be loaded ({library}: file too short)" in (broken := listing(root)), broken
    shutil.copy(runtime, library)
    assert "model of gfx1100" in (found := listing(root)), found
