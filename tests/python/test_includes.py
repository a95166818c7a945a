"""The folders of src/ include each other in one direction only."""

import graphlib
import re
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "src"


def includes_by_folder() -> dict[str, set[str]]:
    """The other folders of src/ that each one includes from."""
    folders = {path.name for path in SOURCES.iterdir() if path.is_dir()}
    graph = {}
    for folder in folders:
        texts = (path.read_text() for path in (SOURCES / folder).rglob("*") if path.is_file())
        named = re.findall(r'^#include "(\w+)/', "\n".join(texts), re.MULTILINE)
        graph[folder] = set(named) & folders - {folder}
    return graph


def test_no_folders_include_each_other_in_a_cycle():
    graph = includes_by_folder()
    assert "core" in graph["dispatch"]
    graphlib.TopologicalSorter(graph).prepare()
