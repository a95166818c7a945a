"""What is written by hand agrees with the library's tables of options and of features."""

import argparse
import inspect
import runpy
from pathlib import Path

import foveal
from foveal._options import KINDS, PARTS
from foveal.cli import run_arguments

ROOT = Path(__file__).parents[2]
ANNOTATIONS = {"flag": bool, "real": float | None, "integer": int | None, "text": str | None}


def test_the_typed_signature_has_every_option():
    parameters = inspect.signature(foveal.attention).parameters
    pythons_own = {"q", "k", "v", "out", "out_swizzle", "return_lse", "step"}
    assert parameters.keys() == KINDS.keys() | pythons_own
    for name, kind in KINDS.items():
        assert parameters[name].default is (False if kind == "flag" else None), name
        assert kind not in ANNOTATIONS or parameters[name].annotation == ANNOTATIONS[kind], name
        assert f"\n{name}: " in inspect.getdoc(foveal.attention).replace("\n    ", "\n")


def test_the_command_line_has_every_option():
    parser = argparse.ArgumentParser()
    run_arguments.add_arguments(parser)
    flags = vars(parser.parse_args([])).keys()
    # A block mask is an object, and the command takes the dense one.
    assert {part for name in KINDS for part in PARTS.get(name, [name])} - flags == {"block_mask"}


def test_an_option_that_a_route_could_ignore_is_a_feature():
    features = {feature for route in foveal.routes() for feature in route.features}
    # Causality is a window, and the global scale belongs to out_format.
    no_routes_concern = {"scale", "causal", "max_q", "out_global_scale", "backend", "route"}
    no_routes_concern.add("dropout_seed")
    assert KINDS.keys() - features == no_routes_concern


def test_the_manuals_table_of_features_is_current():
    rows = runpy.run_path(str(ROOT / "scripts/feature_table.py"))["rows"]()
    manual = (ROOT / "docs/guide/features.md").read_text().splitlines()
    assert len(rows) > len(foveal.routes())
    assert [row for row in rows if row not in manual] == []
