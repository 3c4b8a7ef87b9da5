"""Loop-free implementations of `RunOffsets` and `RunIds`, which minimize kernel launches and passes over memory."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.dtypes import get_integer_range
from jops._common.indexing import gather_rows
from jops._common.sizes import are_static, ceil_div
from jops._core.registry import register_implementation
from jops._ops.repeat.ops import RunIds, RunOffsets, clamp_counts
from jops._ops.shared.ops import Gather, Scatter

# About as many additions as take the time of one or two kernel launches. Wider scan blocks need more additions, but
# fewer launches. [repeat_indices, segments]
MAX_DENSE_ADDITIONS = 2**22
# The block width of a long scan. Blocks this narrow are unrolled into elementwise operations. [repeat_indices]
MIN_SCAN_BLOCK_WIDTH = 4
# About as many comparisons as take the time of one or two kernel launches. Up to this many per level, a search is
# faster than a scatter and a scan. Each further level costs a gather. [repeat_indices]
MAX_DENSE_COMPARISONS = 2**25
MAX_SEARCH_LEVELS = 3
# Up to this many runs, comparing with every end is one elementwise pass at any size. [returns_episodes]
MAX_UNROLLED_RUNS = 8
# Above this many ids, and from this mean run length on, scanning a bitmap saves more than its extra launches cost.
# [repeat_indices]
MAX_CUMMAX_ELEMENTS = 2**21
MIN_BITMAP_MEAN_RUN_LENGTH = 2

type Combiner = Callable[[Array, Array], Array]


# Scans


def _compute_exclusive_scan(
    combine: Combiner, values: Array, batch_size: int, reduce_rows: Callable[[Array], Array] | None = None
) -> Array:
    """A blocked exclusive scan with the identity 0, which recurses on the totals of the blocks.

    XLA's `cumsum` reads each value 16 times. Here a long array has narrow blocks, and a short one is a single block.
    `reduce_rows` reduces the last axis as `combine` would; it defaults to `lax.reduce`.
    """
    reduce_rows = reduce_rows or partial(_reduce_rows, combine)
    length = len(values)
    if length**2 * batch_size > MAX_DENSE_ADDITIONS and length**1.5 * batch_size <= 2 * MAX_DENSE_ADDITIONS:
        return _scan_in_two_launches(combine, values, reduce_rows)
    additions_per_value = MAX_DENSE_ADDITIONS // max(length * batch_size, 1)
    width = min(max(2 ** additions_per_value.bit_length(), MIN_SCAN_BLOCK_WIDTH), length)
    blocks = jnp.pad(values, (0, -length % width)).reshape(-1, width)
    if width <= MIN_SCAN_BLOCK_WIDTH:
        terms = (jnp.where(j < np.arange(width), blocks[:, j : j + 1], 0) for j in range(max(width - 1, 1)))
        prefixes = reduce(combine, terms)
    else:
        prefixes = reduce_rows(jnp.where(jnp.tri(width, k=-1, dtype=bool), blocks[:, None], 0))
    if width < length:
        block_prefixes = _compute_exclusive_scan(combine, reduce_rows(blocks), batch_size, reduce_rows)
        prefixes = combine(prefixes, jnp.broadcast_to(block_prefixes[:, None], prefixes.shape))
    return prefixes.reshape(-1)[:length]


def _scan_in_two_launches(combine: Combiner, values: Array, reduce_rows: Callable[[Array], Array]) -> Array:
    """Arrange `values` in a square. Each result is one reduction: of the rows above it, and of its own row."""
    length = len(values)
    # XLA would give a division by any other width a launch of its own.
    width_bits = math.isqrt(length - 1).bit_length()
    width = 2**width_bits
    square = jnp.pad(values, (0, width**2 - length)).reshape(width, width)
    indices = lax.iota(np.uint32, length)
    rows, columns = indices >> width_bits, indices & (width - 1)
    term_indices = lax.iota(np.uint32, width)
    row_terms = jnp.where(term_indices < rows[:, None], reduce_rows(square), 0)
    column_terms = jnp.where(term_indices < columns[:, None], jnp.repeat(square, width, 0)[:length], 0)
    return reduce_rows(combine(row_terms, column_terms))


def _reduce_rows(combine: Combiner, values: Array) -> Array:
    return lax.reduce(values, np.zeros((), values.dtype), combine, (values.ndim - 1,))


def _get_signed_max(unsigned_dtype: np.dtype) -> np.ndarray:
    return np.array(get_integer_range(unsigned_dtype)[1] >> 1, unsigned_dtype)


def _add_saturating(a: Array, b: Array) -> Array:
    """The sum of two unsigned counts, which saturates at the largest signed integer."""
    return jnp.minimum(a + b, _get_signed_max(a.dtype))


def _sum_rows_saturating(values: Array) -> Array:
    """A reduction by `_add_saturating`, built from plain sums."""
    half_bit_count = 4 * values.dtype.itemsize
    max_total = _get_signed_max(values.dtype)
    total = jnp.sum(values, -1, values.dtype)
    # If the sum of the high halves is in range, `total` has not wrapped around.
    high_total = jnp.sum(values >> half_bit_count, -1, values.dtype)
    return jnp.where(high_total > max_total >> half_bit_count, max_total, jnp.minimum(total, max_total))


# RunOffsets


def _scan_offsets(op: RunOffsets, counts: Array, reduce_rows: Callable[[Array], Array]) -> Array:
    counts = jnp.pad(clamp_counts(counts, op.max_offset, op.negative_is_error), (0, 1))
    return op.apply_limit(_compute_exclusive_scan(_add_saturating, counts, op.batch_size, reduce_rows))


@register_implementation(RunOffsets, platform="accelerator", requires_unpartitioned=True)
def scan_offsets_with_custom_combiner(op: RunOffsets, counts: Array) -> Array:
    return _scan_offsets(op, counts, partial(_reduce_rows, _add_saturating))


@register_implementation(RunOffsets, platform="accelerator", supports=lambda op, counts: are_static(*counts.shape))
def scan_offsets_with_plain_sums(op: RunOffsets, counts: Array) -> Array:
    """A reduction over a sharded axis is an all-reduce, and a CPU has no all-reduce with a custom combiner."""
    return _scan_offsets(op, counts, _sum_rows_saturating)


# RunIds


def _is_static_and_nonempty(op: RunIds, offsets: Array) -> bool:
    return are_static(offsets.shape[0], op.size) and len(offsets) > 1 and op.size > 0


def _select_fanout(op: RunIds, offsets: Array) -> int:
    """The fanout of the shallowest search tree within `MAX_DENSE_COMPARISONS`, or else of the deepest."""
    if len(offsets) <= MAX_UNROLLED_RUNS + 1:
        return len(offsets)
    for level_count in range(1, MAX_SEARCH_LEVELS + 1):
        fanout = math.ceil(len(offsets) ** (1 / level_count))
        if fanout * op.size * op.batch_size <= MAX_DENSE_COMPARISONS:
            break
    return fanout


def _is_search_faster(op: RunIds, offsets: Array) -> bool:
    comparison_count = _select_fanout(op, offsets) * op.size * op.batch_size
    return len(offsets) <= MAX_UNROLLED_RUNS + 1 or comparison_count <= MAX_DENSE_COMPARISONS


@register_implementation(RunIds, platform="accelerator", supports=_is_static_and_nonempty, is_faster=_is_search_faster)
def search_run_ids(op: RunIds, offsets: Array) -> Array:
    """A k-ary search in the ends of the runs."""
    ids = _count_ended_runs(offsets[1:], op.size, _select_fanout(op, offsets))
    return ids.astype(op.abstract_eval(offsets).dtype)


def _count_ended_runs(ends: Array, size: int, fanout: int) -> Array:
    """For each index below `size`, the number of `ends` that do not exceed it."""
    indices = lax.iota(ends.dtype, size)[:, None]
    if len(ends) < fanout:
        return jnp.sum(ends <= indices, 1, np.int32)
    nodes = jnp.pad(ends, (0, fanout - len(ends) % fanout), constant_values=size).reshape(-1, fanout)
    node_indices = _count_ended_runs(nodes[:-1, -1], size, fanout)
    node_ends = gather_rows(nodes, 0, node_indices, 1)[:, 0]
    return node_indices * fanout + jnp.sum(node_ends <= indices, 1, np.int32)


def _find_nonempty_runs(offsets: Array, size: int) -> Array:
    """Which runs have an element below `size`. The padding counts as the last run."""
    ends = jnp.pad(offsets[1:], (0, 1), constant_values=size)
    return offsets < jnp.minimum(ends, size)


def _is_bitmap_faster(op: RunIds, offsets: Array) -> bool:
    has_long_runs = op.size >= MIN_BITMAP_MEAN_RUN_LENGTH * (len(offsets) - 1)
    return has_long_runs and op.size * op.batch_size > MAX_CUMMAX_ELEMENTS


@register_implementation(RunIds, platform="accelerator", supports=_is_static_and_nonempty, is_faster=_is_bitmap_faster)
def rank_run_starts_in_bitmap(op: RunIds, offsets: Array) -> Array:
    """Set a bit at the start of each nonempty run. The rank of an index in that bitmap then identifies its run.

    The bitmap is 1/32 of the result, so only the last pass has the result's size. At most 32 additions share a word.
    """
    dtype = op.abstract_eval(offsets).dtype
    is_nonempty = _find_nonempty_runs(offsets, op.size)

    def get_bit_index(indices: Any) -> Array:
        return (indices & 31).astype(np.uint32)

    def compute_rank(words: Array, word_ranks: Array, indices: Any) -> Array:
        return word_ranks + lax.population_count(words << (31 - get_bit_index(indices))).astype(dtype) - 1

    word_count = ceil_div(op.size, 32)
    word_indices = jnp.where(is_nonempty, offsets >> 5, word_count)
    start_bits = np.uint32(1) << get_bit_index(offsets)
    bitmap = Scatter(adds=True)(jnp.zeros(word_count, np.uint32), word_indices, start_bits)
    word_ranks = _compute_exclusive_scan(lax.add, lax.population_count(bitmap).astype(dtype), op.batch_size)

    rank_count = min(len(offsets), op.size)
    start_words = jnp.minimum(offsets >> 5, word_count - 1)
    run_ranks = compute_rank(Gather()(bitmap, start_words), Gather()(word_ranks, start_words), offsets)
    run_ranks = jnp.where(is_nonempty, run_ranks, rank_count)
    ids_by_rank = Scatter()(jnp.zeros(rank_count, dtype), run_ranks, lax.iota(dtype, len(offsets)))

    element_ranks = compute_rank(bitmap[:, None], word_ranks[:, None], np.arange(32))
    return Gather()(ids_by_rank, element_ranks.reshape(-1)[: op.size])


@register_implementation(RunIds, platform="accelerator", supports=_is_static_and_nonempty)
def propagate_run_ids_by_cummax(op: RunIds, offsets: Array) -> Array:
    """Scatter each id to the start of its run, and take the cumulative maximum."""
    dtype = op.abstract_eval(offsets).dtype
    starts = jnp.where(_find_nonempty_runs(offsets, op.size), offsets, op.size)
    start_ids = Scatter()(jnp.zeros(op.size, dtype), starts, lax.iota(dtype, len(offsets)))
    return jnp.maximum(start_ids, _compute_exclusive_scan(lax.max, start_ids, op.batch_size))


@register_implementation(RunIds, platform="accelerator")
def count_run_ends_by_cumsum(op: RunIds, offsets: Array) -> Array:
    """The cumulative sum of a histogram of the runs' ends. It supports symbolic sizes, and needs no sort."""
    dtype = op.abstract_eval(offsets).dtype
    histogram = Scatter(adds=True)(jnp.zeros((op.size,), dtype), offsets[1:], jnp.ones_like(offsets[1:], dtype))
    return jnp.cumsum(histogram).astype(dtype)
