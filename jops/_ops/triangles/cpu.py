"""Triangles for a single CPU device. They copy whole rows, or compute the indices in a separate, vectorised pass."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.indexing import gather_rows, read_block, write_block
from jops._common.sizes import INT32_MAX
from jops._common.triangle import Triangle
from jops._core.registry import register_implementation
from jops._ops.shared.cpu_helpers import make_tiled_iota, materialize_result
from jops._ops.shared.cpu_runs import Runs, select_block_widths, write_runs
from jops._ops.triangles.indexing import (
    compute_flat_indices,
    compute_relative_rows,
    compute_row_origins_and_mask,
    get_packed_index_dtype,
)
from jops._ops.triangles.ops import PackTriangle, TriangleIndices, UnpackTriangle, gather_matrix_elements

# In a single matrix, a loop iteration copies a row of this length faster than a gather does. [pack_triangle_cholesky]
MIN_LOOP_ROW_LENGTH = 512


def _has_full_row(op: PackTriangle | UnpackTriangle, *operands: Array) -> bool:
    """If the triangle has a full row, then `cols` elements from any row's origin are within the packed vector."""
    return op.triangle.size > 0 and op.triangle.full_row_count > 0


def _compute_flat_indices_in_tiles(triangle: Triangle) -> Array:
    def compute_tiles() -> Array:
        packed_indices, _ = make_tiled_iota(get_packed_index_dtype(triangle), triangle.size, 1)
        return compute_relative_rows(triangle, packed_indices[..., 0])

    return compute_flat_indices(triangle, materialize_result(compute_tiles).reshape(-1)[: triangle.size])


@register_implementation(
    TriangleIndices, platform="cpu", supports=lambda op: 2 * op.triangle.size + op.triangle.cols <= INT32_MAX
)
def write_indices_by_rows(op: TriangleIndices) -> Array:
    """Each nonempty row is two runs of the flattened result: one of its row index, and one of its column indices."""
    triangle = op.triangle
    row_count = triangle.rows - triangle.first_row

    def get_row(run: Array) -> Array:
        """The index of the run's row among the nonempty rows."""
        return jnp.where(run < row_count, run, run - row_count)

    def get_row_length(run: Array) -> Array:
        lower_row = row_count - 1 - get_row(run) if triangle.upper else get_row(run)
        return jnp.minimum(lower_row + triangle.first_row_length, triangle.cols)

    def compute_block(run: Array, length: Array, position: Array, width: int) -> Array:
        row = get_row(run).astype(op.dtype)
        column = (position + lax.iota(position.dtype, width)).astype(op.dtype)
        if triangle.upper:
            column += np.array(triangle.cols).astype(op.dtype) - length.astype(op.dtype)
        else:
            row += np.array(triangle.first_row).astype(op.dtype)
        return jnp.where(run < row_count, row, column)

    runs = Runs(2 * row_count, lambda run, start: start + get_row_length(run), compute_block)
    shape = (2 * triangle.size,)
    indices, _ = write_runs(runs, jnp.zeros((), op.dtype), shape, select_block_widths(shape, runs.run_count), np.int32)
    return indices.reshape(2, -1)


@register_implementation(PackTriangle, platform="cpu", is_faster=lambda op, x: math.prod(x.shape[:-2]) > 1)
def pack_with_shared_indices(op: PackTriangle, x: Array) -> Array:
    """Compute the flat indices once for all matrices of a batch."""
    return gather_matrix_elements(x, materialize_result(lambda: _compute_flat_indices_in_tiles(op.triangle)))


@register_implementation(
    PackTriangle, platform="cpu", supports=_has_full_row, is_faster=lambda op, x: x.shape[-1] >= MIN_LOOP_ROW_LENGTH
)
def pack_rows_sequentially(op: PackTriangle, x: Array) -> Array:
    """Write whole matrix rows, starting at the triangle's shortest. Each overwrites the excess of the one before."""
    triangle = op.triangle
    axis = x.ndim - 2
    origins = compute_row_origins_and_mask(triangle)[0][:, 0]

    def write_row(iteration: Array, flat: Array) -> Array:
        row_index = triangle.rows - 1 - iteration if triangle.upper else iteration
        row = read_block(x, row_index, 1, axis).squeeze(axis)
        return write_block(flat, row, read_block(origins, row_index, 1)[0], axis)

    zeros = jnp.zeros_like(x, shape=op.abstract_eval(x).shape)
    return lax.fori_loop(triangle.first_row, triangle.rows, write_row, zeros)


@register_implementation(PackTriangle, platform="cpu")
def pack_with_tiled_indices(op: PackTriangle, x: Array) -> Array:
    return gather_matrix_elements(x, _compute_flat_indices_in_tiles(op.triangle))


@register_implementation(UnpackTriangle, platform="cpu", supports=_has_full_row)
def unpack_by_row_gather(op: UnpackTriangle, flat: Array, fill: Array) -> Array:
    """Read `cols` elements for each row, and mask those outside the triangle."""
    origins, mask = compute_row_origins_and_mask(op.triangle)
    return jnp.where(mask, gather_rows(flat, flat.ndim - 1, origins[:, 0], op.triangle.cols), fill)
