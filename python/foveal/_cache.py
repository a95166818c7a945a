"""Caches of keys and values. docs/guide/caches.md defines the formats."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from foveal import _core
from foveal._frameworks import Array
from foveal._slicing import channel_count, makes_a_copy, sliced


@dataclass(frozen=True, eq=False)
class Quantized:
    """Keys, values or fp8 queries. It holds the arrays it is given, and copies nothing.

    Attributes:
        data: uint8 [..., bytes of a row]. For "fp8" it may also be float8_e4m3fn.
        format: "fp8", "q8_0", "q4_0", "nvfp4", "fp8_bf16" or "fp8_ds_mla".
        scales: For "fp8", f32 factors that broadcast to `data`, except that their last axis counts
            equal blocks of channels. None means 1. For "nvfp4", uint8 [..., d / 16], or one axis
            of them if swizzled. For "fp8_bf16", uint8 [..., d / 64 - 1].
        global_scale: For "nvfp4", one f32 that the values are divided by. None means 1.
    """

    data: Array
    format: str
    scales: Array | None = None
    global_scale: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, so its last axis counts channels and not bytes."""
        return (*self.data.shape[:-1], channel_count(self.format, self.data.shape[-1]))

    def __getitem__(self, index: Any) -> "Quantized":
        """The same values as `dequantize(self)[index]`, with their scales. Integers and slices give
        views, and one list or array of integers a copy. Channels are cut between blocks."""
        part = Quantized(*sliced(self.format, self.data, self.scales, index), self.global_scale)
        # Copied scales would otherwise count as given, and let later tokens saturate.
        if makes_a_copy(index) and _core.has_fitted_scales(self):
            _core.note_fitted_scales(part)
        return part

    def to(self, device: Any) -> "Quantized":
        """The same bytes and scales on another device of the arrays' framework."""

        def move(x: Any) -> Any:
            return x if x is None else x.to(device) if hasattr(x, "to") else x.to_device(device)

        data = move(self.data)
        if data.dtype != self.data.dtype:
            raise TypeError(f"device is {device}, expected a device: dequantize changes the dtype")
        if data is self.data:
            return self
        moved = Quantized(data, self.format, move(self.scales), move(self.global_scale))
        if _core.has_fitted_scales(self):
            _core.note_fitted_scales(moved)
        return moved

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy or a pickle still knows that its scales were fitted and not given."""
        return {**vars(self), "fitted": _core.has_fitted_scales(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if vars(self).pop("fitted", False):
            _core.note_fitted_scales(self)

    @classmethod
    def from_flashmla(cls, pages: Array) -> "Quantized":
        """Views of FlashMLA's fp8 cache for DeepSeek V4, which is [pages, page, 1, 584] bytes."""
        row, scales, padded_scales = 576, 7, 8
        shape = tuple(pages.shape)
        if len(shape) != 4 or shape[2:] != (1, row + padded_scales):
            raise ValueError(f"pages has shape {list(shape)}, expected [pages, page, 1, 584]")
        count, page = shape[:2]
        # A page holds all of its rows, and then all of their scales.
        flat = pages.reshape(count, page * shape[3])
        rows = flat[:, : page * row].reshape(count, page, 1, row)
        exponents = flat[:, page * row :].reshape(count, page, 1, padded_scales)
        return cls(rows, "fp8_bf16", exponents[..., :scales])


class Rotary(NamedTuple):
    """A rotary embedding of the first r channels of a key or query, by its position.

    Attributes:
        cos: [positions, r / 2].
        sin: [positions, r / 2].
        interleaved: Channel 2i turns with 2i + 1. Otherwise channel i turns with i + r / 2.
    """

    cos: Array
    sin: Array
    interleaved: bool = False


