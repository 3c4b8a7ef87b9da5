"""Views as slices, transposes, pads and row-wise gathers and scatters, which need few indices or none."""

import math
import operator
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.dtypes import get_dtype_kind
from jops._common.indexing import gather_or_fill, pad_axis, write_block
from jops._common.layout import Layout
from jops._common.sizes import get_index_dtype, is_provably_true, replace_dims
from jops._core.bits import apply_bit_exact
from jops._core.registry import register_implementation
from jops._ops.views.ops import (
    BroadcastSum,
    OverlapAdd,
    Transpose,
    View,
    ViewSum,
    ViewUpdate,
    gather_view,
    get_scatter_add_dtype,
    scatter_view,
)

# If the storage is this many times longer than a view, the view is assumed to be one of many whose gradients are
# summed. XLA chains scatter-adds in place, whereas each pad would cost a pass over the storage. [flat_parameters, grad]
MIN_SMALL_VIEW_RATIO = 4
# Shifted terms fuse into one pass, but each is compiled separately. More are gathered or scattered. [overlap_add]
MAX_SHIFTED_TERMS = 16
# A gather of shorter chunks wastes most of each memory transaction, unless the rows are few enough to stay in the
# cache. A scatter is then several times faster. [overlap_add_dense]
MIN_GATHERED_CHUNK_ELEMENTS = 8
MAX_CACHED_ELEMENTS = 2**20


# View


def _gather_bit_exact(op: View, x: Array, start: Array, layout: Layout) -> Array:
    return apply_bit_exact(lambda x: gather_view(x, op.axis, start, layout), x)


def _restore_broadcast_axes(op: View, values: Array, x: Array, start: Array) -> Array:
    shape = op.abstract_eval(x, start).shape
    if values.shape == shape:
        return values
    first_view_axis = op.axis + start.ndim
    kept_axes = [axis for axis in range(len(shape)) if axis - first_view_axis not in op.layout.broadcast_axes]
    return apply_bit_exact(lambda values: lax.broadcast_in_dim(values, shape, kept_axes), values)


def _is_transposed_block(op: View, x: Array, start: Array) -> bool:
    return op.layout.select_read_plan() == "transpose"


@register_implementation(View, platform="accelerator", supports=_is_transposed_block)
def read_transposed_block(op: View, x: Array, start: Array) -> Array:
    layout = op.layout.drop_broadcast_axes()
    order = layout.get_storage_order()
    block = _gather_bit_exact(op, x, start, Layout.create_contiguous(tuple(layout.shape[axis] for axis in order)))
    inverse_order = tuple(np.argsort(order).tolist())
    reversed_axes = tuple(order.index(axis) for axis in layout.get_reversed_axes())
    values = Transpose(op.axis + start.ndim, inverse_order, reversed_axes)(block)
    return _restore_broadcast_axes(op, values, x, start)


@register_implementation(View, platform="accelerator")
def read_view_rows(op: View, x: Array, start: Array) -> Array:
    values = _gather_bit_exact(op, x, start, op.layout.drop_broadcast_axes())
    return _restore_broadcast_axes(op, values, x, start)


# ViewUpdate


def _canonicalize_values(values: Array, axis: int, layout: Layout) -> Array:
    """Rearrange the view's axes, which start at `axis`, to match `layout.canonicalize()`. Broadcast axes are summed."""
    for view_axis in reversed(layout.broadcast_axes):
        if layout.shape[view_axis] == 1:
            values = values.squeeze(axis + view_axis)
        else:
            values = BroadcastSum(axis + view_axis)(values)
    unbroadcast = layout.drop_broadcast_axes()
    values = Transpose(axis, unbroadcast.get_storage_order(), unbroadcast.get_reversed_axes())(values)
    return values.reshape(replace_dims(values.shape, axis, layout.canonicalize().shape, len(unbroadcast.shape)))


def _is_contiguous_block(op: ViewUpdate, x: Array, values: Array, start: Array) -> bool:
    return op.layout.canonicalize().stride == (1,)


