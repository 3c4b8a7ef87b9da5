"""Helpers that build the `out_sharding` of `BoundArguments`. See `OutSharding` for its meaning."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec

from jops._common.sizes import Shape, is_provably_true
from jops._core.bound_arguments import LeafShardings, OutSharding, is_shape_dtype
from jops.errors import ArgumentError, ShapeError

type Sharding = NamedSharding | PartitionSpec | None


def get_unchanged_axes(input_shape: Shape, output_shape: Shape) -> tuple[int | None, ...]:
    """Inherit the sharding of the axes whose size does not change."""
    return tuple([axis if size == output_shape[axis] else None for axis, size in enumerate(input_shape)])


def get_surrounding_axes(rank: int, axis: int, *, removed: int = 1, added: int = 1) -> tuple[int | None, ...]:
    """Inherit the sharding of all other axes, when `added` new axes replace `removed` axes that start at `axis`."""
    return (*range(axis), *(None,) * added, *range(axis + removed, rank))


def infer_broadcast_sharding(operands: Sequence[Any], shape: Shape) -> NamedSharding | tuple[()]:
    """The explicit sharding of `operands` broadcast to `shape`. Where they conflict, the first takes precedence."""
    partitions: list[Any] = [None] * len(shape)
    mesh = None
    for operand in operands:
        if not isinstance(operand, jax.Array) or not operand.ndim:
            continue
        sharding = jax.typeof(operand).sharding
        for axis, mesh_axes in enumerate(sharding.spec, -operand.ndim):
            is_unused = set(jax.tree.leaves(mesh_axes)).isdisjoint(jax.tree.leaves(partitions))
            if mesh_axes and partitions[axis] is None and is_unused:
                partitions[axis] = mesh_axes
                mesh = sharding.mesh if isinstance(operand, Tracer) else operand.sharding.mesh  # type: ignore[attr-defined]
    return () if mesh is None else NamedSharding(mesh, PartitionSpec(*partitions))


def as_sharding(sharding: Sharding, shape: Shape) -> NamedSharding | tuple[()]:
    """Validate the public `out_sharding` argument for a result of shape `shape`."""
    if sharding is None:
        return ()
    mesh = jax.sharding.get_abstract_mesh()
    if isinstance(sharding, PartitionSpec) and not mesh.empty:
        sharding = NamedSharding(mesh, sharding)
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) > len(shape):
        raise ArgumentError(
            f"out_sharding={sharding} cannot shard a result of shape {shape}. "
            "Pass a NamedSharding, or a PartitionSpec under jax.set_mesh, with at most one entry per axis."
        )
    return sharding


def _as_even_sharding(sharding: NamedSharding | PartitionSpec, shape: Shape) -> NamedSharding:
    """Like `as_sharding`, but each axis must be divisible by its number of shards."""
    named_sharding = as_sharding(sharding, shape)
    assert isinstance(named_sharding, NamedSharding)
    for axis, mesh_axes in enumerate(named_sharding.spec):
        shard_count = math.prod(named_sharding.mesh.shape.get(name, 1) for name in jax.tree.leaves(mesh_axes))
        if not _is_divisible(shape[axis], shard_count):
            raise ShapeError(
                f"out_sharding={named_sharding.spec} splits axis {axis} of a result of shape {shape} into "
                f"{shard_count} shards, but {shape[axis]} is not a multiple of {shard_count}. "
                "Round the size of that axis up, or shard another axis."
            )
    return named_sharding


def _is_divisible(size: int, divisor: int) -> bool:
    return is_provably_true(lambda: size % divisor == 0)


def as_ragged_sharding(sharding: Sharding, shape: Shape, default: OutSharding = ()) -> OutSharding:
    """Validate the public `out_sharding` argument of an op whose result, of shape `shape`, has a new ragged axis."""
    return default if sharding is None else _as_even_sharding(sharding, shape)


def as_leaf_shardings(sharding: Sharding, result: Any, is_sharded: Any, default: OutSharding = ()) -> OutSharding:
    """Like `as_ragged_sharding`, for a `result` that is a pytree of `ShapeDtype`.

    `is_sharded` has one bool per leaf of `result`. `sharding` applies where it is true; other leaves are replicated.
    """
    if sharding is None:
        return default
    out_types, treedef = jax.tree.flatten(result, is_shape_dtype)
    pairs = zip(out_types, jax.tree.leaves(is_sharded), strict=True)
    leaves = [_as_even_sharding(sharding, out_type.shape) if flag else None for out_type, flag in pairs]
    replicated = next(leaf for leaf in leaves if leaf is not None).update(spec=PartitionSpec())
    return LeafShardings(tuple([replicated if leaf is None else leaf for leaf in leaves]), treedef)
