"""Finds the arguments of a call among the user's files and flags."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.cli import roles
from foveal.cli.array_files import SUFFIXES, Loader, format_of, open_arrays
from foveal.cli.roles import QKV as QKV

_NAMES_SHOWN = 12


class Sources:
    """The arrays in the input files. Each stands for the argument that it is named after."""

    def __init__(self, paths: Sequence[Path], arguments: Collection[str]) -> None:
        self._arrays = [
            (path, name, load) for path in paths for name, load in open_arrays(path).items()
        ]
        self._roles = _roles([(path, name) for path, name, _ in self._arrays], arguments)
        self._used: set[int] = set()
        #: Where each argument was taken from, unless it was typed.
        self.origins: dict[str, str] = {}
        self.paths = list(paths)

    def find(self, argument: str) -> NDArray[Any] | None:
        places = [place for place, role in enumerate(self._roles) if role == argument]
        return self._take(argument, places) if places else None

    def resolve(self, argument: str, source: str) -> NDArray[Any]:
        """`source` is an array's name in the input files, numbers, a file or FILE:NAME."""
        if places := [place for place, (_, name, _) in enumerate(self._arrays) if name == source]:
            return self._take(argument, places)
        if (numbers := _numbers(source)) is not None:
            if re.search(r"\d,0\d\d\b", source):
                raise ValueError(
                    f"{flag(argument)} is {source!r}, expected no comma within a number: "
                    "commas stand between numbers"
                )
            return numbers
        file, name = source, ""
        if not source.lower().endswith(SUFFIXES):
            file, _, name = source.rpartition(":")
        if not file:
            raise ValueError(
                f"{flag(argument)} is {source!r}, expected numbers, a .npy, .npz or .safetensors "
                f"file, FILE:NAME or the name of an input array ({self.names()})"
            )
        self.paths.append(Path(file))
        self.origins[argument] = source
        arrays = open_arrays(Path(file))
        return _only_array(arrays, name, argument, file)()

    def names(self) -> str:
        return _listed([name for _, name, _ in self._arrays])

    def unused(self) -> str:
        names = [name for place, (_, name, _) in enumerate(self._arrays) if place not in self._used]
        return _listed(names) if names else ""

    def _take(self, argument: str, places: list[int]) -> NDArray[Any]:
        if len(places) > 1:
            both = " and ".join("{1!r} in {0}".format(*self._arrays[place]) for place in places[:2])
            raise ValueError(f"{argument} could be {both}: choose with {flag(argument)} FILE:NAME")
        self._used.add(places[0])
        path, name, load = self._arrays[places[0]]
        self.origins[argument] = _label(path, name)
        return load()


def flag(argument: str) -> str:
    return f"--{argument.replace('_', '-')}"


def _label(path: Path, name: str) -> str:
    return str(path) if format_of(path) == ".npy" else f"{path}:{name}"


def _roles(arrays: Sequence[tuple[Path, str]], arguments: Collection[str]) -> list[str | None]:
    """A shell lists x*.npy as xk, xq, xv, so a name counts before a place."""
    names = [name for _, name in arrays]
    spelled = (name.strip().lower().replace("-", "_") for name in names)
    exact = [r if (r := roles.SYNONYMS.get(name, name)) in arguments else None for name in spelled]
    if set(QKV) <= set(exact):
        return exact
    for texts in (names, [_label(*array) for array in arrays]):
        if any(found := roles.by_contrast(texts)):
            return [role or other for role, other in zip(exact, found, strict=True)]
    if names == ["arr_0", "arr_1", "arr_2"]:
        return list(QKV)
    are_files = [format_of(path) == ".npy" for path, _ in arrays]
    if are_files == [True] * 3 and set(exact) <= {*QKV, None} and (order := roles.of_three(names)):
        return order
    return [
        role or (roles.by_word(name) if is_file else None)
        for role, name, is_file in zip(exact, names, are_files, strict=True)
    ]


def _numbers(text: str) -> NDArray[Any] | None:
    try:
        numbers = [float(word) for word in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        return None
    return np.array(numbers) if numbers else None


def _only_array(arrays: dict[str, Loader], name: str, argument: str, file: str) -> Loader:
    if not name and len(arrays) == 1:
        return next(iter(arrays.values()))
    if (name or argument) not in arrays:
        raise ValueError(
            f"{file} has no array {name or argument!r} ({_listed(list(arrays))}): "
            f"choose one with {flag(argument)} FILE:NAME"
        )
    return arrays[name or argument]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return (", ".join(map(repr, names[:_NAMES_SHOWN])) or "no arrays") + more
