"""Ops that broadcast over and reduce consecutive segments of an axis.

The ops take the `offsets` of the segments. Implementations that need the segment id of each element compute it with
`RunIds`, and XLA merges those of different ops. No result is a difference of prefix sums, so neither another segment
nor the tail (the elements after the last segment) can affect it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.dtypes import get_accumulation_dtype, get_dtype_kind, get_extreme_value, get_integer_range, is_inexact
from jops._common.indexing import gather_or_fill, read_block
from jops._common.sizes import (
    Size,
    are_static,
    ceil_div,
    get_index_dtype,
    is_provably_true,
    replace_dims,
)
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import AxisOp, BatchSizeAwareOp, Op
from jops._ops.repeat.ops import RunIds
from jops._ops.segments.scan import SegmentScan, get_max_length
from jops._ops.shared.ops import FillOp, Gather, ScatterRows

COMBINERS = {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min}

# The most values that are added sequentially. A float32 sum of this many has a relative error of about 1e-6.
CHUNK_LENGTH = 64


def get_identity(reduce: str, dtype: np.dtype) -> np.ndarray:
    if reduce in ("sum", "prod"):
        return np.array(int(reduce == "prod"), dtype)
    return get_extreme_value(dtype, largest=reduce == "min")


@dataclass(frozen=True)
class SegmentBroadcast(FillOp):
    """(x, fill, offsets): `size` entries along `axis`: that of `x` for each segment, and `fill` in the tail."""

    axis: int
    size: Size

    def abstract_eval(self, x: Any, fill: Any, offsets: Any) -> ShapeDtype:
        return ShapeDtype(replace_dims(x.shape, self.axis, (self.size,)), x.dtype)

    def compute_reference(self, x: Array, fill: Array, offsets: Array) -> Array:
        ids = RunIds(self.size)(offsets)
        return gather_or_fill(x, self.axis, ids, ids < x.shape[self.axis], fill)

    def get_transpose_op(self, *operands: Any) -> Op:
        return SegmentReduce(self.axis, "sum")


@dataclass(frozen=True)
class ReduceOp(AxisOp):
    """(values, index): the "sum", "prod", "max" or "min" of each segment along `axis`.

    The base class of the reductions over offsets and over unsorted ids, which share their derivatives.
    """

    reduce: str
    are_ids_sorted: ClassVar[bool]

    @property
    def linear_operand_count(self) -> int:  # type: ignore[override]
        return int(self.reduce == "sum")

    def compute_ids(self, values: Array, index: Array) -> Array:
        """The segment of each entry. Padding has the number of segments."""
        raise NotImplementedError

    def compute_accurate_sum(self, values: Array, index: Array) -> Array:
        """The sum of real floats, with an error that hardly grows with the length of a segment."""
        raise NotImplementedError

    def compute_cofactors(self, values: Array, index: Array) -> Array:
        """For each element, the product of the others in its segment. It is finite in the padding."""
        raise NotImplementedError

    def compute_reference(self, values: Array, index: Array) -> Array:
        if self.is_float_extremum(values):
            return _reduce_as_integer_keys(self, values, index)
        if not self.is_long_inexact_sum(values):
            return scatter_to_segments(self, values, index)
        if get_dtype_kind(values.dtype) == "c":
            return lax.complex(self(values.real, index), self(values.imag, index))
        return self.compute_accurate_sum(widen_values(values), index).astype(values.dtype)

    def compute_jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> Array:
        if self.reduce == "sum":
            return super().compute_jvp(operands, tangents)
        values, index = operands
        sum_op = replace(self, reduce="sum")
        tangent = widen_values(tangents[0])
        if self.reduce == "prod":
            return sum_op(tangent * self.compute_cofactors(widen_values(values), index), index).astype(values.dtype)
        from jops._ops.segments.statistics import ExtremumWeights  # It is composed of the ops in this module.

        segment_count = self.abstract_eval(values, index).shape[self.axis]
        weights_op = ExtremumWeights(self.axis, segment_count, self.are_ids_sorted, self.reduce)
        weights = weights_op(widen_values(lax.stop_gradient(values)), index)
        return sum_op(tangent * weights, index).astype(values.dtype)

    def get_batched_op(self, is_batched: tuple[bool, ...]) -> tuple[Op, int] | None:
        return None if any(is_batched[1:]) else (replace(self, axis=self.axis + 1), 0)

    def get_identity(self, dtype: np.dtype) -> np.ndarray:
        return get_identity(self.reduce, dtype)

    def is_float_extremum(self, values: Array) -> bool:
        return self.reduce in ("max", "min") and get_dtype_kind(values.dtype) == "f"

    def is_long_inexact_sum(self, values: Array) -> bool:
        """Whether adding a segment sequentially could accumulate too much rounding error."""
        is_short = is_provably_true(lambda: values.shape[self.axis] <= CHUNK_LENGTH)
        return self.reduce == "sum" and is_inexact(values.dtype) and not is_short


@dataclass(frozen=True)
class SegmentReduce(ReduceOp, BatchSizeAwareOp):
    """(values, offsets): a reduction of consecutive segments."""

    are_ids_sorted = True

    def abstract_eval(self, values: Any, offsets: Any) -> ShapeDtype:
        return ShapeDtype(replace_dims(values.shape, self.axis, (offsets.shape[0] - 1,)), values.dtype)

    def compute_ids(self, values: Array, index: Array) -> Array:
        return RunIds(values.shape[self.axis])(index)

    def compute_accurate_sum(self, values: Array, index: Array) -> Array:
        ids = self.compute_ids(values, index)
        return sum_in_chunks(self, values, ids, index, get_max_length(ids))

    def compute_cofactors(self, values: Array, index: Array) -> Array:
        """The products before and after each element. Unlike a division, this is exact at zeros, to any order."""
        before, after = (SegmentScan(self.axis, reverse).multiply_previous(values, index) for reverse in (False, True))
        return before * after

    def get_transpose_op(self, values: Any, offsets: Any) -> Op:
        return SegmentBroadcast(self.axis, values.shape[self.axis])


def widen_values(values: Array) -> Array:
    is_bool = get_dtype_kind(values.dtype) == "b"
    return values.astype(np.uint8 if is_bool else get_accumulation_dtype(values.dtype))


def scatter_to_segments(op: ReduceOp, values: Array, index: Array, ids: Array | None = None) -> Array:
    """Reduce with a single scatter, which drops the padding. `ids` defaults to those of `index`."""
    shape, _ = op.abstract_eval(values, index)
    ids = op.compute_ids(values, index) if ids is None else ids
    rows = jnp.expand_dims(widen_values(values), op.axis + 1)
    identities = jnp.full(shape, op.get_identity(rows.dtype))
    return ScatterRows(op.axis, op.reduce, op.are_ids_sorted)(identities, ids, rows).astype(values.dtype)


def _flip_negative_bits(bits: Array) -> Array:
    """Convert between the bits of a float and a signed integer with the same order. It is its own inverse."""
    _, magnitude_mask = get_integer_range(bits.dtype)
    return jnp.where(bits < 0, bits ^ magnitude_mask, bits)


def _reduce_as_integer_keys(op: ReduceOp, values: Array, index: Array) -> Array:
    """A CPU's all-reduce of floats loses NaN, so reduce order-preserving integers in which NaN is the extremum."""
    floats = widen_values(values)
    key_dtype = np.dtype(f"int{8 * floats.dtype.itemsize}")
    keys = _flip_negative_bits(lax.bitcast_convert_type(floats, key_dtype))
    keys = jnp.where(jnp.isnan(floats), get_extreme_value(key_dtype, largest=op.reduce == "max"), keys)
    extreme_keys = op(keys, index)
    extrema = lax.bitcast_convert_type(_flip_negative_bits(extreme_keys), floats.dtype)
    is_empty = extreme_keys == op.get_identity(key_dtype)
    return jnp.where(is_empty, op.get_identity(values.dtype), extrema.astype(values.dtype))