@register_implementation(ViewUpdate, platform="accelerator", supports=_is_contiguous_block)
def write_contiguous_block(op: ViewUpdate, x: Array, values: Array, start: Array) -> Array:
    return write_block(x, _canonicalize_values(values, op.axis, op.layout), start, op.axis)


@register_implementation(ViewUpdate, platform="accelerator")
def write_view_rows(op: ViewUpdate, x: Array, values: Array, start: Array) -> Array:
    values = _canonicalize_values(values, op.axis, op.layout)
    return scatter_view(x, op.axis, start, op.layout.canonicalize(), values, adds=False)


# ViewSum


def _is_small_view(op: ViewSum, dtype: np.dtype) -> bool:
    is_gradient = get_dtype_kind(dtype) in "fc"
    return is_gradient and is_provably_true(lambda: MIN_SMALL_VIEW_RATIO * op.layout.extent <= op.length)


def _needs_accumulation(op: ViewSum, dtype: np.dtype, start: Array) -> bool:
    """Whether the values must be added to the result. Otherwise they can be copied, in their own dtype."""
    # An overlap-add also adds rows that only interleave, and XLA cannot add bools.
    adds_bools = get_dtype_kind(dtype) == "b" and op.layout.select_sum_plan() == "overlap-add"
    return _is_small_view(op, dtype) or start.ndim > 0 or adds_bools or op.layout.may_overlap()


def _prepare_sum_operands(op: ViewSum, values: Array, start: Array) -> tuple[Array, Array]:
    if _is_small_view(op, values.dtype):
        # With a constant `start`, XLA would copy the whole accumulated gradient for each view.
        start = lax.optimization_barrier(start)
    if _needs_accumulation(op, values.dtype, start):
        values = values.astype(get_scatter_add_dtype(values.dtype))
    return _canonicalize_values(values, op.axis + start.ndim, op.layout), start


def _overlap_add_axes(values: Array, axis: int, layout: Layout) -> Array:
    """Sum the axes of a canonical `layout`, which start at `axis`, into one axis of `layout.extent` elements."""
    if not layout.shape:
        return jnp.expand_dims(values, axis)
    last_view_axis = len(layout.shape) - 1
    if layout.stride[-1] > 1:
        single_element_rows = jnp.expand_dims(values, axis + last_view_axis + 1)
        values = OverlapAdd(axis + last_view_axis, layout.stride[-1])(single_element_rows)
    for view_axis in reversed(range(last_view_axis)):
        values = OverlapAdd(axis + view_axis, layout.stride[view_axis])(values)
    return values


def has_values(op: ViewSum, values: Array, start: Array) -> bool:
    return values.size != 0


def _supports_overlap_add(op: ViewSum, values: Array, start: Array) -> bool:
    return has_values(op, values, start) and op.layout.select_sum_plan() in ("pad", "overlap-add")


def _is_overlap_add_faster(op: ViewSum, values: Array, start: Array) -> bool:
    # A batch of views is scattered in the end, and that scatter would include the gaps.
    return start.ndim == 0 or not op.layout.has_gaps()


@register_implementation(
    ViewSum, platform="accelerator", supports=_supports_overlap_add, is_faster=_is_overlap_add_faster
)
def sum_by_overlap_add(op: ViewSum, values: Array, start: Array) -> Array:
    shape, dtype = op.abstract_eval(values, start)
    values, start = _prepare_sum_operands(op, values, start)
    zeros = jnp.zeros_like(values, shape=shape)
    block = _overlap_add_axes(values, op.axis + start.ndim, op.layout.canonicalize())
    if start.ndim > 0 or _is_small_view(op, dtype):
        block_layout = Layout.create_contiguous((op.layout.extent,))
        return scatter_view(zeros, op.axis, start, block_layout, block, adds=True).astype(dtype)
    if block.shape == shape:
        return block.astype(dtype)
    return write_block(zeros, block, start, op.axis).astype(dtype)


@register_implementation(ViewSum, platform="accelerator", supports=has_values)
def sum_by_row_scatter(op: ViewSum, values: Array, start: Array) -> Array:
    shape, dtype = op.abstract_eval(values, start)
    values, start = _prepare_sum_operands(op, values, start)
    zeros = jnp.zeros_like(values, shape=shape)
    adds = _needs_accumulation(op, dtype, start)
    return scatter_view(zeros, op.axis, start, op.layout.canonicalize(), values, adds).astype(dtype)


