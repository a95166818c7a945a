"""The flags of `foveal run`, and the call that they describe."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal import _options
from foveal.bench.dtypes import DTYPES, short_name
from foveal.bench.operands import Operands
from foveal.cli import conversions, shared
from foveal.cli.sources import QKV, Sources, flag

_METAVARS = {"real": "X", "integer": "N", "position": "P", "window": "W"}
_EXTRA = ("extra_k", "extra_v")
#: What SDPA and flash_attn call their arguments.
_OTHER_NAMES = {
    "attn_mask": "mask",
    "is_causal": "causal",
    "softmax_scale": "scale",
    "cu_seqlens_q": "q_offsets",
    "cu_seqlens_k": "kv_offsets",
}
_HELP = {
    "causal": "a query sees no later key; the last query is aligned with the last key",
    "batch_invariant": "make a query's bits independent of the rest of the call",
    "scale": "multiplies each dot product (default: d ** -0.5)",
    "softcap": "turns a score s into X * tanh(s / X)",
    "window": "keep keys closer than W, or give BEFORE,AFTER",
    "q_start": "the position of query 0, one number or [b] (default: sk - sq)",
    "dropout": "the probability that a weight is dropped",
    "dropout_seed": "decides which weights are dropped",
    "max_q": "the longest packed sequence to plan for",
    "q": "[b, sq, h, d], or [total_q, h, d] with --q-offsets",
    "k": "[b, sk, hkv, d], [total_k, hkv, d] or [pages, page, hkv, d]",
    "v": "as k, with any head size",
    "mask": "true is visible; broadcasts to [b, h, sq, sk]",
    "bias": "added to the scores; broadcasts to [b, h, sq, sk]",
    "tree_mask": "[b, sq, sq]: which draft tokens each of them sees",
    "key_ranges": "[b, sq, 2]: a query sees the keys lo <= j < hi",
    "indices": "[b, sq, n]: the only keys that a query sees",
    "alibi": "[h]: slopes",
    "sinks": "[h]: one more logit in each denominator",
    "kv_lengths": "[b]: the keys in use in each sequence",
    "q_offsets": "[b + 1]: where each sequence starts in a packed q",
    "kv_offsets": "[b + 1]: the same for packed k and v",
    "page_table": "[b, n]: each sequence's pages",
    "extra_k": "more keys under the same softmax, laid out as k",
    "extra_v": "their values",
    "extra_indices": "[b, sq, n]: those of them that a query sees",
    "qkv_bias_q": "[h, d]: counts as added to every token of q",
    "qkv_bias_k": "[hkv, d]: the same for k",
    "qkv_bias_v": "[hkv, dv]: the same for v",
    "out_rotary_cos": "[b, sq, r / 2]: a rotary embedding to undo on the output",
    "out_rotary_sin": "its sines",
    "out_global_scale": "one number: the global scale of an nvfp4 output",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="a .npz or .safetensors with q, k and v, or three .npy files "
        "(default: one layer of SmolLM2-135M-Instruct, with --check)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="a .npy, .npz or .safetensors (default: foveal-out, in the input's format)",
    )
    add("--check", action="store_true", help="compare the result with float64")
    add("--return-lse", action="store_true", help="also write each row's log-sum-exp")
    add("--explain", action="store_true", help="say why each other route declined or lost")
    add("--dtype", type=short_name, choices=list(DTYPES), help="convert q, k and v first")
    add(
        "--layout",
        type=str.lower,
        choices=["bshd", "bhsd"],
        help="the axes of q, k, v and the output (default: bshd; PyTorch's SDPA has bhsd)",
    )
    values = parser.add_argument_group("options of the call")
    arrays = parser.add_argument_group(
        "arrays",
        "An input array that is named after an argument is used without a flag. ARRAY is another "
        "input array's name, a file, FILE:NAME, or numbers such as 3,5.",
    )
    for name in *QKV, *conversions.OPTIONS:
        kind, text = _options.KINDS.get(name, "array"), _HELP.get(name)
        if kind == "flag":
            values.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
        elif kind in _METAVARS:
            values.add_argument(flag(name), metavar=_METAVARS[kind], help=text)
        else:
            arrays.add_argument(flag(name), metavar="ARRAY", help=text)
    values.add_argument(
        "--out-format", choices=["fp8", "nvfp4"], help="write the output's codes and scales"
    )
    shared.add_placement_arguments(parser, "cpu")


def open_sources(paths: list[Path]) -> Sources:
    return Sources(paths, [*QKV, *conversions.OPTIONS, *_OTHER_NAMES])


def read_call(options: argparse.Namespace, sources: Sources) -> Operands:
    """A flag wins over an input array of the same name."""

    def read(name: str) -> NDArray[Any] | None:
        given = getattr(options, name)
        if given is None:
            return sources.find(name)
        return np.array(given) if isinstance(given, bool) else sources.resolve(name, given)

    def read_operand(name: str) -> NDArray[Any]:
        if (array := read(name)) is None:
            raise ValueError(
                f"found no {name} in the input ({sources.names()}): expected arrays named q, k "
                f"and v, three .npy files, or {flag(name)} NAME"
            )
        return conversions.operand(name, array, options.dtype)

    q, k, v = map(read_operand, QKV)
    arrays = {name: a for name in conversions.OPTIONS if (a := read(name)) is not None}
    _add_other_names(arrays, sources, is_packed=q.ndim == 3)
    extra = {n: conversions.operand(n, arrays.pop(n), options.dtype) for n in _EXTRA if n in arrays}
    if any(cache.dtype != q.dtype for cache in (k, v, *extra.values())):
        q = q.astype(np.float32)  # Only f32 queries go with a cache of another type.
    given = extra | {name: conversions.OPTIONS[name](name, a) for name, a in arrays.items()}
    _options.join_parts(given)
    for name in given.keys() & {"extra", "out_rotary"}:
        if any(part is None for part in given[name]):
            flags = ", ".join(map(flag, _options.PARTS[name]))
            raise ValueError(f"{name} is given in part, expected all of {flags}")
    if "out_global_scale" in given:
        given["out_global_scale"] = given["out_global_scale"].squeeze()
    if options.out_format:
        given["out_format"] = options.out_format
    call = Operands(q, k, v, given)
    return swap_layout(call) if options.layout == "bhsd" else call


def _add_other_names(arrays: dict[str, NDArray[Any]], sources: Sources, is_packed: bool) -> None:
    """For options that are not given otherwise. Each keeps its meaning in its own library."""
    taken = {*arrays, *(["mask"] if "bias" in arrays else [])}
    for other, name in _OTHER_NAMES.items():
        if name in taken or (name.endswith("_offsets") and not is_packed):
            continue
        if (array := sources.find(other)) is not None:
            is_added = name == "mask" and array.dtype.kind not in "biu"
            arrays["bias" if is_added else name] = array
            if name == "causal" and array.any():
                arrays.setdefault("q_start", np.array(0))


def swap_layout(call: Operands) -> Operands:
    def swapped(*arrays: NDArray[Any]) -> list[NDArray[Any]]:
        return [a.swapaxes(-3, -2) if a.ndim > 2 else a for a in arrays]

    options = dict(call.options)
    if "extra" in options:
        k, v, indices = options["extra"]
        options["extra"] = (*swapped(k, v), indices)
    q, k, v = swapped(call.q, call.k, call.v)
    return Operands(q, k, v, options)
