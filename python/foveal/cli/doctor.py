"""Check each route against float64 on this machine, and print a report for a bug ticket."""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import foveal
from foveal.bench.table import Table
from foveal.bench.worker import Progress, TaskError, Worker
from foveal.cli import shared, terminal

_FAILURES_SHOWN = 5
_FRAMEWORKS = ("ml_dtypes", "torch", "jax")
_NVIDIA_DRIVER = Path("/sys/module/nvidia/version")


@dataclass
class Finding:
    route: str
    evidence: str
    device: str | None = None
    status: Literal["passed", "failed", "skipped"] = "skipped"
    cases: int | None = None
    #: The worst case's mean error, as a share of its tolerance.
    error: float | None = None
    seconds: float | None = None
    failures: list[str] = field(default_factory=list)

    @property
    def has_passed(self) -> bool:
        return self.status == "passed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "routes",
        nargs="*",
        metavar="ROUTES",
        help="routes, or how their names start, such as cuda or cuda.sm90 (default: all)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    shared.add_time_limit(parser, "one route's check")
    if sys.platform == "darwin":
        # Metal builds a pipeline for nearly every case.
        parser.set_defaults(time_limit=600)


def execute(options: argparse.Namespace) -> int:
    findings = list(_unchecked(options.routes))
    present = [finding for finding in findings if finding.device]
    folder = foveal.cache_dir()
    record = f"Routes that pass are recorded in {_shortened(str(folder))}." if folder else ""
    with Worker(options.time_limit, [__name__]) as worker, terminal.steps(len(present)) as steps:
        for finding in present:
            steps.begin(finding.route)
            _examine(finding, worker)
            steps.finish(f"{finding.route} on {finding.device}: {finding.status}")
            try:
                foveal.record_check(finding.route, finding.device, passed=finding.has_passed)
            except OSError as error:
                record = f"The results could not be recorded: {_shortened(str(error))}"
    if options.json:
        report = {"machine": _machine(), "routes": list(map(asdict, findings)), "record": record}
        print(json.dumps({"format": "foveal-doctor", "version": 1, **report}, indent=1))
    else:
        _show(findings, record)
    return 0 if present and all(finding.has_passed for finding in present) else 1


def _unchecked(names: Sequence[str]) -> Iterator[Finding]:
    """One for each route and each device that can run it, or one with no device."""
    routes, devices = foveal.routes(), foveal.devices()

    def is_meant(route: foveal.RouteInfo, name: str) -> bool:
        return f"{route.name}.".startswith(f"{name.lower().rstrip('.')}.")

    for name in names:
        if not any(is_meant(route, name) for route in routes):
            known = ", ".join(route.name for route in routes)
            raise ValueError(f"no route is named {name!r}, expected one of {known}")
    for route in routes:
        if not names or any(is_meant(route, name) for name in names):
            hosts: list[str | None] = [d.device for d in devices if route.name in d.routes]
            yield from (Finding(route.name, route.evidence, host) for host in hosts or [None])


def _examine(finding: Finding, worker: Worker) -> None:
    start = time.perf_counter()
    try:
        checkup = worker.run(_check, finding.route, finding.device)
        finding.status = "passed" if checkup.passed else "failed"
        finding.cases, finding.failures = checkup.cases, list(checkup.failures)
        finding.error = checkup.error if checkup.error < float("inf") else None
    except TaskError as error:
        finding.status, finding.failures = "failed", [str(error)]
    worker.stop()  # What one route did to the process must not count against the next.
    finding.seconds = round(time.perf_counter() - start, 1)


def _check(_: Progress, route: str, device: str) -> foveal.Checkup:
    return foveal.check_route(route, device)


def _machine() -> dict[str, str]:
    facts = shared.environment(_FRAMEWORKS)
    facts |= {device.device: device.name for device in foveal.devices()}
    facts["threads"] = f"{foveal.num_threads()} of {os.cpu_count()} CPUs"
    if _NVIDIA_DRIVER.exists():
        facts["NVIDIA driver"] = _NVIDIA_DRIVER.read_text().strip()
    for name, value in sorted(os.environ.items()):
        if name.startswith("FOVEAL_") or name == "CUDA_VISIBLE_DEVICES":
            facts[terminal.printable(name)] = _shortened(value)
    return facts


def _shortened(text: str) -> str:
    """A report is made to be posted, so it leaves the user's name out of paths."""
    return terminal.printable(text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}"))


def _show(findings: Sequence[Finding], record: str) -> None:
    console = terminal.console()
    Table("This machine", ["item", "value"], list(map(list, _machine().items()))).show(console)
    columns = ["route", "evidence", "device", "result", "cases>", "worst error>", "time>"]
    table = Table("Routes", columns)
    for f in findings:
        error = "" if f.error is None else f"{f.error:.0%} of the bound"
        figures = [str(f.cases or ""), error, f"{f.seconds} s"] if f.device else []
        table.add(f.route, f.evidence, f.device or "none here", f.status, *figures)
    table.show(console)
    for f in (f for f in findings if f.failures):
        console.print(f"\n{f.route} on {f.device}", style="bold")
        for failure in f.failures[:_FAILURES_SHOWN]:
            console.print(failure, soft_wrap=True)
        if (more := len(f.failures) - _FAILURES_SHOWN) > 0:
            console.print(f"and {more} more (see --json)")
    statuses = [f.status for f in findings]
    counts = (f"{statuses.count(s)} {s}" for s in ("passed", "failed", "skipped") if s in statuses)
    console.print(f"\n{', '.join(counts)}. {record}", soft_wrap=True)
