"""Inputs, and a judge that shares no code with Foveal."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

BF16 = ml_dtypes.bfloat16
# The contract's limits on the mean relative L2 error of a row.
TOLERANCE = {"float32": 2e-6, "float16": 4.5e-4, "bfloat16": 3.5e-3, "fp8": 3.6e-2}


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def operands(b=2, sq=5, sk=9, h=4, hkv=2, d=16, dv=None, dtype="float32"):
    return (
        normal(b, sq, h, d, dtype=dtype, seed=1),
        normal(b, sk, hkv, d, dtype=dtype, seed=2),
        normal(b, sk, hkv, dv or d, dtype=dtype, seed=3),
    )


def int32(values):
    return np.array(values, np.int32)


def plain_attention(q, k, v, visible=True, adjust=lambda scores: scores, scale=None, sinks=None):
    """Dense attention in float64: `(out, lse)`. `adjust` maps scores [b, h, sq, sk]."""
    q, k, v = (np.asarray(x).astype(np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bihd,bjhd->bhij", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    weights = np.exp(adjust(scores)) * visible
    total = weights.sum(-1) + (0 if sinks is None else np.exp(sinks.astype(np.float64))[:, None])
    out = np.einsum("bhij,bjhd->bihd", weights / total[..., None], v)
    return out, np.log(total).transpose(0, 2, 1)


def assert_close(actual, expected, dtype="float32"):
    actual = np.asarray(actual).astype(np.float64)
    assert actual.shape == expected.shape
    sizes = np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)
    assert (np.linalg.norm(actual - expected, axis=-1) / sizes).mean() <= TOLERANCE[dtype]


def run_examples(page):
    """Runs the Python blocks of a page of the manual, in order."""
    text = (Path(__file__).parents[2] / page).read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)
    assert blocks
    if any("import torch" in block for block in blocks):
        pytest.importorskip("torch")
    exec(compile("\n".join(blocks), page, "exec"), {})