def quantize(
    x: Array,
    format: str,
    *,
    per: Literal["tensor", "head", "token"] | int | None = None,
    scales: Array | None = None,
    global_scale: Array | None = None,
    swizzle: bool = False,
) -> Quantized:
    """Encodes keys or values, into arrays of x's kind on x's device.

    Args:
        x: [..., heads, d] in f32, f16 or bf16.
        format: "fp8" (e4m3), or for a d that is a multiple of 32 "q8_0" or "q4_0", of 16 "nvfp4"
            and of 64 "fp8_bf16". "fp8_ds_mla" takes a d of 576.
        per: What shares an fp8 scale: the "tensor", a "head" (the default), one "token" of one
            head, or this number of channels of one token and head. `append` gives each token its
            own scale where a shared one may not do.
        scales: fp8 scales to use instead of fitting new ones. Values beyond their range saturate.
        global_scale: An nvfp4 global scale to use instead of fitting one. Give it for a cache that
            will be appended to: about 2688 over the largest magnitude to come.
        swizzle: Orders nvfp4 scales as GEMM libraries take them, for a matrix with a row for each
            token of x [..., tokens, heads, d].
    """
    return _core.quantize(x, format, per, scales, global_scale, swizzle)


def dequantize(x: Quantized, dtype: Any = "float32") -> Array:
    """The values that `x` stands for. `dtype` is a name or any framework's dtype."""
    return _core.dequantize(x, str(getattr(dtype, "__name__", dtype)).removeprefix("torch."))


def append(
    k_cache: Array | Quantized,
    v_cache: Array | Quantized | None,
    k: Array,
    v: Array | None,
    *,
    kv_lengths: Array | None = None,
    page_table: Array | None = None,
    q_offsets: Array | None = None,
    slots: Array | None = None,
    rotary: Rotary | tuple[Array, Array] | None = None,
    positions: Array | None = None,
    q: Array | None = None,
    q_out: Array | None = None,
    q_positions: Array | None = None,
    new_lengths: Array | None = None,
) -> Array:
    """Writes new keys and values into a cache, rotated and quantized on the way. With `q` it
    returns the rotated queries, and otherwise None.

    Args:
        k_cache: [b, capacity, hkv, d], or [pages, page, hkv, d] with `page_table`. fp8 scales with
            an entry for each token and head are fitted to the new tokens. Shared ones that
            `quantize` fitted become such where needed. Only scales that you gave may saturate.
        v_cache: As k_cache, with any head size. None, with `v`, if V is a view of K.
        k: [b, s, hkv, d], or [total, hkv, d] with `q_offsets` or `slots`.
        v: As k, with v_cache's head size.
        kv_lengths: [b]. The keys that each sequence has before the call. It is not advanced.
        page_table: [b, n]. Each sequence's pages, in order.
        q_offsets: [b + 1]. Where each sequence starts in packed k and v.
        slots: [b, s] or [total], in place of those three. Each token's page times the page size,
            plus its place in the page. -1 is padding.
        rotary: Rotates the keys and the queries, and not the values.
        positions: [b, s] or [total]. Each token's row of `rotary`. The default, which `slots` does
            not have, is its place in its sequence.
        q: [b, sq, h, d] or [total, h, d]. Queries to rotate in the same launch.
        q_out: Gets the rotated queries, in place of a new array. It may be `q`.
        q_positions: [b, sq] or [total]. Without it query i has the position of new key i.
        new_lengths: [b]. Gets `kv_lengths` plus the new tokens, for the attention that follows.
    """
    return _core.append(
        k_cache, v_cache, k, v, kv_lengths, page_table, q_offsets, slots, rotary, positions, q,
        q_out, q_positions, new_lengths,
    )  # fmt: skip


def copy_pages(
    k_cache: Array | Quantized,
    v_cache: Array | Quantized | None,
    sources: Array,
    destinations: Array,
) -> None:
    """Copies pages within a cache, or the sequences of a dense one, with their scales.

    Every source is read before any destination is written.

    Args:
        k_cache: [pages, page, hkv, d], in any format.
        v_cache: As k_cache, with any head size. None if V is a view of K.
        sources: [n] pages. An entry with -1 here or in `destinations` is padding.
        destinations: [n] different pages.
    """
    _core.copy_pages(k_cache, v_cache, sources, destinations)


def move_tokens(
    k_cache: Array | Quantized,
    v_cache: Array | Quantized | None,
    sources: Array,
    destinations: Array,
) -> None:
    """`copy_pages` for single tokens, such as the accepted ones of a draft.

    `sources` and `destinations` are slots, as in `append`. The sources keep their tokens.
    """
    _core.move_tokens(k_cache, v_cache, sources, destinations)
