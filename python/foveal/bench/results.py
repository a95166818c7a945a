"""What a benchmark measured. `Results.as_json` is the stored format, which `load` reads."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from foveal.bench.recorded import RecordedRow
from foveal.bench.workload import Workload

_FORMAT = "foveal-bench"
FORMAT_VERSION = 1

Status = Literal["ok", "declined", "wrong", "failed"]
Record = TypeVar("Record")


@dataclass
class Measurement:
    """One contender on one row. It has times only if its status is "ok"."""

    status: Status = "ok"
    reason: str = ""
    route: str = ""
    error: float | None = None
    round_seconds: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.round_seconds)


@dataclass
class RowResult:
    workload: Workload
    contenders: dict[str, Measurement]
    #: Peers' times from an earlier run on this model of device.
    recorded: RecordedRow | None = None

    @property
    def foveal(self) -> Measurement:
        return self.contenders["foveal"]

    def workload_of(self, contender: str) -> Workload:
        return self.workload.plain() if contender == "foveal-plain" else self.workload

    @property
    def timed(self) -> dict[str, float]:
        return {name: m.seconds for name, m in self.contenders.items() if m.status == "ok"}

    @property
    def best_peer(self) -> str | None:
        peers = (name for name in self.timed if not name.startswith("foveal"))
        return min(peers, key=self.timed.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        """Foveal's speed as a multiple of the best peer's."""
        return self._speedup_over(self.best_peer)

    @property
    def plain_speedup(self) -> float | None:
        """Foveal's speed as a multiple of its own on the plain row."""
        return self._speedup_over("foveal-plain")

    @property
    def recorded_speedup(self) -> float | None:
        if self.recorded is None or self.foveal.status != "ok":
            return None
        return self.recorded.best_us / 1e6 / self.foveal.seconds

    def _speedup_over(self, other: str | None) -> float | None:
        times = self.timed
        return times[other] / times["foveal"] if other in times and "foveal" in times else None


@dataclass
class MemoryPoint:
    phase: str
    tokens: int
    status: Status = "ok"
    reason: str = ""
    route: str = ""
    input_bytes: int | None = None
    workspace_bytes: int | None = None
    peak_bytes: int | None = None


@dataclass
class DecomposedPoint:
    """One row on the decomposed route: "foveal" is tuned, beside "foveal-untuned" and "gemms"."""

    row: str
    f16_scores: bool
    score_budget: int
    contenders: dict[str, Measurement] = field(default_factory=dict)
    tuning_seconds: float | None = None
    peak_bytes: int | None = None


@dataclass
class Results:
    device: str
    settings: dict[str, str]
    #: False until everything that was asked for has run.
    complete: bool = False
    rows: list[RowResult] = field(default_factory=list)
    memory: list[MemoryPoint] = field(default_factory=list)
    call_cost: dict[str, Measurement] = field(default_factory=dict)
    decomposed: list[DecomposedPoint] = field(default_factory=list)

    def groups(self) -> dict[str, list[RowResult]]:
        groups: dict[str, list[RowResult]] = {}
        for row in self.rows:
            groups.setdefault(row.workload.group, []).append(row)
        return groups

    def has_faults(self) -> bool:
        """Whether Foveal itself was wrong or failed anywhere."""
        timed = [self.call_cost, *(row.contenders for row in self.rows)]
        timed += [point.contenders for point in self.decomposed]
        own = [m.status for some in timed for n, m in some.items() if n.startswith("foveal")]
        return not {"wrong", "failed"}.isdisjoint(own + [point.status for point in self.memory])

    def as_json(self) -> str:
        document = {
            "format": _FORMAT,
            "version": FORMAT_VERSION,
            "complete": self.complete,
            "device": self.device,
            "settings": self.settings,
            "rows": [_stored_row(row) for row in self.rows],
            "geometric_means": {
                group: geometric_mean(row.speedup for row in rows)
                for group, rows in self.groups().items()
            },
            "memory": [asdict(point) for point in self.memory],
            "call_cost": {name: _stored(m) for name, m in self.call_cost.items()},
            "decomposed": [
                asdict(point) | {"contenders": {n: _stored(m) for n, m in point.contenders.items()}}
                for point in self.decomposed
            ],
        }
        return json.dumps(document, indent=1, allow_nan=False) + "\n"


def load(path: Path) -> Results:
    """Reads a results.json. Ratios and means are worked out anew from its times."""
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a results.json of `foveal bench`")
    if (version := document.get("version")) != FORMAT_VERSION:
        raise ValueError(f"{path} has version {version!r}, expected {FORMAT_VERSION}")
    try:
        results = _read_results(document)
        results.as_json()  # Uses every number, so that a wrong one is found here.
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error})") from None
    return results


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(known) if known else None


def _stored(measurement: Measurement) -> dict[str, Any]:
    error = measurement.error
    return asdict(measurement) | {
        "error": error if error is not None and math.isfinite(error) else None,
        "seconds": measurement.seconds if measurement.status == "ok" else None,
    }


def _stored_row(row: RowResult) -> dict[str, Any]:
    return {
        "workload": asdict(row.workload),
        "flops": row.workload.flops(),
        "bytes": row.workload.traffic(),
        "contenders": {name: _stored(m) for name, m in row.contenders.items()},
        "best_peer": row.best_peer,
        "speedup": row.speedup,
        "plain_speedup": row.plain_speedup,
        "recorded": row.recorded and asdict(row.recorded) | {"speedup": row.recorded_speedup},
    }


def _read_results(document: dict[str, Any]) -> Results:
    def contenders(stored: dict[str, Any]) -> dict[str, Measurement]:
        return {name: _record(Measurement, m) for name, m in stored.items()}

    def row_result(row: dict[str, Any]) -> RowResult:
        recorded = row["recorded"] and _record(RecordedRow, row["recorded"])
        return RowResult(Workload(**row["workload"]), contenders(row["contenders"]), recorded)

    return Results(
        document["device"],
        document["settings"],
        document["complete"],
        rows=list(map(row_result, document["rows"])),
        memory=[MemoryPoint(**point) for point in document["memory"]],
        call_cost=contenders(document["call_cost"]),
        decomposed=[
            DecomposedPoint(**point | {"contenders": contenders(point["contenders"])})
            for point in document["decomposed"]
        ],
    )


def _record(kind: type[Record], stored: dict[str, Any]) -> Record:
    """Without the stored values that follow from the others."""
    return kind(**{part.name: stored[part.name] for part in fields(kind)})  # type: ignore[arg-type]
