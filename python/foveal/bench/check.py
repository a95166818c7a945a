"""The library's judge of accuracy, for a call whose arrays may be on a device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import foveal
from foveal import _core
from foveal.bench.operands import Operands, map_arrays
from foveal.bench.rig import Array


class Accuracy(NamedTuple):
    """include/foveal/accuracy.hpp defines the fields."""

    rows: int
    mean_error: float
    worst_error: float
    bound: float
    share: float


class Check:
    """The float64 result of about `rows` rows of a call, to hold outputs against."""

    def __init__(
        self, call: Operands, rows: int, download: Callable[[Array], NDArray[Any]] = np.asarray
    ) -> None:
        self._download = download
        q, k, v, options = map_arrays(download, (call.q, call.k, call.v, call.options))
        self._check = _core.AccuracyCheck(q, k, v, options, rows)

    def __call__(self, out: Array) -> Accuracy:
        values = foveal.dequantize(out) if isinstance(out, foveal.Quantized) else out
        return Accuracy(*self._check(self._download(values)))
