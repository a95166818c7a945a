"""The manual's Python examples run, and their assertions hold."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/attention.md", "docs/python.md", "docs/onnx.md"]
)
def test_examples_run_in_order(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert blocks
    if any("import torch" in block for block in blocks):
        pytest.importorskip("torch")
    exec(compile("\n".join(blocks), page, "exec"), {})
