"""Turns arrays as people save them into the strict types that `foveal.attention` takes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal import _options
from foveal.bench.dtypes import DTYPES, short_name

_INT32 = np.iinfo(np.int32)


def operand(name: str, array: NDArray[Any], dtype: str | None) -> NDArray[Any]:
    """q, k or v in `dtype`, else in its own type or the nearest."""
    if not _is_float(array) and not (dtype and array.dtype.kind in "iu"):
        raise TypeError(f"{name} has dtype {array.dtype}, expected floating-point numbers")
    target = DTYPES.get(dtype or short_name(array.dtype.name), DTYPES["f32"])
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(target, order="C", copy=False)
        if converted is not array and (lost := np.isinf(converted) & np.isfinite(array)).any():
            raise ValueError(
                f"{name} holds {float(array[lost][0]):g}, too large for {short_name(target.name)}"
            )
    return converted


def scores(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """In f32, where a finite number stays finite."""
    if not _is_float(array) and array.dtype.kind not in "iu":
        hint = ": booleans belong in --mask" if array.dtype == np.bool_ else ""
        raise TypeError(f"{name} has dtype {array.dtype}, expected numbers{hint}")
    if array.dtype.itemsize > 4 and _is_float(array):
        largest = np.finfo(np.float32).max
        array = np.where(np.isfinite(array), np.clip(array, -largest, largest), array)
    return array.astype(np.float32, order="C", copy=False)


def mask(name: str, array: NDArray[Any]) -> NDArray[Any]:
    # Floats of zero alone could as well be an additive mask, which hides nothing.
    if array.dtype.kind in "biu" or (_is_float(array) and (array != 0).any()):
        visible: NDArray[Any] = np.asarray(array == 1, order="C")
        if (visible | (array == 0)).all():
            return visible
    raise TypeError(
        f"{name} has {array.dtype} values, expected booleans or 0 and 1: "
        "a mask that is added to the scores belongs in --bias"
    )


def integers(name: str, array: NDArray[Any]) -> NDArray[Any]:
    whole = _whole(name, array)
    if (outside := (whole < _INT32.min) | (whole > _INT32.max)).any():
        raise ValueError(f"{name} holds {array[outside][0]}, expected numbers that fit in int32")
    return whole.astype(np.int32, order="C")


def positions(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """A position beyond int32 means the same as the furthest one in it."""
    return np.clip(_whole(name, array), _INT32.min, _INT32.max).astype(np.int32, order="C")


def q_start(name: str, array: NDArray[Any]) -> int | NDArray[Any]:
    return int(positions(name, array).item()) if array.size == 1 else positions(name, array)


def seed(name: str, array: NDArray[Any]) -> int | NDArray[Any]:
    if array.size != 1:
        return integers(name, array)
    _whole(name, array)
    return int(array.item())


def window(name: str, array: NDArray[Any]) -> int | tuple[int, ...]:
    sizes = positions(name, array).ravel().tolist()
    if len(sizes) not in (1, 2):
        raise ValueError(f"{name} has {len(sizes)} numbers, expected a width or before,after")
    return int(sizes[0]) if len(sizes) == 1 else tuple(sizes)


def number(name: str, array: NDArray[Any]) -> float:
    if array.size != 1:
        raise ValueError(f"{name} has {array.size} values, expected one number such as 0.5")
    if not _is_float(array) and array.dtype.kind not in "biu":
        raise TypeError(f"{name} has dtype {array.dtype}, expected a number")
    return float(array.item())


def count(name: str, array: NDArray[Any]) -> int:
    return int(number(name, integers(name, array)))


def switch(name: str, array: NDArray[Any]) -> bool:
    if number(name, array) not in (0, 1):
        raise ValueError(f"{name} is {array.item()}, expected true or false")
    return bool(array.item())


def _for_option(name: str, kind: str) -> Callable[[str, NDArray[Any]], Any]:
    by_kind: dict[str, Callable[[str, NDArray[Any]], Any]] = {
        "flag": switch,
        "real": number,
        "integer": count,
        "position": q_start,
        "window": window,
    }
    by_dtypes = {"int32": integers, "bool": mask}
    return by_kind.get(kind) or by_dtypes.get(_options.DTYPES[name], scores)


#: What converts each option of `foveal.attention` that is made of numbers, or each part of it.
OPTIONS: dict[str, Callable[[str, NDArray[Any]], Any]] = {
    part: _for_option(name, kind)
    for name, kind in _options.KINDS.items()
    if kind not in ("text", "format", "blocks")
    for part in _options.PARTS.get(name, [name])
} | {"key_ranges": positions, "extra_indices": integers, "dropout_seed": seed}


def _is_float(array: NDArray[Any]) -> bool:
    return bool(array.dtype.kind == "f" or array.dtype == DTYPES["bf16"])


def _whole(name: str, array: NDArray[Any]) -> NDArray[np.float64]:
    if array.dtype.kind not in "iu" and not _is_float(array):
        raise TypeError(f"{name} has dtype {array.dtype}, expected whole numbers")
    values = array.astype(np.float64)
    if (broken := values != np.floor(values)).any():
        raise ValueError(f"{name} holds {values[broken][0]:g}, expected whole numbers")
    return values
