"""foveal.jax beside jax.nn.dot_product_attention."""

import contextlib

import numpy as np
import pytest
from support import BF16, int32, normal, operands

import foveal

jax = pytest.importorskip("jax")

from jax.sharding import AxisType, NamedSharding, PartitionSpec  # noqa: E402

from foveal.jax import dot_product_attention as ours  # noqa: E402

with contextlib.suppress(RuntimeError):  # JAX may have started, and meshes then have one device.
    jax.config.update("jax_num_cpu_devices", 2)

OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "window": {"local_window_size": (1, 2), "mask": normal(4, 1, 9) > -9},
    "bias": {"bias": normal(1, 4, 5, 9), "mask": np.arange(9) != 2},
    "lengths": {"query_seq_lengths": int32([5, 2]), "key_value_seq_lengths": int32([4, 20])},
}


def theirs(*arrays, **options):
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(*arrays, **options)


def assert_same(actual, expected, tolerance=2e-5):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(np.float32(x), np.float32(y), atol=tolerance, rtol=tolerance)


def routes_of(function, *arrays):
    with foveal.trace() as calls:
        result = jax.block_until_ready(function(*arrays))
    return result, [call.route for call in calls]


@pytest.mark.parametrize("name", OPTIONS)
def test_values_and_gradients(name):
    options = OPTIONS[name]
    bias = options.get("bias")

    def with_gradients(function):
        def run(*arrays):
            out, pull = jax.vjp(lambda *x: function(*x[:3], **options | {"bias": x[3]}), *arrays)
            return out, pull(normal(*out.shape))

        return jax.jit(run)

    with jax.default_matmul_precision("highest"):
        results, routes = routes_of(with_gradients(ours), *operands(), bias)
    assert_same(results, with_gradients(theirs)(*operands(), bias))
    assert [route for route in routes if route]
    assert jax.default_backend() != "cpu" or routes[1:] == ["cpu.backward"]


def test_half_precision_without_a_batch_and_with_the_residual():
    arrays = [x[0] for x in operands(d=64, dtype=BF16)]
    results, routes = routes_of(lambda *x: ours(*x, return_residual=True), *arrays)
    assert_same(results, theirs(*arrays, return_residual=True), 2e-2)
    assert [bool(route) for route in routes] == [True]


def test_half_precision_gradients():
    def gradients(function):
        def loss(*arrays):
            return (function(*arrays, is_causal=True) * normal(2, 5, 4, 64)).sum()

        return jax.grad(loss, (0, 1, 2))(*operands(d=64, dtype=BF16))

    assert_same(gradients(ours), gradients(theirs), 5e-2)


@pytest.mark.parametrize("mapped", [(0, 0, 0, None), (1, None, None, None), (None, None, None, 0)])
def test_vmap_is_one_call(mapped):
    arrays = [
        x if axis is None else np.stack([x, 2 * x, -x], axis)
        for x, axis in zip([*operands(), normal(1, 4, 5, 9)], mapped, strict=True)
    ]

    def mapped_gradients(function):
        loss = jax.value_and_grad(lambda *x: function(*x, is_causal=True).var(), (0, 1, 2, 3))
        return jax.vmap(loss, mapped)

    with jax.default_matmul_precision("highest"):
        results, routes = routes_of(mapped_gradients(ours), *arrays)
    assert_same(results, mapped_gradients(theirs)(*arrays))
    assert len(routes) == 2


def test_the_gradient_of_nested_maps_and_of_a_traced_scale():
    q, k, v = operands()

    def gradients(function):
        def loss(queries, scale):
            twice = jax.vmap(jax.vmap(lambda x: function(x, k, v, scale=scale)))
            return twice(queries).var()

        return jax.jit(jax.grad(loss, (0, 1)))(normal(2, 3, *q.shape), 0.3)

    assert_same(gradients(ours), gradients(theirs))


def test_what_foveal_refuses_goes_to_jax():
    wide = normal(1, 2, 1, 1040)
    with foveal.trace() as calls:
        assert_same(ours(wide, wide, wide), jax.nn.dot_product_attention(wide, wide, wide), 1e-3)
        ours(*operands(), implementation="xla").block_until_ready()
    assert ["1040" in call.reason for call in calls] == [True]


