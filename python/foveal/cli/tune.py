"""Measure every route and variant on your shapes, and store the winners."""

import argparse
import importlib.util
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import foveal
from foveal.bench import workload_table
from foveal.bench.operands import random_operands
from foveal.bench.rigs import open_rig
from foveal.bench.table import Table, duration, ratio
from foveal.bench.workload import Workload
from foveal.cli import shared, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "rows",
        nargs="*",
        metavar="ROWS",
        help="rows of the workload table, as for `foveal bench` (default: this device's rows)",
    )
    add("--table", type=Path, metavar="FILE", help="your own workload table, in TOML")
    add("--all", action="store_true", help="show every candidate, not only the winners")
    add("--clear", action="store_true", help="remove every stored winner, and tune nothing")
    add(
        "--time-limit",
        type=_seconds,
        default=10.0,
        metavar="SECONDS",
        help="after which no further candidate of a row is started (default: 10)",
    )
    shared.add_placement_arguments(parser, "cuda if there is a GPU and PyTorch")


def execute(options: argparse.Namespace) -> int:
    if options.clear:
        if options.rows or options.table:
            raise ValueError("--clear removes every winner, and takes no rows or table")
        foveal.clear_tuning()
        print("Removed every stored winner.")
        return 0
    table = workload_table.load(options.table or workload_table.SHIPPED_TABLE)
    backend = shared.apply_placement(options) or shared.default_backend()
    if backend == "cuda" and not importlib.util.find_spec("torch"):
        raise ValueError("making the rows' arrays on a CUDA GPU needs PyTorch, which is absent")
    rows = shared.selected_rows(options, table, backend)
    if not foveal.settings().tuning:
        raise ValueError("FOVEAL_TUNING is off, so no call would use a winner: unset it")
    tunings: dict[str, foveal.Tuning] = {}
    try:
        with terminal.steps(len(rows)) as steps:
            for w in rows:
                try:
                    tunings[w.name] = _tune(w, backend, options, steps.begin(w.name))
                    steps.finish(f"{w.name}: {tunings[w.name].winner.name}")
                except (foveal.UnsupportedError, _NotTunableError) as refusal:
                    steps.finish(f"{w.name}: not tuned: {refusal}")
    finally:
        _report(tunings, options.all)
    return 0 if tunings and all(tuning.saved for tuning in tunings.values()) else 1


class _NotTunableError(Exception):
    pass


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"got {text!r}, expected seconds above 0")


def _tune(
    w: Workload, backend: str, options: argparse.Namespace, show: Callable[[str], None]
) -> foveal.Tuning:
    if w.batch_invariant:
        raise _NotTunableError("batch-invariant calls ignore tuning")
    # For the other GPUs, Foveal copies host arrays once.
    call = random_operands(w, open_rig("cuda" if backend == "cuda" else "cpu"))
    tune = partial(foveal.tune, call.q, call.k, call.v, **call.options, out_format=w.out_format)
    return tune(
        backend=backend,
        route=options.route,
        time_limit=options.time_limit,
        progress=lambda done, total: show(f"{done} of {total} candidates"),
    )


def _report(tunings: dict[str, foveal.Tuning], every_candidate: bool) -> None:
    if not tunings:
        return
    console = terminal.console()
    if every_candidate:
        _candidates_table(tunings).show(console)
    _winners_table(tunings).show(console)
    place = terminal.printable(str(foveal.cache_dir() or "a cache folder"))
    saved = all(tuning.saved for tuning in tunings.values())
    advice = f"Nothing is stored: cannot write to {place}. Set FOVEAL_CACHE_DIR to another folder."
    console.print(f"\nStored in {place}" if saved else f"\n{advice}", soft_wrap=True)


def _time(candidate: foveal.Candidate) -> str:
    return "" if candidate.seconds is None else duration(candidate.seconds)


def _winners_table(tunings: dict[str, foveal.Tuning]) -> Table:
    columns = ["row", "untuned", "before>", "winner", "after>", "speedup>", "timed>", "took>"]
    table = Table(
        "Before and after",
        columns,
        note="A route is followed by its variant, as (tile, splits).",
        dispensable=["took>", "timed>", "untuned"],
    )
    for row, tuning in tunings.items():
        before, after = tuning.untuned, tuning.winner
        speedup = before.seconds / after.seconds if before.seconds and after.seconds else None
        timed = sum(candidate.seconds is not None for candidate in tuning.candidates)
        table.add(
            *(row, before.name, _time(before), after.name, _time(after), ratio(speedup)),
            *(f"{timed} of {len(tuning.candidates)}", duration(tuning.seconds)),
        )
    return table


def _candidates_table(tunings: dict[str, foveal.Tuning]) -> Table:
    table = Table("Every candidate", ["row", "candidate", "time>", "skipped because"])
    for row, tuning in tunings.items():
        for candidate in tuning.candidates:
            table.add(row, candidate.name, _time(candidate), candidate.skipped)
    return table
