"""Slices, gathers and padding along one axis."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jops._common.sizes import Size, replace_dims


def read_block(x: Array, start: Any, width: Size, axis: int = 0) -> Array:
    return lax.dynamic_slice_in_dim(x, start, width, axis, allow_negative_indices=False)


def write_block(x: Array, block: Array, start: Any, axis: int = 0) -> Array:
    return lax.dynamic_update_slice_in_dim(x, block, start, axis, allow_negative_indices=False)


def gather_rows(x: Array, axis: int, starts: Array, width: Size) -> Array:
    """The slices of length `width` at the in-bounds `starts`. `axis` is replaced by `(*starts.shape, width)`."""
    if starts.ndim == 0:
        return read_block(x, starts, width, axis)
    dimension_numbers = lax.GatherDimensionNumbers(
        offset_dims=(*range(axis), *range(axis + starts.ndim, x.ndim + starts.ndim)),
        collapsed_slice_dims=(),
        start_index_map=(axis,),
    )
    slice_sizes = replace_dims(x.shape, axis, (width,))
    return lax.gather(x, starts[..., None], dimension_numbers, slice_sizes, mode="promise_in_bounds")


def pad_axis(x: Array, axis: int, before: Size, after: Size, fill: Any = 0) -> Array:
    """Pad one axis; negative amounts crop."""
    padding_config = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), padding_config)


def expand_trailing_dims(values: Array, axis: int, rank: int) -> Array:
    """Append unit axes, so that the first axis of `values` broadcasts against `axis` of an array of rank `rank`."""
    return values.reshape(values.shape + (1,) * (rank - axis - values.ndim))


def align_with_axis(vector: Array, axis: int, rank: int) -> Array:
    """`vector` as an array of rank `rank` in which every axis but `axis` has size 1."""
    return jnp.expand_dims(expand_trailing_dims(vector, axis, rank), range(axis))


def gather_or_fill(x: Array, axis: int, indices: Array, is_valid: Array, fill: Array) -> Array:
    """`x` at the non-negative `indices` along `axis` where `is_valid` is true, and `fill` elsewhere."""
    shape = replace_dims(x.shape, axis, indices.shape)
    if x.shape[axis] == 0:
        return jnp.broadcast_to(fill, shape)
    gathered = gather_rows(x, axis, jnp.minimum(indices, x.shape[axis] - 1), 1).reshape(shape)
    return jnp.where(expand_trailing_dims(is_valid, axis, len(shape)), gathered, fill)
