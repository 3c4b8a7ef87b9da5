"""Conversions of traced values that also report whether the value was in range."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jops._checks.assertions import Assertion
from jops._common.dtypes import get_integer_range, is_in_range, is_representable
from jops._common.operands import format_cast_error
from jops._common.sizes import Size, are_static, get_index_dtype


def cast_saturating(values: Any, dtype: np.dtype) -> tuple[Array, Array]:
    """Clip integers to the range of an integer `dtype` and cast them. Also return where they were in range."""
    values = jnp.asarray(values)
    source_min, source_max = get_integer_range(values.dtype)
    target_min, target_max = get_integer_range(dtype)
    clipped = values
    if target_min > source_min:
        clipped = jnp.maximum(clipped, np.array(target_min, values.dtype))
    if target_max < source_max:
        clipped = jnp.minimum(clipped, np.array(target_max, values.dtype))
    return clipped.astype(dtype), clipped == values


def clamp_indices(values: Any, low: Size, high: Size) -> tuple[Array, Array | bool]:
    """Clamp integers to indices from `low` to `high`. Also return where they were in bounds."""
    indices, was_representable = cast_saturating(values, get_index_dtype(high))
    # XLA does not fold a clip to one value. A constant start is faster, and keeps a sharding.
    clamped = jnp.full_like(indices, low) if low == high else jnp.clip(indices, low, high)
    clamped = clamped.astype(indices.dtype)
    if are_static(low, high):
        return clamped, is_in_range(jnp.asarray(values), low, high)
    return clamped, was_representable & (clamped == indices)


def cast_values(name: str, values: Any, dtype: np.dtype) -> tuple[Array, Assertion]:
    """Cast the argument `name` to `dtype`, with the assertion that `dtype` can represent every value."""
    values = jnp.asarray(values)
    ok = values.size == 0 or is_representable(values, dtype)
    return values.astype(dtype), Assertion(ok, format_cast_error(name, "{}", dtype), [values])


def cast_fill_value(name: str, value: Any, dtype: np.dtype) -> tuple[Array, Assertion]:
    return cast_values(name, jnp.reshape(value, ()), dtype)
