"""Classification of dtypes, their ranges, and the dtypes of sums and means."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype, prng_key

# JAX's alias is a plain union, which signatures expand. A `type` statement keeps the name.
type DTypeLike = jax.typing.DTypeLike


@cache
def get_dtype_kind(dtype: np.dtype) -> str:
    """NumPy's kind letter, with bfloat16 and float8 as "f", or "" for a non-numeric dtype."""
    supertypes: dict[str, DTypeLike] = {
        "b": jnp.bool_,
        "u": jnp.unsignedinteger,
        "i": jnp.signedinteger,
        "f": jnp.floating,
        "c": jnp.complexfloating,
    }
    return next((kind for kind, supertype in supertypes.items() if jnp.issubdtype(dtype, supertype)), "")


def is_integer(dtype: np.dtype) -> bool:
    return get_dtype_kind(dtype) in ("i", "u")


def is_inexact(dtype: np.dtype) -> bool:
    return get_dtype_kind(dtype) in ("f", "c")


@cache
def is_key_dtype(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, prng_key)


# Derived dtypes


def get_accumulation_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which values of `dtype` are summed: float32 for narrower floats."""
    return np.dtype(np.float32) if get_dtype_kind(dtype) == "f" and dtype.itemsize < 4 else dtype


def get_sum_dtype(dtype: np.dtype) -> np.dtype:
    """The result dtype of `jnp.sum`."""
    if is_inexact(dtype):
        return dtype
    return canonicalize_dtype(np.uint64 if get_dtype_kind(dtype) == "u" else np.int64)


def get_mean_dtype(dtype: np.dtype) -> np.dtype:
    """The result dtype of `jnp.mean`."""
    if is_inexact(dtype):
        return dtype
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def get_unsigned_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def get_integer_dtype(dtype: np.dtype) -> np.dtype:
    """For a float dtype, an integer dtype that covers its `get_exact_integer_range`. Otherwise `dtype` itself."""
    if get_dtype_kind(dtype) != "f":
        return dtype
    return np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)


# Ranges


@cache
def get_integer_range(dtype: np.dtype) -> tuple[int, int]:
    """The minimum and maximum of an integer or bool dtype."""
    if get_dtype_kind(dtype) == "b":
        return 0, 1
    info = jnp.iinfo(dtype)
    return int(info.min), int(info.max)


@cache
def get_max_float(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).max)


def get_exact_integer_range(dtype: np.dtype) -> tuple[int, int]:
    """The inclusive bounds between which `dtype` represents every integer exactly."""
    if get_dtype_kind(dtype) != "f":
        return get_integer_range(dtype)
    max_value = min(2 ** (jnp.finfo(dtype).nmant + 1), int(get_max_float(dtype)))
    return -max_value, max_value


@cache
def _has_infinity(dtype: np.dtype) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.isinf(np.array(np.inf).astype(dtype)))


@cache
def _has_nan(dtype: np.dtype) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.isnan(np.array(np.nan).astype(dtype)))


def get_extreme_value(dtype: np.dtype, largest: bool) -> np.ndarray:
    """The largest or the smallest value of `dtype`, which is the identity of `min` or of `max`."""
    if not is_inexact(dtype):
        min_integer, max_integer = get_integer_range(dtype)
        return np.array(max_integer if largest else min_integer, dtype)
    max_value = np.inf if _has_infinity(dtype) else get_max_float(dtype)
    return np.array(max_value if largest else -max_value).astype(dtype)


# Range checks. `values` is a NumPy or JAX array; the object dtype stands for Python ints of more than 64 bits.
# The result is a mask, or the Python bool `True` if the dtypes alone prove it, so that no run-time check is needed.


def is_in_range(values: Any, min_value: int, max_value: int) -> Any:
    """Where the integers `values` are between `min_value` and `max_value`, inclusive."""
    if values.dtype == object:
        return (min_value <= values) & (values <= max_value)
    dtype_min, dtype_max = get_integer_range(values.dtype)
    if min_value > dtype_max or max_value < dtype_min:
        return values != values  # All false, with the array type of `values`.
    satisfies_min = min_value <= dtype_min or values >= values.dtype.type(min_value)
    satisfies_max = max_value >= dtype_max or values <= values.dtype.type(max_value)
    return satisfies_min & satisfies_max


def is_representable(values: Any, dtype: np.dtype) -> Any:
    """Where `dtype` can represent `values`, up to rounding."""
    if values.dtype == dtype or "b" in (get_dtype_kind(values.dtype), get_dtype_kind(dtype)):
        return True
    if is_inexact(dtype):
        return _is_representable_as_float(values, dtype)
    if is_inexact(values.dtype):
        return _is_representable_after_truncation(values, dtype)
    return is_in_range(values, *get_integer_range(dtype))


def _cast_for_comparison(values: Any) -> Any:
    if is_inexact(values.dtype):
        return values.astype(get_accumulation_dtype(values.dtype))
    return values.astype(float if values.dtype.kind == "O" else np.float32)


def _get_max_finite_value(dtype: np.dtype) -> float:
    if is_inexact(dtype):
        return get_max_float(dtype)
    return np.inf if dtype.kind == "O" else get_integer_range(dtype)[1]


def _is_representable_after_truncation(values: Any, dtype: np.dtype) -> Any:
    values = _cast_for_comparison(values)
    min_value, max_value = map(float, get_integer_range(dtype))
    # `min_value - 1` may round to `min_value`, which must still pass.
    return ((values > min_value - 1) | (values >= min_value)) & (values < max_value + 1)


def _is_representable_as_float(values: Any, dtype: np.dtype) -> Any:
    if _has_infinity(dtype) and _get_max_finite_value(values.dtype) <= get_max_float(dtype):
        return True
    values = _cast_for_comparison(values)
    info = jnp.finfo(dtype)
    half_ulp = float(info.eps) * 2.0 ** (info.maxexp - 2)
    overflow_threshold = min(get_max_float(dtype) + half_ulp, get_max_float(values.dtype))

    def is_part_representable(x: Any) -> Any:
        ok = abs(x) < overflow_threshold
        ok |= _has_infinity(dtype) & (abs(x) == np.inf)
        return ok | (_has_nan(dtype) & (x != x))

    real, imag = values.real, values.imag
    return is_part_representable(real) & is_part_representable(imag)
