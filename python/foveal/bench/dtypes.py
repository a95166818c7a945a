"""The floating-point types of a call, and the error that each is allowed."""

from typing import Any

import ml_dtypes
import numpy as np

DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}

#: The most that the mean relative L2 error of a row may be, on normal random inputs.
ERROR_BOUNDS = {"f32": 2e-6, "f16": 4.5e-4, "bf16": 3.5e-3}
FP8_Q_ERROR_BOUND = 3.6e-2

_SPELLINGS = {"fp32": "f32", "fp16": "f16"} | {dtype.name: name for name, dtype in DTYPES.items()}


def short_name(spelling: str) -> str:
    """Foveal's name for a type as NumPy, PyTorch or a paper spells it."""
    return _SPELLINGS.get(spelling.lower(), spelling.lower())
