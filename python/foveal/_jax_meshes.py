"""XLA cannot partition a custom call, so on a mesh each device has to get a call of its own."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

#: What each operand's axes stand for: the batch, the heads, or one that stays whole.
_AXES = {
    "q": "b.h.",
    "k": "b.h.",
    "v": "b.h.",
    "bias": "bh..",
    "mask": "bh..",
    "kv_lengths": "b",
    "key_ranges": "b..",
}


def like(array: Any, dtype: Any = None, axes: int = 4) -> Any:
    """A result's type: the first `axes` of `array`, which lie on the mesh as they do there."""
    own = jax.typeof(array)
    spec = PartitionSpec(*_split_axes(array)[:axes])
    return jax.ShapeDtypeStruct(
        own.shape[:axes],
        dtype or own.dtype,
        sharding=NamedSharding(own.sharding.mesh, spec),
        manual_axis_type=own.manual_axis_type,
    )


def _split_axes(array: Any) -> tuple[Any, ...]:
    """The mesh's explicit axes along each of its own."""
    return tuple(jax.typeof(array).sharding.spec)


def splits_tokens(operands: Any) -> bool:
    """Whether an explicit mesh splits tokens or channels, which each call needs whole."""
    return any(
        split is not None and role == "."
        for name, array in operands._asdict().items()
        if array is not None
        for role, split in zip(_AXES[name], _split_axes(array), strict=False)
    )


def on_each_device(attend: Callable[[Any], Any], operands: Any) -> Any:
    """`attend(operands)` gives a result, and a log-sum-exp or None."""
    arrays = {name: x for name, x in operands._asdict().items() if x is not None}
    split: dict[str, Any] = {}
    for name, array in arrays.items():
        for role, axes in zip(_AXES[name], _split_axes(array), strict=False):
            if axes is not None:
                split.setdefault(role, axes)
                mesh = jax.typeof(array).sharding.mesh
    if not split:
        return attend(_varying_alike(operands))

    def spec(name: str) -> PartitionSpec:
        roles = zip(_AXES[name], arrays[name].shape, strict=True)
        return PartitionSpec(*(None if size == 1 else split.get(role) for role, size in roles))

    placed = {name: jax.reshard(x, NamedSharding(mesh, spec(name))) for name, x in arrays.items()}
    return jax.shard_map(
        lambda x: attend(_varying_alike(x)),
        mesh=mesh,
        out_specs=PartitionSpec(*spec("q")[:3]),
        axis_names=set(mesh.explicit_axes),
    )(operands._replace(**placed))


def _varying_alike(operands: Any) -> Any:
    """In a `shard_map`, an operand that all devices share gets the sum of their gradients."""

    def varying(array: Any) -> frozenset[Any]:
        return frozenset(jax.typeof(array).manual_axis_type.varying)

    axes = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(axes - varying(x)), to="varying"), operands
    )
