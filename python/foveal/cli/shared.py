"""Flags and facts that several commands use."""

import argparse
import importlib.util
import os
import platform
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np

import foveal
from foveal import _core
from foveal.bench import workload_table
from foveal.bench.workload import Workload
from foveal.cli import terminal

_DAY = 86400


def positive_int(text: str, most: int = 4096) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a whole number from 1 to {most}")
    return int(text)


def add_time_limit(parser: argparse.ArgumentParser, of: str) -> None:
    parser.add_argument(
        "--time-limit",
        type=partial(positive_int, most=_DAY),
        default=60,
        metavar="SECONDS",
        help=f"how long {of} may take before it counts as hung (default: %(default)s)",
    )


def add_placement_arguments(parser: argparse.ArgumentParser, default_backend: str) -> None:
    group = parser.add_argument_group("where to compute")
    group.add_argument(
        "--backend", help=f"cpu, cuda, hip, metal or webgpu (default: {default_backend})"
    )
    group.add_argument("--route", help="force one of the routes that `foveal devices` lists")
    group.add_argument(
        "--threads",
        type=positive_int,
        metavar="N",
        help="CPU threads (default: FOVEAL_NUM_THREADS, else every usable CPU)",
    )


def apply_placement(options: argparse.Namespace) -> str | None:
    """Sets the thread count, and returns the back end that the flags name, if they name one."""
    if options.threads:
        foveal.set_num_threads(options.threads)
    backend: str | None = options.backend
    if options.route:
        names = [route.name for route in foveal.routes()]
        if options.route not in names:
            raise ValueError(f"--route is {options.route!r}, expected one of {', '.join(names)}")
        if backend not in (None, backend_of(options.route)):
            raise ValueError(f"--route {options.route} does not run on --backend {backend}")
        backend = backend_of(options.route)
    if backend is not None and backend not in (present := present_backends()):
        found = ", ".join(present)
        raise ValueError(f"found no {backend!r} device, only {found}: {why_no_device(backend)}")
    return backend


def why_no_device(backend: str) -> str:
    """For a back end without a device. The planner knows what is missing."""
    x = np.zeros((1, 1, 1, 64), np.float16)
    try:
        return foveal.explain(x, x, x, backend=backend).verdicts[0].reason
    except ValueError as error:
        return str(error)


def selected_rows(
    options: argparse.Namespace, table: list[Workload], backend: str
) -> list[Workload]:
    is_large = backend not in ("cpu", "webgpu")
    usual = [w for w in table if options.table or w.group.startswith("gpu") == is_large]
    return workload_table.select(table, options.rows, usual)


def settings_in_force() -> str:
    """Foveal's settings and every variable of its own, so that one left in the shell is seen."""
    texts = dict(_core.setting_texts())
    stored = (foveal.cache_dir() or Path(os.devnull)) / "tuning" / "routes"
    variables = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("FOVEAL_")]
    parts = [
        ", ".join(f"{name}={text}" for name, text in texts.items()),
        f"{len(list(stored.glob('*')))} stored winners of `foveal tune`",
        f"environment: {', '.join(variables) or 'no FOVEAL_ variable'}",
    ]
    return terminal.printable("; ".join(parts))


def default_backend() -> str:
    has_gpu = "cuda" in present_backends() and importlib.util.find_spec("torch")
    return "cuda" if has_gpu else "cpu"


def lacks_torch_for_gpu() -> bool:
    return "cuda" in present_backends() and not importlib.util.find_spec("torch")


def backend_of(route: str) -> str:
    return route.partition(".")[0]


def present_backends() -> list[str]:
    return list(dict.fromkeys(device.device.partition(":")[0] for device in foveal.devices()))


def environment(packages: Iterable[str] = ()) -> dict[str, str]:
    versions = [f"foveal {foveal.__version__}", f"Python {platform.python_version()}"]
    for name in ("numpy", *packages):
        versions += [f"{name} {found.version}" for found in metadata.distributions(name=name)][:1]
    return {
        "date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "processor": _processor(),
        "system": platform.platform(),
        "software": ", ".join(versions),
    }


def _processor() -> str:
    """Linux names the model only in /proc, and only for x86."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", info.read_text(), re.M) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()
