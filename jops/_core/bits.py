"""Bit-exact data movement.

XLA may convert 8-bit and 16-bit floats to float32 in order to copy them, which is slow and rewrites NaN payloads.
Bitcast to unsigned integers, they are copied unchanged.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.dtypes import get_dtype_kind, get_unsigned_dtype

_copies_16_bit_floats = ContextVar("copies_16_bit_floats", default=False)


@contextmanager
def assume_exact_16_bit_copies(is_exact: bool) -> Iterator[None]:
    """State whether the target copies float16 and bfloat16 unchanged, so that a bitcast would only cost passes."""
    token = _copies_16_bit_floats.set(is_exact)
    try:
        yield
    finally:
        _copies_16_bit_floats.reset(token)


def needs_bitcast(dtype: np.dtype) -> bool:
    """Whether XLA may change the bits of `dtype` when it copies them."""
    if _copies_16_bit_floats.get() and dtype in (np.float16, jnp.bfloat16):
        return False
    return get_dtype_kind(dtype) == "f" and jax.dtypes.itemsize_bits(dtype) in (8, 16)


def apply_as_unsigned(
    function: Callable[..., Array], *operands: Array, bitcast: Callable[[Array, Any], Array] = lax.bitcast_convert_type
) -> Array:
    """Apply `function` with the operands that have the first operand's dtype bitcast to unsigned integers."""
    dtype = operands[0].dtype
    unsigned_operands = [bitcast(x, get_unsigned_dtype(dtype)) if x.dtype == dtype else x for x in operands]
    return bitcast(function(*unsigned_operands), dtype)


def apply_bit_exact(function: Callable[..., Array], *operands: Array) -> Array:
    """Apply a `function` that only moves data, so that every bit of its first operand's dtype is preserved."""
    if needs_bitcast(operands[0].dtype):
        return apply_as_unsigned(function, *operands)
    return function(*operands)
