"""CPU implementations of the shared ops."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.indexing import expand_trailing_dims
from jops._common.sizes import INT32_MAX
from jops._core.registry import register_implementation
from jops._ops.shared.cpu_helpers import MIN_MATERIALIZE_ELEMENTS, materialize_result, reduce_all_over_batch
from jops._ops.shared.ops import Materialize, ScatterRows
from jops._ops.shared.sums import FiniteMean


@register_implementation(ScatterRows, platform="cpu", supports=lambda op, x, starts, rows: x.size <= INT32_MAX)
def scatter_flat_rows(op: ScatterRows, x: Array, starts: Array, rows: Array) -> Array:
    """Scatter a matrix of rows into a vector. For any other layout, XLA first copies `rows`."""
    batch_shape = x.shape[: op.axis]
    length = x.shape[op.axis]
    axis_stride = math.prod(x.shape[op.axis + 1 :])
    if batch_shape:
        batch_size = math.prod(batch_shape)
        batch_offsets = lax.iota(np.int32, batch_size).reshape(batch_shape) * length
        batch_offsets = expand_trailing_dims(batch_offsets, 0, len(batch_shape) + starts.ndim)
        # A dropped row must stay out of bounds, not move into the next batch element.
        starts = jnp.where(starts < length, batch_offsets + starts, batch_size * length)
    rows = rows.reshape(starts.size, math.prod(rows.shape[starts.ndim :]))
    dimension_numbers = lax.ScatterDimensionNumbers(
        update_window_dims=(1,), inserted_window_dims=(), scatter_dims_to_operand_dims=(0,)
    )
    flat_result = op.apply_scatter(x.reshape(-1), starts.reshape(-1) * axis_stride, rows, dimension_numbers)
    return flat_result.reshape(x.shape)


@register_implementation(FiniteMean, platform="cpu")
def rescale_mean_on_overflow(op: FiniteMean, x: Array, count: Array, *indices: Array) -> Array:
    """Compute the second, rescaled sum only if the first has an element that is not finite."""

    def replace_nonfinite(mean: Array) -> Array:
        return jnp.where(jnp.isfinite(mean), mean, op.compute_reference(x, count, *indices))

    mean = op.sum_fn(x, *indices) / count
    # Multiplying by zero turns infinities into NaN, which the sum propagates.
    all_finite = reduce_all_over_batch(jnp.sum(mean * 0) == 0)
    return lax.cond(all_finite, lambda mean: mean, replace_nonfinite, mean)


@register_implementation(Materialize, platform="cpu", is_faster=lambda op, x: x.size >= MIN_MATERIALIZE_ELEMENTS)
def materialize_in_branch(op: Materialize, x: Array) -> Array:
    return materialize_result(lambda: x)


@register_implementation(Materialize, platform="cpu")
def insert_optimization_barrier(op: Materialize, x: Array) -> Array:
    return lax.optimization_barrier(x)
