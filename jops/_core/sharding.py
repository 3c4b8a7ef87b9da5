"""The sharding of an op's result, and the mesh axes that its operands vary over."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jops._common.sizes import Shape
from jops._core.bound_arguments import LeafShardings, StaticParams, get_sharding_tree


def apply_with_out_sharding(function: Callable[..., Any], operands: Sequence[Any], static: StaticParams) -> Any:
    """Call `function(*operands)`. On an explicit mesh, state the result's sharding and let XLA partition the rest."""
    out_sharding = static.out_sharding
    if out_sharding is None:
        return function(*operands)

    if isinstance(out_sharding, NamedSharding | LeafShardings):
        mesh = out_sharding.mesh.abstract_mesh
        sharding_tree = get_sharding_tree(out_sharding)
        if not mesh.explicit_axes:
            return lax.with_sharding_constraint(function(*operands), sharding_tree)
        spec = jax.tree.map(lambda sharding: sharding.spec, sharding_tree)
    else:
        shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(operands)]
        meshes = [jax.sharding.get_abstract_mesh(), *(sharding.mesh for sharding in shardings)]
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(*operands)
        spec = _inherit_spec(shardings, out_sharding, static.out_types[0].shape)

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=spec)(*operands)


def transfer_to_mesh[Tree](arrays: Tree, shardings: LeafShardings) -> Tree:
    """Copy each leaf of `arrays` from the host to the devices of its sharding."""
    sharding_tree = get_sharding_tree(shardings)
    if not isinstance(shardings.mesh, Mesh):
        # An abstract mesh has no devices. For a `PartitionSpec`, JAX takes those of `jax.set_mesh`.
        sharding_tree = jax.tree.map(lambda sharding: sharding.spec, sharding_tree)
    result = jax.device_put(arrays, sharding_tree)
    if not shardings.mesh.explicit_axes and isinstance(jax.tree.leaves(result)[0], Tracer):
        # Under `jit` on an auto mesh, `device_put` does not constrain the sharding.
        return lax.with_sharding_constraint(result, sharding_tree)
    return result


def _inherit_spec(
    shardings: Sequence[NamedSharding], operand_axes: Sequence[int | None], shape: Shape
) -> PartitionSpec:
    """The first operand's partitioning of `operand_axes`, for each axis of `shape` that it divides evenly."""
    partitions = []
    for axis, size in zip(operand_axes, shape, strict=False):
        axis_names = None if axis is None else shardings[0].spec[axis]
        shard_count = math.prod(shardings[0].mesh.shape[name] for name in jax.tree.leaves(axis_names))
        partitions.append(axis_names if size % shard_count == 0 else None)
    return PartitionSpec(*partitions)


def unify_varying_axes(operands: Sequence[Any]) -> list[Array]:
    """Under `shard_map`, make all operands vary over the same mesh axes, as JAX's own primitives do."""
    arrays = [jnp.asarray(operand) for operand in operands]
    all_axes = frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))
    return [mark_varying(array, all_axes) for array in arrays]


def mark_varying(x: Array, axis_names: frozenset[Any]) -> Array:
    missing_axes = tuple(axis_names - jax.typeof(x).manual_axis_type.varying)
    return lax.pcast(x, missing_axes, to="varying") if missing_axes else x
