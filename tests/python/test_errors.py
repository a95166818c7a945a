import numpy as np
import pytest
from support import int32, operands

import foveal

Q, K, V = operands()

BAD_ARGUMENTS = [
    ({"q": None}, TypeError, "q has type NoneType, expected an array"),
    ({"k": K.tolist()}, TypeError, "k has type list, expected an array"),
    ({"q": Q.astype(np.float64)}, TypeError, "q has dtype f64, expected f32"),
    ({"v": V.astype(np.int64)}, TypeError, "v has dtype int64, expected f32"),
    ({"v": V.astype(object)}, TypeError, "v has dtype object"),
    ({"v": V.astype("U1")}, TypeError, "v has dtype str"),
    ({"q": Q.astype(Q.dtype.newbyteorder())}, TypeError, "q has dtype byte-swapped float32"),
    ({"q": np.ma.masked_less(Q, 0)}, TypeError, "q is a masked array"),
    ({"q": Q[None]}, ValueError, "q has 5 axes"),
    ({"q": Q[0]}, ValueError, r"q has shape \[5, 4, 16\]"),
    ({"k": K[..., :8]}, ValueError, r"k has shape \[2, 9, 2, 8\]"),
    ({"kv_lengths": np.ones(2, "f")}, TypeError, "kv_lengths has dtype f32, expected int32"),
    ({"kv_lengths": [1.5, 2]}, TypeError, "kv_lengths is a list of float64, expected int32"),
    ({"kv_lengths": np.array([1, 2**32 + 1])}, ValueError, r"kv_lengths\[1\] is 2147483647"),
    ({"page_table": [[0], [1, 0]]}, ValueError, "page_table has rows of different lengths"),
    ({"kv_lengths": int32([1, 10])}, ValueError, r"kv_lengths\[1\] is 10"),
    ({"mask": np.ones(9, np.float32)}, TypeError, "mask has dtype f32, expected bool"),
    ({"causal": "false"}, TypeError, "causal has type str, expected a bool"),
    ({"scale": "1"}, TypeError, "scale has type str, expected a float"),
    ({"scale": float("nan")}, ValueError, "scale is nan"),
    ({"scale": 10**400}, ValueError, "scale is beyond"),
    ({"q_start": 1.5}, TypeError, "q_start has type float"),
    ({"window": True}, TypeError, "window has type bool"),
    ({"window": 0}, ValueError, "window is 0"),
    ({"window": (1, 2, 3)}, ValueError, r"window is \(1, 2, 3\)"),
    ({"window": (1, 2.0)}, TypeError, r"window\[1\] has type float"),
    ({"backend": "abacus"}, ValueError, "backend is 'abacus'"),
    ({"backend": "metal"}, foveal.UnsupportedError, "no metal back end"),
    ({"route": "cpu.none"}, ValueError, "route is 'cpu.none'"),
    ({"route": 3}, TypeError, "route has type int"),
    ({"out": Q}, ValueError, "out overlaps q"),
    ({"out": np.broadcast_to(Q.copy(), Q.shape)}, ValueError, "out cannot be written"),
    ({"dropout_p": None}, TypeError, "dropout_p"),
    ({"dropout": 0.1, "dropout_seed": np.array([2**40, 1])}, TypeError, "dropout_seed has dtype"),
    ({"dropout": 0.1}, ValueError, "without dropout_seed"),
    ({"dropout": 1.5, "dropout_seed": 0}, ValueError, "dropout is 1.5"),
    ({"dropout": -0.1, "dropout_seed": 0}, ValueError, "dropout is -0.1"),
    ({"dropout": np.nan, "dropout_seed": 0}, ValueError, "dropout is nan"),
    ({"dropout": 0.1, "dropout_seed": np.zeros(3, np.int32)}, ValueError, "dropout_seed has shape"),
]


@pytest.mark.parametrize("function", [foveal.attention, foveal.explain])
@pytest.mark.parametrize(("change", "error", "message"), BAD_ARGUMENTS)
def test_bad_argument_is_named_and_nothing_is_written(function, change, error, message):
    out = np.full_like(Q, 7)
    with pytest.raises(error, match=message):
        function(**{"q": Q, "k": K, "v": V, "out": out, **change})
    assert (out == 7).all()


def test_unsupported_is_a_value_error():
    assert issubclass(foveal.UnsupportedError, ValueError)


def test_a_result_too_large_for_memory():
    q = np.broadcast_to(Q[:1, :1], (2**20, 2**30, 4, 16))
    k = np.broadcast_to(K[:1], (2**20, 9, 2, 16))
    with pytest.raises(MemoryError):
        foveal.attention(q, k, k)


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "outs is empty"),
        ([Q, Q], [Q[..., 0]], "lses has 1 arrays, expected 2"),
        ([Q, K], [Q[..., 0], Q[..., 0]], r"outs\[1\] has shape"),
    ],
)
def test_bad_merge(outs, lses, message):
    with pytest.raises(ValueError, match=message):
        foveal.merge(outs, lses)
