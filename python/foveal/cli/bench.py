"""Time Foveal beside the attention libraries that are installed."""

import argparse
import importlib.util
import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from foveal.bench import decomposed, peers, report, timing, workload_table
from foveal.bench.recorded import recording_for
from foveal.bench.results import Results, RowResult, load
from foveal.bench.supervisor import Supervisor
from foveal.bench.table import Table
from foveal.bench.worker import Worker
from foveal.bench.workload import Workload
from foveal.cli import shared, terminal

#: These run the laptop-sized rows by default, need no PyTorch, and are timed so.
_EDGE_BACKENDS = {"cpu": "eager calls", "webgpu": "GPU timestamps"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "rows",
        nargs="*",
        metavar="ROWS",
        help="groups, rows, group/row or patterns such as 'llama-*' (default: this device's rows)",
    )
    add("--table", type=Path, metavar="FILE", help="your own workload table, in TOML")
    add("--list", action="store_true", help="show the table's rows and run nothing")
    add(
        "--show",
        type=Path,
        metavar="FILE",
        help="print the tables of a results.json, draw its chart beside it, and run nothing",
    )
    add(
        "--peers",
        type=lambda text: text.lower().replace(",", " ").split(),
        metavar="LIST",
        help="none, all, or some of "
        + ", ".join(peer.name for peer in peers.PEERS)
        + " (default: those installed but flex, which compiles for each row)",
    )
    add("--memory", action="store_true", help="measure extra memory from 4k to 40k tokens")
    add("--call-cost", action="store_true", help="time a tiny eager call beside PyTorch's")
    add(
        "--decomposed",
        action="store_true",
        help="time the rows on a GPU's decomposed route instead: tuned and not, with f32 and f16 "
        "scores, at two budgets (default rows: gemma-d256 and gemma-global)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help="where results.md, .json and .png go (default: bench-results/DATE-TIME)",
    )
    add("--no-chart", action="store_true", help="leave out results.png")
    shared.add_time_limit(parser, "one step of a contender")
    shared.add_placement_arguments(parser, "cuda if there is a GPU and PyTorch")


def execute(options: argparse.Namespace) -> int:
    if options.show:
        return _show_stored(options)
    start = time.perf_counter()
    table = workload_table.load(options.table or workload_table.SHIPPED_TABLE)
    if options.list:
        _list_rows(workload_table.select(table, options.rows, table))
        return 0
    backend = shared.apply_placement(options) or shared.default_backend()
    rows = _selected_rows(options, table, backend)
    if options.decomposed:
        _pin_to_decomposed(options, backend)
    rivals = peers.choose(backend, options.peers)
    if backend == "webgpu" and (options.memory or options.call_cost):
        raise ValueError("--memory and --call-cost are not measured on webgpu")
    if backend not in _EDGE_BACKENDS and not importlib.util.find_spec("torch"):
        raise ValueError("a GPU benchmark needs PyTorch, which is not installed")
    folder = options.output or Path("bench-results", f"{datetime.now():%Y%m%d-%H%M%S}")
    if folder.is_file():
        raise ValueError(f"{folder} is a file, expected a folder for the results")
    folder.mkdir(parents=True, exist_ok=True)
    uses_torch = backend not in _EDGE_BACKENDS or options.call_cost
    uses_torch = uses_torch or (rows and any("torch" in peer.needs for peer in rivals))
    with Worker(options.time_limit, [__name__, "torch"] if uses_torch else [__name__]) as worker:
        supervisor = Supervisor(worker, backend, options.route)
        device, settings = supervisor.describe_device()
        results = Results(device, settings | _settings(options, backend, rivals))
        report.settings_table(results).show(terminal.console())
        if backend == "cpu" and shared.lacks_torch_for_gpu():
            terminal.console().print("The GPU is not measured, since that needs PyTorch.")
        terminal.console().print()
        try:
            _measure(options, rows, [peer.name for peer in rivals], supervisor, results, folder)
        finally:
            worker.stop()
            _conclude(results, folder, not options.no_chart, time.perf_counter() - start)
    return 1 if results.has_faults() else 0


def _measure(
    options: argparse.Namespace,
    rows: Sequence[Workload],
    rivals: Sequence[str],
    supervisor: Supervisor,
    results: Results,
    folder: Path,
) -> None:
    recorded = recording.rows if (recording := recording_for(results.device)) else {}
    with terminal.steps(len(rows) + options.memory + options.call_cost) as steps:
        for w in rows if options.decomposed else ():
            results.decomposed += supervisor.decomposed(w, steps.begin(w.name))
            report.save(results, folder)
            steps.finish(w.name)
        for w in () if options.decomposed else rows:
            contenders = supervisor.row(w, rivals, steps.begin(w.name))
            results.rows.append(RowResult(w, contenders, recorded.get(w)))
            report.save(results, folder)
            steps.finish(report.outcome_line(w.name, contenders))
        if options.call_cost:
            results.call_cost = supervisor.call_cost(steps.begin("tiny call"))
            steps.finish(report.outcome_line("tiny call", results.call_cost))
        if options.memory:
            for point in supervisor.memory(steps.begin("memory")):
                results.memory.append(point)
                report.save(results, folder)
            steps.finish("memory")
    results.complete = True


