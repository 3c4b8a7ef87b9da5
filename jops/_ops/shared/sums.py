"""Sums and means that detect or avoid overflow.

`sum_fn` is any summation, such as a windowed or a segmented one, that adds at most `max_terms` input elements into
each output element.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._checks.assertions import Assertion
from jops._common.dtypes import (
    get_accumulation_dtype,
    get_dtype_kind,
    get_integer_range,
    get_max_float,
    get_unsigned_dtype,
    is_inexact,
    is_integer,
    is_representable,
)
from jops._common.sizes import Shape, Size, is_symbolic
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import Op

# The bound that is assumed for a symbolic number of terms.
_MAX_SYMBOLIC_TERMS = 2**28


def _get_concrete_bound(max_terms: Size) -> int:
    return _MAX_SYMBOLIC_TERMS if is_symbolic(max_terms) else max(max_terms, 1)


def _can_overflow(input_dtype: np.dtype, sum_dtype: np.dtype, max_terms: int, shift: int = 0) -> bool:
    """Whether a sum of `max_terms` integers, each shifted right by `shift` bits, can overflow `sum_dtype`."""
    input_min, input_max = get_integer_range(input_dtype)
    sum_min, sum_max = get_integer_range(sum_dtype)
    return max_terms * (input_min >> shift) < sum_min or max_terms * (input_max >> shift) > sum_max


def _reconstruct_exact_sum(shifted_sums: Sequence[Any], shift_step: int, modulus: int) -> int:
    """The exact sum. `shifted_sums[i]` adds the terms shifted by `i * shift_step` bits, and all but the last wrap."""
    total = int(shifted_sums[-1])
    for wrapped_sum in reversed(shifted_sums[:-1]):
        lower_bound = total << shift_step
        total = lower_bound + (int(wrapped_sum) - lower_bound) % modulus
    return total


def compute_checked_sum(
    name: str, sum_fn: Callable[..., Array], values: Sequence[Array], max_terms: Size, dtype: np.dtype
) -> tuple[Array, Assertion | None]:
    """`sum_fn(*values)` in `dtype`, and for integers the assertion that no sum of the argument `name` overflowed."""
    if not is_integer(dtype):
        return sum_fn(*(x.astype(get_accumulation_dtype(dtype)) for x in values)).astype(dtype), None
    max_terms = _get_concrete_bound(max_terms)
    if not _can_overflow(values[0].dtype, dtype, max_terms):
        return sum_fn(*(x.astype(dtype) for x in values)), None
    return _sum_with_overflow_check(name, sum_fn, values, max_terms, dtype)


def _sum_with_overflow_check(
    name: str, sum_fn: Callable[..., Array], values: Sequence[Array], max_terms: int, dtype: np.dtype
) -> tuple[Array, Assertion]:
    """Detect overflow without 64-bit integers, by comparing the sum with sums of the terms' high bits."""
    sum_dtype = dtype if dtype.itemsize >= 4 else np.dtype(f"{get_dtype_kind(dtype)}4")
    unsigned_dtype = get_unsigned_dtype(sum_dtype)
    bit_width = 8 * sum_dtype.itemsize
    shift_step = max(bit_width - max_terms.bit_length(), 1)

    total = sum_fn(*(x.astype(sum_dtype) for x in values))
    ok = is_representable(total, dtype)
    shifted_sums = [total]
    shift = 0
    while _can_overflow(values[0].dtype, sum_dtype, max_terms, shift):
        shift += shift_step
        sum_of_high_bits = sum_fn(*(x.astype(sum_dtype) >> shift for x in values))
        high_bits_of_sum = shifted_sums[-1] >> shift_step
        # Unless the previous sum wrapped, these differ by the carry from the low bits, which is below `max_terms`.
        is_carry_nonnegative = sum_of_high_bits <= high_bits_of_sum
        carry = (high_bits_of_sum - sum_of_high_bits).astype(unsigned_dtype)
        ok &= is_carry_nonnegative & (carry < unsigned_dtype.type(max_terms))
        shifted_sums.append(sum_of_high_bits)

    def format_error(*shifted_sums: np.ndarray) -> str:
        exact_sum = _reconstruct_exact_sum(shifted_sums, shift_step, 2**bit_width)
        return (
            f"a sum of {name} is {exact_sum}, which does not fit {dtype}. "
            f"Cast {name} to a wider integer dtype or to a floating-point dtype."
        )

    return total.astype(dtype), Assertion(total.size == 0 or ok, format_error, shifted_sums)


