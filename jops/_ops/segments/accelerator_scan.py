"""Implementations of `SegmentScan` for GPUs and TPUs."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.indexing import pad_axis
from jops._common.sizes import are_static, ceil_div, is_provably_true, replace_dims
from jops._core.registry import register_implementation
from jops._ops.segments.scan import ScanState, SegmentScan
from jops._ops.shared.ops import Materialize

# Up to this many elements, launches cost more than the repeated work of wide shifts. [cumsum_short, step]
MAX_SHIFTED_ELEMENTS = 2**18
MAX_SHIFT_RADIX = 16
# Longer blocks need fewer levels, but the work within a block is quadratic in its length. [segment ops]
BLOCK_LENGTH = 4
# With a decay, blocks take more passes over memory than pairs, which matters from this many elements on. [advantages]
MIN_PAIRWISE_ELEMENTS = 2**22


def _has_static_length(op: SegmentScan, x: Array, *other_operands: Array) -> bool:
    return are_static(x.shape[op.axis])


def _are_pairs_faster(op: SegmentScan, x: Array, offsets: Array, *decays: Array) -> bool:
    return bool(decays) and not is_provably_true(lambda: op.batch_size * x.size < MIN_PAIRWISE_ELEMENTS)


@register_implementation(SegmentScan, platform="accelerator", supports=_has_static_length, is_faster=_are_pairs_faster)
def scan_by_pairs(op: SegmentScan, *operands: Array) -> Array:
    def scan_forward(state: ScanState, axis: int) -> Array:
        return lax.associative_scan(ScanState.append_range, state, axis=axis).total

    return op.compute_with(scan_forward, *operands)


@register_implementation(SegmentScan, platform="accelerator", requires_unpartitioned=True)
def scan_by_blocks_and_shifts(op: SegmentScan, *operands: Array) -> Array:
    scan_forward = functools.partial(_scan_forward, max_shifted_size=MAX_SHIFTED_ELEMENTS // op.batch_size)
    return op.compute_with(scan_forward, *operands)


@register_implementation(SegmentScan, platform="accelerator", supports=_has_static_length)
def scan_by_blocks(op: SegmentScan, *operands: Array) -> Array:
    """Along a sharded axis, each shift would be a collective."""
    return op.compute_with(functools.partial(_scan_forward, max_shifted_size=0), *operands)


def _scan_by_shifts(state: ScanState, axis: int) -> Array:
    """Like the reference, but each launch prepends up to `MAX_SHIFT_RADIX - 1` earlier ranges instead of one."""
    size = state.total.shape[axis]
    pass_count = next(count for count in itertools.count(1) if MAX_SHIFT_RADIX**count >= size)
    radix = next(radix for radix in itertools.count(1) if radix**pass_count >= size)
    for range_length in (radix**i for i in range(pass_count)):
        ranges = state = jax.tree.map(Materialize(), state)
        for shift in range(range_length, min(radix * range_length, size), range_length):
            # Index 0 continues nothing, so a range that has reached it ignores the padding.
            earlier = jax.tree.map(functools.partial(pad_axis, axis=axis, before=shift, after=-shift), ranges)
            state = earlier.append_range(state)
    return state.total


def _scan_forward(state: ScanState, axis: int, max_shifted_size: int) -> Array:
    """Reduce each block, scan the blocks recursively, and scan each block again from the sum before it."""
    size = state.total.shape[axis]
    if max_shifted_size and state.total.size <= max_shifted_size:
        return _scan_by_shifts(state, axis)
    block_count = ceil_div(size, BLOCK_LENGTH)

    def split_blocks(x: Array) -> Array:
        padded = pad_axis(x, axis, 0, -size % BLOCK_LENGTH)
        return padded.reshape(replace_dims(x.shape, axis, (block_count, BLOCK_LENGTH)))

    blocks = jax.tree.map(split_blocks, state)
    lanes = [
        jax.tree.map(functools.partial(lax.index_in_dim, index=i, axis=axis + 1), blocks) for i in range(BLOCK_LENGTH)
    ]
    sums = lanes[0].total
    if block_count > 1:
        block_states = functools.reduce(ScanState.append_range, lanes)
        block_states = jax.tree.map(lambda x: Materialize()(x.squeeze(axis + 1)), block_states)
        block_sums = Materialize()(_scan_forward(block_states, axis, max_shifted_size))
        sums = lanes[0].advance_sum(jnp.expand_dims(pad_axis(block_sums, axis, 1, -1), axis + 1))
    # Each lane repeats the steps up to its own, so that one fusion writes the result with no concatenation.
    lane_indices = lax.broadcasted_iota(np.int32, blocks.total.shape, axis + 1)
    for i in range(1, BLOCK_LENGTH):
        sums = jnp.where(lane_indices >= i, lanes[i].advance_sum(sums), sums)
    return lax.slice_in_dim(lax.collapse(sums, axis, axis + 2), 0, size, axis=axis)
