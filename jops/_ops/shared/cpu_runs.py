"""The native CPU loop that writes consecutive runs of varying length: repeats, run ids and packed sequences."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jops._common.dtypes import get_unsigned_dtype
from jops._common.indexing import read_block, write_block
from jops._common.sizes import ceil_div, get_index_dtype
from jops._ops.shared.cpu_helpers import MIN_VECTORIZED_ROW_LENGTH

# Below this many elements, blocks save only microseconds, and double the compilation time. [indices_short, small]
MIN_BLOCKED_ELEMENTS = 2**12
# Every short run starts with an unconditional block, which saves a mispredicted branch. Each pair is the largest mean
# number of elements in a run, and the elements of that block. [interleave_mask, indices_short, indices_graphs]
FIRST_BLOCK_SIZES = ((2, 4), (12, 8))


class Runs(NamedTuple):
    """Consecutive runs, the first of which starts at 0. All indices are unsigned.

    Attributes:
        run_count: The number of runs.
        get_stop: `(run, start)` to the index after that run. It is at most the largest signed index.
        get_block: `(run, length, position, width)` to `width` entries of that run from `position` on. The entries
            that follow the run's end may have any value.
    """

    run_count: int
    get_stop: Callable[[Array, Array], Array]
    get_block: Callable[[Array, Array, Array, int], Array]


class _State(NamedTuple):
    result: Array
    run: Array
    start: Array
    previous_start: Array


def create_runs(offsets: Array, get_block: Callable[[Array, Array, Array, int], Array]) -> Runs:
    dtype = get_unsigned_dtype(offsets.dtype)
    return Runs(len(offsets) - 1, lambda run, start: read_block(offsets, run + 1, 1)[0].astype(dtype), get_block)


def are_runs_sparse(size: int, run_count: int) -> bool:
    """Whether there are many runs and fewer entries, so that a branch on each length may often be mispredicted."""
    return run_count >= MIN_BLOCKED_ELEMENTS and 0 < size < run_count


def select_block_widths(shape: tuple[int, ...], run_count: int) -> tuple[int, int]:
    """The entries in the first block of a run, or 0 for no such block, and in each further one."""
    entry_size = math.prod(shape[1:])
    width = ceil_div(MIN_VECTORIZED_ROW_LENGTH, entry_size)
    for max_mean_elements, block_elements in FIRST_BLOCK_SIZES:
        if math.prod(shape) <= max_mean_elements * run_count:
            return block_elements // entry_size, width
    return 0, width


def write_runs(
    runs: Runs, fill: Array, shape: tuple[int, ...], widths: tuple[int, int], index_dtype: Any, end: Any = None
) -> tuple[Array, Array]:
    """The runs along axis 0 of `shape`, followed by `fill`, and their total length. Runs beyond `shape` are cropped.

    Runs are written in whole blocks, and each overwrites the excess of the one before it. XLA clamps a block that
    crosses the end of an array, so the entries within one block of `end`, by default `shape[0]`, are written singly.
    """
    size = shape[0]
    first_width, width = widths
    index_dtype = get_unsigned_dtype(jnp.promote_types(index_dtype, get_index_dtype(runs.run_count)))

    def write_run(state: _State, min_index: Any, first_width: int, width: int) -> _State:
        result, run, start, _ = state
        stop = runs.get_stop(run, start).astype(index_dtype)
        if first_width:
            # XLA interprets a loop that accesses large arrays in independent kernels, so this depends on `stop`.
            first_block = runs.get_block(run, stop - start, jnp.zeros_like(start), first_width)
            result = write_block(result, first_block, jnp.minimum(start, stop))

        def write_next_block(loop_state: tuple[Array, Array]) -> tuple[Array, Array]:
            result, index = loop_state
            return write_block(result, runs.get_block(run, stop - start, index - start, width), index), index + width

        first_index = jnp.maximum(start + first_width, min_index)
        limit = jnp.minimum(stop, size)
        result, _ = lax.while_loop(lambda loop_state: loop_state[1] < limit, write_next_block, (result, first_index))
        return _State(result, run + 1, stop, start)

    def has_run(state: _State) -> Array:
        return state.run < runs.run_count

    zero = jnp.zeros_like(fill, index_dtype)
    state = _State(jnp.broadcast_to(fill, shape), zero, zero, zero)
    is_blocked = size >= width and math.prod(shape) >= MIN_BLOCKED_ELEMENTS
    blocks_stop = zero
    if is_blocked:
        blocks_stop = jnp.maximum(jnp.asarray(size if end is None else end, index_dtype), width) - width
        state = lax.while_loop(
            lambda state: has_run(state) & (state.start <= blocks_stop),
            lambda state: write_run(state, 0, first_width, width),
            state,
        )
        state = state._replace(run=state.run - 1, start=state.previous_start)
    result, _, total, _ = lax.while_loop(has_run, lambda state: write_run(state, blocks_stop, 0, 1), state)
    if is_blocked:
        result = _fill_excess(result, fill, total, width)
    return result, total


def _fill_excess(result: Array, fill: Array, total: Array, width: int) -> Array:
    """Overwrite what the last block wrote after `total`. Unlike a fused update, a loop always works in place."""
    entry = jnp.broadcast_to(fill, (1, *result.shape[1:]))
    stop = jnp.minimum(total + width, len(result))
    return lax.fori_loop(total, stop, lambda index, result: write_block(result, entry, index), result)
