"""CPU implementations of run-length decoding: native loops over the runs.

`vmap` would turn their slices into gathers and scatters, so they process a batch sequentially.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jops._common.dtypes import get_unsigned_dtype
from jops._common.indexing import read_block, write_block
from jops._core.registry import register_implementation
from jops._ops.repeat.ops import RepeatIndices, RunIds, RunOffsets, clamp_counts
from jops._ops.shared.cpu_helpers import LOOP_UNROLL, loop_over_indices
from jops._ops.shared.cpu_runs import (
    MIN_BLOCKED_ELEMENTS,
    Runs,
    are_runs_sparse,
    create_runs,
    select_block_widths,
    write_runs,
)


def _add_count(total: Array, counts: Array, run: Array, max_total: int, negative_is_error: bool) -> Array:
    """The unsigned `total` plus `counts[run]`, saturated at `max_total`."""
    count = clamp_counts(read_block(counts, run, 1)[0], max_total, negative_is_error)
    return jnp.minimum(total + count.astype(total.dtype), max_total)


@register_implementation(RunOffsets, platform="cpu", supports=lambda op, counts: len(counts) > 0)
def scan_offsets_serially(op: RunOffsets, counts: Array) -> Array:
    """On a CPU this is several times faster than `jnp.cumsum`."""
    limit = op.max_offset if op.limit is None else op.limit
    unroll = LOOP_UNROLL if len(counts) >= MIN_BLOCKED_ELEMENTS else 1

    @sequential_vmap
    def compute_offsets(counts: Array) -> Array:
        def append_offset(run: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            offsets, total = state
            total = _add_count(total, counts, run, limit, op.negative_is_error)
            return write_block(offsets, total[None].astype(op.dtype), run + 1), total

        state = jnp.zeros_like(counts, op.dtype, len(counts) + 1), jnp.zeros_like(counts, f"u{op.dtype.itemsize}", ())
        return lax.fori_loop(0, len(counts), append_offset, state, unroll=unroll)[0]

    return compute_offsets(counts)


def _write_sparse_ids(runs: Runs, zeros: Array, index_dtype: Any) -> tuple[Array, Array]:
    """Count the runs that stop at each index, and accumulate those counts. Neither loop branches on a length."""
    size = len(zeros)

    def count_stop(run: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        counts, start = state
        stop = runs.get_stop(run, start).astype(index_dtype)
        # XLA clamps an index of `size` or more to the last element, so those runs add 0.
        return write_block(counts, read_block(counts, stop, 1) + (stop < size), stop), stop

    def accumulate_count(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        ids, previous_id = state
        # Without the barrier, XLA would read the count again after the update, and so copy all ids.
        current_id = lax.optimization_barrier(previous_id + read_block(ids, index, 1))
        return write_block(ids, current_id, index), current_id

    counts, total = loop_over_indices(runs.run_count, count_stop, (zeros, jnp.zeros_like(zeros, index_dtype, ())))
    return loop_over_indices(size, accumulate_count, (counts, zeros[:1]))[0], total


def _write_ids(runs: Runs, operand: Array, ids_type: Any, offset_dtype: Any) -> tuple[Array, Array]:
    (size,) = ids_type.shape
    if are_runs_sparse(size, runs.run_count):
        return _write_sparse_ids(runs, jnp.zeros_like(operand, ids_type.dtype, size), get_unsigned_dtype(offset_dtype))
    padding_id = jnp.full_like(operand, runs.run_count, ids_type.dtype, ())
    return write_runs(runs, padding_id, (size,), select_block_widths((size,), runs.run_count), offset_dtype)


@register_implementation(RunIds, platform="cpu", supports=lambda op, offsets: len(offsets) > 1)
def write_ids_from_offsets(op: RunIds, offsets: Array) -> Array:
    ids_type = op.abstract_eval(offsets)

    @sequential_vmap
    def compute_ids(offsets: Array) -> Array:
        runs = create_runs(offsets, lambda run, length, position, width: jnp.full(width, run, ids_type.dtype))
        return _write_ids(runs, offsets, ids_type, offsets.dtype)[0]

    return compute_ids(offsets)


@register_implementation(RepeatIndices, platform="cpu", supports=lambda op, counts: len(counts) > 0 and op.size > 0)
def write_ids_from_counts(op: RepeatIndices, counts: Array) -> tuple[Array, Array]:
    """One loop adds, checks and expands the counts, so no offsets are stored."""
    ids_type, total_type = op.abstract_eval(counts)

    @sequential_vmap
    def compute_ids(counts: Array) -> tuple[Array, Array]:
        runs = Runs(
            len(counts),
            lambda run, start: _add_count(start, counts, run, op.size + op.negative_is_error, op.negative_is_error),
            lambda run, length, position, width: jnp.full(width, run, ids_type.dtype),
        )
        ids, total = _write_ids(runs, counts, ids_type, total_type.dtype)
        return ids, total.astype(total_type.dtype)

    return compute_ids(counts)
