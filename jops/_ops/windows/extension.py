"""Padding of one axis with copies of its own elements, as in the "reflect", "edge" and "wrap" modes of `np.pad`."""

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from jops._common.indexing import gather_rows, pad_axis
from jops._common.sizes import Size, get_index_dtype, is_provably_true, replace_dims
from jops._common.windows import Windows


def _can_slice_padding(window: Windows, mode: str) -> bool:
    """Whether the padding at each end provably comes from a single slice of the axis."""
    length = window.unpadded_length
    max_width = length - 1 if mode == "reflect" else length

    def is_in_range(width: Size) -> bool:
        return is_provably_true(lambda: width >= 0 and (mode == "edge" or width <= max_width))

    return is_in_range(window.before) and is_in_range(window.after)


def _get_source_starts(window: Windows, mode: str) -> tuple[Size, Size]:
    """The start indices of the slices that the padding before and after the axis is copied from."""
    length = window.unpadded_length
    if mode == "reflect":
        return 1, length - 1 - window.after
    if mode == "wrap":
        return length - window.before, 0
    return 0, length - 1


def _compute_source_indices(window: Windows, mode: str) -> Array:
    """For each element of the padded axis, its index in the unpadded axis."""
    length = window.unpadded_length
    indices = lax.iota(get_index_dtype(window.length), window.length) - window.before
    if mode == "edge":
        return jnp.clip(indices, 0, length - 1)
    if mode == "wrap":
        return indices % length
    period = max_dim(2 * length - 2, 1)
    indices = indices % period
    return jnp.minimum(indices, period - indices)


def _slice_axis(x: Array, axis: int, start: Size, width: Size) -> Array:
    return lax.slice_in_dim(x, start, start + width, axis=axis)


def extend_axis(x: Array, window: Windows, mode: str) -> Array:
    """Add the padding of `window` to `x`."""
    axis = window.axis
    if (window.before, window.after) == (0, 0):
        return x
    if not _can_slice_padding(window, mode):
        rows = gather_rows(x, axis, _compute_source_indices(window, mode), 1)
        return rows.reshape(replace_dims(x.shape, axis, (window.length,)))

    def copy_padding(start: Size, width: Size) -> Array:
        if mode == "edge":
            return jnp.broadcast_to(_slice_axis(x, axis, start, 1), replace_dims(x.shape, axis, (width,)))
        source = _slice_axis(x, axis, start, width)
        return lax.rev(source, [axis]) if mode == "reflect" else source

    before_start, after_start = _get_source_starts(window, mode)
    blocks = [copy_padding(before_start, window.before), x, copy_padding(after_start, window.after)]
    return lax.concatenate(blocks, axis)


def sum_axis_copies(padded: Array, window: Windows, mode: str) -> Array:
    """The transpose of `extend_axis`: crop the padding, and add each of its elements at its source index."""
    axis = window.axis
    length = window.unpadded_length
    if (window.before, window.after) == (0, 0):
        return padded
    if not _can_slice_padding(window, mode):
        zeros = jnp.zeros_like(padded, shape=replace_dims(padded.shape, axis, (length,)))
        index = (*[slice(None)] * axis, _compute_source_indices(window, mode))
        return zeros.at[index].add(padded, mode="promise_in_bounds", wrap_negative_indices=False)

    def move_to_source(padding: Array, start: Size) -> Array:
        if mode == "edge":
            padding = padding.sum(axis, padding.dtype, keepdims=True)
        elif mode == "reflect":
            padding = lax.rev(padding, [axis])
        return pad_axis(padding, axis, start, length - start - padding.shape[axis])

    before_start, after_start = _get_source_starts(window, mode)
    before = move_to_source(_slice_axis(padded, axis, 0, window.before), before_start)
    after = move_to_source(_slice_axis(padded, axis, window.before + length, window.after), after_start)
    return _slice_axis(padded, axis, window.before, length) + before + after
