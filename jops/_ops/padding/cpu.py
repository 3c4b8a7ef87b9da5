"""Pads for a single CPU device. They copy whole rows, where XLA's pad branches on each index of its last padded axis.

An entry is the block of unpadded trailing axes at one index of the last padded axis.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.indexing import expand_trailing_dims, gather_rows
from jops._common.layout import Layout
from jops._common.sizes import INT32_MAX
from jops._core.registry import register_implementation
from jops._ops.padding.ops import DynamicPad, Pad, update_slice
from jops._ops.shared.cpu_helpers import (
    CACHE_LINE_BYTES,
    MIN_MATERIALIZE_ELEMENTS,
    MIN_ROW_COPY_LENGTH,
    materialize_result,
)

# For narrower elements, updating a filled array is faster than gathering and masking rows. [pad_images]
MIN_ROW_GATHER_ITEMSIZE = 2
# For wider elements, XLA's pad of short entries is as fast as a pad of merged axes. [pad_channels_last]
MAX_MERGED_AXES_ITEMSIZE = 4


def _get_offsets(op: Pad | DynamicPad, dynamic_offsets: Sequence[Array]) -> Sequence[Any]:
    return [before for before, _ in op.widths] if isinstance(op, Pad) else dynamic_offsets


def _get_last_padded_axis(op: Pad) -> int:
    return max((axis for axis, width in enumerate(op.widths) if any(width)), default=0)


def _get_entry_size(op: Pad, x: Array) -> int:
    return math.prod(x.shape[_get_last_padded_axis(op) + 1 :])


def _has_no_cropping(op: Pad | DynamicPad, *operands: Array) -> bool:
    return isinstance(op, DynamicPad) or all(min(width) >= 0 for width in op.widths)


def _has_long_rows(op: Pad, x: Array) -> bool:
    return math.prod(x.shape[_get_last_padded_axis(op) :]) >= MIN_ROW_COPY_LENGTH


def _needs_fusion(x: Array) -> bool:
    """A 16-bit float arrives bitcast to uint16. Unless the pad is fused with both casts, each costs a pass."""
    return x.dtype == np.uint16


def _is_row_copy_faster(op: Pad | DynamicPad, x: Array, *operands: Array) -> bool:
    if _needs_fusion(x) or x.size < MIN_MATERIALIZE_ELEMENTS:
        return False
    return isinstance(op, DynamicPad) or (_has_long_rows(op, x) and _get_entry_size(op, x) == 1)


def _can_gather_rows(op: Pad | DynamicPad, x: Array, *operands: Array) -> bool:
    """Whether each padded row, other than the first and the last, can be read within the bounds of the flat `x`."""
    if x.ndim < 2 or not _has_no_cropping(op):
        return False
    shape = op.abstract_eval(x, *operands).shape
    return x.shape[-1] < shape[-1] <= min(2 * x.shape[-1], x.size) and math.prod(shape) <= INT32_MAX


def _has_wide_rows(x: Array) -> bool:
    return x.shape[-1] >= MIN_ROW_COPY_LENGTH and x.dtype.itemsize >= MIN_ROW_GATHER_ITEMSIZE


@register_implementation(
    Pad,
    DynamicPad,
    platform="cpu",
    supports=_can_gather_rows,
    is_faster=lambda op, x, *operands: _is_row_copy_faster(op, x) and _has_wide_rows(x),
)
def pad_by_row_gather(op: Pad | DynamicPad, x: Array, fill: Array, *dynamic_offsets: Array) -> Array:
    """Read each padded row from the flat `x`, including elements of the adjacent rows, and then mask those."""
    shape = op.abstract_eval(x, fill).shape
    offsets = _get_offsets(op, dynamic_offsets)
    source_indices = [lax.iota(np.int32, size) - offset for size, offset in zip(shape, offsets, strict=True)]
    in_bounds = [(indices >= 0) & (indices < size) for indices, size in zip(source_indices, x.shape, strict=True)]

    def compute_row_starts() -> Array:
        """The flat index at which each row is read, or -1 for a row that is all padding."""
        starts = source_indices[-1][0]
        is_source_row = jnp.array(True)
        for axis, stride in enumerate(Layout.create_contiguous(x.shape).stride[:-1]):
            starts += expand_trailing_dims(source_indices[axis] * stride, axis, x.ndim - 1)
            is_source_row &= expand_trailing_dims(in_bounds[axis], axis, x.ndim - 1)
        return jnp.where(is_source_row, jnp.clip(starts, 0, x.size - shape[-1]), -1)

    # If they were fused into the copy, traced offsets would prevent its vectorisation.
    row_starts = materialize_result(compute_row_starts)
    column_mask = materialize_result(lambda: in_bounds[-1].astype(np.int32))
    rows = gather_rows(x.reshape(-1), 0, jnp.maximum(row_starts, 0), shape[-1])
    result = jnp.where((row_starts[..., None] >= 0) & (column_mask > 0), rows, fill)

    # The starts of the first and the last row of `x` may have been clamped, so write those rows again.
    first_row_index = [0] * (x.ndim - 1)
    last_row_index = [size - 1 for size in x.shape[:-1]]
    for row_index in (first_row_index, last_row_index):
        row = x[tuple(slice(i, i + 1) for i in row_index)]
        result = update_slice(result, row, [offset + i for offset, i in zip(offsets, [*row_index, 0], strict=True)])
    return result


@register_implementation(Pad, DynamicPad, platform="cpu", supports=_has_no_cropping, is_faster=_is_row_copy_faster)
def pad_by_slice_update(op: Pad | DynamicPad, x: Array, fill: Array, *dynamic_offsets: Array) -> Array:
    """Fill the result, and then write `x`. A fused update would test every element; a separate one copies rows."""
    shape = op.abstract_eval(x, fill).shape

    def fill_and_update() -> Array:
        filled = materialize_result(lambda: jnp.broadcast_to(fill, shape))
        return update_slice(filled, x, _get_offsets(op, dynamic_offsets))

    return materialize_result(fill_and_update)


def _is_merging_axes_faster(op: Pad, x: Array, fill: Array) -> bool:
    if _needs_fusion(x) or x.dtype.itemsize > MAX_MERGED_AXES_ITEMSIZE or x.size < MIN_MATERIALIZE_ELEMENTS:
        return False
    return _has_long_rows(op, x) and _get_entry_size(op, x) * x.dtype.itemsize < CACHE_LINE_BYTES


@register_implementation(
    Pad,
    platform="cpu",
    supports=lambda op, x, fill: x.ndim > 0 and _has_no_cropping(op),
    is_faster=_is_merging_axes_faster,
)
def pad_merged_axes(op: Pad, x: Array, fill: Array) -> Array:
    """Merge the last padded axis with the axes after it, so that short entries form long rows."""
    axis = _get_last_padded_axis(op)
    entry_size = _get_entry_size(op, x)
    before, after = op.widths[axis]
    merged_op = Pad((*op.widths[:axis], (before * entry_size, after * entry_size)))
    rows = lax.collapse(x, axis)
    use_gather = _can_gather_rows(merged_op, rows, fill) and _has_wide_rows(rows)
    pad_rows = pad_by_row_gather if use_gather else pad_by_slice_update
    return materialize_result(lambda: pad_rows(merged_op, rows, fill)).reshape(op.abstract_eval(x, fill).shape)
