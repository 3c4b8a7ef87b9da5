"""The transform from random words to truncated gaussians, by inverting the cumulative distribution function (CDF).

Normally both the CDF and the survival function are computed, so that either tail keeps its precision. Far in a tail,
or on a narrow interval, probabilities no longer distinguish values. There the distance from the bound nearer to the
mean is computed directly from its cumulative hazard, which is almost quadratic.
"""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.dtypes import get_max_float
from jops._common.sizes import Shape
from jops._ops.random.distributions import (
    compute_tail_probability,
    compute_tail_quantile,
    get_words_per_float,
    is_valid_gaussian,
)
from jops._ops.random.ops import Sample
from jops._ops.random.rounding import apply_straight_through, clip_or_default, poison_invalid_elements, round_to_dtype

# These are in standard deviations, and keyed by itemsize.
_FAR_TAIL_START = {4: 8.0, 8: 30.0}
_MAX_NARROW_WIDTH = {4: 2.0**-6, 8: 2.0**-14}
_MAX_CONSTANT_DENSITY_WIDTH = {4: 2.0**-90, 8: 2.0**-950}
# No sample is this many standard deviations from the mean, or from the nearer bound.
_MAX_DEVIATION = 64.0


class _StandardInterval(NamedTuple):
    """The truncation interval in standard deviations from the mean.

    Attributes:
        is_mirrored: The upper bound is nearer to the mean than the lower bound.
        near_bound: `low`, or `-high` if the interval is mirrored.
        needs_hazard: The interval is narrow or far in a tail, so the CDF cannot be inverted accurately.
    """

    low: Array
    high: Array
    is_mirrored: Array
    near_bound: Array
    width: Array
    needs_hazard: Array


def is_valid_truncated_gaussian(dtype: np.dtype, mean: Array, std: Array, low: Array, high: Array) -> Array:
    max_float = get_max_float(dtype)
    is_nonempty = (low == high) | (round_to_dtype(jnp.maximum(low, -max_float), dtype, jnp.ceil) <= high)
    return is_valid_gaussian(dtype, mean, std) & is_nonempty & (low <= max_float) & (high >= -max_float)


def sample_truncated_gaussian(
    key: Array, *parameters: Array, shape: Shape, dtype: np.dtype, has_default_bounds: bool
) -> Array:
    """`parameters` are `mean, std, low, high`. Default bounds never need the hazard method, so it is not compiled."""
    sample_by_cdf = Sample(shape, dtype, get_words_per_float(dtype), _transform_without_hazard)
    if has_default_bounds:
        return sample_by_cdf(key, *parameters)
    sample_by_either = Sample(shape, dtype, get_words_per_float(dtype), _transform_with_hazard)
    needs_hazard = jnp.any(_standardize_interval(*parameters).needs_hazard)
    return lax.cond(needs_hazard, sample_by_either, sample_by_cdf, key, *parameters)


def _transform_to_truncated_gaussian(
    words: list[Array], dtype: np.dtype, mean: Array, std: Array, low: Array, high: Array, *, use_hazard: bool
) -> Array:
    is_upper_half, tail = compute_tail_probability(words)
    interval = _standardize_interval(mean, std, low, high)
    scale = _get_overflow_scale(std)
    value = scale * (mean / scale + std / scale * _invert_cdf(is_upper_half, tail, interval))
    if use_hazard:
        distance = _compute_distance_from_bound(is_upper_half, tail, interval, std, low, high)
        value_from_bound = jnp.where(interval.is_mirrored, high - distance, low + distance)
        value = jnp.where(interval.needs_hazard, value_from_bound, value)

    is_valid = is_valid_truncated_gaussian(dtype, mean, std, low, high)
    max_float = get_max_float(dtype)
    low, high, detached_value = lax.stop_gradient((jnp.maximum(low, -max_float), jnp.minimum(high, max_float), value))
    min_value = round_to_dtype(low, dtype, jnp.ceil)
    max_value = round_to_dtype(high, dtype, jnp.floor)
    clipped = clip_or_default(detached_value, min_value, max_value, default=low)
    return poison_invalid_elements(is_valid, apply_straight_through(value, clipped)).astype(dtype)


# Ops compare their transforms by identity, so these are created once.
_transform_without_hazard = partial(_transform_to_truncated_gaussian, use_hazard=False)
_transform_with_hazard = partial(_transform_to_truncated_gaussian, use_hazard=True)


def _compute_survival(z: Array) -> Array:
    """The probability that a standard normal exceeds `z`."""
    return 0.5 * lax.erfc(z * math.sqrt(0.5))


def _standardize_distance(distance: Array, std: Array, limit: float) -> Array:
    """`distance / std`, saturated at `limit`, with a finite derivative where `distance` is infinite."""
    is_within_limit = abs(distance) / limit < std
    ratio = jnp.where(is_within_limit, distance, 0) / jnp.where(is_within_limit, std, 1)
    return jnp.where(is_within_limit, ratio, jnp.where(distance < 0, -limit, limit))


