"""Ops that broadcast over and reduce segments whose ids are in any order.

An id outside `[0, segment_count)` marks padding, which is never read.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jops._common.indexing import gather_or_fill, gather_rows
from jops._common.sizes import Size, replace_dims
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import Op
from jops._ops.groups.ops import CountIds, SortIds, clamp_ids
from jops._ops.repeat.ops import RunOffsets
from jops._ops.segments.ops import ReduceOp, SegmentReduce
from jops._ops.shared.ops import FillOp


@dataclass(frozen=True)
class UnsortedBroadcast(FillOp):
    """(x, fill, ids): the entries of `x` along `axis` at `ids`, and `fill` in the padding."""

    axis: int

    def abstract_eval(self, x: Any, fill: Any, ids: Any) -> ShapeDtype:
        return ShapeDtype(replace_dims(x.shape, self.axis, ids.shape), x.dtype)

    def compute_reference(self, x: Array, fill: Array, ids: Array) -> Array:
        ids = clamp_ids(ids, x.shape[self.axis])
        return gather_or_fill(x, self.axis, ids, ids < x.shape[self.axis], fill)

    def get_transpose_op(self, x: Any, fill: Any, ids: Any) -> Op:
        return UnsortedReduce(self.axis, "sum", x.shape[self.axis])


@dataclass(frozen=True)
class UnsortedReduce(ReduceOp):
    """(values, ids): a reduction of `segment_count` segments. Where a scatter does not suffice, it sorts."""

    segment_count: Size
    are_ids_sorted = False

    def abstract_eval(self, values: Any, ids: Any) -> ShapeDtype:
        return ShapeDtype(replace_dims(values.shape, self.axis, (self.segment_count,)), values.dtype)

    def compute_ids(self, values: Array, index: Array) -> Array:
        return clamp_ids(index, self.segment_count)

    def permute_entries(self, values: Array, permutation: Array) -> Array:
        return gather_rows(values, self.axis, permutation, 1).reshape(values.shape)

    def sort_entries(self, values: Array, ids: Array) -> tuple[list[Array], Array]:
        """The operands of the equivalent `SegmentReduce`, and the permutation that restores the original order."""
        lengths = CountIds(self.segment_count)(ids)
        order, inverse = SortIds()(ids, lengths)
        return [self.permute_entries(values, order), RunOffsets(lengths.dtype)(lengths)], inverse

    def compute_accurate_sum(self, values: Array, index: Array) -> Array:
        operands, _ = self.sort_entries(values, index)
        return SegmentReduce(self.axis, "sum")(*operands)

    def compute_cofactors(self, values: Array, index: Array) -> Array:
        if values.size == 0:
            return jnp.ones_like(values)
        operands, inverse = self.sort_entries(values, index)
        return self.permute_entries(SegmentReduce(self.axis, "prod").compute_cofactors(*operands), inverse)

    def get_transpose_op(self, *operands: Any) -> Op:
        return UnsortedBroadcast(self.axis)
