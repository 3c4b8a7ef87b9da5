"""Implementations of the segment ops for GPUs and TPUs. A CPU falls back on them."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.dtypes import get_dtype_kind
from jops._common.indexing import expand_trailing_dims, gather_rows, pad_axis
from jops._common.sizes import exceeds_limit, replace_dims
from jops._core.registry import register_implementation
from jops._ops.groups.ops import as_unsigned
from jops._ops.segments.ops import (
    CHUNK_LENGTH,
    COMBINERS,
    ReduceOp,
    SegmentReduce,
    scatter_to_segments,
    sum_in_chunks,
    widen_values,
)
from jops._ops.segments.scan import get_max_length
from jops._ops.segments.unsorted import UnsortedReduce

# Reduction by a tree of blocks

# About as many cached reads as take the time of one kernel launch. [segment ops, step]
READS_PER_LAUNCH = 2**22
# A tree that reads each element once more costs at most about 20% more than a scatter, and is deterministic. It may
# also spend the time of this many launches, which the scatter needs for its ids and its accuracy. [segment ops]
SCATTER_EXTRA_LAUNCHES = 4
_FANOUTS = [2**i for i in range(2, 11)]


class _Tree(NamedTuple):
    """`cost` counts the reads of a reduction, and `READS_PER_LAUNCH` for each level."""

    cost: int
    read_count: int
    fanout: int


def _select_tree(op: SegmentReduce, values: Array, range_count: int) -> _Tree:
    size = values.shape[op.axis]
    result_count = range_count * op.batch_size * values.size // size

    def plan_tree(fanout: int) -> _Tree:
        level_count = next(count for count in itertools.count(1) if fanout**count >= size)
        read_count = result_count * (2 * level_count - 1) * fanout
        return _Tree(read_count + level_count * READS_PER_LAUNCH, read_count, fanout)

    return min(map(plan_tree, [max(size, 2), *_FANOUTS]))


def is_tree_faster(op: SegmentReduce, values: Array, offsets: Array) -> bool:
    if op.reduce == "prod" and values.dtype == np.complex128:
        return True  # XLA would expand the scatter into a serial loop.
    max_reads = op.batch_size * values.size + SCATTER_EXTRA_LAUNCHES * READS_PER_LAUNCH
    return _select_tree(op, values, len(offsets) - 1).read_count <= max_reads


@register_implementation(
    SegmentReduce,
    platform="accelerator",
    supports=lambda op, values, offsets: values.size > 0,
    is_faster=is_tree_faster,
    requires_unpartitioned=True,
)
def reduce_by_tree(op: SegmentReduce, values: Array, offsets: Array) -> Array:
    """Each level of the tree reduces the aligned blocks of the level below. There are no ids and no atomics.

    A segment is a part of the block at each of its ends, and between those a shorter range of the next level.
    """
    axis = op.axis
    combine = COMBINERS[op.reduce]
    fanout = _select_tree(op, values, len(offsets) - 1).fanout
    level = widen_values(values)
    identity = op.get_identity(level.dtype)

    def read_range(level: Array, starts: Array, stops: Array) -> Array:
        """A window of `fanout` elements for each range, masked with the identity."""
        is_top = level.shape[axis] == fanout
        window_starts = jnp.zeros_like(starts) if is_top else jnp.minimum(starts, level.shape[axis] - fanout)
        indices = window_starts[:, None] + lax.iota(starts.dtype, fanout)
        is_in_range = (indices >= starts[:, None]) & (indices < stops[:, None])
        windows = jnp.expand_dims(level, axis) if is_top else gather_rows(level, axis, window_starts, fanout)
        return jnp.where(expand_trailing_dims(is_in_range, axis, windows.ndim), windows, identity)

    starts, stops = as_unsigned(offsets[:-1]), as_unsigned(offsets[1:])
    terms = []
    while level.shape[axis] > fanout:
        block_starts = (starts + (fanout - 1)) // fanout
        block_stops = jnp.maximum(stops // fanout, block_starts)
        terms.append(read_range(level, starts, jnp.minimum(block_starts * fanout, stops)))
        terms.append(read_range(level, block_stops * fanout, stops))
        padded = pad_axis(level, axis, 0, -level.shape[axis] % fanout, identity)
        blocks = padded.reshape(replace_dims(level.shape, axis, (padded.shape[axis] // fanout, fanout)))
        level = lax.reduce(blocks, identity, combine, (axis + 1,))
        starts, stops = block_starts, block_stops
    terms.append(read_range(pad_axis(level, axis, 0, fanout - level.shape[axis], identity), starts, stops))
    return lax.reduce(functools.reduce(combine, terms), identity, combine, (axis + 1,)).astype(values.dtype)


@register_implementation(
    UnsortedReduce,
    platform="accelerator",
    supports=lambda op, values, ids: op.reduce == "prod" and values.dtype == np.complex128 and values.size > 0,
)
def multiply_sorted_entries(op: UnsortedReduce, values: Array, ids: Array) -> Array:
    """XLA would expand the scatter into a serial loop, and a product has no separate real and imaginary parts."""
    operands, _ = op.sort_entries(values, ids)
    return SegmentReduce(op.axis, "prod")(*operands)


# Maximum and minimum of floats. An unpartitioned program has no all-reduce to lose a NaN, so it needs no integer keys.


@register_implementation(
    SegmentReduce,
    UnsortedReduce,
    platform="accelerator",
    supports=lambda op, values, *index: op.is_float_extremum(values),
    requires_unpartitioned=True,
)
def scatter_float_extrema(op: ReduceOp, values: Array, *index: Array) -> Array:
    return scatter_to_segments(op, values, *index)


# Accurate sums in float64

# Up to this many elements, one scatter in float64 costs less than the kernel launches of a chunked sum. [segment ops]
MAX_FLOAT64_ELEMENTS = 2**22


def is_long_real_sum(op: ReduceOp, values: Array, *index: Array) -> bool:
    return op.is_long_inexact_sum(values) and get_dtype_kind(values.dtype) == "f"


def _is_float64_faster(op: ReduceOp, values: Array, *index: Array) -> bool:
    """For unsorted ids, the alternative is a sort."""
    is_small = not exceeds_limit(values.size, MAX_FLOAT64_ELEMENTS)
    return not op.are_ids_sorted or (is_small and values.dtype != np.float64)


@register_implementation(
    SegmentReduce,
    UnsortedReduce,
    platform="accelerator",
    supports=is_long_real_sum,
    is_faster=_is_float64_faster,
    requires_float64=True,
)
def sum_in_float64(op: ReduceOp, values: Array, index: Array, ids: Array | None = None) -> Array:
    ids = op.compute_ids(values, index) if ids is None else ids
    with jax.enable_x64():
        return scatter_to_segments(op, values.astype(np.float64), index, ids).astype(values.dtype)


def _sum_chunk_partials(op: SegmentReduce, partials: Array, ids: Array, offsets: Array, max_length: int) -> Array:
    """The later levels of `sum_in_chunks`, which end in one float64 scatter once the partial sums are few enough."""
    if max_length > CHUNK_LENGTH and _is_float64_faster(op, partials):
        return sum_in_float64(op, partials, offsets, ids)
    return sum_in_chunks(op, partials, ids, offsets, max_length, _sum_chunk_partials)


@register_implementation(SegmentReduce, platform="accelerator", supports=is_long_real_sum, requires_float64=True)
def sum_in_chunks_then_float64(op: SegmentReduce, values: Array, offsets: Array) -> Array:
    ids = op.compute_ids(values, offsets)
    sums = sum_in_chunks(op, widen_values(values), ids, offsets, get_max_length(ids), _sum_chunk_partials)
    return sums.astype(values.dtype)
