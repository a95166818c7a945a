"""The packed module, installed into another folder."""

import re
import subprocess
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
#: The browser's module does not take these.
UNSERVED = {"backend", "block_mask", "dropout", "dropout_seed", "tree_mask"}


def test_a_typescript_program_runs_in_the_browser(project, page):
    folder, address = project
    subprocess.run(["tsc"], cwd=folder, check=True)
    page.goto(address)
    out, lse = page.evaluate("import('./user.js').then((user) => user.attend())")
    np.testing.assert_allclose(out, [*range(8), *range(4, 12)], atol=1e-5)
    np.testing.assert_allclose(lse, np.log([1, 2]), atol=1e-6)


def test_the_types_name_every_option():
    header = (ROOT / "include/foveal/attention.hpp").read_text()
    options = set(re.findall(r'visit\(Option\{"(\w+)"', header))
    typed = set(re.findall(r"^  (\w+)\?:", (ROOT / "web/foveal.d.ts").read_text(), re.M))
    assert options - typed == UNSERVED
