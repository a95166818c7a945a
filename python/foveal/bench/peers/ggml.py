"""ggml's `ggml_flash_attn_ext` on its CPU back end, as a graph that is planned once."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import foveal
from foveal.bench.contender import DeclinedError, Entry
from foveal.bench.operands import Operands, dense_mask, stored
from foveal.bench.peers import libggml
from foveal.bench.workload import Workload

#: By design ggml rounds a bias to f16, sums f16 values in f16 and rounds q to the keys' format.
_ERROR_WITH_ROUNDING = 2e-2
_MAX_MASK_ELEMENTS = 1 << 28
#: Holds a graph of one operation, and the headers of its tensors.
_GRAPH_BYTES = 1 << 14
_GRAPH_NODES = 8


def enter(w: Workload, sets: Sequence[Operands]) -> Entry:
    if not w.is_dense or w.fp8_q:
        raise DeclinedError("takes no fp8 queries and no packed or paged batch")
    hidden = _hidden_keys(w)
    rounds = w.bias or (w.cache or w.dtype) != "f32"
    return Entry(
        [Attention(w, call, hidden) for call in sets],
        route=libggml.build_name(),
        error_bound=_ERROR_WITH_ROUNDING if rounds else None,
    )


def _hidden_keys(w: Workload) -> NDArray[Any] | None:
    """ggml knows causality and windows only as a mask of 0 and -inf."""
    if not w.hides_keys:
        return None
    if w.masks * w.sq * w.sk > _MAX_MASK_ELEMENTS:
        raise DeclinedError("would need a mask of more than 2^28 elements")
    return np.where(dense_mask(w), np.float16(0), np.float16(-np.inf))


class Attention:
    """One set of inputs, head-major in ggml's own memory. Queries and the result are always f32."""

    def __init__(self, w: Workload, call: Operands, mask: NDArray[Any] | None) -> None:
        self._ggml = ggml = libggml.library()
        if w.bias:
            mask = call.options["bias"].astype(np.float16) + (0 if mask is None else mask)
        q, k, v = (stored(x).swapaxes(1, 2) for x in (call.q.astype(np.float32), call.k, call.v))
        shape = (w.b, w.sq, w.h, w.dv)
        sizes = [x.nbytes for x in (q, k, v, mask) if x is not None]
        room = sum(sizes) + q.nbytes // w.d * w.dv + _GRAPH_BYTES
        self._context = ggml.ggml_init(libggml.ContextParameters(mem_size=room))
        weakref.finalize(self, ggml.ggml_free, self._context)
        out = ggml.ggml_flash_attn_ext(
            self._context,
            self._tensor(q, "f32", w.d),
            self._tensor(k, w.cache or w.dtype, w.d),
            self._tensor(v, w.cache or w.dtype, w.dv),
            None if mask is None else self._tensor(mask, "f16", w.sk),
            w.d**-0.5,
            0,  # No ALiBi.
            0,  # No softcap.
        )
        self._out = self._view(out, shape, q.dtype)
        self._out.fill(np.nan)
        self._graph = ggml.ggml_new_graph_custom(self._context, _GRAPH_NODES, False)
        ggml.ggml_build_forward_expand(self._graph, out)
        threads = foveal.num_threads()
        self._plan = ggml.ggml_graph_plan(self._graph, threads, libggml.thread_pool(threads))
        self._work = np.empty(self._plan.work_size, np.uint8)
        self._plan.work_data = self._work.ctypes.data

    def __call__(self) -> NDArray[Any]:
        """The result is valid as long as this object lives."""
        if status := self._ggml.ggml_graph_compute(self._graph, self._plan):
            raise RuntimeError(f"ggml_graph_compute returned status {status}")
        return self._out

    def _tensor(self, array: NDArray[Any], dtype: str, channels: int) -> int:
        outer = reversed(array.shape[:-1])
        tensor = self._ggml.ggml_new_tensor_4d(
            self._context, libggml.TYPES[dtype], channels, *outer
        )
        self._view(tensor, array.shape, array.dtype)[...] = array
        return int(tensor)

    def _view(self, tensor: int, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        data = ctypes.cast(self._ggml.ggml_get_data(tensor), ctypes.POINTER(ctypes.c_uint8))
        memory = np.ctypeslib.as_array(data, (math.prod(shape) * dtype.itemsize,))
        return memory.view(dtype).reshape(shape)
