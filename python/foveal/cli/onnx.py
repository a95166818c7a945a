"""Prepare an ONNX model for Foveal, and say which of its attention nodes Foveal serves."""

import argparse
import importlib.util
from pathlib import Path

import foveal.onnx
from foveal.cli import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a .onnx file")
    add("-o", "--output", type=Path, metavar="FILE", help="where to write the prepared model")
    add(
        "--model-type",
        default="bert",
        metavar="NAME",
        help="the architecture, as ONNX Runtime's optimizer names it (default: bert)",
    )


def execute(options: argparse.Namespace) -> int:
    if missing := [name for name in ("onnx", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise ValueError(f"this needs {' and '.join(missing)}: install Foveal's extra `onnx`")
    if options.output and options.output.exists() and options.output.samefile(options.model):
        raise ValueError(f"the output is {options.model} itself, expected another file")
    prepared = foveal.onnx.prepare(options.model, model_type=options.model_type)
    lines = str(prepared).splitlines()
    if options.output:
        prepared.save(options.output)
        lines.append(f"Wrote {options.output}. Register this library in its session:")
        lines.append(foveal.onnx.library_path(prepared.model))
    else:
        lines.append("That is after preparing it. Nothing was written: give -o FILE.")
    print("\n".join(map(terminal.printable, lines)))
    return 0 if prepared.served else 1
