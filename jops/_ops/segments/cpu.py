"""CPU implementations of the ops on consecutive segments: native loops over the segments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.dtypes import get_dtype_kind
from jops._common.indexing import expand_trailing_dims, read_block, write_block
from jops._common.sizes import ceil_div
from jops._core.op import AxisOp
from jops._core.registry import register_implementation
from jops._ops.groups.cpu import read_id
from jops._ops.groups.ops import as_unsigned
from jops._ops.segments.accelerator import is_tree_faster
from jops._ops.segments.formula import EntryFunction, SegmentFormula, SegmentScope
from jops._ops.segments.ops import (
    COMBINERS,
    SegmentBroadcast,
    SegmentReduce,
    get_identity,
    has_mean_length,
    scatter_to_segments,
    widen_values,
)
from jops._ops.segments.scan import SegmentScan
from jops._ops.segments.softmax import LogSumExp, Softmax, SoftmaxTangent
from jops._ops.segments.statistics import Deviations, ExtremumWeights, SquaredDeviations
from jops._ops.shared.cpu_helpers import loop_over_indices, map_sequentially
from jops._ops.shared.cpu_runs import MIN_BLOCKED_ELEMENTS, are_runs_sparse


def get_total_dtype(reduce: str, dtype: np.dtype) -> np.dtype:
    """The dtype of a running total. Sums are widened, so that any length is accurate; that needs `jax.enable_x64`."""
    if reduce != "sum":
        return dtype
    return np.dtype({"f": np.float64, "c": np.complex128}.get(get_dtype_kind(dtype), dtype))


def _has_double_precision(x: Array) -> bool:
    """With no wider dtype to accumulate in, a sequential sum is less accurate than a blocked one."""
    return x.dtype in (np.float64, np.complex128)


def get_row_size(op: AxisOp | SegmentBroadcast, values: Array) -> int:
    return math.prod(values.shape[op.axis + 1 :])


def _loop_over_segments(offsets: Array, step: Callable[[Array, Array, Array, Array], Array], result: Array) -> Array:
    """Apply `step(result, segment, start, stop)` to each segment."""

    # XLA interprets a loop that reads large arrays in independent kernels, so each start is carried, not read.
    def process_segment(segment: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        result, start = state
        stop = read_block(offsets, segment + 1, 1)[0]
        return step(result, segment, start, stop), stop

    return loop_over_indices(len(offsets) - 1, process_segment, (result, offsets[0]))[0]


# Reductions and formulas

# In a native loop, LLVM vectorises a block from this many elements on, and unrolls a shorter one. [segment ops]
MIN_VECTORIZED_BLOCK_ELEMENTS = 32


def _select_block_rows(op: AxisOp, values: Array, offsets: Array) -> int:
    """The rows per iteration: a power of two that fills a vectorised block, if segments average two blocks."""
    block_rows = 2 ** (ceil_div(MIN_VECTORIZED_BLOCK_ELEMENTS, get_row_size(op, values)) - 1).bit_length()
    size = values.shape[op.axis]
    is_long = size >= block_rows and has_mean_length(size, len(offsets) - 1, 2 * block_rows)
    return block_rows if is_long and values.size >= MIN_BLOCKED_ELEMENTS else 1


@dataclass(frozen=True)
class _OneSegment:
    """The `SegmentScope` of the rows from `start` to `stop`. `map_entries` updates `result`."""

    arrays: Sequence[Array]
    result: Array
    start: Array
    stop: Array
    block_rows: int

    def loop_over_blocks(self, step: Callable[..., Array], state: Array) -> Array:
        """Apply `step(state, index, blocks, mask_block)`. `mask_block(block, other)` selects the segment's rows."""

        def process_block(loop_state: tuple[Array, Array]) -> tuple[Array, Array]:
            index, state = loop_state

            def mask_block(block: Array, other: Any) -> Array:
                if self.block_rows == 1:
                    return block
                # XLA clamps a block that crosses the end of the arrays.
                first_index = jnp.minimum(index, len(self.arrays[0]) - self.block_rows)
                indices = first_index + lax.iota(index.dtype, self.block_rows)
                is_in_segment = (indices >= index) & (indices < self.stop)
                return jnp.where(expand_trailing_dims(is_in_segment, 0, block.ndim), block, other)

            blocks = [read_block(x, index, self.block_rows) for x in self.arrays]
            return index + self.block_rows, step(state, index, blocks, mask_block)

        return lax.while_loop(lambda loop_state: loop_state[0] < self.stop, process_block, (self.start, state))[1]

    def get_length(self) -> Array:
        return self.stop - self.start

    def reduce_entries(self, reduce: str, compute_terms: EntryFunction) -> Array:
        combine = COMBINERS[reduce]
        dtype = self.arrays[0].dtype
        total_dtype = get_total_dtype(reduce, dtype)

        def add_block(totals: Array, index: Array, blocks: list[Array], mask_block: Any) -> Array:
            return combine(totals, mask_block(compute_terms(*blocks), get_identity(reduce, dtype)).astype(total_dtype))

        identities = jnp.full_like(self.arrays[0][: self.block_rows], get_identity(reduce, total_dtype), total_dtype)
        totals = self.loop_over_blocks(add_block, identities)
        while len(totals) > 1:
            totals = combine(totals[: len(totals) // 2], totals[len(totals) // 2 :])
        return totals.astype(dtype)

    def broadcast_statistic(self, statistic: Array) -> Array:
        return statistic

    def map_entries(self, compute_entries: EntryFunction) -> Array:
        def write_entries(result: Array, index: Array, blocks: list[Array], mask_block: Any) -> Array:
            old_block = read_block(result, index, self.block_rows)
            # Reading `self.result` in place of the loop's own `result` would make XLA copy it.
            block = compute_entries(old_block) if self.arrays[0] is self.result else compute_entries(*blocks)
            return write_block(result, mask_block(block, old_block), index)

        return self.loop_over_blocks(write_entries, self.result)

    def replace_entries(self, compute_entries: EntryFunction) -> SegmentScope:
        result = self.map_entries(compute_entries)
        return replace(self, arrays=[result], result=result)


def _evaluate_serially(
    op: AxisOp, formula: Callable[[SegmentScope], Array], is_reduction: bool, arrays: Sequence[Array], offsets: Array
) -> Array:
    """Evaluate `formula` for one segment after another, with no ids and no temporary."""
    block_rows = _select_block_rows(op, arrays[0], offsets)
    segment_count = len(offsets) - 1

    @jax.enable_x64()
    def evaluate_segments(arrays: Sequence[Array], offsets: Array) -> Array:
        def evaluate_segment(result: Array, segment: Array, start: Array, stop: Array) -> Array:
            value = formula(_OneSegment(arrays, result, start, stop, block_rows))
            return write_block(result, value, segment) if is_reduction else value

        shape = (segment_count, *arrays[0].shape[1:]) if is_reduction else arrays[0].shape
        return _loop_over_segments(offsets, evaluate_segment, jnp.zeros_like(arrays[0], shape=shape))

    # Unsigned, an index that passes the end of the last block cannot overflow.
    return map_sequentially(evaluate_segments, op.axis, (0, None))(arrays, as_unsigned(offsets))


def _can_reduce_serially(op: SegmentReduce, values: Array, offsets: Array) -> bool:
    return values.size > 0 and not (op.is_long_inexact_sum(values) and _has_double_precision(values))


# For rows of these sizes, a scatter is vectorised and the loop's stores are not. [segment_max_heads]
SCATTERED_ROW_SIZES = range(8, 33)


@register_implementation(
    SegmentReduce,
    platform="cpu",
    supports=lambda op, values, offsets: op.reduce in ("max", "min") and values.size > 0,
    is_faster=lambda op, values, offsets: (
        get_row_size(op, values) in SCATTERED_ROW_SIZES and values.size >= MIN_BLOCKED_ELEMENTS
    ),
)
def scatter_row_extrema(op: SegmentReduce, values: Array, offsets: Array) -> Array:
    """Maxima and minima are exact in any order. Sums keep the loop, because a scatter would add them in float32."""
    return scatter_to_segments(op, values, offsets)


def _has_sparse_scalars(op: SegmentReduce, values: Array, offsets: Array) -> bool:
    return get_row_size(op, values) == 1 and are_runs_sparse(values.shape[op.axis], len(offsets) - 1)


@register_implementation(SegmentReduce, platform="cpu", supports=_can_reduce_serially, is_faster=_has_sparse_scalars)
def reduce_sparse_segments(op: SegmentReduce, values: Array, offsets: Array) -> Array:
    """Loop over the entries instead of the segments. Each one overwrites its segment's result with a running total."""

    @jax.enable_x64()
    def reduce_rows(rows: Array, ids: Array, row_count: Array) -> Array:
        total_dtype = get_total_dtype(op.reduce, rows.dtype)
        identity = jnp.full_like(rows[:1], op.get_identity(total_dtype), total_dtype)

        def add_row(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            result, total, previous_segment = state
            segment = read_id(ids, index)
            total = jnp.where(segment == previous_segment, total, identity)
            total = COMBINERS[op.reduce](total, read_block(rows, index, 1).astype(total_dtype))
            return write_block(result, total.astype(rows.dtype), segment), total, segment

        identities = jnp.broadcast_to(identity.astype(rows.dtype), (len(offsets) - 1, *rows.shape[1:]))
        state = identities, identity, as_unsigned(ids[0])
        return lax.fori_loop(jnp.zeros_like(row_count), row_count, add_row, state)[0]

    row_count = jnp.minimum(offsets[-1], values.shape[op.axis])
    reduce_batch = map_sequentially(reduce_rows, op.axis, (0, None, None))
    return reduce_batch(widen_values(values), op.compute_ids(values, offsets), row_count).astype(values.dtype)


@register_implementation(SegmentReduce, platform="cpu", supports=_can_reduce_serially)
def reduce_segments_serially(op: SegmentReduce, values: Array, offsets: Array) -> Array:
    def reduce_segment(scope: SegmentScope) -> Array:
        return scope.reduce_entries(op.reduce, lambda x: x)

    return _evaluate_serially(op, reduce_segment, True, [widen_values(values)], offsets).astype(values.dtype)


@register_implementation(
    SegmentReduce,
    platform="cpu",
    supports=lambda op, values, offsets: values.size > 0,
    is_faster=lambda op, values, offsets: not is_tree_faster(op, values, offsets),
)
def sum_doubles_in_chunks(op: SegmentReduce, values: Array, offsets: Array) -> Array:
    """The reference implementation, registered so that a CPU falls back on the tree only for long segments."""
    return op.compute_reference(values, offsets)


def _can_evaluate_serially(op: SegmentFormula, x: Array, *other_operands: Array) -> bool:
    return op.is_consecutive and op.segment_count > 0 and x.size > 0 and x.dtype == np.float32


def _is_loop_faster(op: SegmentFormula, x: Array, *other_operands: Array) -> bool:
    """The loop vectorises exponentials only for long segments of scalars. [softmax_short, softmax_graphs]"""
    if not isinstance(op, Softmax | LogSumExp) or x.size < MIN_BLOCKED_ELEMENTS:
        return True
    return get_row_size(op, x) == 1 and _select_block_rows(op, x, other_operands[-1]) > 1


@register_implementation(
    Softmax,
    SoftmaxTangent,
    LogSumExp,
    Deviations,
    SquaredDeviations,
    ExtremumWeights,
    platform="cpu",
    supports=_can_evaluate_serially,
    is_faster=_is_loop_faster,
)
def evaluate_formula_serially(op: SegmentFormula, *operands: Array) -> Array:
    return _evaluate_serially(op, op.evaluate_formula, op.is_reduction, operands[:-1], operands[-1])


# Scan

# Float64 halves the speed of a vectorised scan. Up to this length, float32 has an error of at most about 1e-4 even
# with a decay of 1. [returns_envs]
MAX_FLOAT32_SCAN_LENGTH = 2**13


@register_implementation(
    SegmentScan, platform="cpu", supports=lambda op, x, offsets, *decays: decays or not _has_double_precision(x)
)
def scan_segments_serially(op: SegmentScan, x: Array, offsets: Array, *decays: Array) -> Array:
    """One pass, with no ids and no temporary."""
    is_short = x.shape[op.axis] <= MAX_FLOAT32_SCAN_LENGTH
    is_vectorized = get_row_size(op, x) >= MIN_VECTORIZED_BLOCK_ELEMENTS
    dtype = x.dtype if decays and is_short and is_vectorized else get_total_dtype("sum", x.dtype)

    @jax.enable_x64()
    def scan_rows(offsets: Array, rows: Array, *decays: Array) -> Array:
        def scan_segment(result: Array, segment: Array, start: Array, stop: Array) -> Array:
            def add_row(masks_resets: bool, step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                result, previous = state
                index = start + (stop - 1 - step) if op.reverse else step
                if decays:
                    # A decay without an entry per row is read at the clamped index 0.
                    decay = read_block(decays[0], index, 1)
                    previous *= decay.astype(dtype)
                    if masks_resets:
                        previous = jnp.where((decay == 0) | (step == start), 0, previous)
                total = previous + read_block(rows, index, 1).astype(dtype)
                return write_block(result, total.astype(rows.dtype), index), total

            zeros = jnp.zeros_like(rows[:1], dtype)
            result, total = lax.fori_loop(start, stop, partial(add_row, False), (result, zeros))
            if not decays:
                return result
            # A decay of 0 resets any finite sum, so only a segment that ends in NaN or infinity needs the slower mask.
            repeat_stop = jnp.where(jnp.isfinite(total).all(), start, stop)
            return lax.fori_loop(start, repeat_stop, partial(add_row, True), (result, zeros))[0]

        if len(offsets) == 1:
            return jnp.zeros_like(rows)
        return _loop_over_segments(offsets, scan_segment, jnp.zeros_like(rows))

    decays = tuple(jnp.broadcast_to(decay, x.shape[: op.axis] + decay.shape[op.axis :]) for decay in decays)
    return map_sequentially(scan_rows, op.axis, (None, 0, *[0] * len(decays)))(offsets, x, *decays)
