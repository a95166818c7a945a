"""The library's table of options, for front ends that take one value at a time."""

from typing import Any

from foveal import _core

#: The kind of each option, such as "flag", "real", "array" or "window".
KINDS = {name: kind for name, kind, _ in _core.options}
#: The dtypes that an option's arrays may have, in words.
DTYPES = {name: dtypes for name, _, dtypes in _core.options}

_SUFFIXES = {"segment": ("k", "v", "indices"), "biases": ("q", "k", "v"), "rotary": ("cos", "sin")}
#: For each option that is a tuple, the names of its parts, such as extra_k.
PARTS = {
    name: tuple(f"{name}_{suffix}" for suffix in _SUFFIXES[kind])
    for name, kind in KINDS.items()
    if kind in _SUFFIXES
}


def join_parts(given: dict[str, Any]) -> None:
    """Replaces the parts that are given with their tuples."""
    for name, parts in PARTS.items():
        if any(part in given for part in parts):
            given[name] = tuple(given.pop(part, None) for part in parts)
