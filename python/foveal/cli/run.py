"""Compute attention on arrays from files."""

import argparse
import os
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import foveal
from foveal.bench.dtypes import short_name
from foveal.bench.operands import CAPTURE, Operands
from foveal.cli import array_files, run_summary, shared, terminal
from foveal.cli.run_arguments import add_arguments, open_sources, read_call, swap_layout

__all__ = ["add_arguments", "execute"]

_TIMING_SECONDS = 0.2
_MOST_CALLS = 101
#: Keys with more heads than this, and fewer tokens than heads, probably have their axes swapped.
_FEW_HEADS = 8


def execute(options: argparse.Namespace) -> int:
    backend = shared.apply_placement(options)
    uses_capture = not (options.files or options.q or options.k or options.v)
    sources = open_sources([CAPTURE] if uses_capture else options.files)
    call = read_call(options, sources)
    placement = {"backend": backend, "route": options.route}
    plan = _plan(call, placement, options.layout)
    both_fit = not options.layout and _fits(swap_layout(call), placement)
    if both_fit:
        _refuse_head_major(call)
    output = _output_path(options, sources.paths)

    say = terminal.say
    origin = ", ".join(f"{name} = {place}" for name, place in sources.origins.items())
    say("input", "one layer of HuggingFaceTB/SmolLM2-135M-Instruct" if uses_capture else origin)
    say("call", run_summary.describe(call))
    if unused := sources.unused():
        say("ignored", unused)
    if both_fit and not uses_capture:
        say("layout", "read as [b, s, h, d]; the shapes would also fit --layout bhsd")
    if plan.route:
        say("route", run_summary.route(plan))
    for verdict in plan.verdicts if options.explain else ():
        if verdict.route != plan.route:
            say(
                "", f"{verdict.route} {'lost' if verdict.accepts else 'declined'}: {verdict.reason}"
            )

    result, times = _compute(call, placement, options.return_lse)
    say("time", run_summary.speed(call, statistics.median(times), len(times), plan.device))
    if options.check or uses_capture:
        passed, verdict_line = run_summary.check(call, result["out"])
        say("check", verdict_line)
        if not passed:
            say("output", "none is written")
            return 1
    arrays = _arrays_of(result)
    if options.layout == "bhsd":
        tokens = call.q.ndim - 3
        arrays = {n: a.swapaxes(tokens, tokens + 1) if a.ndim else a for n, a in arrays.items()}
    array_files.write_arrays(output, arrays)
    contents = (
        f"{name} {short_name(array_files.stored_dtype(output, a.dtype).name)} {list(a.shape)}"
        for name, a in arrays.items()
    )
    say("output", f"{output}: {', '.join(contents)}")
    return 0


def _plan(call: Operands, placement: dict[str, Any], layout: str | None) -> foveal.Explanation:
    try:
        return foveal.explain(call.q, call.k, call.v, **call.options, **placement)
    except ValueError as error:
        if not _fits(swap_layout(call), placement):
            raise
        other = "bshd" if layout == "bhsd" else "bhsd"
        raise ValueError(f"{error} (the shapes fit --layout {other})") from None


def _fits(call: Operands, placement: dict[str, Any]) -> bool:
    try:
        foveal.explain(call.q, call.k, call.v, **call.options, **placement)
    except ValueError:
        return False
    return True


def _refuse_head_major(call: Operands) -> None:
    tokens, heads = call.k.shape[-3:-1]
    if heads > max(tokens, _FEW_HEADS):
        raise ValueError(
            f"k has shape {list(call.k.shape)}: pass --layout bhsd if that is {tokens} heads of "
            f"{heads} tokens, as PyTorch's SDPA has them, or --layout bshd for {heads} heads"
        )


def _output_path(options: argparse.Namespace, inputs: list[Path]) -> Path:
    """Checked before computing, so that a long run does not end in a typing mistake."""
    usual = array_files.format_of(inputs[0])
    adds_arrays = "--out-format" if options.out_format else options.return_lse and "--return-lse"
    if usual == ".npy" and adds_arrays:
        usual = ".npz"
    path: Path = options.output or Path(f"foveal-out{usual}")
    if array_files.format_of(path) == ".npy" and adds_arrays:
        raise ValueError(f"{path} holds one array: with {adds_arrays} write a .npz or .safetensors")
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: {path.parent} is not a folder that can be written")
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise ValueError(f"{path} is also an input: name another file with --output")
    return path


def _compute(
    call: Operands, placement: dict[str, Any], return_lse: bool
) -> tuple[dict[str, Any], list[float]]:
    """Repeats a short call, since the first one also starts threads and loads code."""
    times: list[float] = []
    while sum(times) < _TIMING_SECONDS and len(times) < _MOST_CALLS:
        start = time.perf_counter()
        result = foveal.attention(
            call.q, call.k, call.v, **call.options, **placement, return_lse=return_lse
        )
        times.append(time.perf_counter() - start)
    return dict(zip(("out", "lse"), result if return_lse else [result], strict=False)), times


def _arrays_of(result: dict[str, Any]) -> dict[str, NDArray[Any]]:
    if isinstance(out := result["out"], foveal.Quantized):
        scales = {"out_scales": out.scales, "out_global_scale": out.global_scale}
        result = result | {"out": out.data} | scales
    return {name: np.asarray(array) for name, array in result.items() if array is not None}
