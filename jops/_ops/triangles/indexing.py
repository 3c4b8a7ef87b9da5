"""Closed-form conversions between the packed index of an element of a triangle and its row and column.

A packed index counts the elements of the triangle in row-major order. A relative row counts the rows of the lower
triangle from its first row that is not empty. Both are unsigned, so that twice the triangle's size is representable.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.arithmetic import multiply_high
from jops._common.dtypes import get_unsigned_dtype
from jops._common.sizes import Size, get_index_dtype
from jops._common.triangle import Triangle


def get_packed_index_dtype(triangle: Triangle) -> np.dtype:
    return get_unsigned_dtype(get_index_dtype(triangle.size))


def _has_rectangle(triangle: Triangle) -> bool:
    """Whether the full rows need their own formula. A single full row continues the trapezoid."""
    return triangle.full_row_count not in (0, 1) or triangle.trapezoid_size == 0


def _convert_to_lower_indices(triangle: Triangle, packed_indices: Array) -> Array:
    if triangle.upper:
        return jnp.asarray(triangle.size - 1, packed_indices.dtype) - packed_indices
    return packed_indices


def _compute_row_starts(triangle: Triangle, relative_rows: Array) -> Array:
    """The packed index at which each row of the lower triangle starts."""
    dtype = relative_rows.dtype

    def sum_row_lengths(row_count: Array) -> Array:
        return row_count * (row_count + jnp.asarray(2 * triangle.first_row_length - 1, dtype)) >> 1

    if not _has_rectangle(triangle):
        return sum_row_lengths(relative_rows)
    trapezoid_rows = jnp.minimum(relative_rows, jnp.asarray(triangle.trapezoid_height, dtype))
    return sum_row_lengths(trapezoid_rows) + (relative_rows - trapezoid_rows) * jnp.asarray(triangle.cols, dtype)


def _estimate_trapezoid_rows(triangle: Triangle, lower_indices: Array) -> Array:
    """Solve `row**2 / 2 + b * row = k` for each index `k`. The result is exact or one too small."""
    bit_count = 8 * lower_indices.dtype.itemsize
    k = lower_indices.astype(f"int{bit_count}").astype(f"float{bit_count}")
    b = jnp.asarray(triangle.first_row_length, k.dtype) - 0.5
    root = jnp.sqrt(b * b + 2 * k)
    # For a large `b`, `root - b` would suffer from cancellation.
    rows = root - b if triangle.first_row_length == 1 else 2 * k / (root + b)
    return (rows - 0.25).astype(f"int{bit_count}").astype(lower_indices.dtype)


def _estimate_rectangle_rows(triangle: Triangle, lower_indices: Array) -> Array:
    """Divide by `cols` with a fixed-point reciprocal. The result is exact or one too small."""
    dtype = lower_indices.dtype
    cols = jnp.asarray(triangle.cols, dtype)
    reciprocal = ~jnp.zeros_like(cols) // cols
    rectangle_indices = lower_indices - jnp.asarray(triangle.trapezoid_size, dtype)
    return jnp.asarray(triangle.trapezoid_height, dtype) + multiply_high(rectangle_indices, reciprocal)


def compute_relative_rows(triangle: Triangle, packed_indices: Array) -> Array:
    lower_indices = _convert_to_lower_indices(triangle, packed_indices)
    rows = _estimate_trapezoid_rows(triangle, lower_indices)
    if _has_rectangle(triangle):
        is_in_trapezoid = lower_indices < jnp.asarray(triangle.trapezoid_size, lower_indices.dtype)
        rows = jnp.where(is_in_trapezoid, rows, _estimate_rectangle_rows(triangle, lower_indices))
    return rows + (_compute_row_starts(triangle, rows + 1) <= lower_indices)


def compute_coordinates(triangle: Triangle, relative_rows: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """The matrix row and column of every element, whose `relative_rows` are in packed order along the last axis."""
    packed_indices = lax.broadcasted_iota(relative_rows.dtype, relative_rows.shape, relative_rows.ndim - 1)
    lower_indices = _convert_to_lower_indices(triangle, packed_indices)
    rows = relative_rows.astype(dtype)
    columns = (lower_indices - _compute_row_starts(triangle, relative_rows)).astype(dtype)
    if triangle.upper:
        last_row = jnp.asarray(triangle.rows - 1 - triangle.first_row, dtype)
        last_column = jnp.asarray(triangle.cols - 1, dtype)
        return last_row - rows, last_column - columns
    return rows + jnp.asarray(triangle.first_row, dtype), columns


def compute_flat_indices(triangle: Triangle, relative_rows: Array) -> Array:
    """Like `compute_coordinates`, but as indices into the flattened matrix."""
    rows, columns = compute_coordinates(triangle, relative_rows, get_index_dtype(triangle.rows * triangle.cols))
    return rows * triangle.cols + columns


def compute_row_origins_and_mask(triangle: Triangle, width: Size = 1) -> tuple[Array, Array]:
    """The packed index that column 0 of each matrix row has or would have, and the mask of the triangle.

    The origins have shape `(rows, width)`, and the mask has shape `(rows, cols)`.
    """
    dtype = get_index_dtype((triangle.rows + 2) * triangle.cols)
    rows = lax.broadcasted_iota(dtype, (triangle.rows, width), 0)
    columns = lax.iota(dtype, triangle.cols)
    if triangle.upper:
        rows = triangle.rows - 1 - rows
        columns = triangle.cols - 1 - columns
    relative_rows = jnp.maximum(rows - triangle.first_row, 0).astype(get_unsigned_dtype(dtype))
    starts = _compute_row_starts(triangle, relative_rows).astype(dtype)
    origins = triangle.size - triangle.cols - starts if triangle.upper else starts
    return origins, columns <= rows + triangle.diagonal