def sum_integers_as_float(sum_fn: Callable[[Array], Array], x: Array, max_terms: Size, dtype: np.dtype) -> Array:
    """`sum_fn(x)` of integers or bools, in the floating-point `dtype`. It is rounded once, and cannot overflow."""
    sum_dtype = np.dtype(np.int64 if x.dtype.itemsize == 8 else np.int32)
    wrapped_sum = sum_fn(x.astype(sum_dtype)).astype(dtype)
    max_magnitude = max(map(abs, get_integer_range(x.dtype)))
    if _get_concrete_bound(max_terms) * max_magnitude <= get_integer_range(sum_dtype)[1]:
        return wrapped_sum
    # An approximate sum determines how many times the exact one wrapped.
    modulus = 2.0 ** (8 * sum_dtype.itemsize)
    wrap_count = jnp.round((sum_fn(x.astype(dtype)) - wrapped_sum) / modulus)
    return wrapped_sum + modulus * wrap_count


def compute_mean_without_overflow(scaled_sum_fn: Callable[[float], Array], max_terms: int, count: Array | int) -> Array:
    """`scaled_sum_fn(1) / count`. Where that sum overflows, a sum of scaled-down terms replaces it."""
    scale = 0.7 / max_terms  # XLA would factor a power of two out of the sum.
    total = scaled_sum_fn(1)
    scaled_total = scaled_sum_fn(scale)
    max_value = get_max_float(total.dtype)
    has_infinite_term = jnp.isinf(scaled_total)
    clipped_mean = jnp.clip(scaled_total / (count * scale), -max_value, max_value)
    rescaled_mean = jnp.where(has_infinite_term, scaled_total, clipped_mean)
    return jnp.where(abs(total) <= max_value, total / count, rescaled_mean)


def compute_finite_mean(
    sum_fn: Callable[..., Array], x: Array, max_terms: Size, count: Array | Size, dtype: np.dtype, *indices: Array
) -> Array:
    """`sum_fn(x, *indices) / count` in `dtype`. A mean of finite terms is finite."""
    accumulation_dtype = get_accumulation_dtype(dtype)
    max_terms = _get_concrete_bound(max_terms)
    values = x.astype(accumulation_dtype)
    count = jnp.asarray(count, jnp.finfo(accumulation_dtype).dtype)
    if not is_inexact(x.dtype):
        return sum_integers_as_float(lambda x: sum_fn(x, *indices), x, max_terms, dtype) / count
    if max_terms == 1 or get_max_float(x.dtype) <= get_max_float(accumulation_dtype) / max_terms:
        return (sum_fn(values, *indices) / count).astype(dtype)
    mean_op = FiniteMean(sum_fn, jax.eval_shape(sum_fn, values, *indices).shape, max_terms)
    if get_dtype_kind(dtype) == "c":
        return lax.complex(*(mean_op(part, count, *indices) for part in (values.real, values.imag)))
    return mean_op(values, count, *indices).astype(dtype)


@dataclass(frozen=True)
class FiniteMean(Op):
    """(x, count, *indices): `sum_fn(x, *indices) / count`, of shape `shape`, even where that sum overflows."""

    sum_fn: Callable[..., Array]
    shape: Shape
    max_terms: int
    linear_operand_count = 1

    def abstract_eval(self, x: Any, count: Any, *indices: Any) -> ShapeDtype:
        return ShapeDtype(self.shape, x.dtype)

    def compute_reference(self, x: Array, count: Array, *indices: Array) -> Array:
        return compute_mean_without_overflow(lambda scale: self.sum_fn(x * scale, *indices), self.max_terms, count)

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Array:
        x, count, *indices = operands
        _, pull_back = jax.vjp(lambda x: self.sum_fn(x, *indices), jnp.zeros_like(cotangent, shape=x.shape))
        return pull_back(cotangent / count)[0]
