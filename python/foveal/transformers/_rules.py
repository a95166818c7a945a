"""Reads a mask function of transformers as a range of keys for each query.

Such a function is a tree of closures, each made by a factory in `transformers.masking_utils`.
Calling it for every query and key would take a square's time and memory, so the tree is read.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from foveal.transformers._values import is_unknown

UNBOUNDED = 2**30
COMPILER_READS_CLOSURES = torch.__version__ >= "2.16"


class Rule(NamedTuple):
    """The query at p sees the keys j with p - before <= j <= p + after and lo <= j < hi.

    A range holds its own query, or it is [UNBOUNDED, -UNBOUNDED). So ranges that are joined leave
    no gap.
    """

    before: int = UNBOUNDED
    after: int = UNBOUNDED
    bounds: tuple[Tensor, Tensor] | None = None
    #: Whether `bounds` keep packed sequences apart.
    has_documents: bool = False

    def ranges(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        lo, hi = queries - self.before, queries + self.after + 1
        if self.bounds is None:
            return lo, hi
        return lo.maximum(self.bounds[0]), hi.minimum(self.bounds[1])


class Queries(NamedTuple):
    #: [b or 1, sq]
    positions: Tensor
    #: Where the packed sequence of each starts, if the mask function does not know.
    starts: Tensor | None = None


def read_rule(function: Callable[..., Any], queries: Queries) -> Rule | None:
    """The rule for `queries`, or None if the function has none or is of an unknown form."""
    if function is masking_utils.causal_mask_function:
        return Rule(after=0)
    if function is masking_utils.bidirectional_mask_function:
        return Rule()
    if torch.compiler.is_dynamo_compiling() and not COMPILER_READS_CLOSURES:
        return None
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return None
    if (code := getattr(function, "__code__", None)) is None:
        return None
    reader, kinds = _READERS.get(code.co_qualname.partition(".")[0], (None, {}))
    cells = function.__closure__ or ()
    captured = dict(zip(code.co_freevars, [cell.cell_contents for cell in cells], strict=True))
    if reader is None or sorted(captured) != sorted(kinds):
        return None
    if not all(_is_of_kind(captured[name], kinds[name]) for name in kinds):
        return None
    return reader(queries, **captured)


def _is_of_kind(value: Any, kind: type | int) -> bool:
    if isinstance(kind, int):
        return isinstance(value, Tensor) and value.ndim == kind
    return isinstance(value, kind)


def _intersection(queries: Queries, mask_functions: tuple[Any, ...]) -> Rule | None:
    total = Rule()
    for function in mask_functions:
        if (rule := read_rule(function, queries)) is None:
            return None
        bounds = rule.bounds if total.bounds is None else total.bounds
        if rule.bounds is not None and bounds is not None:
            bounds = bounds[0].maximum(rule.bounds[0]), bounds[1].minimum(rule.bounds[1])
        before, after = min(total.before, rule.before), min(total.after, rule.after)
        total = Rule(before, after, bounds, total.has_documents or rule.has_documents)
    return total


def _union(queries: Queries, mask_functions: tuple[Any, ...]) -> Rule | None:
    lo, hi = (torch.full_like(queries.positions, x) for x in (UNBOUNDED, -UNBOUNDED))
    for function in mask_functions:
        if (rule := read_rule(function, queries)) is None:
            return None
        ranges = rule.ranges(queries.positions)
        lo, hi = lo.minimum(ranges[0]), hi.maximum(ranges[1])
    return Rule(bounds=(lo, hi))


def _window(queries: Queries, sliding_window: int) -> Rule | None:
    return Rule(before=sliding_window - 1) if sliding_window > 0 else None


def _two_sided_window(queries: Queries, sliding_window: int) -> Rule | None:
    return Rule(sliding_window, sliding_window) if sliding_window >= 0 else None


def _chunks(queries: Queries, chunk_size: int, left_padding: Tensor) -> Rule:
    starts = left_padding[:, None]
    starts = starts if queries.starts is None else starts.maximum(queries.starts)
    lo = queries.positions - (queries.positions - starts) % chunk_size
    return Rule(bounds=(lo, lo + chunk_size))


def _spans(ids: Tensor, queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first and past the last token with each query's id, and whether others lie between."""
    ids = ids.to(queries).contiguous()
    own = _at(ids, queries).contiguous()
    ordered, places = ids.sort(stable=True)
    first, end = (torch.searchsorted(ordered, own, right=right) for right in (False, True))
    lo, hi = places.gather(1, first), places.gather(1, end - 1) + 1
    return lo, hi, hi - lo != end - first


def _documents(queries: Queries, packed_sequence_mask: Tensor) -> Rule | None:
    lo, hi, has_gaps = _spans(packed_sequence_mask, queries.positions)
    if is_unknown(has_gaps):
        torch._assert_async(~has_gaps.any(), "a packed sequence is not contiguous")
    elif has_gaps.any():
        return None
    return Rule(bounds=(lo, hi), has_documents=True)


def _blocks(queries: Queries, block_sequence_ids: Tensor) -> Rule | None:
    lo, hi, has_gaps = _spans(block_sequence_ids, queries.positions)
    in_block = _at(block_sequence_ids, queries.positions) >= 0
    if is_unknown(has_gaps) or (has_gaps & in_block).any():
        return None
    return Rule(bounds=(lo.where(in_block, UNBOUNDED), hi.where(in_block, -UNBOUNDED)))


def _by_position_ids(queries: Queries, mask_function: Any, position_ids: Tensor) -> Rule | None:
    """It comes with `_documents`, and within a document positions and tokens rise together."""
    positions = _at(position_ids, queries.positions)
    rule = read_rule(mask_function, Queries(positions))
    if rule is None or rule.bounds is None:
        return rule
    shift = queries.positions - positions
    return Rule(rule.before, rule.after, (rule.bounds[0] + shift, rule.bounds[1] + shift))


def _at(per_token: Tensor, queries: Tensor) -> Tensor:
    return per_token.to(queries).take_along_dim(queries, 1)


# For each factory: its reader, and the type or the tensor's rank of each variable that it captures.
_READERS: dict[str, tuple[Callable[..., Rule | None], dict[str, type | int]]] = {
    "and_masks": (_intersection, {"mask_functions": tuple}),
    "or_masks": (_union, {"mask_functions": tuple}),
    "sliding_window_overlay": (_window, {"sliding_window": int}),
    "sliding_window_bidirectional_overlay": (_two_sided_window, {"sliding_window": int}),
    "chunked_overlay": (_chunks, {"chunk_size": int, "left_padding": 1}),
    "packed_sequence_mask_function": (_documents, {"packed_sequence_mask": 2}),
    "blockwise_overlay": (_blocks, {"block_sequence_ids": 2}),
    "remap_positions_for_packed_sequence": (
        _by_position_ids,
        {"mask_function": object, "position_ids": 2},
    ),
}
