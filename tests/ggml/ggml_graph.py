"""FLASH_ATTN_EXT through ggml's scheduler, with Foveal's back end before the CPU's."""

import ctypes
import os
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

import gguf
import numpy as np

import foveal.ggml
from foveal.bench.peers import libggml

TYPES = libggml.TYPES | {"q5_0": 6}
SIGNATURES = {
    "ggml_init": (c_void_p, libggml.ContextParameters),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "ggml_view_4d": (c_void_p, c_void_p, c_void_p, *[c_int64] * 4, *[c_size_t] * 4),
    "ggml_flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "ggml_flash_attn_ext_add_sinks": (None, c_void_p, c_void_p),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_load": (c_void_p, c_char_p),
    "ggml_backend_init_by_name": (c_void_p, c_char_p, c_char_p),
    "ggml_backend_name": (c_char_p, c_void_p),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_sched_new": (c_void_p, c_void_p, c_void_p, c_int, c_size_t, c_bool, c_bool),
    "ggml_backend_sched_free": (None, c_void_p),
    "ggml_backend_sched_graph_compute": (c_int, c_void_p, c_void_p),
    "ggml_backend_sched_get_tensor_backend": (c_void_p, c_void_p, c_void_p),
}


def stored(x, type_name):
    """The bytes of `x` in one of ggml's types, and the numbers that they stand for."""
    kind = gguf.GGMLQuantizationType(TYPES[type_name])
    data = gguf.quantize(x, kind)
    return data, gguf.dequantize(data, kind)


def channels_of(data, type_name):
    block, size = gguf.GGML_QUANT_SIZES[TYPES[type_name]]
    return data.shape[-1] * data.itemsize // size * block


class Ggml:
    def __init__(self, library):
        self.lib = lib = ctypes.CDLL(library, os.RTLD_GLOBAL)
        for name, (result, *parameters) in SIGNATURES.items():
            function = getattr(lib, name)
            function.restype, function.argtypes = result, parameters
        registry = lib.ggml_backend_load(os.fsencode(foveal.ggml.library_path()))
        address = lib.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_set_n_threads")
        self.set_threads = ctypes.CFUNCTYPE(None, c_void_p, c_int)(address)
        self.backends = [lib.ggml_backend_init_by_name(name, None) for name in (b"Foveal", b"CPU")]

    def attend(self, q, k, v, types, mask=None, sinks=None, *, threads=2, alone=False, **numbers):
        """The result, and the name of the back end that computed it.

        q, k and v are [b, s, h, row] as llama.cpp keeps them, and the mask is [b, h, sq, sk]. A
        number as `v` makes the values that many channels of the keys. `alone` leaves Foveal out.
        """
        lib, inputs = self.lib, []
        with ExitStack() as stack:
            memory = libggml.ContextParameters(1 << 20, None, True)
            leaves, nodes = lib.ggml_init(memory), lib.ggml_init(memory)
            stack.callback(lib.ggml_free, leaves)
            stack.callback(lib.ggml_free, nodes)

            def leaf(data, type_name):
                shape = channels_of(data, type_name), *data.shape[-2::-1]
                tensor = lib.ggml_new_tensor_4d(leaves, TYPES[type_name], *shape)
                inputs.append((tensor, np.ascontiguousarray(data)))
                return tensor

            def heads_first(tensor, data, channels):
                batch, tokens, heads, _ = data.shape
                row = data.shape[-1] * data.itemsize
                shape = channels, tokens, heads, batch
                strides = heads * row, row, tokens * heads * row
                return lib.ggml_view_4d(nodes, tensor, *shape, *strides, 0)

            keys = leaf(k, types[0])
            is_view = isinstance(v, int)
            dv = v if is_view else channels_of(v, types[1])
            out = lib.ggml_flash_attn_ext(
                nodes,
                heads_first(leaf(q, "f32"), q, q.shape[-1]),
                heads_first(keys, k, q.shape[-1]),
                heads_first(keys, k, dv) if is_view else heads_first(leaf(v, types[1]), v, dv),
                None if mask is None else leaf(mask.astype(np.float16), "f16"),
                *(numbers.get(name, 0.0) for name in ("scale", "max_bias", "softcap")),
            )
            if sinks is not None:
                lib.ggml_flash_attn_ext_add_sinks(out, leaf(sinks.reshape(1, 1, 1, -1), "f32"))
            buffer = lib.ggml_backend_alloc_ctx_tensors(leaves, self.backends[1])
            stack.callback(lib.ggml_backend_buffer_free, buffer)
            for tensor, data in inputs:
                lib.ggml_backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)

            graph = lib.ggml_new_graph(nodes)
            lib.ggml_build_forward_expand(graph, out)
            self.set_threads(self.backends[0], threads)
            backends = self.backends[alone:]
            scheduler = lib.ggml_backend_sched_new(
                (c_void_p * len(backends))(*backends), None, len(backends), 2048, False, False
            )
            stack.callback(lib.ggml_backend_sched_free, scheduler)
            assert lib.ggml_backend_sched_graph_compute(scheduler, graph) == 0
            result = np.empty((*q.shape[:3], dv), np.float32)
            lib.ggml_backend_tensor_get(out, result.ctypes.data, 0, result.nbytes)
            backend = lib.ggml_backend_sched_get_tensor_backend(scheduler, out)
            return result, lib.ggml_backend_name(backend).decode()
