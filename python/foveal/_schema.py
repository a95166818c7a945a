"""`foveal.attention`'s options as the flat arguments that a PyTorch operator has to have.

They are made from the library's table of options, so a new option needs nothing here.
"""

from typing import Any

import torch
from torch import Tensor

from foveal import BlockMask, Quantized, Step
from foveal._options import KINDS, PARTS, join_parts

Options = dict[str, Any]

_KINDS = KINDS | {"return_lse": "flag", "out_swizzle": "flag", "step": "text"}
_TYPES = {
    "flag": "bool {}=False",
    "real": "float? {}=None",
    "integer": "SymInt? {}=None",
    "position": "SymInt? {0}=None, Tensor? {0}s=None",
    "window": "SymInt[]? {}=None",
    "text": "str? {}=None",
    "format": "str? {}=None",
    "array": "Tensor? {}=None",
    "blocks": "Tensor? {0}=None, Tensor? {0}_bits=None, SymInt[]? {0}_sizes=None",
}
_UNBOUNDED = 2**62
#: The arrays that may be a `Quantized`, whose other fields take an argument each.
_QUANTIZABLE = ("q", "k", "v", "extra_k", "extra_v")
_INTEGERS_OR_ARRAYS = [name for name, kind in _KINDS.items() if kind == "position"]


def _declare(name: str, kind: str) -> str:
    if name in PARTS:
        return ", ".join(f"Tensor? {part}=None" for part in PARTS[name])
    return _TYPES[kind].format(name)


def _scales_of(name: str) -> str:
    return f"Tensor? {name}_scales=None" + (f", Tensor? {name}_global_scale=None" * (name != "q"))


def _names(arguments: list[str]) -> tuple[str, ...]:
    return tuple(x.split()[1].partition("=")[0] for x in ", ".join(arguments).split(", "))


#: They say how a forward pass runs or stores its result, and not what it computes.
_FORWARD_ONLY = ("return_lse", "backend", "route", "step", "out_swizzle", "out_global_scale")
_OF_BOTH = [
    "Tensor q, Tensor k, Tensor v",
    *(_declare(name, kind) for name, kind in _KINDS.items() if name not in _FORWARD_ONLY),
    # As "k=fp8,v=q8_0". They share an argument, since an operator may have only 64.
    "str? formats=None",
    *map(_scales_of, _QUANTIZABLE),
]
#: `heads_first` is the order of the result in memory.
_OF_FORWARD = [
    *_OF_BOTH,
    *(_declare(name, _KINDS[name]) for name in _FORWARD_ONLY),
    "bool heads_first=False",
]
#: Those of a backward pass are the first of a forward pass's.
ARGUMENTS, BACKWARD_ARGUMENTS = ", ".join(_OF_FORWARD), ", ".join(_OF_BOTH)
NAMES, BACKWARD_NAMES = _names(_OF_FORWARD), _names(_OF_BOTH)


def flatten(options: Options) -> Options:
    """The arguments for some of `foveal.attention`'s, which may include q, k and v."""
    flat: Options = {}
    for name, value in options.items():
        # A step only saves time, and a saved program would outlive it.
        if value is None or (name == "step" and _is_being_saved()):
            continue
        if name not in _KINDS and name not in ("q", "k", "v"):
            raise TypeError(f"{name!r} is not an option of foveal.attention")
        kind = _KINDS.get(name)
        if kind in ("array", "position"):
            value = as_tensor(value, options["q"])
        elif kind == "real":
            value = as_number(name, value)
        if name in PARTS:
            parts = PARTS[name]
            if not isinstance(value, (tuple, list)) or len(value) != len(parts):
                raise TypeError(f"{name} has the wrong type, expected ({', '.join(parts)})")
            for index, part in enumerate(parts):
                _put(flat, part, as_tensor(value[index], options["q"]))
        elif name == "step":
            if not isinstance(value, Step):
                raise TypeError("step has the wrong type, expected a foveal.Step")
            flat[name] = value._name
        elif kind == "blocks":
            if not isinstance(value, BlockMask):
                raise TypeError(f"{name} has the wrong type, expected a foveal.BlockMask")
            flat |= {name: value.blocks, f"{name}_bits": value.bits, f"{name}_sizes": value.sizes}
        elif kind == "position" and isinstance(value, Tensor):
            flat[f"{name}s"] = value
        elif kind == "window" and not isinstance(value, (tuple, list)):
            if value < 1:
                raise ValueError(f"window is {value}, expected at least 1")
            flat[name] = (value - 1, value - 1)
        elif kind == "window":
            flat[name] = tuple(_UNBOUNDED if side is None else side for side in value)
        else:
            _put(flat, name, value)
    return flat


def _is_being_saved() -> bool:
    # Some versions of Dynamo take `is_exporting()` for true, and those before 2.7 have no flag.
    return bool(getattr(torch.compiler, "_is_exporting_flag", False) or torch.jit.is_tracing())


def as_number(name: str, value: Any) -> Any:
    """A tensor's value, unless that would drop its gradient. All else stays as it is."""
    if not isinstance(value, Tensor):
        return value
    if value.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            f"{name} requires grad, expected a number: it has no gradient. To learn a scale, "
            "multiply q by it"
        )
    return value.item()


def as_tensor(value: Any, like: Any) -> Any:
    """A list becomes a tensor on the device of `like`. All else stays as it is."""
    if not isinstance(value, (list, tuple, range)):
        return value
    device = (like.data if isinstance(like, Quantized) else like).device
    return torch.tensor(value, dtype=None if value else torch.int32, device=device)


def _put(flat: Options, name: str, value: Any) -> None:
    if isinstance(value, Quantized):
        earlier = flat["formats"] + "," if "formats" in flat else ""
        flat["formats"] = f"{earlier}{name}={value.format}"
        flat[f"{name}_scales"] = value.scales
        if value.global_scale is not None:
            flat[f"{name}_global_scale"] = value.global_scale
        value = value.data
    flat[name] = value


def unflatten(arguments: tuple[Any, ...]) -> Options:
    """`foveal.attention`'s arguments, and `heads_first`, from an operator's."""
    given = {name: x for name, x in zip(NAMES, arguments, strict=False) if x is not None}
    for entry in filter(None, given.pop("formats", "").split(",")):
        name, format = entry.split("=")
        scales = given.pop(f"{name}_scales", None), given.pop(f"{name}_global_scale", None)
        given[name] = Quantized(given[name], format, *scales)
    for name in _INTEGERS_OR_ARRAYS:
        if f"{name}s" in given:
            given[name] = given.pop(f"{name}s")
    if "block_mask" in given:
        sizes, bits = given.pop("block_mask_sizes"), given.pop("block_mask_bits", None)
        given["block_mask"] = BlockMask(given["block_mask"], sizes[:2], sizes[2:], bits)
    join_parts(given)
    return given
