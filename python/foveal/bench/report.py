"""Lays results out as tables, and saves them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from foveal.bench import call_cost, decomposed, memory
from foveal.bench.files import replacing
from foveal.bench.recorded import RecordedRow, recording_for
from foveal.bench.results import Measurement, Results, RowResult, geometric_mean
from foveal.bench.table import FLOP_UNITS, Table, duration, figure, flop_unit, mean_label, ratio
from foveal.bench.workload import Workload

CHART = "results.png"


def save(results: Results, folder: Path) -> None:
    """A chart that is there shows other results, so it goes."""
    (folder / CHART).unlink(missing_ok=True)
    tables = [settings_table(results), *summary(results), _contenders_table(results)]
    title = "# foveal bench" + ("" if results.complete else " (incomplete)")
    markdown = "\n".join([f"{title}\n", *(table.markdown() for table in tables if table.rows)])
    for name, text in (("results.json", results.as_json()), ("results.md", markdown)):
        with replacing(folder / name) as draft:
            draft.write_text(text, encoding="utf-8")


def settings_table(results: Results) -> Table:
    rows = [["device", results.device], *map(list, results.settings.items())]
    return Table("Hardware and settings", ["setting", "value"], rows)


def summary(results: Results) -> list[Table]:
    tables = [_group_table(group, rows) for group, rows in results.groups().items()]
    tables += [_recorded_table(results), _memory_table(results), _call_cost_table(results)]
    tables.append(_decomposed_table(results))
    return [table for table in [*tables, _faults_table(results)] if table.rows]


def outcome_line(title: str, contenders: Mapping[str, Measurement]) -> str:
    """A race in one line, without the peers that declined."""
    shown = [
        f"{name} {duration(m.seconds) if m.status == 'ok' else m.status}"
        + (f" ({m.reason})" if m.status in ("wrong", "failed") else "")
        for name, m in contenders.items()
        if m.status != "declined" or name == "foveal"
    ]
    return f"{title}: {', '.join(shown)}"


def _group_table(group: str, rows: Sequence[RowResult]) -> Table:
    unit = _rate_unit(rows)
    columns = ["row", "route", *_rate_columns(unit), "best peer", "its time>", "speedup>"]
    table = Table(group, [*columns, "over plain>"], dispensable=["its time>", "error>", "route"])
    for row in rows:
        peer = row.best_peer
        rival = [peer, duration(row.contenders[peer].seconds)] if peer else ["", ""]
        rates = _rates(row.workload, row.foveal, unit)
        speedups = ratio(row.speedup), ratio(row.plain_speedup)
        table.add(row.workload.row, row.foveal.route, *rates, *rival, *speedups)
    _add_mean(table, [row.speedup for row in rows], column=8)
    if any("foveal-plain" in row.contenders for row in rows):
        table.note = "Plain is Foveal on the same row, unquantized and not batch-invariant."
    return table


def _add_mean(table: Table, ratios: Sequence[float | None], column: int) -> None:
    if sum(value is not None for value in ratios) > 1:
        table.add(mean_label(ratios), *[""] * (column - 1), ratio(geometric_mean(ratios)))


def _rate_unit(rows: Sequence[RowResult]) -> str:
    rates = (row.workload.flops() / seconds for row in rows for seconds in row.timed.values())
    return flop_unit(max(rates, default=0))


def _rate_columns(unit: str) -> list[str]:
    return ["time>", f"{unit}>", "GB/s>", "error>"]


def _rates(w: Workload, m: Measurement, unit: str) -> list[str]:
    error = "" if m.error is None else f"{m.error:.1e}"
    if m.status != "ok":
        return [m.status, "", "", error]
    flops, traffic = w.flops() / m.seconds, w.traffic() / m.seconds
    return [duration(m.seconds), figure(flops / FLOP_UNITS[unit]), figure(traffic / 1e9), error]


def _recorded_table(results: Results) -> Table:
    table = Table(
        "Against times recorded earlier on this model of device (not measured in this run)",
        ["row", "best peer", "recorded>", "speedup>", "control", "now / recorded>"],
        dispensable=["recorded>"],
    )
    recording = recording_for(results.device)
    if recording is None:
        return table
    table.note = (
        f"{recording.provenance} The control is the row's fastest PyTorch contender, where it ran "
        "now too: near 1.00x, this card behaves like that one."
    )
    for rows in results.groups().values():
        for row in rows:
            if then := row.recorded:
                best = [then.best, duration(then.best_us / 1e6), ratio(row.recorded_speedup)]
                table.add(row.workload.name, *best, *_control(row, then))
        _add_mean(table, [row.recorded_speedup for row in rows if row.recorded], column=3)
    return table


def _control(row: RowResult, then: RecordedRow) -> list[str]:
    now = row.contenders.get(then.torch or "")
    if then.torch and then.torch_us and now and now.status == "ok":
        return [then.torch, ratio(now.seconds * 1e6 / then.torch_us)]
    return []


def _memory_table(results: Results) -> Table:
    columns = ["phase", "tokens>", "route", "inputs, kB>", "workspace, kB>", "peak, kB>"]
    table = Table("Extra memory", columns, note=memory.DESCRIPTION)
    for point in results.memory:
        sizes = (point.input_bytes, point.workspace_bytes, point.peak_bytes)
        cells = [f"{size / 1e3:,.0f}" for size in sizes if size is not None]
        table.add(point.phase, f"{point.tokens:,}", point.route or point.status, *cells)
    return table


def _call_cost_table(results: Results) -> Table:
    columns = ["contender", "route", "time>", "speedup over torch>"]
    table = Table("A tiny eager call from Python", columns, note=call_cost.DESCRIPTION)
    times = {name: m.seconds for name, m in results.call_cost.items() if m.status == "ok"}
    for name, m in results.call_cost.items():
        speedup = times["torch"] / times[name] if {"torch", name} <= times.keys() else None
        time = duration(times[name]) if name in times else m.status
        table.add(name, m.route, time, ratio(None if name == "torch" else speedup))
    return table


def _decomposed_table(results: Results) -> Table:
    columns = ["row", "scores", "budget, MiB>", "untuned>", "tuned>", "gain>", "tuning>"]
    columns += ["peak, MiB>", "error>", "gemms>", "speedup>"]
    table = Table("The decomposed route", columns, note=decomposed.DESCRIPTION)
    for point in results.decomposed:
        times = {name: m.seconds for name, m in point.contenders.items() if m.status == "ok"}
        setup = [point.row, "f16" if point.f16_scores else "f32", str(point.score_budget >> 20)]
        if not {"foveal", "foveal-untuned"} <= times.keys():
            table.add(*setup, "not measured")
            continue
        tuned, untuned, peer = times["foveal"], times["foveal-untuned"], times.get("gemms")
        table.add(
            *(*setup, duration(untuned), duration(tuned), ratio(untuned / tuned)),
            duration(point.tuning_seconds or 0),
            f"{(point.peak_bytes or 0) / 2**20:,.0f}",
            f"{point.contenders['foveal'].error:.1e}",
            *([duration(peer), ratio(peer / tuned)] if peer else []),
        )
    return table


def _faults_table(results: Results) -> Table:
    table = Table("Not measured", ["row", "contender", "status", "reason"])
    races = [(row.workload.name, row.contenders) for row in results.rows]
    races += [(point.row, point.contenders) for point in results.decomposed]
    for row, contenders in [*races, ("tiny call", results.call_cost)]:
        for name, m in contenders.items():
            if m.status != "ok" and (m.status != "declined" or name.startswith("foveal")):
                table.add(row, name, m.status, m.reason)
    for point in results.memory:
        if point.status != "ok":
            table.add(f"memory, {point.phase} {point.tokens}", "foveal", point.status, point.reason)
    return table


def _contenders_table(results: Results) -> Table:
    unit = _rate_unit(results.rows)
    table = Table("Every contender", ["row", "contender", *_rate_columns(unit), "route or reason"])
    for row in results.rows:
        for name, m in row.contenders.items():
            table.add(
                row.workload.name,
                name,
                *_rates(row.workload_of(name), m, unit),
                m.reason or m.route,
            )
    return table
