"""A workload's inputs as PyTorch likes them. None of this is timed."""

from typing import NamedTuple

import numpy as np
import torch

import foveal
from foveal.bench.contender import DeclinedError
from foveal.bench.dtypes import DTYPES
from foveal.bench.operands import Operands
from foveal.bench.rig import Array
from foveal.bench.workload import Workload

_MAX_MASK_ELEMENTS = 1 << 30


class HeadMajor(NamedTuple):
    """Contiguous `[b, h, s, d]` tensors."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    bias: torch.Tensor | None


def as_tensor(array: Array) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if torch.get_num_threads() != foveal.num_threads():
        torch.set_num_threads(foveal.num_threads())
    if array.dtype == DTYPES["bf16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def head_major(w: Workload, call: Operands) -> HeadMajor:
    if not w.is_dense:
        raise DeclinedError("takes no packed or paged batch")
    q, k = (as_tensor(array).transpose(1, 2).contiguous() for array in (call.q, call.k))
    v = k[..., : w.dv] if w.kv_shared else as_tensor(call.v).transpose(1, 2).contiguous()
    return HeadMajor(q, k, v, as_tensor(call.options["bias"]).detach() if w.bias else None)


def restore(w: Workload, like: Array, out: torch.Tensor) -> Array:
    """From `[b, h, sq, dv]`, folded or not, to Foveal's layout and the kind of array `like`."""
    return tokens_first(like, out.reshape(w.b, w.h, w.sq, w.dv))


def tokens_first(like: Array, x: torch.Tensor) -> Array:
    x = x.transpose(1, 2)
    return x if isinstance(like, torch.Tensor) else x.float().numpy()


def additive_masks(w: Workload, sets: list[HeadMajor], group: int) -> list[torch.Tensor | None]:
    """Each set's bias, with -inf on hidden keys, for `group` heads stacked as rows."""
    if not w.bias and not w.hides_keys:
        return [None] * len(sets)
    batch, heads = w.bias_shape()[:2] if w.bias else (w.masks, 1)
    if batch * max(heads, group) * w.sq * w.sk > _MAX_MASK_ELEMENTS:
        raise DeclinedError("would need a mask of more than 2^30 elements")
    q = sets[0].q
    hidden = q.new_zeros((w.masks, 1, w.sq, w.sk))
    if w.hides_keys:
        sequence, query, key = (
            torch.arange(n, dtype=torch.int32, device=q.device) for n in (w.masks, w.sq, w.sk)
        )
        visible = w.is_visible(sequence[:, None, None, None], query[:, None], key)
        hidden.masked_fill_(~visible, float("-inf"))

    def folded(mask: torch.Tensor) -> torch.Tensor:
        if heads == 1:
            return mask.repeat(1, 1, group, 1)
        return mask.view(batch, heads // group, group * w.sq, w.sk)

    if not w.bias:
        return [folded(hidden)] * len(sets)
    return [folded(hidden + s.bias) for s in sets if s.bias is not None]
