"""Draws results: a panel of bars for each group, and one for each further figure."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from foveal.bench.files import replacing
from foveal.bench.results import Measurement, MemoryPoint, Results, RowResult, geometric_mean
from foveal.bench.table import duration, figure, flop_rate, mean_label, ratio
from foveal.bench.workload import Workload

_FOVEAL, _PEER, _RECORDED = "#1f6fb5", "#9aa1ab", "#d5d9de"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A row's name is text, whatever dollar signs it has.
    "text.usetex": False,
    "font.size": 9,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10,
    "figure.titlesize": 13,
    "figure.constrained_layout.h_pad": 0.1,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_LONGEST_NAME = 40


def draw(results: Results, path: Path) -> None:
    panels: list[tuple[float, Callable[[Axes], None]]] = [
        (0.42 * len(rows), partial(_draw_group, group, rows))
        for group, rows in results.groups().items()
    ]
    if results.memory:
        panels.append((2, partial(_draw_memory, results.memory)))
    if results.call_cost:
        panels.append((0.9, partial(_draw_call_cost, results.call_cost)))
    heights = [height for height, _ in panels]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        chart = Figure((9, sum(heights) + 1.0 * len(panels) + 0.4), layout="constrained")
        chart.suptitle(
            f"Foveal on {results.device}" + ("" if results.complete else " (incomplete)")
        )
        grid = chart.add_gridspec(len(panels), height_ratios=heights)
        for place, (_, draw_panel) in enumerate(panels):
            draw_panel(chart.add_subplot(grid[place]))
        with replacing(path) as draft:
            chart.savefig(draft, dpi=120)


def _draw_group(group: str, rows: Sequence[RowResult], axes: Axes) -> None:
    """Bars are speeds as multiples of the best peer's, so that unlike rows share one axis."""
    speedups = [_draw_row(row, place, axes) for place, row in enumerate(rows)]
    mean = geometric_mean(speedups)
    verdict = f"{mean_label(speedups)} {ratio(mean)}" if mean else "no comparison"
    axes.set_title(f"{_shortened(group)}: {verdict}")
    axes.set_yticks(range(len(rows)), [_shortened(row.workload.row) for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlim(0, 1.7 * max(1, *(speedup or 1 for speedup in speedups)))
    axes.set_xlabel("speed as a multiple of the best peer's (more is better)")


def _draw_row(row: RowResult, place: int, axes: Axes) -> float | None:
    """Returns the speedup that is drawn."""
    w, own = row.workload, row.foveal
    rivals = {row.best_peer: row.contenders[row.best_peer].seconds} if row.best_peer else {}
    if row.recorded and row.recorded.best not in row.timed:
        rivals[f"{row.recorded.best} (recorded)"] = row.recorded.best_us / 1e6
    speedup = None
    if rivals:
        peer = min(rivals, key=rivals.__getitem__)
        bar = axes.barh(place + 0.2, 1, 0.38, color=_PEER if peer == row.best_peer else _RECORDED)
        label = f"{peer}  {_speed(w, rivals[peer])}"
        axes.bar_label(bar, [label], padding=4, color="#555")
        speedup = rivals[peer] / own.seconds if own.status == "ok" else None
    if own.status == "ok":
        length = speedup or 0
        label = f"foveal {ratio(speedup) or '(no peer)'}  {_speed(w, own.seconds)}"
    else:
        length, label = 0, f"foveal: {own.status}"
    bar = axes.barh(place - 0.2, length, 0.38, color=_FOVEAL)
    axes.bar_label(bar, [label], padding=4, color=_FOVEAL)
    return speedup


def _speed(w: Workload, seconds: float) -> str:
    # With few operations a byte, memory sets the pace.
    if w.flops() < 32 * w.traffic():
        return f"{duration(seconds)}, {figure(w.traffic() / seconds / 1e9)} GB/s"
    return f"{duration(seconds)}, {flop_rate(w.flops() / seconds)}"


def _draw_memory(points: Sequence[MemoryPoint], axes: Axes) -> None:
    for phase in dict.fromkeys(point.phase for point in points):
        peaks = {
            point.tokens: point.peak_bytes / 1e3
            for point in points
            if point.phase == phase and point.peak_bytes is not None
        }
        axes.plot(list(peaks), list(peaks.values()), marker="o", label=phase, clip_on=False)
    axes.set(title="Extra memory", xlabel="tokens", ylabel="peak, kB")
    axes.set_xlim(left=0)
    axes.set_ylim(0, max(1, 1.1 * axes.get_ylim()[1]))
    axes.legend(frameon=False)


def _draw_call_cost(contenders: dict[str, Measurement], axes: Axes) -> None:
    for name, m in contenders.items():
        seconds = m.seconds if m.status == "ok" else 0
        bar = axes.barh(name, seconds * 1e6, color=_PEER if name == "torch" else _FOVEAL)
        axes.bar_label(bar, [duration(seconds) if seconds else m.status], padding=4)
    axes.set(title="A tiny eager call from Python", xlabel="microseconds (less is better)")
    axes.margins(x=0.15)
    axes.invert_yaxis()


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
