"""Shape rules of the ops that create arrays, and of the ops on shapes that are stored in arrays."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import max_dim, min_dim

from jops._common.arguments import Int, Ints, as_dtype, as_int, as_shape, as_size
from jops._common.dtypes import DTypeLike, is_integer
from jops._common.operands import (
    Operand,
    as_array_of_dtype,
    as_array_or_key,
    as_fill_value,
    as_int_vector,
    as_numpy,
    is_abstract,
    is_traced,
)
from jops._common.sizes import Shape, Size, is_symbolic
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.shape_rule import shape_rule, validate_public_call
from jops.errors import DTypeError, ShapeError
from jops.shapes._sharding import Sharding, as_sharding


@dataclass(frozen=True)
class CreationParams:
    """The shape and the dtype of the result."""

    shape: Shape
    dtype: np.dtype


@dataclass(frozen=True)
class EyeParams(CreationParams):
    """`offset` is clamped to the shape, so that it fits in the index dtype."""

    offset: Size


def _bind_creation_arguments(
    params: CreationParams, operands: tuple[Any, ...] = (), out_sharding: Sharding = None, **runtime_checks: bool
) -> BoundArguments:
    result = ShapeDtype(params.shape, params.dtype)
    return BoundArguments.create(result, operands, params, runtime_checks, as_sharding(out_sharding, params.shape))


def _resolve_dtype(dtype: DTypeLike | None, name: str, value: Operand) -> np.dtype:
    return as_array_or_key(name, value).dtype if dtype is None else as_dtype(dtype)


@shape_rule()
def full(
    shape: Ints, value: Operand, dtype: DTypeLike | None = None, *, out_sharding: Sharding = None
) -> BoundArguments:
    params = CreationParams(as_shape("shape", shape), _resolve_dtype(dtype, "value", value))
    fill_value = as_fill_value("value", value, params.dtype)
    return _bind_creation_arguments(params, (fill_value,), out_sharding, value=True)


@shape_rule()
def empty(shape: Ints, dtype: DTypeLike = jnp.float32, *, out_sharding: Sharding = None) -> BoundArguments:
    params = CreationParams(as_shape("shape", shape), as_dtype(dtype))
    return _bind_creation_arguments(params, out_sharding=out_sharding)


def as_column_count(cols: Int | None, rows: Size) -> Size:
    return rows if cols is None else as_size("cols", cols)


@shape_rule()
def eye(
    rows: Int,
    cols: Int | None = None,
    dtype: DTypeLike = jnp.float32,
    *,
    offset: Int = 0,
    out_sharding: Sharding = None,
) -> BoundArguments:
    row_count = as_size("rows", rows)
    is_square = cols is None or as_int("cols", cols) == -1
    column_count = row_count if is_square else as_size("cols", cols)
    result_dtype = as_dtype(dtype)
    clamped_offset = min_dim(max_dim(as_int("offset", offset), -row_count), column_count)
    params = EyeParams((row_count, column_count), result_dtype, clamped_offset)
    return _bind_creation_arguments(params, out_sharding=out_sharding)


def _as_chunks(values: Any, dtype: np.dtype) -> tuple[Any, ...]:
    """`values` as one array, or as one scalar per entry if it is a list with abstract entries, each cast separately."""
    if isinstance(values, list | tuple) and any(map(is_abstract, values)):
        return tuple([as_fill_value("values", value, dtype) for value in values])
    return (as_array_of_dtype("values", values, dtype),)


def _count_elements(chunks: tuple[Any, ...]) -> Size:
    return sum(math.prod(chunk.shape) for chunk in chunks)


@shape_rule()
def assign_value(
    values: Operand, shape: Ints, dtype: DTypeLike | None = None, *, out_sharding: Sharding = None
) -> BoundArguments:
    params = CreationParams(as_shape("shape", shape), _resolve_dtype(dtype, "values", values))
    chunks = _as_chunks(values, params.dtype)
    actual_count = _count_elements(chunks)
    expected_count = math.prod(params.shape)
    if actual_count != expected_count:
        raise ShapeError(f"values must have {expected_count} elements for shape={params.shape}; got {actual_count}.")
    return _bind_creation_arguments(params, (chunks,), out_sharding, values=True)


def _validate_flat_integers(values: Any) -> None:
    is_list = isinstance(values, list | tuple)
    max_rank = 0 if is_list else 1
    for entry in values if is_list else [values]:
        if type(entry) is int or is_symbolic(entry):
            continue
        array = entry if is_abstract(entry) else as_numpy("values", entry)
        if math.prod(array.shape) and not is_integer(array.dtype):
            raise DTypeError(f"values must contain integers; got dtype {array.dtype}.")
        if len(array.shape) > max_rank:
            raise ShapeError(f"values must be a flat sequence of integers; got an array of shape {array.shape}.")


@shape_rule()
def int_array(values: Operand, dtype: DTypeLike | None = None) -> BoundArguments:
    _validate_flat_integers(values)
    result_dtype = as_dtype(int if dtype is None else dtype, "iu", "an integer")
    chunks = _as_chunks(values, result_dtype)
    params = CreationParams((_count_elements(chunks),), result_dtype)
    return _bind_creation_arguments(params, (chunks,), values=True)


def broadcast_named_shapes(shapes: dict[str, Shape]) -> Shape:
    """The broadcast of `shapes`, whose keys name the arguments in the error message."""
    result = [1] * max(map(len, shapes.values()), default=0)
    for shape in shapes.values():
        for axis, size in enumerate(shape, -len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                description = " and ".join(f"{name}={shape}" for name, shape in shapes.items())
                raise ShapeError(
                    f"{description} do not broadcast: axis {axis} has sizes {result[axis]} and {size}. "
                    "The sizes must be equal, or one of them must be 1."
                )
    return tuple(result)


@validate_public_call
def broadcast(*shapes: Ints) -> tuple[int, ...]:
    """The shape that `shapes` broadcast to, by NumPy's rule: the static counterpart of `shape_broadcast`.

    >>> jops.shapes.broadcast((3, 1), (0,), ())
    (3, 0)
    """
    named_shapes = {f"shapes[{index}]": shape for index, shape in enumerate(shapes)}
    return broadcast_named_shapes({name: as_shape(name, shape) for name, shape in named_shapes.items()})


@shape_rule()
def shape_broadcast(x_shape: Operand, y_shape: Operand, *, check: bool = True) -> BoundArguments:
    arguments = {"x_shape": x_shape, "y_shape": y_shape}
    vectors = {name: as_int_vector(name, argument) for name, argument in arguments.items()}
    for name, vector in vectors.items():
        if vector.dtype not in (np.int32, np.int64):
            raise DTypeError(f"{name} must have dtype int32 or int64; got {vector.dtype}.")

    static_shapes = {name: as_shape(name, shape) for name, shape in arguments.items() if check and not is_traced(shape)}
    broadcast_named_shapes(static_shapes)
    needs_runtime_check = check and len(static_shapes) < len(arguments)

    x_sizes, y_sizes = vectors.values()
    rank = max(x_sizes.shape[0], y_sizes.shape[0])
    params = CreationParams((rank,), np.promote_types(x_sizes.dtype, y_sizes.dtype))
    return _bind_creation_arguments(params, (x_sizes, y_sizes), x_shape=needs_runtime_check)
