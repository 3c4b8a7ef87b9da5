"""Transforms from random words to uniform floats, gaussians and integers.

A transform takes the words of each value, the dtype and the parameters of the distribution. It poisons the values
whose parameters are invalid.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.arithmetic import multiply_high
from jops._common.dtypes import get_dtype_kind, get_max_float
from jops._ops.random.rounding import apply_straight_through, clip_or_default, poison_invalid_elements, round_to_dtype

# The normal quantile is r * P(r) / Q(r), with r = sqrt(-log(tail)) - sqrt(log(2)). This is a minimax fit to SciPy's
# ndtri for tail probabilities from 1e-37 to 1/2, with a relative error of 2e-7. The highest power comes first.
_QUANTILE_NUMERATOR = 0.129987318, 1.25808524, 3.1182779, 2.08690452
_QUANTILE_DENOMINATOR = 0.0918760225, 0.815460546, 1.72619352, 1.0


def get_words_per_float(dtype: np.dtype) -> int:
    return max(dtype.itemsize // 4, 1)


def get_words_per_integer(dtype: np.dtype) -> int:
    """Twice the bits of the widest range, which keeps the bias below 2**-32."""
    return 4 if dtype.itemsize == 8 else 2


def _combine_words(words: list[Array]) -> Array:
    """One word unchanged, or a high and a low word as one uint64."""
    if len(words) == 1:
        return words[0]
    return words[0].astype(np.uint64) << 32 | words[1].astype(np.uint64)


def _convert_to_float(word: Array) -> Array:
    """Convert a word whose top bit is clear to a float of the same width. A signed conversion is one instruction."""
    bit_count = 8 * word.dtype.itemsize
    return word.astype(f"int{bit_count}").astype(f"float{bit_count}")


def compute_tail_probability(words: list[Array]) -> tuple[Array, Array]:
    """A uniform number in (0, 1), as whether it is in the upper half and its distance from the nearer endpoint.

    This keeps full precision at both endpoints, whereas a single float has little precision near 1.
    """
    word = _combine_words(words)
    bit_count = 8 * word.dtype.itemsize
    is_upper_half = word >> (bit_count - 1) == 1
    tail = (_convert_to_float(jnp.where(is_upper_half, ~word, word)) + 0.5) * 2.0**-bit_count
    return is_upper_half, tail


def _evaluate_cubic(coefficients: tuple[float, ...], x: Array) -> Array:
    a, b, c, d = coefficients
    return ((a * x + b) * x + c) * x + d


def compute_tail_quantile(tail: Array) -> Array:
    """The `z >= 0` that a standard normal exceeds with probability `tail`."""
    if tail.dtype == np.float64:
        from jax.scipy.special import ndtri  # A local import keeps `import jops` fast.

        return -ndtri(tail)
    r = jnp.sqrt(-jnp.log(tail)) - math.sqrt(math.log(2))
    numerator = _evaluate_cubic(_QUANTILE_NUMERATOR, r)
    denominator = _evaluate_cubic(_QUANTILE_DENOMINATOR, r)
    return r * numerator / denominator


def _is_finite_in_dtype(value: Array, dtype: np.dtype) -> Array:
    return abs(value) <= get_max_float(dtype)


def transform_to_bits(words: list[Array], dtype: np.dtype) -> Array:
    return words[0]


def is_valid_uniform(dtype: np.dtype, low: Array, high: Array) -> Array:
    is_nonempty = (low == high) | (round_to_dtype(low, dtype, jnp.ceil) < high)
    return _is_finite_in_dtype(low, dtype) & _is_finite_in_dtype(high, dtype) & is_nonempty


def transform_to_uniform(words: list[Array], dtype: np.dtype, low: Array, high: Array) -> Array:
    word = _combine_words(words)
    precision = jnp.finfo(low.dtype).nmant + 1
    fraction = _convert_to_float(word >> (8 * word.dtype.itemsize - precision)) * 2.0**-precision
    # Halve the bounds if their difference overflows.
    scale = jnp.where(jnp.isinf(high - low), 2, 1).astype(low.dtype)
    value = scale * (low / scale + fraction * (high / scale - low / scale))

    low, high, detached_value = lax.stop_gradient((low, high, value))
    rounded = _round_into_half_open_interval(detached_value, dtype, low, high)
    is_valid = is_valid_uniform(dtype, low, high)
    return poison_invalid_elements(is_valid, apply_straight_through(value, rounded)).astype(dtype)


def _round_into_half_open_interval(x: Array, dtype: np.dtype, low: Array, high: Array) -> Array:
    """Round down, which gives each 16-bit value the probability of the interval above it and never reaches `high`."""
    rounded_high = round_to_dtype(high, dtype, jnp.round)
    below_high = jnp.minimum(jnp.nextafter(rounded_high, -jnp.inf), rounded_high - jnp.finfo(high.dtype).tiny)
    min_value = round_to_dtype(low, dtype, jnp.ceil)
    max_value = round_to_dtype(below_high, dtype, jnp.floor)
    rounded = round_to_dtype(x, dtype, jnp.floor)
    return clip_or_default(rounded, min_value, max_value, default=jnp.where(low == high, rounded_high, min_value))


def is_valid_gaussian(dtype: np.dtype, mean: Array, std: Array) -> Array:
    return _is_finite_in_dtype(mean, dtype) & _is_finite_in_dtype(std, dtype) & (std >= 0)


def transform_to_gaussian(words: list[Array], dtype: np.dtype, mean: Array, std: Array) -> Array:
    if get_dtype_kind(dtype) == "c":
        words_per_part = len(words) // 2
        part_std = std * math.sqrt(0.5)
        real = _transform_to_real_gaussian(words[:words_per_part], dtype, mean.real, part_std)
        imag = _transform_to_real_gaussian(words[words_per_part:], dtype, mean.imag, part_std)
        value = lax.complex(real, imag)
    else:
        value = _transform_to_real_gaussian(words, dtype, mean, std)
    return poison_invalid_elements(is_valid_gaussian(dtype, mean, std), value).astype(dtype)


def _transform_to_real_gaussian(words: list[Array], dtype: np.dtype, mean: Array, std: Array) -> Array:
    is_upper_half, tail = compute_tail_probability(words)
    sign = jnp.where(is_upper_half, 1, -1).astype(std.dtype)
    value = mean + std * sign * compute_tail_quantile(tail)
    max_float = get_max_float(dtype)
    return apply_straight_through(value, jnp.clip(value, -max_float, max_float))


def transform_to_integer(words: list[Array], dtype: np.dtype, min_value: Array, max_value: Array) -> Array:
    """An integer in `[min_value, max_value]` by multiply-shift: the integer part of a fraction times the range size."""
    half_count = len(words) // 2
    fraction_high = _combine_words(words[:half_count])
    fraction_low = _combine_words(words[half_count:])
    start = min_value.astype(fraction_high.dtype)
    range_size = jnp.broadcast_to(max_value.astype(start.dtype) - start + 1, fraction_high.shape)
    middle_word = fraction_high * range_size
    carry = middle_word + multiply_high(fraction_low, range_size) < middle_word
    # The size of the dtype's full range wraps to 0.
    offset = jnp.where(range_size == 0, fraction_high, multiply_high(fraction_high, range_size) + carry)
    return poison_invalid_elements(min_value <= max_value, (start + offset).astype(min_value.dtype).astype(dtype))
