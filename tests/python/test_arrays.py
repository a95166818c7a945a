"""Host arrays of every kind and layout."""

import sys

import numpy as np
import pytest
from support import BF16, assert_close, int32, operands, plain_attention

import foveal

DTYPES = ["float32", "float16", "bfloat16"]


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def record_field(x):
    records = np.zeros(x.shape, [("value", x.dtype), ("tag", np.uint8)])
    records["value"] = x
    return records["value"]


LAYOUTS = {
    "read-only": read_only,
    "Fortran order": np.asfortranarray,
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "reversed": np.flip,
    "every other channel": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "unaligned": unaligned,
    "record field": record_field,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_numpy(layout, dtype):
    arrays = [LAYOUTS[layout](x) for x in operands(dtype=dtype)]
    out = foveal.attention(*arrays)
    assert type(out) is np.ndarray
    assert out.dtype == dtype
    assert_close(out, plain_attention(*arrays)[0], dtype)


def test_empty_arrays():
    assert foveal.attention(*operands(b=0)).shape == (0, 5, 4, 16)
    out, lse = foveal.attention(*operands(sk=0), return_lse=True)
    assert (out == 0).all()
    assert (lse == -np.inf).all()


def test_no_reference_is_kept():
    q, k, v = operands()
    before = sys.getrefcount(q)
    out = foveal.attention(q, k, v)
    with pytest.raises(ValueError, match="window"):
        foveal.attention(q, k, v, window=0)
    assert sys.getrefcount(q) == before
    assert sys.getrefcount(out) == before


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("kind", [OnlyDLPack, OldDLPack])
def test_bare_dlpack_gives_numpy(kind):
    arrays = operands()
    assert_close(foveal.attention(*map(kind, arrays)), plain_attention(*arrays)[0])


def test_array_api_keeps_its_kind():
    namespace = pytest.importorskip("array_api_strict")
    arrays = operands()
    out = foveal.attention(*map(namespace.asarray, arrays))
    assert out.__array_namespace__() is namespace
    assert_close(np.from_dlpack(out), plain_attention(*arrays)[0])


class TestPyTorch:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("has_exchange_api", [True, False])
    def test_result(self, torch, dtype, has_exchange_api, monkeypatch):
        if not has_exchange_api:
            monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
        fresh_type = type("FreshTensor", (torch.Tensor,), {})
        arrays = operands(dtype=dtype)
        tensors = [
            torch.tensor(x.astype("float32")).to(getattr(torch, dtype)).as_subclass(fresh_type)
            for x in arrays
        ]
        out, lse = foveal.attention(*tensors, kv_lengths=int32([9, 9]), return_lse=True)
        assert (out.dtype, lse.dtype) == (tensors[0].dtype, torch.float32)
        assert_close(out.float(), plain_attention(*arrays)[0], dtype)
        assert type(foveal.reference(*tensors)) is np.ndarray

    @pytest.mark.parametrize("heads_first", [False, True])
    @pytest.mark.parametrize("dv", [16, 8])
    def test_result_is_contiguous(self, torch, heads_first, dv):
        arrays = operands(dv=dv)
        q, k, v = map(torch.tensor, arrays)
        if heads_first:
            q = q.transpose(1, 2).contiguous().transpose(1, 2)
        out = foveal.attention(q, k, v)
        assert out.is_contiguous()
        assert_close(out, plain_attention(*arrays)[0])

    def test_requires_grad(self, torch):
        q, k, v = map(torch.tensor, operands())
        with pytest.raises(ValueError, match="k requires grad"):
            foveal.attention(q, torch.nn.Parameter(k), v)
        with torch.no_grad():
            assert foveal.attention(q, torch.nn.Parameter(k), v).equal(foveal.attention(q, k, v))

    def test_lazily_negated_view(self, torch):
        q, k, v = map(torch.tensor, operands())
        minus_v = torch.complex(v, v).conj().imag
        assert_close(foveal.attention(q, k, minus_v), plain_attention(q, k, -v)[0])

    @pytest.mark.parametrize("convert", [lambda x: x.to_sparse(), lambda x: x.to("meta")])
    def test_tensor_without_plain_memory(self, torch, convert):
        q, k, v = map(torch.tensor, operands())
        with pytest.raises(ValueError, match=r"^k "):
            foveal.attention(q, convert(k), v)


class TestJax:
    @pytest.fixture
    def jax(self):
        jax = pytest.importorskip("jax")
        with jax.default_device(jax.devices("cpu")[0]):
            yield jax

    @pytest.mark.parametrize("dtype", ["float32", BF16])
    def test_result(self, jax, dtype):
        q, k, v = operands(dtype=dtype)
        first = foveal.attention(*map(jax.numpy.asarray, (q, k, v)))
        second = foveal.attention(*map(jax.numpy.asarray, (q, v, k)))
        assert isinstance(first, jax.Array)
        assert_close(first, plain_attention(q, k, v)[0], q.dtype.name)
        assert_close(second, plain_attention(q, v, k)[0], q.dtype.name)

    def test_refuses_tracers_and_out(self, jax):
        q, k, v = map(jax.numpy.asarray, operands())
        with pytest.raises(TypeError, match="q is traced"):
            jax.jit(foveal.attention)(q, k, v)
        with pytest.raises(ValueError, match="out cannot be written"):
            foveal.attention(q, k, v, out=q + 1)
