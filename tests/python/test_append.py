"""Each argument of `append` reaches the core with its meaning."""

import numpy as np
import pytest
from support import int32, normal

import foveal

K, V = normal(2, 3, 2, 64), normal(2, 3, 2, 32)
LENGTHS = int32([1, 5])
ANGLES = normal(8, 8)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)


def zeros(like):
    return np.zeros((2, 8, *like.shape[2:]), np.float32)


def placed(new):
    cache = zeros(new)
    cache[0, 1:4], cache[1, 5:8] = new
    return cache


def test_dense_cache():
    k_cache, v_cache, lengths = zeros(K), zeros(V).astype(np.float16), LENGTHS.copy()
    foveal.append(k_cache, v_cache, K, V, kv_lengths=lengths)
    np.testing.assert_array_equal(k_cache, placed(K))
    np.testing.assert_array_equal(v_cache, placed(V).astype(np.float16))
    np.testing.assert_array_equal(lengths, LENGTHS)


def test_packed_keys_alone_into_pages():
    pages = zeros(K).reshape(8, 2, 2, 64)
    table = int32([[7, 6, 5, 4], [3, 2, 1, 0]])
    options = {"kv_lengths": LENGTHS, "page_table": table, "q_offsets": int32([0, 3, 6])}
    foveal.append(pages, None, K.reshape(6, 2, 64), None, **options)
    np.testing.assert_array_equal(pages[table].reshape(2, 8, 2, 64), placed(K))


@pytest.mark.parametrize(
    ("rotary", "first", "second"),
    [
        ((COS, SIN), slice(0, 8), slice(8, 16)),
        (foveal.Rotary(COS, SIN), slice(0, 8), slice(8, 16)),
        (foveal.Rotary(COS, SIN, interleaved=True), slice(0, 16, 2), slice(1, 16, 2)),
    ],
)
def test_rotary_turns_keys_by_their_position(rotary, first, second):
    k_cache, v_cache, expected = zeros(K), zeros(V), placed(K)
    foveal.append(k_cache, v_cache, K, V, kv_lengths=LENGTHS, rotary=rotary)
    turned = (expected[..., first] + 1j * expected[..., second]) * np.exp(1j * ANGLES[:, None])
    expected[..., first], expected[..., second] = turned.real, turned.imag
    np.testing.assert_allclose(k_cache, expected, atol=1e-6)
    np.testing.assert_array_equal(v_cache, placed(V))


@pytest.mark.parametrize(("format", "per"), [("q8_0", None), ("q4_0", None), ("fp8", "token")])
def test_appending_equals_quantizing_the_whole(format, per):
    caches = [foveal.quantize(zeros(x), format, per=per) for x in (K, V)]
    foveal.append(*caches, K, V, kv_lengths=LENGTHS)
    for cache, new in zip(caches, (K, V), strict=True):
        expected = foveal.quantize(placed(new), format, per=per)
        np.testing.assert_array_equal(cache.data, expected.data)
        np.testing.assert_array_equal(cache.scales, expected.scales)


def test_new_tokens_never_land_on_others():
    pages, new = np.zeros((3, 4, 2, 64), np.float32), normal(2, 9, 2, 64)

    def append(new, lengths, table):
        foveal.append(pages, None, new, None, kv_lengths=int32(lengths), page_table=int32(table))

    with pytest.raises(ValueError, match="are both 0, so new keys of sequence 0"):
        append(new[:1], [0], [[0, 0, 0]])
    with pytest.raises(ValueError, match="would overwrite new keys of sequence 0"):
        append(new[:, :1], [2, 2], [[0], [0]])
    with pytest.raises(ValueError, match="would overwrite old keys of sequence 1"):
        append(new[:, :1], [2, 4], [[0, 1], [0, 2]])
    assert not pages.any()
    append(new[:, :1], [4, 4], [[0, 1], [0, 2]])
    np.testing.assert_array_equal(pages[1:, 0], new[:, 0])


def test_a_pytorch_cache_is_written_in_place():
    torch = pytest.importorskip("torch")
    cache = torch.zeros(2, 2, 8, 64).transpose(1, 2)
    foveal.append(cache, None, torch.tensor(K), None, kv_lengths=torch.tensor(LENGTHS))
    np.testing.assert_array_equal(cache, placed(K))


def read_only(array):
    return np.broadcast_to(array, array.shape)


FIXED_SCALES = foveal.Quantized(zeros(V).astype(np.uint8), "fp8", read_only(normal(2, 8, 2, 1)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v_cache": read_only(zeros(V))}, ValueError, "v_cache cannot be written"),
        ({"v_cache": FIXED_SCALES}, ValueError, "v_cache.scales cannot be written"),
        ({"v": None}, ValueError, "only one of v and v_cache"),
        ({"kv_lengths": int32([1, 6])}, ValueError, r"kv_lengths\[1\] is 6 with 3 new keys"),
        ({"kv_lengths": "1, 5"}, TypeError, "kv_lengths has type str"),
        ({"rotary": COS}, TypeError, "rotary has type .*ndarray"),
        ({"rotary": (COS,)}, ValueError, "rotary has length 1"),
        ({"rotary": (COS, SIN, "yes")}, TypeError, "interleaved has type str"),
        ({"rotary": (COS[:7], SIN[:7])}, ValueError, "rotary has 7 positions"),
    ],
)
def test_bad_argument_is_named_and_nothing_is_written(change, error, message):
    k_cache = zeros(K)
    arguments = {"v_cache": zeros(V), "k": K, "v": V, "kv_lengths": LENGTHS}
    with pytest.raises(error, match=message):
        foveal.append(k_cache, **arguments | change)
    assert not k_cache.any()
