"""CPU implementations of the ops on unsorted ids."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.indexing import expand_trailing_dims, read_block, write_block
from jops._core.op import AxisOp
from jops._core.registry import register_implementation
from jops._ops.groups.cpu import read_id
from jops._ops.groups.ops import CountIds, MaxId
from jops._ops.segments.accelerator import is_long_real_sum
from jops._ops.segments.cpu import get_row_size, get_total_dtype
from jops._ops.segments.ops import (
    COMBINERS,
    scatter_to_segments,
    widen_values,
)
from jops._ops.segments.statistics import SquaredDeviations
from jops._ops.segments.unsorted import UnsortedReduce
from jops._ops.shared.cpu_helpers import (
    loop_over_indices,
    map_sequentially,
    reduce_all_over_batch,
)

# From this row size on, XLA's scatter is faster than a serial loop. [ids_sum_features]
MIN_SCATTER_ROW_ELEMENTS = 4
# Up to this length, a sequential float32 sum has a relative error below 1e-4, and typically of 1e-6.
MAX_FLOAT32_SUM_LENGTH = 2048


def _has_short_rows(op: AxisOp, values: Array, ids: Array) -> bool:
    return get_row_size(op, values) < MIN_SCATTER_ROW_ELEMENTS


@register_implementation(
    UnsortedReduce, platform="cpu", supports=lambda op, values, ids: len(ids) > 0, is_faster=_has_short_rows
)
def reduce_unsorted_serially(op: UnsortedReduce, values: Array, ids: Array) -> Array:
    """Unlike a scatter, a loop clamps the ids and widens the values without a temporary."""

    @jax.enable_x64()
    def reduce_rows(rows: Array, ids: Array) -> Array:
        dtype = get_total_dtype(op.reduce, rows.dtype)

        def add_row(index: Array, table: Array) -> Array:
            segment = read_id(ids, index)
            row = COMBINERS[op.reduce](read_block(table, segment, 1), read_block(rows, index, 1).astype(dtype))
            return write_block(table, row, segment)

        identities = jnp.full_like(rows, op.get_identity(dtype), dtype, (op.segment_count + 1, *rows.shape[1:]))
        return loop_over_indices(len(ids), add_row, identities)[:-1].astype(values.dtype)

    return map_sequentially(reduce_rows, op.axis, (0, None))(widen_values(values), ids)


@register_implementation(UnsortedReduce, platform="cpu", supports=is_long_real_sum)
def scatter_unless_segments_are_long(op: UnsortedReduce, values: Array, ids: Array) -> Array:
    """Branch at run time: counting the ids costs little beside a scatter of whole rows."""
    if len(ids) <= MAX_FLOAT32_SUM_LENGTH or values.dtype == np.float64:
        return scatter_to_segments(op, values, ids)
    are_all_short = reduce_all_over_batch(MaxId()(CountIds(op.segment_count)(ids)) <= MAX_FLOAT32_SUM_LENGTH)
    return lax.cond(are_all_short, partial(scatter_to_segments, op), partial(reduce_unsorted_serially, op), values, ids)


def _is_unsorted_float32(op: SquaredDeviations, x: Array, ids: Array) -> bool:
    return not op.is_consecutive and x.size > 0 and x.dtype == np.float32


@register_implementation(SquaredDeviations, platform="cpu", supports=_is_unsorted_float32, is_faster=_has_short_rows)
def accumulate_shifted_moments(op: SquaredDeviations, x: Array, ids: Array) -> Array:
    """One pass over unsorted ids, in float64 and relative to each segment's first value.

    The final subtraction loses at most `log2(length)` bits, and float64 has 29 to spare.
    """

    @jax.enable_x64()
    def reduce_rows(rows: Array, ids: Array) -> Array:
        def add_row(index: Array, table: Array) -> Array:
            segment = read_id(ids, index)
            count, origin, total, squares = jnp.unstack(read_block(table, segment, 1), axis=1)
            row = read_block(rows, index, 1).astype(np.float64)
            origin = jnp.where(count == 0, row, origin)
            moments = jnp.stack([count + 1, origin, total + (row - origin), squares + (row - origin) ** 2], 1)
            # Without the barrier, XLA would copy the table to read the old moments while it writes the new ones.
            return write_block(table, lax.optimization_barrier(moments), segment)

        zeros = jnp.zeros_like(rows, np.float64, (op.segment_count + 1, 4, *rows.shape[1:]))
        count, _, total, squares = jnp.unstack(loop_over_indices(len(ids), add_row, zeros)[:-1], axis=1)
        return (squares - total * (total / jnp.maximum(count, 1))).astype(x.dtype)

    return map_sequentially(reduce_rows, op.axis, (0, None))(x, ids)


@register_implementation(SquaredDeviations, platform="cpu", supports=_is_unsorted_float32)
def accumulate_wide_moments(op: SquaredDeviations, x: Array, ids: Array) -> Array:
    """Likewise, relative to each segment's maximum. A table for each moment keeps the loop's body vectorised."""

    @jax.enable_x64()
    def reduce_rows(rows: Array, origins: Array, ids: Array, counts: Array) -> Array:
        def add_row(index: Array, tables: list[Array]) -> list[Array]:
            segment = read_id(ids, index)
            row, origin = read_block(rows, index, 1), read_block(origins, segment, 1)
            deviation = row.astype(np.float64) - origin.astype(np.float64)
            pairs = zip(tables, (deviation, deviation**2), strict=True)
            return [write_block(table, read_block(table, segment, 1) + term, segment) for table, term in pairs]

        zeros = jnp.zeros_like(rows, np.float64, (op.segment_count + 1, *rows.shape[1:]))
        total, squares = (table[:-1] for table in loop_over_indices(len(ids), add_row, [zeros, zeros]))
        divisors = expand_trailing_dims(jnp.maximum(counts, 1), 0, rows.ndim).astype(np.float64)
        return (squares - total * (total / divisors)).astype(x.dtype)

    origins = UnsortedReduce(op.axis, "max", op.segment_count)(x, ids)
    counts = CountIds(op.segment_count)(ids)
    return map_sequentially(reduce_rows, op.axis, (0, 0, None, None))(x, origins, ids, counts)
