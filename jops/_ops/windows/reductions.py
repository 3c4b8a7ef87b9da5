"""The reductions of `fold`, in terms of `Fold`: sums that check for overflow, and means, with optional weights."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._checks.assertions import Assertion
from jops._common.dtypes import get_accumulation_dtype, get_dtype_kind
from jops._common.indexing import expand_trailing_dims
from jops._common.sizes import Size, get_index_dtype
from jops._common.windows import Windows
from jops._ops.shared.ops import Materialize
from jops._ops.shared.sums import compute_checked_sum, compute_finite_mean
from jops._ops.views.ops import ViewSum
from jops._ops.windows.ops import Fold, crop_padding, fold_and_crop, make_zero_offset


def compute_fold_sum(
    name: str, op: Fold, values: Array, dtype: np.dtype, weights: Array | None = None
) -> tuple[Array, Assertion | None]:
    """The overlap-add of `values`, and a check for integer overflow that reports the parameter `name`."""
    max_term_count = _get_max_term_count(op)
    if weights is not None:
        values = values.astype(get_accumulation_dtype(dtype)) * _cast_weights(weights, dtype)
    elif max_term_count == 1:
        return fold_and_crop(op, values.astype(dtype)), None
    return compute_checked_sum(name, partial(fold_and_crop, op), [values], max_term_count, dtype)


def compute_fold_mean(op: Fold, values: Array, dtype: np.dtype, weights: Array | None) -> Array:
    if weights is not None:
        return _compute_weighted_mean(op, values, dtype, weights)
    max_term_count = _get_max_term_count(op)
    if max_term_count == 1:
        return fold_and_crop(op, values.astype(dtype))
    rank = op.get_result_rank(values)
    factors = [_compute_axis_divisor(window, rank) for window in op.windows]
    # A CPU would otherwise recompute each factor for every element of a tile. A single factor is not stored: it is as
    # long as the folded axis.
    divisor = math.prod(map(Materialize(), factors)) if len(factors) > 1 else factors[0]
    return compute_finite_mean(partial(fold_and_crop, op), values, max_term_count, divisor, dtype)


def _compute_weighted_mean(op: Fold, values: Array, dtype: np.dtype, weights: Array) -> Array:
    weights = _normalize_weights(_cast_weights(weights, dtype))
    values = values.astype(get_accumulation_dtype(dtype)) * weights
    sum_fn = partial(fold_and_crop, op)
    count_shape = op.get_output_shape((1,) * op.get_result_rank(values))
    weight_sums = sum_fn(jnp.broadcast_to(weights, count_shape + weights.shape))
    divisor = jnp.where(weight_sums == 0, 1, weight_sums)
    if get_dtype_kind(divisor.dtype) != "c":
        return compute_finite_mean(sum_fn, values, _get_max_term_count(op), divisor, dtype)
    # `compute_finite_mean` takes a real divisor, so divide by the magnitude and by the phase separately.
    magnitude = abs(divisor)
    return compute_finite_mean(sum_fn, values, _get_max_term_count(op), magnitude, dtype) * (magnitude / divisor)


def _get_max_term_count(op: Fold) -> Size:
    return math.prod(window.max_overlap for window in op.windows)


def _cast_weights(weights: Array, result_dtype: np.dtype) -> Array:
    dtype = get_accumulation_dtype(result_dtype)
    return weights.astype(dtype if get_dtype_kind(weights.dtype) == "c" else jnp.finfo(dtype).dtype)


def _normalize_weights(weights: Array) -> Array:
    """Scale the magnitudes to at most 1, so that no product overflows. A mean depends only on their ratios."""
    magnitudes = abs(lax.stop_gradient(weights))
    return weights / jnp.max(magnitudes, where=jnp.isfinite(magnitudes), initial=jnp.finfo(magnitudes.dtype).tiny)


def _compute_axis_divisor(window: Windows, rank: int) -> Array:
    """One axis's factor of the divisor of an unweighted mean, shaped to broadcast against the result."""
    window, _ = window.trim_padding()
    counts = crop_padding(_count_covering_windows(window), [window._replace(axis=0)])
    return expand_trailing_dims(jnp.maximum(counts, 1), window.axis, rank)


def _count_covering_windows(window: Windows) -> Array:
    """The number of windows that contain each index of the padded axis."""
    dtype = get_index_dtype(window.length)
    if window.dilation != 1:
        ones = jnp.ones(window.layout.shape, dtype)
        return ViewSum(0, window.layout, window.length)(ones, make_zero_offset(window))
    indices = lax.iota(dtype, window.length)
    started_count = jnp.minimum(indices // window.step + 1, window.count)
    ended_count = jnp.maximum((indices - window.size) // window.step + 1, 0)
    return started_count - ended_count