# OverlapAdd


def compute_chunk_sums(op: OverlapAdd, rows: Array) -> Array:
    """The result as rows of `step` elements: chunk `j` of row `i` is added to row `i + j`."""
    chunk_count = op.get_chunk_count(rows)
    column_axis = op.axis + 1

    def shift_chunk(index: int) -> Array:
        stop = min((index + 1) * op.step, op.get_row_length(rows))
        chunk = lax.slice_in_dim(rows, index * op.step, stop, axis=column_axis)
        chunk = pad_axis(chunk, column_axis, 0, op.step - chunk.shape[column_axis])
        return pad_axis(chunk, op.axis, index, chunk_count - 1 - index)

    return reduce(operator.add, map(shift_chunk, range(chunk_count)))


def flatten_chunk_sums(op: OverlapAdd, chunk_sums: Array, rows: Array) -> Array:
    flattened = lax.collapse(chunk_sums, op.axis, op.axis + 2)
    return lax.slice_in_dim(flattened, 0, op.get_output_length(rows), axis=op.axis)


def has_few_chunks(op: OverlapAdd, rows: Array) -> bool:
    return op.get_chunk_count(rows) <= min(op.get_row_count(rows), MAX_SHIFTED_TERMS)


@register_implementation(OverlapAdd, platform="accelerator", is_faster=has_few_chunks)
def add_shifted_chunks(op: OverlapAdd, rows: Array) -> Array:
    return flatten_chunk_sums(op, compute_chunk_sums(op, rows), rows)


def _has_few_rows(op: OverlapAdd, rows: Array) -> bool:
    return op.get_row_count(rows) <= MAX_SHIFTED_TERMS


@register_implementation(OverlapAdd, platform="accelerator", is_faster=_has_few_rows)
def add_shifted_rows(op: OverlapAdd, rows: Array) -> Array:
    last_row = op.get_row_count(rows) - 1
    shifted_rows = (
        pad_axis(row, op.axis, i * op.step, (last_row - i) * op.step)
        for i, row in enumerate(jnp.unstack(rows, axis=op.axis))
    )
    return reduce(operator.add, shifted_rows)


def _is_gather_fast(op: OverlapAdd, rows: Array) -> bool:
    chunk_size = op.step * math.prod(rows.shape[op.axis + 2 :])
    has_few_rows = op.get_row_count(rows) <= op.get_chunk_count(rows)  # Adjacent chunks are then read together.
    return has_few_rows or chunk_size >= MIN_GATHERED_CHUNK_ELEMENTS or rows.size <= MAX_CACHED_ELEMENTS


@register_implementation(OverlapAdd, platform="accelerator", is_faster=_is_gather_fast, requires_unpartitioned=True)
def reduce_gathered_chunks(op: OverlapAdd, rows: Array) -> Array:
    """Each chunk of the result gathers its terms. Unlike the atomic additions of a scatter, that is deterministic."""
    row_count = op.get_row_count(rows)
    chunk_count = op.get_chunk_count(rows)
    padded = pad_axis(rows, op.axis + 1, 0, chunk_count * op.step - op.get_row_length(rows))
    chunks = padded.reshape(replace_dims(rows.shape, op.axis, (row_count * chunk_count, op.step), 2))

    dtype = get_index_dtype(row_count * chunk_count + row_count + chunk_count)
    output_chunk = lax.iota(dtype, row_count + chunk_count - 1)[:, None]
    row = jnp.maximum(output_chunk - (chunk_count - 1), 0) + lax.iota(dtype, min(row_count, chunk_count))
    is_term = (row <= output_chunk) & (row < row_count)
    indices = jnp.where(is_term, row * (chunk_count - 1) + output_chunk, 0)
    terms = gather_or_fill(chunks, op.axis, indices, is_term, jnp.zeros((), rows.dtype))
    return flatten_chunk_sums(op, jnp.sum(terms, op.axis + 1, rows.dtype), rows)