def sum_in_chunks(
    op: SegmentReduce,
    values: Array,
    ids: Array,
    offsets: Array,
    max_length: int,
    sum_partials: Callable[..., Array] | None = None,
) -> Array:
    """A cascade sum of segments of up to `max_length` elements, whose error hardly grows with their length.

    In each chunk of `CHUNK_LENGTH` elements, the first segment is added to a partial sum of its own. The partial sums
    form a shorter segmented sum, which `sum_partials` computes. By default, that is this function.
    """
    if max_length <= CHUNK_LENGTH:
        return scatter_to_segments(op, values, offsets, ids)
    size = ids.shape[0]
    segment_count = offsets.shape[0] - 1
    chunk_count = ceil_div(size, CHUNK_LENGTH)
    index_dtype = get_index_dtype(size)
    scatter_add = ScatterRows(op.axis, "sum")

    # `sums` has an entry for each segment, one for the tail, and then one for each chunk.
    partials_start = segment_count + 1
    chunk_segment_ids = Gather()(ids, lax.iota(index_dtype, chunk_count) * CHUNK_LENGTH)
    chunk_indices = lax.div(lax.iota(index_dtype, size), index_dtype.type(CHUNK_LENGTH))
    is_in_first_segment = ids == Gather()(chunk_segment_ids, chunk_indices)
    sum_indices = jnp.where(is_in_first_segment, partials_start + chunk_indices, ids)
    zeros = jnp.zeros_like(values, shape=replace_dims(values.shape, op.axis, (partials_start + chunk_count,)))
    sums = scatter_add(zeros, sum_indices, jnp.expand_dims(values, op.axis + 1))

    # The partial sums of a segment are added at the index of its first chunk.
    partials = read_block(sums, partials_start, chunk_count, op.axis)
    partial_ids = -(-Gather()(offsets, chunk_segment_ids) // CHUNK_LENGTH)
    partial_offsets = lax.iota(index_dtype, chunk_count + 1)
    max_partial_count = ceil_div(max_length, CHUNK_LENGTH)
    totals = (sum_partials or sum_in_chunks)(op, partials, partial_ids, partial_offsets, max_partial_count)
    chunk_offsets = -(-offsets // CHUNK_LENGTH)
    has_partials = chunk_offsets[:-1] < chunk_offsets[1:]
    totals = gather_or_fill(totals, op.axis, chunk_offsets[:-1], has_partials, jnp.zeros((), totals.dtype))
    # Without the barrier, XLA would slice before the scatter, in a separate pass.
    return read_block(lax.optimization_barrier(sums), 0, segment_count, op.axis) + totals


def has_mean_length(size: Size, segment_count: Size, min_length: int) -> bool:
    """Whether `size / segment_count` is known to be at least `min_length`."""
    return are_static(size, segment_count) and size >= min_length * segment_count > 0
