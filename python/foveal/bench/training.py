"""Rows that train: a forward and a backward pass, which give `(out, dq, dk, dv)`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import foveal
from foveal.bench.check import Accuracy, Check
from foveal.bench.contender import Entry, chosen_route
from foveal.bench.operands import Operands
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
    """Holds the output to `check`, and the gradients of the last sequence's first key head to the
    same bound."""

    def __init__(self, w: Workload, call: Operands, check: Check, rig: Rig) -> None:
        self._w, self._check, self._download = w, check, rig.download
        group = w.h // w.hkv
        arrays = *self._judged(call.q, call.k, call.v), self._last(call.d_out, w.sq, group)
        logits = {}
        if w.bias:
            logits["bias"] = call.options["bias"][-1:, :group, :, : w.sk]
        if w.sinks:
            logits["sinks"] = call.options["sinks"][:group]
        if rig.backend == "cuda":
            from foveal.bench.device_gradients import exact_gradients  # It needs PyTorch.

            self._exact = [rig.download(x) for x in exact_gradients(w, *arrays, **logits)]
        else:
            options: dict[str, Any] = {"causal": w.causal, "window": w.window, **logits}
            self._exact = list(foveal.reference_backward(*arrays, **options)[:3])

    def _last(self, x: Array, tokens: int, heads: int) -> Array:
        return (x[None, -tokens:] if self._w.is_packed else x[-1:])[:, :, :heads]

    def _judged(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
        w = self._w
        return self._last(q, w.sq, w.h // w.hkv), self._last(k, w.sk, 1), self._last(v, w.sk, 1)

    def __call__(self, results: Sequence[Array]) -> Accuracy:
        accuracy = self._check(results[0])
        pairs = zip(map(self._download, self._judged(*results[1:])), self._exact, strict=True)
        errors = [np.linalg.norm(x.astype(float) - y) / (np.linalg.norm(y) or 1) for x, y in pairs]
        error = float(np.max([accuracy.mean_error, *errors]))
        return accuracy._replace(
            mean_error=error, share=float(np.max([accuracy.share, error / accuracy.bound]))
        )
