"""A blocked algorithm for any associative reduction of windows. Its time and memory do not grow with the window.

A window consists of whole blocks and a few elements at its edges. Each block is reduced once, and the windows of
blocks are then reduced recursively, on an array that is `BLOCK_SIZE` times shorter.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.indexing import expand_trailing_dims, gather_rows, pad_axis
from jops._common.sizes import Size, are_static, ceil_div, replace_dims
from jops._common.windows import Windows
from jops._core.registry import register_implementation
from jops._ops.rolling import ops
from jops._ops.rolling.merges import Merge, Parts, map_arrays
from jops._ops.shared.ops import Materialize

# A power of two. Larger blocks take fewer passes, and more reads in each pass. [rolling_mean100]
BLOCK_SIZE = 4
# With more levels of recursion, XLA stops fusing at arbitrary points and keeps full-size temporaries. The deepest level
# whose windows have more blocks than this is therefore written to memory, where it is small.
MAX_FUSED_BLOCKS = 256
# From this step on, rows of `step` elements are reduced first, so that no skipped window is computed.
MIN_ROW_STEP = 9


@register_implementation(
    ops.WindowSum,
    ops.WindowMean,
    ops.WindowMinMax,
    ops.WindowTieCount,
    ops.WindowTieSum,
    ops.WindowSquaredDeviations,
    ops.WindowCenteredSum,
    ops.CoveringSum,
    ops.CoveringTieSum,
    ops.CoveringCenteredSum,
    platform="accelerator",
)
def reduce_windows_in_blocks(op: ops.RollingOp, *operands: Array) -> Any:
    return op.compute_with(_BlockedReducer(), *operands)


class _BlockedReducer(ops.WindowReducer):
    def reduce_axis[State](self, merge: Merge[State], window: Windows, state: State) -> State:
        if row_length := _get_row_length(window):
            return _reduce_by_rows(merge, window, row_length, state)
        start_count = window.last_start + 1
        if window.dilation == 1:
            state = _reduce_dense(merge, state, window.axis, start_count, window.size)
        else:
            state = _reduce_dilated(merge, window, start_count, state)
        return _slice_state(state, window.axis, 0, window.count, window.step)

    def reduce_covering_axis[State](self, merge: Merge[State], window: Windows, state: State, identity: Any) -> State:
        if row_length := _get_row_length(window):
            return self.reduce_covering_by_rows(merge, window, row_length, state, identity)
        return super().reduce_covering_axis(merge, window, state, identity)

    def reduce_covering_by_rows[State](
        self, merge: Merge[State], window: Windows, row_length: int, state: State, identity: Any
    ) -> State:
        """The head of a row, its first `size % row_length` elements, is in one more window than its tail."""
        axis = window.axis
        whole_row_count, remainder = divmod(window.size, row_length)
        row_count = ceil_div(window.length, row_length)
        reduce_covering_axis = super().reduce_covering_axis

        def reduce_rows(size: int) -> State:
            if size == 0:
                return map_arrays(jnp.full_like, reduce_rows(1), identity)
            row_window = Windows(axis, row_count, window.count, size, step=1, dilation=1)
            return map_arrays(Materialize(), reduce_covering_axis(merge, row_window, state, identity))

        def expand_rows(head: Array, tail: Array) -> Array:
            is_head = expand_trailing_dims(lax.iota(np.int32, row_length) < remainder, axis + 1, head.ndim + 1)
            rows = jnp.where(is_head, jnp.expand_dims(head, axis + 1), jnp.expand_dims(tail, axis + 1))
            return lax.slice_in_dim(lax.collapse(rows, axis, axis + 2), 0, window.length, axis=axis)

        tails = reduce_rows(whole_row_count)
        heads = reduce_rows(whole_row_count + 1) if remainder else tails
        return map_arrays(expand_rows, heads, tails)


def _slice_state[State](state: State, axis: int, start: Size, count: Size, step: Size = 1) -> State:
    def slice_leaf(x: Array) -> Array:
        stop = start + (count - 1) * step + 1
        if are_static(x.shape[axis], stop):
            return lax.slice_in_dim(x, start, stop, step, axis)
        # Unlike a slice, a gather accepts symbolic sizes that JAX cannot compare.
        return gather_rows(x, axis, start + step * lax.iota(np.int32, count), 1).squeeze(axis + 1)

    return map_arrays(slice_leaf, state)


def _reduce_dense[State](merge: Merge[State], state: State, axis: int, count: Size, size: int) -> State:
    """Reduce the first `count` windows of `size` elements, with a step and a dilation of 1."""
    if size <= 2 * BLOCK_SIZE:
        return merge(Parts([_slice_state(state, axis, tap, count) for tap in range(size)]))

    block_count = size // BLOCK_SIZE - 1
    interior_size = block_count * BLOCK_SIZE
    interior = _reduce_interior(merge, state, axis, count, block_count)
    start_in_block = lax.iota(np.int32, count) & (BLOCK_SIZE - 1)

    def read_edge(index: int) -> State:
        """Element `index` of each window, counting only the elements outside its interior."""
        if index == 0:
            return _slice_state(state, axis, 0, count)
        trailing = _slice_state(state, axis, index + interior_size, count)
        if index >= BLOCK_SIZE:
            return trailing
        leading = _slice_state(state, axis, index, count)
        is_leading = start_in_block < BLOCK_SIZE - index
        return map_arrays(
            lambda x, y: jnp.where(expand_trailing_dims(is_leading, axis, x.ndim), x, y), leading, trailing
        )

    edges = [read_edge(index) for index in range(size - interior_size)]
    return merge(Parts([*edges, interior]))


def _reduce_interior[State](merge: Merge[State], state: State, axis: int, count: Size, block_count: int) -> State:
    """For each of `count` windows, reduce the `block_count` blocks after the block in which it starts."""
    start_block_count = ceil_div(count, BLOCK_SIZE)
    total_block_count = start_block_count + block_count - 1
    columns = [_slice_state(state, axis, BLOCK_SIZE + i, total_block_count, BLOCK_SIZE) for i in range(BLOCK_SIZE)]
    blocks = map_arrays(Materialize(), merge(Parts(columns)))
    interior = map_arrays(Materialize(), _reduce_dense(merge, blocks, axis, start_block_count, block_count))
    if MAX_FUSED_BLOCKS < block_count <= BLOCK_SIZE * MAX_FUSED_BLOCKS:
        interior = map_arrays(lax.optimization_barrier, interior)

    def repeat_per_window(x: Array) -> Array:
        repeated = jnp.repeat(jnp.expand_dims(x, axis + 1), BLOCK_SIZE, axis + 1)
        return lax.collapse(Materialize()(repeated), axis, axis + 2)

    return _slice_state(map_arrays(repeat_per_window, interior), axis, 0, count)


def _reduce_dilated[State](merge: Merge[State], window: Windows, start_count: Size, state: State) -> State:
    """Reduce at least `start_count` windows with a step of 1. In rows of `dilation`, a window is part of a column."""
    axis = window.axis
    start_row_count = ceil_div(start_count, window.dilation)
    row_count = start_row_count + window.size - 1

    def split_rows(x: Array) -> Array:
        x = pad_axis(x, axis, 0, row_count * window.dilation - x.shape[axis])
        return x.reshape(replace_dims(x.shape, axis, (row_count, window.dilation)))

    reduced = _reduce_dense(merge, map_arrays(split_rows, state), axis, start_row_count, window.size)
    return map_arrays(lambda x: lax.collapse(x, axis, axis + 2), reduced)


def _get_row_length(window: Windows) -> int | None:
    """The length of the rows to reduce first, or `None` if `step` is too small for that to pay off."""
    step = window.size if window.count == 1 else window.step
    is_eligible = are_static(window.length, window.count, step) and window.dilation == 1 and step >= MIN_ROW_STEP
    return step if is_eligible else None


def _reduce_by_rows[State](merge: Merge[State], window: Windows, row_length: int, state: State) -> State:
    """A window is `size // row_length` whole rows and the first `size % row_length` elements of the next row."""
    axis = window.axis
    whole_row_count, remainder = divmod(window.size, row_length)

    def reduce_rows(first_row: int, row_count: int, width: int) -> State:
        def split_rows(x: Array) -> Array:
            x = pad_axis(x, axis, -first_row * row_length, (first_row + row_count) * row_length - x.shape[axis])
            rows = x.reshape(replace_dims(x.shape, axis, (row_count, row_length)))
            return lax.slice_in_dim(rows, 0, width, axis=axis + 1)

        merged = merge(Parts([map_arrays(split_rows, state)], axis + 1, width))
        return map_arrays(lambda x: Materialize()(x.squeeze(axis + 1)), merged)

    parts = []
    if whole_row_count:
        rows = reduce_rows(0, window.count + whole_row_count - 1, row_length)
        parts.append(_reduce_dense(merge, rows, axis, window.count, whole_row_count))
    if remainder:
        parts.append(reduce_rows(whole_row_count, window.count, remainder))
    return merge(Parts(parts))
