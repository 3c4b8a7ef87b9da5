"""Arithmetic that avoids overflow, premature rounding and NaN gradients."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.dtypes import get_accumulation_dtype, get_mean_dtype, get_unsigned_dtype, is_integer


def multiply_high(a: Array, b: Any) -> Array:
    """The high half of the full product of two uint32 or two uint64 values."""
    if a.dtype == np.uint32:
        return lax.mulhi(a, jnp.broadcast_to(b, a.shape))
    # Long multiplication in base 2**32.
    a_high, a_low = jnp.divmod(a, 2**32)
    b_high, b_low = jnp.divmod(b, 2**32)
    first_cross_term = a_high * b_low + ((a_low * b_low) >> 32)
    second_cross_term = a_low * b_high + (first_cross_term & (2**32 - 1))
    return a_high * b_high + (first_cross_term >> 32) + (second_cross_term >> 32)


def subtract_as_float(a: Array, b: Array) -> Array:
    """`a - b` as a float. Integers are subtracted before they are rounded, so that large ones keep their difference."""
    if not is_integer(a.dtype):
        return a - b
    # The subtraction may wrap, but is exact when read as unsigned.
    distance = (jnp.maximum(a, b) - jnp.minimum(a, b)).astype(get_unsigned_dtype(a.dtype))
    distance = distance.astype(get_mean_dtype(a.dtype))
    return jnp.where(a < b, -distance, distance)


def widen_for_subtraction(x: Array) -> Array:
    """An operand for `subtract_as_float`: a float of at least 32 bits, unless that would round the integers in `x`."""
    if is_integer(x.dtype) and x.dtype.itemsize >= 4:
        return x
    return x.astype(get_accumulation_dtype(get_mean_dtype(x.dtype)))


def compute_safe_sqrt(variance: Array) -> Array:
    """A square root whose gradient is 0, not NaN, for the variance of equal values."""
    is_zero = variance == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, variance)))
