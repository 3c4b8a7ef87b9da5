"""Indices of the triangles of a matrix, and triangles packed into vectors."""

import jax.numpy as jnp
from jax import Array

from jops import shapes
from jops._checks.casts import cast_fill_value
from jops._checks.guard import GuardedResult
from jops._common.arguments import Int
from jops._common.dtypes import DTypeLike
from jops._common.operands import ArrayLike, Data
from jops._core.dispatch import jit_op
from jops._ops.triangles.ops import PackTriangle, TriangleIndices, UnpackTriangle
from jops.shapes._triangles import TriangleIndicesParams, TriangleParams


def tril_indices(rows: Int, cols: Int | None = None, offset: Int = 0, dtype: DTypeLike = jnp.int32) -> Array:
    """The row and column indices where `col <= row + offset`, as one `(2, n)` array in row-major order.

    >>> jops.tril_indices(3).tolist()
    [[0, 1, 1, 2, 2, 2], [0, 0, 1, 0, 1, 2]]
    """
    return _compute_tril_indices(shapes.tril_indices.bind_arguments(rows, cols, offset, dtype))


def triu_indices(rows: Int, cols: Int | None = None, offset: Int = 0, dtype: DTypeLike = jnp.int32) -> Array:
    """The row and column indices where `col >= row + offset`, as one `(2, n)` array in row-major order.

    >>> jops.triu_indices(2, 3, offset=1).tolist()
    [[0, 0, 1], [1, 2, 2]]
    """
    return _compute_triu_indices(shapes.triu_indices.bind_arguments(rows, cols, offset, dtype))


def pack_triangle(x: Data, offset: Int = 0, *, upper: bool = False) -> Array:
    """Pack a triangle of the last two axes into a vector, in the order of `tril_indices` or `triu_indices`.

    >>> jops.pack_triangle(jnp.arange(9).reshape(3, 3), offset=-1).tolist()
    [3, 6, 7]
    """
    return _compute_pack_triangle(shapes.pack_triangle.bind_arguments(x, offset, upper=upper))


def unpack_triangle(
    flat: Data, rows: Int, cols: Int | None = None, offset: Int = 0, *, upper: bool = False, fill_value: ArrayLike = 0
) -> Array:
    """The inverse of `pack_triangle`: matrices with `flat` in the triangle and `fill_value` elsewhere.

    >>> jops.unpack_triangle(jnp.array([1, 2, 3]), 2, upper=True).tolist()
    [[1, 2], [0, 3]]
    """
    bound = shapes.unpack_triangle.bind_arguments(flat, rows, cols, offset, upper=upper, fill_value=fill_value)
    return _compute_unpack_triangle(bound)


def _compute_indices(params: TriangleIndicesParams) -> Array:
    return TriangleIndices(params.triangle, params.dtype)()


_compute_tril_indices = jit_op("tril_indices")(_compute_indices)
_compute_triu_indices = jit_op("triu_indices")(_compute_indices)


@jit_op("pack_triangle")
def _compute_pack_triangle(x: Array, params: TriangleParams) -> Array:
    return PackTriangle(params.triangle)(x)


@jit_op("unpack_triangle")
def _compute_unpack_triangle(flat: Array, fill_value: Array, params: TriangleParams) -> GuardedResult:
    fill, cast_check = cast_fill_value("fill_value", fill_value, flat.dtype)
    return GuardedResult(UnpackTriangle(params.triangle), flat, fill, fill_value=cast_check)
