"""Shape rules of the triangle ops."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import max_dim, min_dim

from jops._common.arguments import Int, as_dtype, as_int, as_size, validate_element_count, validate_index_dtype
from jops._common.dtypes import DTypeLike
from jops._common.operands import Operand, as_array_or_key, as_fill_value
from jops._common.sizes import Size
from jops._common.triangle import Triangle
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.shape_rule import shape_rule
from jops.errors import ShapeError
from jops.shapes._creation import as_column_count


@dataclass(frozen=True)
class TriangleIndicesParams:
    triangle: Triangle
    dtype: np.dtype


@dataclass(frozen=True)
class TriangleParams:
    triangle: Triangle


@lru_cache(maxsize=1024)
def _measure_triangle(rows: Size, cols: Size, offset: Size, upper: bool) -> tuple[Triangle, Size, Size]:
    """The triangle, its size, and its largest row or column index."""
    triangle = Triangle.from_offset(rows, cols, offset, upper)
    if triangle.size == 0:
        return triangle, 0, 0
    row_stop = rows - triangle.first_row if upper else rows
    column_stop = cols if upper else min_dim(cols, rows + offset)
    return triangle, triangle.size, max_dim(row_stop, column_stop) - 1


def _parse_triangle(rows: Any, cols: Any, offset: Int, upper: bool) -> tuple[Triangle, Size, Size]:
    row_count = as_size("rows", rows)
    return _measure_triangle(row_count, as_column_count(cols, row_count), as_int("offset", offset), upper)


def _bind_indices_arguments(rows: Int, cols: Int | None, offset: Int, dtype: DTypeLike, upper: bool) -> BoundArguments:
    triangle, size, max_index = _parse_triangle(rows, cols, offset, upper)
    index_dtype = as_dtype(dtype, "iu", "an integer")
    validate_index_dtype(index_dtype, max_index)
    validate_element_count("the triangle", size)
    return BoundArguments.create(ShapeDtype((2, size), index_dtype), (), TriangleIndicesParams(triangle, index_dtype))


@shape_rule()
def tril_indices(rows: Int, cols: Int | None = None, offset: Int = 0, dtype: DTypeLike = jnp.int32) -> BoundArguments:
    return _bind_indices_arguments(rows, cols, offset, dtype, upper=False)


@shape_rule()
def triu_indices(rows: Int, cols: Int | None = None, offset: Int = 0, dtype: DTypeLike = jnp.int32) -> BoundArguments:
    return _bind_indices_arguments(rows, cols, offset, dtype, upper=True)


@shape_rule("x")
def pack_triangle(x: Operand, offset: Int = 0, *, upper: bool = False) -> BoundArguments:
    array = as_array_or_key("x", x)
    if len(array.shape) < 2:
        raise ShapeError(
            f"x must have at least two axes; got shape {array.shape}. Pass a matrix, or a batch of matrices."
        )
    *batch_shape, rows, cols = array.shape
    triangle, size, _ = _parse_triangle(rows, cols, offset, upper)
    validate_element_count("each matrix", rows * cols, extra_count=2 * cols)
    return BoundArguments.create(
        ShapeDtype((*batch_shape, size), array.dtype),
        (array,),
        TriangleParams(triangle),
        out_sharding=tuple(range(len(batch_shape))),
    )


@shape_rule("flat")
def unpack_triangle(
    flat: Operand, rows: Int, cols: Int | None = None, offset: Int = 0, *, upper: bool = False, fill_value: Operand = 0
) -> BoundArguments:
    array = as_array_or_key("flat", flat)
    triangle, size, _ = _parse_triangle(rows, cols, offset, upper)
    if array.shape[-1:] != (size,):
        raise ShapeError(
            f"flat must have a last axis of size {size} for rows={triangle.rows}, cols={triangle.cols} and "
            f"offset={offset}; got shape {array.shape}. Pass the rows, cols and offset that it was packed with."
        )
    validate_element_count("each matrix", triangle.rows * triangle.cols, extra_count=2 * triangle.cols)
    batch_shape = array.shape[:-1]
    return BoundArguments.create(
        ShapeDtype((*batch_shape, triangle.rows, triangle.cols), array.dtype),
        (array, as_fill_value("fill_value", fill_value, array.dtype)),
        TriangleParams(triangle),
        runtime_checks=dict(fill_value=True),
        out_sharding=tuple(range(len(batch_shape))),
    )
