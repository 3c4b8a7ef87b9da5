"""CPU implementations of views. Most keep XLA from fusing a pass into a reshape that it cannot vectorise."""

import math
import operator
from functools import reduce

import jax.numpy as jnp
from jax import Array

from jops._common.indexing import read_block
from jops._core.registry import register_implementation
from jops._ops.shared.cpu_helpers import (
    MIN_MATERIALIZE_ELEMENTS,
    MIN_ROW_COPY_LENGTH,
    MIN_VECTORIZED_ROW_LENGTH,
    materialize_result,
)
from jops._ops.views import accelerator
from jops._ops.views.ops import BroadcastSum, OverlapAdd, Transpose, View, ViewSum

# Up to this many terms, an unrolled sum beats XLA's reduction and still compiles quickly. [grouped_query_heads, grad]
MAX_UNROLLED_TERMS = 4


def _has_scalar_start(op: View, x: Array, start: Array) -> bool:
    return start.ndim == 0


def _gathers_single_elements(op: View, x: Array, start: Array) -> bool:
    return op.layout.select_read_plan() == "elements"


@register_implementation(View, platform="cpu", supports=_has_scalar_start, is_faster=_gathers_single_elements)
def slice_then_gather(op: View, x: Array, start: Array) -> Array:
    """Apply `start` in a slice. As a traced term of the gather's indices, it would make XLA clamp each of them."""
    block = read_block(x, start, op.layout.extent, op.axis)
    return accelerator.read_view_rows(op, block, jnp.zeros_like(start))


def _vectorizes_only_if_merged(op: View, x: Array, start: Array) -> bool:
    layout = op.layout
    return (
        layout.size >= MIN_MATERIALIZE_ELEMENTS
        and layout.size == layout.drop_broadcast_axes().size
        and layout.select_read_plan() == "rows"
        and layout.shape[-1] < MIN_VECTORIZED_ROW_LENGTH <= layout.merge_axes().shape[-1]
    )


@register_implementation(View, platform="cpu", is_faster=_vectorizes_only_if_merged)
def materialize_merged_rows(op: View, x: Array, start: Array) -> Array:
    merged_op = View(op.axis, op.layout.merge_axes())
    rows = materialize_result(lambda: accelerator.read_view_rows(merged_op, x, start))
    return rows.reshape(op.abstract_eval(x, start).shape)


def _has_separated_rows(op: ViewSum, values: Array, start: Array) -> bool:
    return op.layout.select_sum_plan() == "pad" and op.layout.has_gaps()


@register_implementation(ViewSum, platform="cpu", supports=accelerator.has_values, is_faster=_has_separated_rows)
def scatter_separated_rows(op: ViewSum, values: Array, start: Array) -> Array:
    """Copying rows into zeros is faster than padding the gaps between them."""
    return accelerator.sum_by_row_scatter(op, values, start)


def _is_large_transpose(op: Transpose, x: Array) -> bool:
    return op.permutation != tuple(sorted(op.permutation)) and x.size >= MIN_MATERIALIZE_ELEMENTS


@register_implementation(Transpose, platform="cpu", is_faster=_is_large_transpose)
def materialize_transpose(op: Transpose, x: Array) -> Array:
    return materialize_result(lambda: op.compute_reference(x))


@register_implementation(
    BroadcastSum,
    platform="cpu",
    supports=lambda op, values: values.shape[op.axis] > 0,
    is_faster=lambda op, values: values.shape[op.axis] <= MAX_UNROLLED_TERMS,
)
def unroll_broadcast_sum(op: BroadcastSum, values: Array) -> Array:
    return reduce(operator.add, jnp.unstack(values, axis=op.axis))


def _has_long_overlapping_rows(op: OverlapAdd, rows: Array) -> bool:
    has_many_terms = min(op.get_chunk_count(rows), op.get_row_count(rows)) > accelerator.MAX_SHIFTED_TERMS
    return has_many_terms or (op.get_chunk_count(rows) > 1 and op.get_row_length(rows) >= MIN_ROW_COPY_LENGTH)


@register_implementation(
    OverlapAdd, platform="cpu", supports=lambda op, rows: rows.dtype != bool, is_faster=_has_long_overlapping_rows
)
def scatter_long_rows(op: OverlapAdd, rows: Array) -> Array:
    """A CPU adds long rows at full speed in a scatter, so the reference beats the sums of shifted terms."""
    return op.compute_reference(rows)


def _is_materialized_sum_faster(op: OverlapAdd, rows: Array) -> bool:
    is_reshape = op.get_row_length(rows) == op.step
    chunk_element_count = op.step * math.prod(rows.shape[op.axis + 2 :])
    return accelerator.has_few_chunks(op, rows) and not is_reshape and chunk_element_count != 1


@register_implementation(OverlapAdd, platform="cpu", is_faster=_is_materialized_sum_faster)
def materialize_chunk_sums(op: OverlapAdd, rows: Array) -> Array:
    chunk_sums = materialize_result(lambda: accelerator.compute_chunk_sums(op, rows))
    return accelerator.flatten_chunk_sums(op, chunk_sums, rows)
