"""The back end that gives llama.cpp Foveal's attention. docs/guide/llama-cpp.md is its manual."""

import ctypes
import functools
import os
from pathlib import Path

from foveal import _core

__all__ = ["calls", "library_path", "load"]


def library_path() -> str:
    """The library to name in `GGML_BACKEND_PATH`, or to pass to `ggml_backend_load`."""
    library = next(Path(_core.__file__).parent.glob("libggml-foveal.*"), None)
    if library is None:
        raise FileNotFoundError(
            "this Foveal was built without ggml's headers, and so has no back end for it: install "
            "it again with FOVEAL_GGML_SOURCE set to the source folder of llama.cpp"
        )
    return str(library)


def load() -> None:
    """Gives the back end to llama-cpp-python, for every later `Llama(..., flash_attn=True)`."""
    _loaded_library()


def calls() -> int:
    """How many attention layers Foveal has computed for llama-cpp-python in this process."""
    count = _loaded_library().ggml_backend_foveal_calls
    count.restype = ctypes.c_int64
    return int(count())


@functools.cache
def _loaded_library() -> ctypes.CDLL:
    from llama_cpp import llama_cpp

    path = library_path()
    # A llama.cpp that loads its CPU back end at run time does so only while it has no other.
    llama_cpp.llama_backend_init()
    # The library takes ggml's functions from the process, so they have to be global.
    llama = ctypes.CDLL(llama_cpp._lib._name, os.RTLD_GLOBAL)
    llama.ggml_backend_load.restype = ctypes.c_void_p
    llama.ggml_version.restype = ctypes.c_char_p
    if not llama.ggml_backend_load(os.fsencode(path)):
        raise RuntimeError(
            f"llama-cpp-python's ggml {llama.ggml_version().decode()} cannot load {path}: install "
            "Foveal again with FOVEAL_GGML_SOURCE set to the source of this llama-cpp-python"
        )
    return ctypes.CDLL(path)
