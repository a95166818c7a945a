"""What the benchmark asks of an attention implementation, and Foveal's own answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import foveal
from foveal.bench.operands import Operands
from foveal.bench.rig import Array
from foveal.bench.timing import Call, Timer
from foveal.bench.workload import Workload


class DeclinedError(Exception):
    """The contender does not serve this workload. The message says why."""


@dataclass(frozen=True)
class Entry:
    """A contender that is ready for one workload."""

    #: One call for each set of inputs. Only these are timed.
    calls: Sequence[Call]
    #: Puts a call's result in Foveal's layout, as an array of the rig's kind.
    restore: Callable[[Any], Array] = lambda output: output
    route: str = ""
    #: For a peer whose design is less exact than the row's dtype.
    error_bound: float | None = None
    #: For a peer whose work the rig's own timer cannot see.
    timer: Callable[[Sequence[Call]], Timer] | None = None


Contender = Callable[[Workload, Sequence[Operands]], Entry]


def enter_foveal(w: Workload, sets: Sequence[Operands], route: str | None = None) -> Entry:
    settings: dict[str, Any] = {"route": route, "batch_invariant": w.batch_invariant}
    if w.out_format:
        settings["out_format"] = w.out_format
    if w.block_mask:
        settings["block_mask"] = foveal.BlockMask.from_dense(sets[0].options["mask"])
        sets = [replace(s, options=s.options | {"mask": None}) for s in sets]
    chosen = chosen_route(sets[0], **settings)
    if w.engine:
        settings["step"] = foveal.Step()
    calls = [partial(foveal.attention, s.q, s.k, s.v, **s.options, **settings) for s in sets]
    return Entry(calls, route=chosen)


def chosen_route(call: Operands, **settings: Any) -> str:
    plan = foveal.explain(call.q, call.k, call.v, **call.options, **settings)
    if plan.route:
        return plan.route
    asked = [v for v in plan.verdicts if settings.get("route") in (None, v.route)]
    raise DeclinedError("; ".join(f"{verdict.route}: {verdict.reason}" for verdict in asked))
