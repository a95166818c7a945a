"""The manual's Python examples run, and their assertions hold."""

import pytest
from support import run_examples

PAGES = ["attention", "python", "torch", "flash-attn", "onnx", "tuning", "settings", "training"]
PAGES += ["switch", "trace", "jax", "masks"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/guide/{name}.md" for name in PAGES)])
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path))
    run_examples(page)