def _conclude(results: Results, folder: Path, with_chart: bool, seconds: float) -> None:
    if not (results.rows or results.memory or results.call_cost or results.decomposed):
        return
    report.save(results, folder)
    _show_summary(results)
    # Drawing takes seconds, which someone who has pressed Ctrl-C does not want to wait.
    is_drawn = with_chart and results.complete and _draw(results, folder / "results.json")
    saved = f"{'Done' if results.complete else 'Stopped early'} after {seconds:.0f} s. Wrote"
    files = "results.md, results.json" + (f", {report.CHART}" if is_drawn else "")
    _say(f"{saved} {files} in {folder}")


def _show_stored(options: argparse.Namespace) -> int:
    measuring = ("rows", "table", "list", "peers", "memory", "call_cost", "decomposed", "output")
    if any(getattr(options, name) for name in (*measuring, "backend", "route", "threads")):
        raise ValueError("--show runs nothing, expected no other argument than --no-chart")
    path = options.show / "results.json" if options.show.is_dir() else options.show
    results = load(path)
    report.settings_table(results).show(terminal.console())
    _show_summary(results)
    if not results.complete:
        _say("The run was stopped early.")
    if not options.no_chart and _draw(results, path):
        _say(f"Wrote {path.with_suffix('.png')}")
    return 0


def _show_summary(results: Results) -> None:
    for table in report.summary(results):
        table.show(terminal.console())


def _draw(results: Results, stored: Path) -> bool:
    """Puts the chart beside the stored results, or says how to get it."""
    if not (results.rows or results.memory or results.call_cost):
        return False
    if not importlib.util.find_spec("matplotlib"):
        _say(
            "For the chart, install Foveal's extra `chart` or `pip install matplotlib`, and run "
            f"`foveal bench --show {shlex.quote(str(stored))}`."
        )
        return False
    from foveal.bench import chart

    chart.draw(results, stored.with_suffix(".png"))
    return True


def _say(text: str) -> None:
    terminal.console().print(f"\n{terminal.printable(text)}", soft_wrap=True)


def _pin_to_decomposed(options: argparse.Namespace, backend: str) -> None:
    if options.route or options.peers:
        raise ValueError("--decomposed has its own route and peer, expected no --route or --peers")
    if backend != "cuda":
        raise ValueError(f"--decomposed needs a CUDA GPU, and the back end is {backend}")
    options.route, options.peers = "cuda.decomposed", ["gemms"]


def _selected_rows(
    options: argparse.Namespace, table: list[Workload], backend: str
) -> list[Workload]:
    if options.decomposed and not (options.rows or options.table):
        return workload_table.select(table, decomposed.ROWS, table)
    if (options.memory or options.call_cost) and not (options.rows or options.table):
        return []
    return shared.selected_rows(options, table, backend)


def _settings(
    options: argparse.Namespace, backend: str, rivals: Sequence[peers.Peer]
) -> dict[str, str]:
    absent = [
        f"{peer.name} needs {' and '.join(peer.missing())}"
        for peer in peers.PEERS
        if peer.backend == backend and peer.missing()
    ]
    calls = _EDGE_BACKENDS.get(backend, "CUDA graph replay")
    return {
        **shared.environment(
            [
                "torch",
                "onnxruntime",
                "onnxruntime-webgpu",
                "wgpu",
                "wgpudawn",
                "flash_attn_3",
                "flashinfer-python",
            ]
        ),
        "workloads": terminal.printable(str(options.table or "the shipped table")),
        "settings": shared.settings_in_force(),
        "route": options.route or "the planner's choice",
        "peers": (", ".join(peer.name for peer in rivals) or "none")
        + (f" ({'; '.join(absent)})" if absent else ""),
        "method": f"{calls} over {timing.WORKING_SET_BYTES / 1e6:.0f} MB of inputs, in turns of "
        f"{timing.BURST_SECONDS * 1e3:.0f} ms with {timing.REST_SECONDS * 1e3:.0f} ms rests, "
        f"median of {timing.ROUNDS} rounds",
    }


def _list_rows(rows: Sequence[Workload]) -> None:
    sizes = ["b", "sq", "sk", "h", "hkv", "d", "dv"]
    table = Table("Workloads", ["row", *(f"{size}>" for size in sizes), "dtype", "options"])
    for w in rows:
        fields = asdict(w)
        del fields["group"], fields["row"]
        cells = [str(fields.pop(name)) for name in (*sizes, "dtype")]
        rest = [name if v is True else f"{name}={v}" for name, v in fields.items() if v]
        table.add(w.name, *cells, " ".join(rest))
    table.show(terminal.console())
