"""A mask of transformers that is kept as Foveal's options, in linear memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from foveal._operators import Options
from foveal.transformers._calls import sequences_of
from foveal.transformers._packing import Sequences
from foveal.transformers._rules import UNBOUNDED, Queries, Rule, read_rule
from foveal.transformers._values import is_unknown

# How the names of the methods begin that need no values. The compiler calls most of them.
_METADATA = ("__get__", "is_", "_is_", "size", "dim", "numel", "stride", "storage", "untyped_")
# These read their mask as booleans whatever its dtype, so eager attention's would be misread.
_NEED_BOOLEANS = ("nemotron_asr_streaming_encoder",)


class Origin(NamedTuple):
    """What a mask was made for, beside its options."""

    has_documents: bool = False
    #: Whether its `key_ranges` say only what the call's `cu_seq_lens_q` says.
    has_only_offsets: bool = False


class Mask(Tensor):  # type: ignore[misc]
    """To a model this is eager attention's additive [b, 1, sq, sk] mask. The values are written out
    only if the model computes with them, as DeepSeek V4 does to append its compressed keys."""

    sizes: tuple[int, int, int]
    options: Options
    origin: Origin
    zero: Tensor
    written_out: Tensor | None
    #: Whether a layer has seen that its `position_ids` do not restart.
    is_unpacked: bool

    @staticmethod
    def of(options: Options, sizes: tuple[int, int, int], zero: Tensor, origin: Origin) -> "Mask":
        """`sizes` are b, sq and sk. `zero` is a scalar of the mask's dtype and device."""
        mask: Mask = zero.expand(sizes[0], 1, sizes[1], sizes[2]).as_subclass(Mask)
        mask.options, mask.sizes, mask.zero, mask.written_out = options, sizes, zero, None
        mask.origin, mask.is_unpacked = origin, False
        return mask

    def options_for(self, sizes: tuple[int, int, int]) -> Options:
        # A mask that was written out may have been changed, and one of another size broadcasts.
        if self.written_out is None and sizes == self.sizes:
            return self.options
        return {"bias": self.written_out if self.written_out is not None else self.square()}

    def rows(self, queries: slice) -> "Mask":
        """The mask of some queries. All that varies between steps is then inside tensors."""
        lo, hi = (x[:, queries] for x in _ranges(self.options, self.sizes, self.zero.device))
        sizes = self.sizes[0], lo.shape[1], self.sizes[2]
        options = {"key_ranges": _key_ranges(lo, hi, sizes)}
        if sizes[1] == 1:
            options["kv_lengths"] = hi[:, 0].int()  # Keys are split among threads by the length.
        if "mask" in self.options:
            options["mask"] = self.options["mask"]
        return Mask.of(options, sizes, self.zero, Origin(self.origin.has_documents))

    def square(self) -> Tensor:
        lo, hi = _ranges(self.options, self.sizes, self.zero.device)
        keys = torch.arange(self.sizes[2], device=self.zero.device)
        visible = (lo[:, None, :, None] <= keys) & (keys < hi[:, None, :, None])
        if "mask" in self.options:
            visible = visible & self.options["mask"]
        return self.zero.where(visible, torch.finfo(self.zero.dtype).min)

    def write_out(self) -> Tensor:
        if self.written_out is None:
            self.written_out = self.square()
        return self.written_out

    # The attributes that are not metadata.
    data = property(write_out)
    T = property(lambda self: self.write_out().T)
    mT = property(lambda self: self.write_out().mT)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = str(func.__name__)  # Older compilers do not know that it is a string.
        if name.startswith(_METADATA):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(mask := args[0], Mask) and mask.written_out is None:
            if name == "contiguous":
                return mask
            if name == "to" and (zero := mask.zero.to(*args[1:], **kwargs)).is_floating_point():
                moved = tree_map_only(Tensor, lambda x: x.to(zero.device), mask.options)
                return mask if zero is mask.zero else Mask.of(moved, mask.sizes, zero, mask.origin)
            if name == "__getitem__" and _picks_last_rows(args[1]):
                return mask.rows(args[1][2])
        args, kwargs = tree_map_only(Mask, Mask.write_out, (args, kwargs))
        return func(*args, **kwargs)


def _picks_last_rows(index: Any) -> bool:
    """Gemma 4 keeps only the last queries for its last layers."""
    is_sliced = isinstance(index, tuple) and [type(part) for part in index] == [slice] * 4
    return is_sliced and index[0] == index[1] == index[3] == slice(None) and index[2].stop is None


