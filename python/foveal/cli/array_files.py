"""Reads and writes .npy, .npz and .safetensors files. Nothing is ever unpickled."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from foveal.bench.dtypes import DTYPES
from foveal.bench.files import replacing

SUFFIXES = (".npy", ".npz", ".safetensors")

Loader = Callable[[], NDArray[Any]]

_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt")
_PICKLE_HEADERS = [pickle.PROTO + bytes([n]) for n in range(2, pickle.HIGHEST_PROTOCOL + 1)]
_NO_PICKLES = "which is not read because it can run code"


def format_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in SUFFIXES:
        return suffix
    kind = "a folder" if path.is_dir() else "of an unknown type"
    if suffix in _PICKLE_SUFFIXES:
        kind = f"a pickle, {_NO_PICKLES}"
    raise ValueError(f"{path} is {kind}: expected a .npy, .npz or .safetensors file")


def open_arrays(path: Path) -> dict[str, Loader]:
    """A file's arrays by name. A .npy's name is its stem, and an archive is read on demand."""
    suffix = format_of(path)
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty")
    if suffix == ".npy":
        array = _read(path, path.stem)
        return {path.stem: lambda: array}
    with _naming_the_cause(path), _archive(path) as archive:
        names = list(archive.keys())
    if suffix == ".npz" and any(name.endswith("/data.pkl") for name in names):
        raise ValueError(f"{path} is a pickle from torch.save, {_NO_PICKLES}")
    return {name: partial(_read, path, name) for name in names}


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    suffix = format_of(path)
    stored: dict[str, Any] = {
        name: np.ascontiguousarray(array, stored_dtype(path, array.dtype))
        for name, array in arrays.items()
    }
    with replacing(path) as draft, draft.open("wb") as file:
        if suffix == ".npy":
            (array,) = stored.values()
            np.save(file, array)
        elif suffix == ".npz":
            np.savez(file, **stored)
        else:
            file.write(safetensors.numpy.save(stored))


def stored_dtype(path: Path, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy's formats have no bf16, and f32 holds it exactly."""
    return DTYPES["f32"] if dtype == DTYPES["bf16"] and format_of(path) != ".safetensors" else dtype


@contextmanager
def _archive(path: Path) -> Iterator[Any]:
    if format_of(path) == ".npz":
        with path.open("rb") as file:
            yield np.lib.npyio.NpzFile(file, allow_pickle=False)
    else:
        with safetensors.safe_open(path, framework="np") as archive:
            yield archive


def _read(path: Path, name: str) -> NDArray[Any]:
    with _naming_the_cause(path):
        if format_of(path) == ".npy":
            with path.open("rb") as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
        else:
            with _archive(path) as archive:
                array = archive[name] if format_of(path) == ".npz" else archive.get_tensor(name)
    if not isinstance(array, np.ndarray):
        raise ValueError(f"{name!r} in {path} is not an array")
    # NumPy saves bf16 as two bytes of no type.
    return array.view(DTYPES["bf16"]) if array.dtype == np.dtype("V2") else array


def _is_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(9)
    # A safetensors file starts with a length, which can look the same, and then a brace.
    return start[:2] in _PICKLE_HEADERS and not start.endswith(b"{")


@contextmanager
def _naming_the_cause(path: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # Each reader has errors of its own for a broken file.
        if "allow_pickle" in str(error) or _is_pickle(path):
            raise ValueError(f"{path} holds a pickled object, {_NO_PICKLES}") from None
        if isinstance(error, AttributeError | TypeError):
            raise ValueError(f"{path} holds a dtype that is not read ({error})") from None
        cause = f"is truncated, damaged or not a {format_of(path)} file"
        raise ValueError(f"{path} {cause} ({error})") from None
