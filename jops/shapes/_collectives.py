"""Shape rules of the collectives. All except `receive` depend on a bound axis name, so they are not memoized."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from jops._common.arguments import Int, as_axis, as_concrete_int, as_dtype, as_int, as_size, is_sequence
from jops._common.dtypes import DTypeLike
from jops._common.operands import Operand, as_array_or_key, as_fill_value
from jops._common.sizes import replace_dims
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.shape_rule import shape_rule, validate_public_call
from jops.errors import ArgumentError, ShapeError
from jops.shapes._inputs import make_symbolic_shape


@dataclass(frozen=True)
class RecvParams:
    peer: int
    axis_name: Hashable
    to: int | None


@dataclass(frozen=True)
class ShiftParams:
    axis_name: Hashable
    offset: int
    wrap: bool


@dataclass(frozen=True)
class HaloParams:
    """`treedef` is the structure of `x`, and `axes` has the normalised `axis` of each leaf."""

    treedef: Any
    before: int
    after: int
    axes: tuple[int, ...]
    axis_name: Hashable
    wrap: bool


def _get_axis_size(axis_name: Hashable) -> int:
    try:
        return lax.axis_size(axis_name)
    except NameError:
        raise ArgumentError(
            f"axis_name={axis_name!r} is not bound. Call this op inside jax.shard_map over a mesh with that axis, "
            "or inside jax.vmap(..., axis_name=...)."
        ) from None


def _as_rank(name: str, value: Int, axis_size: int) -> int:
    rank = as_concrete_int(name, value)
    if not 0 <= rank < axis_size:
        raise ArgumentError(
            f"{name}={rank} is out of bounds for an axis of size {axis_size}. Pass a rank from 0 to {axis_size - 1}."
        )
    return rank


def _bind_payload(x: Any, params: RecvParams | ShiftParams) -> BoundArguments:
    arrays = jax.tree.map(lambda leaf: as_array_or_key("x", leaf), x)
    result = jax.tree.map(lambda leaf: ShapeDtype(leaf.shape, leaf.dtype), arrays)
    return BoundArguments.create(result, (arrays,), params, out_sharding=None)


@shape_rule(memoize=False)
def recv(x: Any, peer: Int, axis_name: Hashable, *, to: Int | None = None) -> BoundArguments:
    axis_size = _get_axis_size(axis_name)
    peer = _as_rank("peer", peer, axis_size)
    to = None if to is None else _as_rank("to", to, axis_size)
    return _bind_payload(x, RecvParams(peer, axis_name, to))


@shape_rule(memoize=False)
def shift(x: Any, axis_name: Hashable, offset: Int = 1, *, wrap: bool = False) -> BoundArguments:
    _get_axis_size(axis_name)  # Raises if the axis is not bound.
    return _bind_payload(x, ShiftParams(axis_name, as_concrete_int("offset", offset), wrap))


def _infer_halo_type(block: Any, before: int, after: int, axis: int) -> ShapeDtype:
    length = block.shape[axis]
    # The number of exchanges is static, so the comparison raises unless a symbolic length is known to cover the halo.
    if length < max(before, after) and length == 0:
        raise ShapeError(
            f"x has shape {block.shape}, which is empty along axis={axis}. A halo requires a non-empty block."
        )
    return ShapeDtype(replace_dims(block.shape, axis, (length + before + after,)), block.dtype)


@shape_rule(memoize=False)
def halo(
    x: Any, before: Int, after: Int, axis: Int, axis_name: Hashable, *, value: Operand = 0, wrap: bool = False
) -> BoundArguments:
    _get_axis_size(axis_name)  # Raises if the axis is not bound.
    before = as_size("before", as_concrete_int("before", before))
    after = as_size("after", as_concrete_int("after", after))
    leaves, treedef = jax.tree.flatten(x)
    blocks = [as_array_or_key("x", leaf) for leaf in leaves]
    axes = tuple([as_axis(axis, len(block.shape)) for block in blocks])
    out_types = [_infer_halo_type(block, before, after, axis) for block, axis in zip(blocks, axes, strict=True)]
    fill_values = [as_fill_value("value", value, block.dtype) for block in blocks]
    return BoundArguments.create(
        jax.tree.unflatten(treedef, out_types),
        (blocks, fill_values),
        HaloParams(treedef, before, after, axes, axis_name, wrap),
        runtime_checks=dict(value=True),
        out_sharding=None,
    )


@validate_public_call
def receive(
    peer: Int,
    shape: Int | Sequence[Int | None] | None,
    dtype: DTypeLike,
    *,
    ring_id: Int = 0,
    dynamic_shape: bool = False,
) -> jax.ShapeDtypeStruct | np.dtype:
    """The shape and dtype of an array received from `peer`, for planning a pipeline.

    `shape` must have at least one axis, and every size must be at least 1. With `dynamic_shape=True`, sizes that are
    `None` or less than 1 become symbolic, and `shape=None` returns only the dtype.

    >>> jops.shapes.receive(1, (-1, 8), "float32", dynamic_shape=True).shape
    (ring0_peer1_0, 8)
    """
    peer = as_concrete_int("peer", peer)
    ring_id = as_concrete_int("ring_id", ring_id)
    for name, value in (("peer", peer), ("ring_id", ring_id)):
        if value < 0:
            raise ArgumentError(f"{name}={value} is negative; it must be at least 0.")
    if shape is None and dynamic_shape:
        return as_dtype(dtype)

    sizes: Any = shape if is_sequence(shape) else (shape,)
    if shape is None or len(sizes) == 0:
        raise ShapeError(f"shape={shape} has no axis. Pass at least one size, or shape=None with dynamic_shape=True.")
    sizes = [0 if size is None else as_int("shape", size) for size in sizes]
    if not dynamic_shape and any(size < 1 for size in sizes):
        raise ShapeError(f"shape={shape} has a size less than 1. Pass positive sizes, or dynamic_shape=True.")
    optional_sizes = [None if size < 1 else size for size in sizes]
    return jax.ShapeDtypeStruct(make_symbolic_shape(f"ring{ring_id}_peer{peer}", optional_sizes), as_dtype(dtype))