def _get_overflow_scale(std: Array) -> Array:
    """A power of two to divide by, so that neither multiples of `std` overflow nor `1 / std` underflows."""
    return jnp.where(std > get_max_float(std.dtype) / 256, 256, 1).astype(std.dtype)


def _standardize_interval(mean: Array, std: Array, low: Array, high: Array) -> _StandardInterval:
    mean, std, low, high = [parameter / _get_overflow_scale(std) for parameter in (mean, std, low, high)]
    limit = math.sqrt(get_max_float(std.dtype)) / 1024
    standard_low = _standardize_distance(low - mean, std, limit)
    standard_high = _standardize_distance(high - mean, std, limit)
    is_mirrored = standard_low + standard_high < 0
    near_bound = jnp.where(is_mirrored, -standard_high, standard_low)
    width = _standardize_distance(high - low, std, _MAX_DEVIATION)
    itemsize = std.dtype.itemsize
    needs_hazard = (near_bound > _FAR_TAIL_START[itemsize]) | (width < _MAX_NARROW_WIDTH[itemsize])
    return _StandardInterval(standard_low, standard_high, is_mirrored, near_bound, width, needs_hazard)


def _invert_cdf(is_upper_half: Array, tail: Array, interval: _StandardInterval) -> Array:
    """The sample, in standard deviations from the mean."""
    # Where the result is not used, substitute bounds that keep it and its derivative finite.
    low = jnp.where(interval.needs_hazard, -1, jnp.clip(interval.low, -_MAX_DEVIATION, _MAX_DEVIATION))
    high = jnp.where(interval.needs_hazard, 1, jnp.clip(interval.high, -_MAX_DEVIATION, _MAX_DEVIATION))
    mass_below = _compute_survival(-low)
    mass_above = _compute_survival(high)
    mass = jnp.where(interval.is_mirrored, _compute_survival(-high) - mass_below, _compute_survival(low) - mass_above)
    cdf = mass_below + mass * jnp.where(is_upper_half, 1 - tail, tail)
    survival = mass_above + mass * jnp.where(is_upper_half, tail, 1 - tail)
    return jnp.where(cdf < survival, -1, 1) * compute_tail_quantile(jnp.where(cdf < survival, cdf, survival))


def _compute_distance_from_bound(
    is_upper_half: Array, tail: Array, interval: _StandardInterval, std: Array, low: Array, high: Array
) -> Array:
    """The distance of the sample from the nearer bound, in the units of `low` and `high`."""
    # Where the density is constant to machine precision, the distance in standard deviations would underflow.
    max_width = _MAX_CONSTANT_DENSITY_WIDTH[std.dtype.itemsize]
    is_uniform = interval.width * jnp.maximum(interval.near_bound, 1) < max_width
    fraction = jnp.where(is_upper_half != interval.is_mirrored, 1 - tail, tail)
    uniform_distance = jnp.where(is_uniform, high - low, 0) * fraction
    return jnp.where(is_uniform, uniform_distance, std * _invert_cumulative_hazard(is_upper_half, tail, interval))


def _compute_hazard_excess(z: Array) -> Array:
    """The hazard rate of a standard normal at `z`, minus `z`. In the far tail, it is a continued fraction."""
    far_tail_start = _FAR_TAIL_START[z.dtype.itemsize]
    is_far = z > far_tail_start
    central_z = jnp.where(is_far, 0, z)
    far_z = jnp.where(is_far, z, far_tail_start)
    far_excess = 1 / (far_z + 2 / (far_z + 3 / (far_z + 4 / (far_z + 5 / far_z))))
    density = jnp.exp(-central_z * central_z / 2) / math.sqrt(2 * math.pi)
    return jnp.where(is_far, far_excess, density / _compute_survival(central_z) - central_z)


def _invert_cumulative_hazard(is_upper_half: Array, tail: Array, interval: _StandardInterval) -> Array:
    """The distance of the sample from the nearer bound, in standard deviations."""
    near_bound = jnp.where(interval.needs_hazard, interval.near_bound, 1)
    excess = _compute_hazard_excess(near_bound)
    hazard = near_bound + excess
    total_hazard = hazard * interval.width * (1 + excess * interval.width / 2)

    # These probabilities are conditional on exceeding the nearer bound.
    mass = -jnp.expm1(-total_hazard)
    mass_beyond = jnp.exp(-total_hazard)
    cdf = mass * jnp.where(is_upper_half != interval.is_mirrored, 1 - tail, tail)
    is_small_cdf = cdf < 0.5
    log_survival = jnp.where(
        is_small_cdf,
        jnp.log1p(-jnp.where(is_small_cdf, cdf, 0)),
        jnp.log(jnp.where(is_small_cdf, 1, mass_beyond + mass * tail)),
    )

    # Solve `cumulative_hazard = hazard * distance * (1 + excess * distance / 2)` without cancellation.
    cumulative_hazard = -log_survival
    return 2 * cumulative_hazard / (hazard * (1 + jnp.sqrt(1 + 2 * cumulative_hazard * excess / hazard)))
