"""Attention and its companions. docs/guide/attention.md defines what they compute."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar, cast

from foveal import _core
from foveal._block_mask import BlockMask
from foveal._cache import Quantized
from foveal._frameworks import Array
from foveal._step import Step

_Declaration = TypeVar("_Declaration", bound=Callable[..., Any])


def _computed_by_core(declaration: _Declaration) -> _Declaration:
    """Hands over only the options that were given: all of them cost as much as a tiny call."""

    @functools.wraps(declaration)
    def call(
        q: Array | Quantized, k: Array | Quantized, v: Array | Quantized, **options: Any
    ) -> Any:
        return _core.attention(q, k, v, options)

    return cast(_Declaration, call)


@_computed_by_core
def attention(
    q: Array | Quantized,
    k: Array | Quantized,
    v: Array | Quantized,
    *,
    scale: float | None = None,
    causal: bool = False,
    q_start: int | Array | None = None,
    window: int | tuple[int | None, int | None] | None = None,
    key_ranges: Array | None = None,
    mask: Array | None = None,
    block_mask: BlockMask | None = None,
    tree_mask: Array | None = None,
    bias: Array | None = None,
    alibi: Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    dropout: float | None = None,
    dropout_seed: int | Array | None = None,
    kv_lengths: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    page_table: Array | None = None,
    max_q: int | None = None,
    indices: Array | None = None,
    extra: tuple[Array | Quantized, Array | Quantized, Array] | None = None,
    qkv_bias: tuple[Array | None, Array | None, Array | None] | None = None,
    out_rotary: tuple[Array, Array] | None = None,
    out_format: Literal["fp8", "nvfp4"] | None = None,
    out_global_scale: Array | None = None,
    out_swizzle: bool = False,
    return_lse: bool = False,
    out: Array | Quantized | None = None,
    step: Step | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    route: str | None = None,
) -> Any:
    """Computes softmax(scale * q k^T) v over the keys that each query sees.

    Args:
        q: [b, sq, h, d], or [total_q, h, d] with `q_offsets`. If it is fp8, the result is bf16.
        k: [b, sk, hkv, d]; [total_k, hkv, d] with `kv_offsets`; [pages, page, hkv, d] with
            `page_table`. `h` is a multiple of `hkv`.
        v: As k, with any head size dv.
        scale: Multiplies each dot product. The default is d ** -0.5.
        causal: A query at position p sees the keys j <= p.
        q_start: The position of query 0, an int or [b]. The default, sk - sq, aligns the last
            query with the last key.
        window: w keeps |p - j| < w, and (before, after) keeps p - before <= j <= p + after.
            A side of None is unbounded.
        key_ranges: [b, sq, 2]. A query sees lo <= j < hi.
        mask: Boolean, broadcasts to [b, h, sq, sk]. True is visible.
        block_mask: A mask that is stored by blocks, in place of `mask`.
        tree_mask: Boolean [b, sq, sq] or [sq, sq], for draft tokens. Query i sees the key at query
            j's position where [i, j] is true. Other keys are left as they are.
        bias: Broadcasts to [b, h, sq, sk]. Added to the scores.
        alibi: [h]. Subtracts slope * |p - j| from the scores.
        softcap: c turns a scaled dot product s into c * tanh(s / c).
        sinks: [h]. One more logit in each softmax's denominator.
        dropout: The probability that a weight becomes 0. The others grow to make up for it.
        dropout_seed: Decides which weights are dropped: an int64, or int32 [2].
        kv_lengths: [b]. The keys in use in each sequence.
        q_offsets: [b + 1]. Where each sequence starts in a packed q.
        kv_offsets: [b + 1]. Where each sequence starts in packed k and v.
        page_table: [b, n]. Each sequence's pages, in order.
        max_q: A hint: the most queries of a packed sequence. A wrong one costs only time.
        indices: [b, sq, n]. The only keys that a query sees. -1 is skipped.
        extra: (k2, v2, indices2). More keys under the same softmax: those that indices2 lists.
        qkv_bias: (bq, bk, bv), each [heads, width] or None. They count as added to every token of
            q, k and v.
        out_rotary: (cos, sin), each [b, sq, r / 2]. Undoes a rotary embedding on the output's last
            r channels, in adjacent pairs.
        out_format: Returns a `Quantized`: "fp8" with a scale for each 128 channels, or "nvfp4".
        out_global_scale: One f32, the global scale of an nvfp4 output. By default it is
            fitted where 1 may not do.
        out_swizzle: Orders an nvfp4 output's scales as GEMM libraries take them.
        return_lse: Also return each row's log-sum-exp, in f32.
        out: An array or a `Quantized` to write the result into.
        step: Shares the schedule with the other layers of this model step.
        batch_invariant: Make a query's bits independent of the rest of the call.
        backend: "cpu", "cuda", "hip", "metal" or "webgpu". The default is where the arrays are.
        route: Forces one of `routes()`.

    Returns:
        An array of q's kind, dtype and device, shaped as q with dv last, or `(out, lse)`.
    """


def reference(
    q: Array | Quantized, k: Array | Quantized, v: Array | Quantized, **options: Any
) -> Any:
    """`attention` in float64, slowly, for checking. Takes host arrays and returns NumPy's."""
    return _core.reference(q, k, v, options)


def workspace_bytes(
    q: Array | Quantized, k: Array | Quantized, v: Array | Quantized, **options: Any
) -> int:
    """The scratch memory that `attention` takes for this call."""
    return _core.workspace_bytes(q, k, v, options)


def merge(outs: Iterable[Array], lses: Iterable[Array]) -> tuple[Array, Array]:
    """Joins results over disjoint keys into `(out, lse)` over all of them."""
    return _core.merge(list(outs), list(lses))
