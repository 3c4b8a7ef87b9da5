"""Ops that create arrays, and ops on shapes that are stored in arrays."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from jops import shapes
from jops._checks.assertions import Assertion
from jops._checks.casts import cast_fill_value, cast_values
from jops._checks.guard import GuardedResult
from jops._common.arguments import Int, Ints
from jops._common.dtypes import DTypeLike
from jops._common.indexing import pad_axis
from jops._common.operands import ArrayLike, Data
from jops._common.sizes import get_index_dtype
from jops._core.dispatch import jit_op
from jops._ops.views.ops import broadcast_scalar
from jops.shapes._creation import CreationParams, EyeParams
from jops.shapes._sharding import Sharding


def full(shape: Ints, value: ArrayLike, dtype: DTypeLike | None = None, *, out_sharding: Sharding = None) -> Array:
    """Create an array of shape `shape`, filled with the scalar `value`.

    `dtype` defaults to the dtype of `value`. A value outside the range of `dtype` is an error.

    >>> jops.full((2, 2), 2.9, "int8").tolist()
    [[2, 2], [2, 2]]
    """
    return _compute_full(shapes.full.bind_arguments(shape, value, dtype, out_sharding=out_sharding))


def empty(shape: Ints, dtype: DTypeLike = jnp.float32, *, out_sharding: Sharding = None) -> Array:
    """Create an array of shape `shape` that is meant to be overwritten.

    It is filled with zeros, so that the result is the same on every backend.

    >>> jops.empty((2, 3)).shape
    (2, 3)
    """
    return _compute_empty(shapes.empty.bind_arguments(shape, dtype, out_sharding=out_sharding))


def eye(
    rows: Int,
    cols: Int | None = None,
    dtype: DTypeLike = jnp.float32,
    *,
    offset: Int = 0,
    out_sharding: Sharding = None,
) -> Array:
    """Create a matrix with ones where `col == row + offset`, and zeros elsewhere.

    If `cols` is `None` or -1, the matrix is square.

    >>> jops.eye(2, 3, "int32").tolist()
    [[1, 0, 0], [0, 1, 0]]
    """
    return _compute_eye(shapes.eye.bind_arguments(rows, cols, dtype, offset=offset, out_sharding=out_sharding))


def assign_value(values: Data, shape: Ints, dtype: DTypeLike | None = None, *, out_sharding: Sharding = None) -> Array:
    """Create an array of shape `shape` from the flat sequence `values`.

    There must be one value per element, and every value must be in the range of `dtype`.

    >>> jops.assign_value([1, 2, 3, 4], (2, 2), "float32").tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    return _compute_assign_value(shapes.assign_value.bind_arguments(values, shape, dtype, out_sharding=out_sharding))


def int_array(values: Data, dtype: DTypeLike | None = None) -> Array:
    """Create a 1-D integer array, such as a shape, from ints, traced scalars or symbolic sizes.

    >>> jax.jit(lambda n: jops.int_array([n, 3]))(8).tolist()
    [8, 3]
    """
    return _compute_int_array(shapes.int_array.bind_arguments(values, dtype))


def shape_broadcast(x_shape: Data, y_shape: Data, *, check: bool = True) -> Array:
    """Broadcast two shapes, given as 1-D int32 or int64 arrays that may be traced, by NumPy's rule.

    Negative or incompatible sizes are an error. With `check=False`, the result has the larger of the two sizes there.

    >>> jops.shape_broadcast([3, 1], [0]).tolist()
    [3, 0]
    """
    return _compute_shape_broadcast(shapes.shape_broadcast.bind_arguments(x_shape, y_shape, check=check))


@jit_op("full")
def _compute_full(value: Array, params: CreationParams) -> GuardedResult:
    fill_value, cast_check = cast_fill_value("value", value, params.dtype)
    return GuardedResult(partial(broadcast_scalar, shape=params.shape), fill_value, value=cast_check)


@jit_op("empty")
def _compute_empty(params: CreationParams) -> Array:
    return jnp.zeros(params.shape, params.dtype)


@jit_op("eye")
def _compute_eye(params: EyeParams) -> Array:
    index_dtype = get_index_dtype(max_dim(*params.shape))
    row = lax.broadcasted_iota(index_dtype, params.shape, 0)
    col = lax.broadcasted_iota(index_dtype, params.shape, 1)
    is_diagonal = col - row == jnp.asarray(params.offset, row.dtype)
    return jnp.where(is_diagonal, np.ones((), params.dtype), np.zeros((), params.dtype))


def _concatenate_chunks(chunks: tuple[Array, ...], params: CreationParams) -> GuardedResult:
    def concatenate_and_reshape(*vectors: Array) -> Array:
        return jnp.concatenate(vectors).reshape(params.shape)

    casts = [cast_values("values", jnp.ravel(chunk), params.dtype) for chunk in chunks]
    vectors, cast_checks = zip(*casts, strict=True)
    return GuardedResult(concatenate_and_reshape, *vectors, values=cast_checks)


_compute_assign_value = jit_op("assign_value")(_concatenate_chunks)
_compute_int_array = jit_op("int_array")(_concatenate_chunks)


@jit_op("shape_broadcast")
def _compute_shape_broadcast(x_shape: Array, y_shape: Array, params: CreationParams) -> GuardedResult:
    (rank,) = params.shape

    def prepend_ones(sizes: Array) -> Array:
        return pad_axis(sizes.astype(params.dtype), 0, rank - sizes.shape[0], 0, 1)

    x_sizes = prepend_ones(x_shape)
    y_sizes = prepend_ones(y_shape)
    ok = (x_sizes >= 0) & (y_sizes >= 0) & ((x_sizes == y_sizes) | (x_sizes == 1) | (y_sizes == 1))
    broadcast_sizes = jnp.where(x_sizes == 1, y_sizes, x_sizes)
    result = jnp.where(ok, broadcast_sizes, jnp.maximum(x_sizes, y_sizes))
    message = "x_shape and y_shape must have non-negative sizes that are equal or 1 on each axis; got sizes {} and {}."
    return GuardedResult.from_value(result, x_shape=Assertion(ok.size == 0 or ok, message, [x_sizes, y_sizes]))
