"""Reads a TOML table of workloads and selects rows from it."""

import re
import tomllib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from foveal.bench.dtypes import DTYPES, short_name
from foveal.bench.patterns import MOST_SPANS, PADDINGS, PATTERNS
from foveal.bench.workload import CACHE_FORMATS, OUT_FORMATS, Workload

SHIPPED_TABLE = Path(__file__).with_name("workloads.toml")
CAPTURED_SIZES = (384, 384, 9, 3, 64)

_REQUIRED = ("b", "sq", "sk", "h", "d", "dtype")
_LENGTH = 1 << 24
_LIMITS = {"b": 1 << 20, "h": 1 << 16, "hkv": 1 << 16, "d": 1024, "dv": 1024, "q_gain": 1024}
_LIMITS |= dict.fromkeys(("sq", "sk", "window", "prompt", "page", "topk", "out_rotary"), _LENGTH)
_LIMITS |= dict.fromkeys(("prefix", "prefixes", "span"), _LENGTH)
_SWITCHES = (
    *("causal", "kv_shared", "ragged", "fp8_q", "batch_invariant"),
    *("engine", "heads_first", "tree", "sinks", "sdpa", "rising", "train", "deterministic"),
    *("block_mask", "captured"),
)
_CHOICES = {
    "dtype": list(DTYPES),
    "cache": list(CACHE_FORMATS),
    "out_format": list(OUT_FORMATS),
    "pattern": list(PATTERNS),
    "bias": ["true", "false", "heads", "all"],
}
_NEEDS = {"heads_first": "page", "prefix": "page", "prefixes": "prefix", "span": "pattern"}
_NEEDS |= {"tree": "page", "deterministic": "train", "block_mask": "pattern"}
_NOT_DENSE = ("ragged", "prompt", "page", "engine")
_EXCLUDES = {
    "topk": ("ragged", "causal", "window", "tree", "pattern"),
    "tree": ("window", "prompt"),
    "rising": _NOT_DENSE,
    "captured": (*_NOT_DENSE, "rising", "q_gain"),
    "block_mask": ("sdpa",),
    "pattern": (*_NOT_DENSE, "causal", "window", "bias"),
    "train": (
        *("prompt", "page", "engine", "pattern", "sdpa", "kv_shared", "topk", "batch_invariant"),
        *("cache", "fp8_q", "out_rotary", "out_format"),
    ),
    "sdpa": (
        *(*_NOT_DENSE, "causal", "window", "sinks", "topk", "batch_invariant"),
        *("cache", "fp8_q", "out_rotary", "out_format"),
    ),
}
_EXAMPLE = 'name = { b = 1, sq = 512, sk = 512, h = 8, d = 64, dtype = "f32" }'


def load(path: Path) -> list[Workload]:
    """Raises ValueError with the file, the row and the cause."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        groups = tomllib.loads(text)
        table = [row for name, rows in groups.items() for row in _read_group(name, rows)]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text, which TOML requires") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}{_line_of(error, text)}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not table:
        raise ValueError(f"{path} has no rows, expected a [group] and then {_EXAMPLE}")
    return table


def select(
    table: Sequence[Workload], names: Sequence[str], usual: Sequence[Workload]
) -> list[Workload]:
    """The rows that `names` mean, in their order, or with no names the `usual` rows."""
    known = {text for row in table for text in (row.group, row.row, row.name)}
    names = [part for name in names for part in ([name] if name in known else name.split(","))]
    chosen = [row for name in names for row in _find(name, table, usual)]
    return list(dict.fromkeys(chosen or usual))


def _find(name: str, table: Sequence[Workload], usual: Sequence[Workload]) -> list[Workload]:
    def matches(text: str) -> bool:
        return text == name or fnmatchcase(text, name)

    # A bare row name can be in several groups: those meant for this device come first.
    found = (
        [row for row in table if matches(row.group) or matches(row.name)]
        or [row for row in usual if matches(row.row)]
        or [row for row in table if matches(row.row)]
    )
    if not found:
        groups = ", ".join(dict.fromkeys(row.group for row in table))
        raise ValueError(f"no group or row is named {name!r} (groups: {groups}; see --list)")
    return found


def _line_of(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Escaped, so that a pasted no-break space or curly quote can be seen."""
    found = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    return f" in {line[:200]!a}" if line else ""


def _read_group(group: str, rows: Any) -> list[Workload]:
    if not isinstance(rows, dict) or any(field in rows for field in ("sq", "sk")):
        raise ValueError(f"{group!r} is not a group of rows, expected a [group] and {_EXAMPLE}")
    workloads = []
    for row, fields in rows.items():
        name = f"{group}/{row}"
        if not name.isprintable():
            raise ValueError(f"the name {name!r} has a character that cannot be printed")
        try:
            workloads.append(_read_row(group, row, fields))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return workloads


