"""Peers' times that were recorded earlier, on the shipped workloads."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from foveal.bench.workload import Workload
from foveal.bench.workload_table import SHIPPED_TABLE, load


@dataclass(frozen=True)
class RecordedRow:
    best: str
    best_us: float
    torch: str | None = None
    torch_us: float | None = None


@dataclass(frozen=True)
class Recording:
    provenance: str
    #: Keyed by every field, so that a user's row of the same name does not match.
    rows: dict[Workload, RecordedRow]


def recording_for(device_name: str) -> Recording | None:
    devices = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    if device_name not in devices:
        return None
    times = devices[device_name]["rows"]
    rows = {w: RecordedRow(**times[w.name]) for w in load(SHIPPED_TABLE) if w.name in times}
    return Recording(devices[device_name]["provenance"], rows)
