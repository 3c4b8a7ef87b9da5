"""Converts arguments that may be traced to arrays, and casts concrete values with a range check."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.dtypes import canonicalize_dtype

from jops._common.arguments import X64_HINT, as_int, reject_masked_array
from jops._common.dtypes import (
    get_dtype_kind,
    get_integer_range,
    get_max_float,
    is_inexact,
    is_integer,
    is_key_dtype,
    is_representable,
)
from jops._common.sizes import get_value_range, is_symbolic
from jops.errors import ArgumentError, DTypeError, ShapeError


class Shaped(Protocol):
    """An array, or any object with a shape and a dtype, such as a `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...


# JAX's alias is a plain union, which signatures expand. A `type` statement keeps the name.
type ArrayLike = jax.typing.ArrayLike
type Data = ArrayLike | Sequence[Any]
type Operand = Data | Shaped


def is_abstract(value: Any) -> bool:
    """Whether `value` cannot be read on the host, as for a tracer, a symbolic size or a `ShapeDtypeStruct`."""
    if isinstance(value, np.ndarray | int | float | complex | np.generic | type):
        return False
    if isinstance(value, Tracer):
        return True
    if isinstance(value, jax.Array):
        return not value.is_fully_addressable
    return is_symbolic(value) or (hasattr(value, "dtype") and not hasattr(value, "__array__"))


def as_array(name: str, value: Any) -> Any:
    """`value` as an array, or an abstract array, with a canonical numeric dtype."""
    if not isinstance(value, jax.Array):
        value = _canonicalize_host_value(name, value)
    if not get_dtype_kind(value.dtype):
        raise DTypeError(f"{name} must be an array of numbers or bools; got dtype {value.dtype}.")
    return value


def as_array_or_key(name: str, value: Any) -> Any:
    """Like `as_array`, but also accepts typed PRNG keys. For ops that only move data."""
    return value if _is_key_array(value) else as_array(name, value)


def _is_key_array(value: Any) -> bool:
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct) and is_key_dtype(value.dtype)


def _canonicalize_host_value(name: str, value: Any) -> Any:
    if is_symbolic(value):
        try:
            return jnp.asarray(value)
        except NotImplementedError:  # Outside a trace, where a shape rule needs only the type.
            return jax.ShapeDtypeStruct((), canonicalize_dtype(int))
    if is_abstract(value):
        dtype = canonicalize_dtype(value.dtype, allow_extended_dtype=True)
        is_canonical = type(value) is jax.ShapeDtypeStruct and dtype == value.dtype
        return value if is_canonical else jax.ShapeDtypeStruct(value.shape, dtype)
    if isinstance(value, list | tuple) and contains_abstract(value):
        with jax.numpy_dtype_promotion("standard"):
            return jnp.stack([as_array(name, entry) for entry in value])
    array = as_numpy(name, value)
    if not get_dtype_kind(array.dtype):
        return array
    return _cast_on_host(name, array, canonicalize_dtype(array.dtype))


def contains_abstract(values: Any) -> bool:
    return any(contains_abstract(value) if isinstance(value, list | tuple) else is_abstract(value) for value in values)


def is_traced(value: Any) -> bool:
    """Whether `value` is or contains a value that needs a run-time check. Symbolic sizes are checked at trace time."""
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    return is_abstract(value) and not is_symbolic(value)


def as_numpy(name: str, value: Any) -> np.ndarray:
    if isinstance(value, type | np.dtype):
        raise ArgumentError(f"{name} is the type {value}, not a value. Pass a dtype by keyword, as dtype=.")
    reject_masked_array(name, value)
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise DTypeError(
            f"{name} cannot be read as an array ({error}). Convert it first, as with jnp.from_dlpack({name}.detach())."
        ) from None
    except ValueError:
        raise ShapeError(
            f"{name} has rows of different lengths. Pass a rectangular array, or use jops.from_sequences."
        ) from None


def as_int_vector(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple | range) and not value:
        value = np.zeros(0, np.int32)
    vector = as_array(name, value)
    if not is_integer(vector.dtype):
        raise DTypeError(f"{name} must have an integer dtype; got {vector.dtype}. Use {name}.astype(jnp.int32).")
    if len(vector.shape) != 1:
        raise ShapeError(f"{name} must be a 1-D array; got shape {vector.shape}. Use jax.vmap for a batch.")
    return vector


def as_index(name: str, value: Any) -> Any:
    """A Python int, a symbolic size, or a traced integer scalar."""
    if type(value) is int or not is_traced(value):
        return as_int(name, value)
    index = as_array(name, value)
    if index.shape or not is_integer(index.dtype):
        raise ArgumentError(
            f"{name} must be an integer scalar; got {index.dtype}{list(index.shape)}. Use jax.vmap for a batch."
        )
    return index


def as_array_of_dtype(name: str, value: Any, dtype: np.dtype) -> Any:
    """Cast a concrete `value` to `dtype`. A traced one keeps its dtype: the op casts and checks it at run time."""
    if is_key_dtype(dtype):
        return _as_key_array(name, value, dtype)
    if type(value) in (int, float, bool):
        return _cast_python_scalar(name, value, dtype, repr(value))
    if not contains_abstract([value]):
        return _cast_on_host(name, as_numpy(name, value), dtype)
    if not is_traced(value):
        return _cast_symbolic_sizes(name, value, dtype)
    array = as_array(name, value)
    _reject_complex_to_real_cast(name, array, dtype)
    return array


def as_fill_value(name: str, value: Any, dtype: np.dtype) -> Any:
    """Like `as_array_of_dtype`, for a value with exactly one element."""
    fill_value = as_array_of_dtype(name, value, dtype)
    if any(size != 1 for size in fill_value.shape):
        raise ShapeError(f"{name} must be a scalar; got shape {fill_value.shape}.")
    return fill_value.reshape(()) if fill_value.shape and hasattr(fill_value, "reshape") else fill_value


def _as_key_array(name: str, value: Any, dtype: np.dtype) -> Any:
    if _is_key_array(value) and value.dtype == dtype:
        return value
    if type(value) is int and value == 0:
        return np.zeros((), np.uint32)
    raise DTypeError(f"{name} must be a key of dtype {dtype}, or 0 for the key whose data is all zeros; got {value!r}.")


@lru_cache(maxsize=256)
def _cast_python_scalar(name: str, value: float, dtype: np.dtype, value_repr: str) -> np.ndarray:
    """`value_repr` only distinguishes 0.0 from -0.0 in the cache key."""
    return _cast_on_host(name, np.asarray(value), dtype)


def _cast_symbolic_sizes(name: str, sizes: Any, dtype: np.dtype) -> Any:
    """Cast symbolic sizes, which may be mixed with numbers. `dtype` must represent every value that they can take."""
    for size in jax.tree.leaves(sizes):
        if is_symbolic(size):
            _cast_on_host(f"{name}={size} has a range that", np.array(get_value_range(size)), dtype)
        else:
            _cast_on_host(name, np.array(size), dtype)
    array = as_array(name, sizes)
    return array.astype(dtype) if isinstance(array, jax.Array) else jax.ShapeDtypeStruct(array.shape, dtype)


def _reject_complex_to_real_cast(name: str, value: Any, dtype: np.dtype) -> None:
    if get_dtype_kind(value.dtype) == "c" and get_dtype_kind(dtype) != "c":
        raise ArgumentError(f"{name}={value} is complex, but {dtype} is real. Pass its real part.")


def _cast_on_host(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Like `values.astype(dtype)`, but raises if `dtype` cannot represent a value."""
    if values.dtype == dtype:
        return values
    is_python_int_array = values.dtype == object and all(isinstance(value, int) for value in values.flat)
    if not get_dtype_kind(values.dtype) and not is_python_int_array:
        raise DTypeError(f"{name} must be numeric; got {name}={values.tolist()!r}.")
    _reject_complex_to_real_cast(name, values, dtype)
    with np.errstate(all="ignore"):
        ok = is_representable(values, dtype)
        if not np.all(ok):
            invalid_value = values.flat[np.argmin(ok)]
            raise ArgumentError(format_cast_error(name, invalid_value, dtype, _format_range_hint(invalid_value, dtype)))
        if get_dtype_kind(dtype) == "b":
            return np.asarray(values != 0)
        if is_python_int_array and is_inexact(dtype):
            values = values.astype(float)
        return values.astype(dtype)


def _format_range_hint(value: Any, dtype: np.dtype) -> str:
    max_value: float
    if is_inexact(dtype):
        max_value = get_max_float(dtype)
        min_value = -max_value
    else:
        min_value, max_value = get_integer_range(dtype)
    is_finite = abs(value) < np.inf  # `np.isfinite` rejects Python ints of more than 64 bits.
    if not is_finite:
        alternative = "use a float dtype"
    elif dtype.name in ("int32", "uint32", "float32", "complex64") and not jax.enable_x64.value:
        alternative = X64_HINT
    else:
        alternative = "use a wider dtype"
    return f"Pass a value from {min_value} to {max_value}, or {alternative}."


def format_cast_error(
    name: str, value: Any, dtype: np.dtype, hint: str = "Pass a value in its range, or cast it first."
) -> str:
    """The message for a value that is out of range, whether it is concrete or traced."""
    return f"{name} contains {value}, which {dtype} cannot represent. {hint}"
