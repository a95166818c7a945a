"""Rows that train: a forward and a backward pass, which give `(out, dq, dk, dv)`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import foveal
from foveal.bench.check import Accuracy, Check
from foveal.bench.contender import Entry, chosen_route
from foveal.bench.operands import Operands, map_arrays
from foveal.bench.rig import Array, Rig
from foveal.bench.workload import Workload


def enter(w: Workload, sets: Sequence[Operands], route: str | None = None) -> Entry:
    """`route` is the forward pass's."""

    def step(s: Operands) -> tuple[Array, ...]:
        out, lse = foveal.attention(s.q, s.k, s.v, return_lse=True, route=route, **s.options)
        asked: dict[str, Any] = {"bias_gradient": bool(w.bias), "sinks_gradient": w.sinks}
        gradients = foveal.attention_backward(
            s.q, s.k, s.v, out, lse, s.d_out, **asked, **s.options
        )
        return out, *gradients[:3]

    return Entry([partial(step, s) for s in sets], route=chosen_route(sets[0], route=route))


class TrainingCheck:
    """Holds the output to `check`, and the gradients of the first sequence and key head to the
    same bound."""

    def __init__(self, w: Workload, call: Operands, check: Check, rig: Rig) -> None:
        self._check, self._download, self._group = check, rig.download, w.h // w.hkv
        options = map_arrays(rig.download, call.options)
        if w.bias:
            options["bias"] = options["bias"][:1, : self._group]
        if w.sinks:
            options["sinks"] = options["sinks"][: self._group]
        d_out = rig.download(call.d_out)[:1, :, : self._group]
        q, k, v = self._first_head(call.q, call.k, call.v)
        self._exact = foveal.reference_backward(q, k, v, d_out, **options)[:3]

    def _first_head(self, *arrays: Array) -> list[Any]:
        heads = self._group, 1, 1
        return [self._download(x)[:1, :, :n] for x, n in zip(arrays, heads, strict=True)]

    def __call__(self, results: Sequence[Array]) -> Accuracy:
        accuracy = self._check(results[0])
        pairs = zip(self._first_head(*results[1:]), self._exact, strict=True)
        errors = [np.linalg.norm(x.astype(float) - y) / (np.linalg.norm(y) or 1) for x, y in pairs]
        error = float(np.max([accuracy.mean_error, *errors]))
        return accuracy._replace(
            mean_error=error, share=float(np.max([accuracy.share, error / accuracy.bound]))
        )