def _read_row(group: str, row: str, fields: Any) -> Workload:
    if not isinstance(fields, dict):
        raise ValueError(f"the row is {fields!r}, expected {_EXAMPLE}")
    values = {field: _read_field(field, value) for field, value in fields.items()}
    if missing := [field for field in _REQUIRED if field not in values]:
        raise ValueError(f"the row lacks {', '.join(missing)}")
    defaults = {"hkv": values["h"], "dv": values["d"]}
    w = Workload(group=group, row=row, **defaults | values)
    if w.h % w.hkv:
        raise ValueError(f"h is {w.h}, expected a multiple of hkv, {w.hkv}")
    if w.kv_shared and w.dv > w.d:
        raise ValueError(f"dv is {w.dv}, expected at most d, {w.d}, with kv_shared")
    if w.kv_shared and w.cache not in (None, "fp8") and w.dv != w.d:
        raise ValueError(f"dv is {w.dv}, expected d, {w.d}, with kv_shared and {w.cache}")
    if w.fp8_q and w.dtype != "bf16":
        raise ValueError(f"dtype is {w.dtype}, expected bf16 with fp8_q")
    _check_formats(w)
    _check_combinations(w)
    _check_keys(w)
    return w


def _check_combinations(w: Workload) -> None:
    for field, needed in _NEEDS.items():
        if getattr(w, field) and not getattr(w, needed):
            raise ValueError(f"the row has {field}, which needs {needed}")
    for field, others in _EXCLUDES.items():
        if getattr(w, field) and (found := [other for other in others if getattr(w, other)]):
            raise ValueError(f"the row has {field}, which does not go with {', '.join(found)}")


def _check_keys(w: Workload) -> None:
    if w.topk and w.topk > w.sk:
        raise ValueError(f"topk is {w.topk}, expected at most sk, {w.sk}")
    if w.prefix and w.page and (w.prefix % w.page or w.prefix >= w.sk):
        raise ValueError(f"prefix is {w.prefix}, expected a multiple of page below sk, {w.sk}")
    if w.b % (w.prefixes or 1):
        raise ValueError(f"prefixes is {w.prefixes}, expected a divisor of b, {w.b}")
    if w.tree and w.sq > (fewest := w.key_lengths()[0]):
        raise ValueError(f"sq is {w.sq}, expected at most the fewest keys, {fewest}, with tree")
    if w.train and w.ragged and w.sq > w.sk:
        raise ValueError(f"sq is {w.sq}, expected at most sk, {w.sk}, with train and ragged")
    if w.captured and (w.sq, w.sk, w.h, w.hkv, w.d) != CAPTURED_SIZES:
        raise ValueError(f"the row has captured, whose sq, sk, h, hkv and d are {CAPTURED_SIZES}")
    if w.pattern and w.sq != w.sk:
        raise ValueError(f"sq is {w.sq}, expected sk, {w.sk}, with pattern")
    if w.pattern in PADDINGS and w.span:
        raise ValueError(f"the row has span, which does not go with the pattern {w.pattern}")
    if w.pattern and w.pattern not in PADDINGS and (w.span or 0) * MOST_SPANS < w.sk:
        raise ValueError(f"the pattern {w.pattern} needs a span of at least sk / {MOST_SPANS}")


def _check_formats(w: Workload) -> None:
    block = CACHE_FORMATS[w.cache].block if w.cache else 1
    if w.d % block or w.dv % block:
        raise ValueError(
            f"d and dv are {w.d} and {w.dv}, expected multiples of {block} for {w.cache}"
        )
    if w.out_format and w.dv % (block := OUT_FORMATS[w.out_format].block):
        raise ValueError(f"dv is {w.dv}, expected a multiple of {block} for that out_format")
    if w.out_rotary and (w.out_rotary % 2 or w.out_rotary > w.dv):
        raise ValueError(f"out_rotary is {w.out_rotary}, expected an even number up to dv, {w.dv}")


def _read_field(field: str, value: Any) -> Any:
    if field in _LIMITS:
        if type(value) is int and 1 <= value <= _LIMITS[field]:
            return value
        expected = f"a whole number from 1 to {_LIMITS[field]}"
    elif field in _SWITCHES:
        if isinstance(value, bool):
            return value
        expected = "true or false"
    elif field in _CHOICES:
        if (name := short_name(str(value))) in _CHOICES[field]:
            return {"true": True, "false": False}.get(name, name)
        expected = f"one of {', '.join(_CHOICES[field])}"
    elif isinstance(value, dict):
        raise ValueError(f"{field!r} is a nested table: put quotes around a name that has a dot")
    else:
        known = ", ".join([*_LIMITS, *_CHOICES, *_SWITCHES])
        raise ValueError(f"{field!r} is not a field, expected one of {known}")
    if isinstance(value, str) and field not in _CHOICES:
        expected += ", without quotes"
    raise ValueError(f"{field} is {value!r}, expected {expected}")
