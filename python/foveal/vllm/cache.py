"""vLLM's cache of one layer, read and written where it lies."""

from typing import Any

from torch import Tensor

import foveal

_FP8 = ("fp8", "fp8_e4m3")
CACHE_DTYPES = ["auto", "float16", "bfloat16", *_FP8]


def is_fp8(kv_cache_dtype: str) -> bool:
    """Refuses the formats that Foveal does not read."""
    if kv_cache_dtype not in CACHE_DTYPES:
        raise NotImplementedError(
            f"--kv-cache-dtype is {kv_cache_dtype}, and FOVEAL expects one of {CACHE_DTYPES}"
        )
    return kv_cache_dtype in _FP8


def as_fp8(pages: Tensor, scale: Tensor) -> foveal.Quantized:
    """`scale` is the layer's: one number, or one for each head."""
    return foveal.Quantized(pages, "fp8", scale.view(-1, 1))


def write(k_pages: Any, v_pages: Any, k: Tensor, v: Tensor | None, slot_mapping: Tensor) -> None:
    """Either the new tokens or their slots may be padded beyond the other."""
    count = min(len(k), len(slot_mapping))
    if count == 0:
        return
    if len(k) > count:
        k, v = k[:count], v if v is None else v[:count]
    slots = slot_mapping[:count] if len(slot_mapping) > count else slot_mapping
    foveal.append(k_pages, v_pages, k, v, slots=slots)