def _ranges(
    options: Options, sizes: tuple[int, int, int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each query's first key and the one past its last, as [b, sq]."""
    batch, queries, keys = sizes
    start = options.get("q_start", keys - queries)
    positions = torch.arange(queries, device=device).expand(batch, -1)
    positions = positions + (start[:, None] if isinstance(start, Tensor) else start)
    before, after = options.get("window", (UNBOUNDED, UNBOUNDED))
    bounds = options["key_ranges"].unbind(-1) if "key_ranges" in options else None
    lo, hi = Rule(before, 0 if "causal" in options else after, bounds).ranges(positions)
    if "kv_lengths" in options:
        hi = hi.minimum(options["kv_lengths"][:, None])
    return lo.clamp(0, keys), hi.clamp(0, keys)


def _padding(is_real: Tensor) -> tuple[Tensor | None, Options]:
    """The first real key of each row of `is_real` [b, sk], unless all are 0, and the options that
    hide the padding after it."""
    is_traced = is_unknown(is_real)
    if not is_traced and is_real.all():
        return None, {}
    keys = torch.arange(is_real.shape[1], device=is_real.device)
    first = keys.where(is_real, is_real.shape[1]).amin(1)
    end = (keys + 1).where(is_real, 0).amax(1)
    kinds = torch.stack([first > 0, end < is_real.shape[1], is_real.sum(1) < end - first]).any(1)
    is_left, is_right, has_gaps = (True, True, True) if is_traced else kinds.tolist()
    options = {"kv_lengths": end.int()} if is_right else {}
    if has_gaps:
        options["mask"] = is_real[:, None, None]
    return first if is_left else None, options


def _key_ranges(lo: Tensor, hi: Tensor, sizes: tuple[int, int, int]) -> Tensor:
    return torch.stack([x.expand(sizes[:2]) for x in (lo, hi)], -1).clamp(0, sizes[2]).int()


def _band(rule: Rule, start: int | Tensor, sizes: tuple[int, int, int]) -> Options:
    """Causality and windows as such, so that the planner sees how much work there is."""
    options: Options = {"causal": True} if rule.after == 0 else {}
    if rule.before < UNBOUNDED or 0 < rule.after < UNBOUNDED:
        options["window"] = (rule.before, rule.after)
    if options:
        options["q_start"] = start.int().expand(sizes[0]) if isinstance(start, Tensor) else start
    return options


def _sequences_for(request: Options, is_bidirectional: bool) -> Sequences | None:
    """The running call's packed sequences, if this is a mask among its tokens alone. Its layers
    see to the other cases."""
    sequences, cached = sequences_of(request.get("config")), request.get("q_offset", 0)
    if sequences is None or sequences.tokens != request["q_length"]:
        return None
    if is_bidirectional and (
        sequences.has_cross_attention or request["kv_length"] != sequences.tokens
    ):
        return None
    if isinstance(cached, Tensor) and is_unknown(cached):
        return None
    return None if cached else sequences


def _square(request: Options) -> Tensor | None:
    if getattr(request.get("config"), "model_type", None) in _NEED_BOOLEANS:
        return masking_utils.sdpa_mask(**request)
    return masking_utils.eager_mask(**request)


def make_mask(**request: Any) -> Tensor | None:
    """The entry in `AttentionMaskInterface`. It takes the keywords of `eager_mask`."""
    sizes = request["batch_size"], request["q_length"], request["kv_length"]
    q_offset, kv_offset = request.get("q_offset", 0), request.get("kv_offset", 0)
    device = request.get("device", "cpu")
    queries = torch.arange(sizes[1], device=device)[None] + q_offset
    function = request.get("mask_function", masking_utils.causal_mask_function)
    sequences = _sequences_for(request, function is masking_utils.bidirectional_mask_function)
    starts = None if sequences is None else sequences.first.to(device)
    rule = read_rule(function, Queries(queries, starts))
    # The fake tensors of torch.export cannot be made a `Mask`.
    if rule is None or 0 in sizes or type(queries) is not Tensor:
        return _square(request)

    first = None
    options: Options = {}
    if (is_real := request.get("attention_mask")) is not None:
        is_real = masking_utils.prepare_padding_mask(is_real, sizes[2], kv_offset)
        is_real = is_real[:, kv_offset : kv_offset + sizes[2]].bool()
        first, options = _padding(is_real[: sizes[0]])
    if rule.bounds is not None or first is not None:
        lo, hi = Rule(bounds=rule.bounds).ranges(queries)
        lo, hi = lo - kv_offset, hi - kv_offset
        options["key_ranges"] = _key_ranges(
            lo if first is None else lo.maximum(first[:, None]), hi, sizes
        )
    origin = Origin(rule.has_documents)
    if sequences is not None:
        origin = Origin(
            True, sequences.offsets is not None and not options and sizes[1] == sizes[2]
        )
        sequences.cut(options, sizes, device)
        sequences.is_in_masks = sequences.is_applied = True
        sequences.has_cross_attention |= rule.after == 0
    options.update(_band(rule, q_offset - kv_offset, sizes))

    # The layers of a decoder that is made bidirectional still call themselves causal.
    is_overridden = getattr(request.get("config"), "is_causal", None) is False
    if not options and request.get("allow_is_bidirectional_skip") and not is_overridden:
        return None
    zero = torch.zeros((), dtype=request.get("dtype", torch.float32), device=device)
    mask = Mask.of(options, sizes, zero, origin)
    # That is how a step of a static cache comes, which is compiled once for all lengths.
    is_static_step = (
        sizes[1] == 1 and rule.after == 0 and not request.get("allow_is_causal_skip", True)
    )
    return mask.rows(slice(None)) if is_static_step else mask