def test_an_export_with_symbolic_shapes_keeps_jaxs_attention():
    x = normal(3, 5, 4, 8)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, s, 4, 8"), x.dtype)
    exported = jax.export.export(jax.jit(lambda x: ours(x, x, x)))(shape)
    assert_same(exported.call(x), jax.nn.dot_product_attention(x, x, x))


def test_a_backward_pass_that_the_planner_refuses_goes_to_jax(monkeypatch):
    monkeypatch.setattr(foveal._core, "refusal", lambda *given: "no route" if given[4] else None)

    def gradients(function):
        def loss(*arrays):
            return function(*arrays, **OPTIONS["lengths"]).var()

        return jax.grad(loss, (0, 1, 2, 3))(*operands(d=8), normal(2, 1, 5, 9))

    with foveal.trace() as calls, jax.default_matmul_precision("highest"):
        assert_same(gradients(ours), gradients(theirs))
    assert sorted(bool(call.route) for call in calls) == [False, True]


def test_bad_input_gets_jaxs_error():
    q, k, v = operands()
    with pytest.raises(ValueError, match="value shape should be"):
        ours(q, k, v[:, 1:])


@pytest.mark.parametrize(("dtype", "scale"), [("float32", [[[0.1]], [[0.7]]]), ("float16", 1e5)])
def test_a_scale_that_cannot_move_into_the_queries(dtype, scale):
    q, k = (jax.random.normal(jax.random.key(seed), (1, 2, 2, 8), dtype) for seed in (0, 1))
    actual, expected = (
        attend(q, k, k, scale=jax.numpy.asarray(scale))
        for attend in (ours, jax.nn.dot_product_attention)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_the_usual_scale_as_an_array_adds_no_rounding():
    q, k, v = operands(d=8, dtype=BF16)
    scaled = jax.jit(lambda scale: ours(q, k, v, scale=scale))(8**-0.5)
    np.testing.assert_array_equal(np.float32(scaled), np.float32(ours(q, k, v)))


def test_a_traced_window_and_lengths_in_a_list():
    def run(function):
        return lambda before: function(
            *operands(), local_window_size=(before, 1), query_seq_lengths=[5, 2]
        )

    for before in 1, 100:
        result, routes = routes_of(jax.jit(run(ours)), before)
        assert_same(result, run(theirs)(before))
        assert list(map(bool, routes)) == [True]


def mesh_of(kind):
    devices = jax.devices("cpu")[:2]
    return jax.make_mesh((len(devices),), ("x",), (kind,), devices=devices)


def gradients_of(function):
    return jax.jit(jax.grad(lambda *arrays: (function(*arrays) ** 2).sum(), (0, 1, 2, 3)))


def test_gradients_in_a_shard_map_whose_devices_share_keys_and_a_bias():
    arrays, rows, shared = (*operands(sq=6), normal(9)), PartitionSpec(None, "x"), PartitionSpec()
    specs = {"in_specs": (rows, shared, shared, shared), "out_specs": rows}
    mapped = jax.shard_map(ours, mesh=mesh_of(AxisType.Auto), **specs)
    assert_same(gradients_of(mapped)(*arrays), gradients_of(theirs)(*arrays))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_explicit_mesh_splits_the_call(axis):
    arrays, mesh = (*operands(sq=6), normal(1, 4, 6, 9)), mesh_of(AxisType.Explicit)
    # Tokens that are split go to JAX, which in 0.10.0 has no gradient for them.
    run = jax.jit if axis == 1 else gradients_of
    expected = run(theirs)(*arrays)
    with jax.set_mesh(mesh), foveal.trace() as calls:
        count = 1 if axis == 1 else 3
        split = jax.device_put(
            arrays[:count], NamedSharding(mesh, PartitionSpec(*[None] * axis, "x"))
        )
        assert_same(run(ours)(*split, *arrays[count:]), expected)
    if axis == 1:
        assert ["splits tokens" in call.reason for call in calls] == [True]
    else:
        assert [call.b * call.h for call in calls] == [8 // mesh.size] * 2 * mesh.size
