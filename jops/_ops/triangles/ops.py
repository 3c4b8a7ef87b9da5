"""Ops that list, pack and unpack the elements of a triangle."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.indexing import gather_or_fill, gather_rows
from jops._common.triangle import Triangle
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import Op
from jops._ops.shared.ops import FillOp
from jops._ops.triangles.indexing import (
    compute_coordinates,
    compute_flat_indices,
    compute_relative_rows,
    compute_row_origins_and_mask,
    get_packed_index_dtype,
)


def gather_matrix_elements(x: Array, flat_indices: Array) -> Array:
    axis = x.ndim - 2
    return gather_rows(lax.collapse(x, axis), axis, flat_indices, 1)[..., 0]


@dataclass(frozen=True)
class TriangleIndices(Op):
    """(): the row indices and the column indices of the triangle, stacked."""

    triangle: Triangle
    dtype: np.dtype

    def abstract_eval(self) -> ShapeDtype:
        return ShapeDtype((2, self.triangle.size), self.dtype)

    def compute_reference(self) -> Array:
        # Computing each pair twice is cheaper than storing it.
        packed_indices = lax.broadcasted_iota(get_packed_index_dtype(self.triangle), (2, self.triangle.size), 1)
        relative_rows = compute_relative_rows(self.triangle, packed_indices)
        rows, columns = compute_coordinates(self.triangle, relative_rows, self.dtype)
        return jnp.where(np.array([[True], [False]]), rows, columns)


@dataclass(frozen=True)
class PackTriangle(Op):
    """(x): the triangle of the last two axes, as a vector in row-major order."""

    triangle: Triangle
    linear_operand_count = 1
    is_data_movement = True
    supports_batch_dims = True

    def abstract_eval(self, x: Any) -> ShapeDtype:
        return ShapeDtype((*x.shape[:-2], self.triangle.size), x.dtype)

    def compute_reference(self, x: Array) -> Array:
        packed_indices = lax.iota(get_packed_index_dtype(self.triangle), self.triangle.size)
        relative_rows = compute_relative_rows(self.triangle, packed_indices)
        return gather_matrix_elements(x, compute_flat_indices(self.triangle, relative_rows))

    def get_transpose_op(self, x: Any) -> Op:
        return UnpackTriangle(self.triangle)


@dataclass(frozen=True)
class UnpackTriangle(FillOp):
    """(flat, fill): the matrix with `flat` in its triangle and `fill` elsewhere. The transpose of `PackTriangle`."""

    triangle: Triangle

    def abstract_eval(self, flat: Any, fill: Any) -> ShapeDtype:
        return ShapeDtype((*flat.shape[:-1], self.triangle.rows, self.triangle.cols), flat.dtype)

    def compute_reference(self, flat: Array, fill: Array) -> Array:
        origins, mask = compute_row_origins_and_mask(self.triangle, self.triangle.cols)
        packed_indices = jnp.maximum(origins + lax.iota(origins.dtype, self.triangle.cols), 0)
        return gather_or_fill(flat, flat.ndim - 1, packed_indices, mask, fill)

    def get_transpose_op(self, flat: Any, fill: Any) -> Op:
        return PackTriangle(self.triangle)
