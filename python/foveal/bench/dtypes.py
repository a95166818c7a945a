"""The floating-point types of a call."""

from typing import Any

import ml_dtypes
import numpy as np

DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}

_SPELLINGS = {"fp32": "f32", "fp16": "f16"} | {dtype.name: name for name, dtype in DTYPES.items()}


def short_name(spelling: str) -> str:
    """Foveal's name for a type as NumPy, PyTorch or a paper spells it."""
    return _SPELLINGS.get(spelling.lower(), spelling.lower())
