"""The few functions of ggml that its attention needs, from the library that FOVEAL_GGML names."""

import ctypes
import functools
import os
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

#: ggml's numbers for the types, which its file format fixes.
TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}

#: Room for a struct that is only passed on, and whose last fields change between versions.
_SPARE_BYTES = 4096
_WIDEST_FIRST = ("avx512", "avx2", "avx", "sse3", "sve", "neon")


class ContextParameters(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Plan(ctypes.Structure):
    _fields_ = (
        ("work_size", c_size_t),
        ("work_data", c_void_p),
        ("rest", ctypes.c_byte * _SPARE_BYTES),
    )


#: Each function's result, then its parameters.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_version": (c_char_p,),
    "ggml_cpu_init": (None,),
    "ggml_init": (c_void_p, ContextParameters),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_threadpool_params_init": (None, c_void_p, c_int),
    "ggml_threadpool_new": (c_void_p, c_void_p),
    "ggml_graph_plan": (Plan, c_void_p, c_int, c_void_p),
    "ggml_graph_compute": (c_int, c_void_p, ctypes.POINTER(Plan)),
}


@functools.cache
def library() -> ctypes.CDLL:
    """libggml-cpu. The functions of libggml-base, which it links, are found through it."""
    path = os.environ["FOVEAL_GGML"]
    try:
        ggml = ctypes.CDLL(path)
        for name, (result, *parameters) in _SIGNATURES.items():
            function = getattr(ggml, name)
            function.restype, function.argtypes = result, parameters
    except (OSError, AttributeError) as error:
        raise ValueError(f"FOVEAL_GGML is {path!r}, expected libggml-cpu: {error}") from None
    ggml.ggml_cpu_init()
    return ggml


@functools.cache
def thread_pool(threads: int) -> int:
    """Lives as long as the process, so that no call starts threads."""
    parameters = ctypes.create_string_buffer(_SPARE_BYTES)
    library().ggml_threadpool_params_init(parameters, threads)
    return int(library().ggml_threadpool_new(parameters))


def build_name() -> str:
    """The version and the widest vectors that it was compiled for, which decide its speed."""
    ggml = library()
    vectors = (name for name in _WIDEST_FIRST if getattr(ggml, f"ggml_cpu_has_{name}")())
    return f"{ggml.ggml_version().decode()}, {next(vectors, 'scalar')}"
