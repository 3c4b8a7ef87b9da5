"""One interface to segments given by lengths and to segments given by ids."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jops._common.indexing import align_with_axis
from jops._common.sizes import Size
from jops._ops.groups.ops import CountIds, clamp_ids
from jops._ops.segments.ops import ReduceOp, SegmentBroadcast, SegmentReduce
from jops._ops.segments.unsorted import UnsortedBroadcast, UnsortedReduce


@dataclass(frozen=True)
class SegmentIndex:
    """Assigns the `size` entries along `axis` of an array of rank `rank` to segments.

    Attributes:
        operand: With `is_consecutive`, the start of each segment followed by the total length. Otherwise the segment id
            of each entry.
    """

    operand: Array
    is_consecutive: bool
    segment_count: Size
    size: Size
    axis: int
    rank: int

    def get_reduce_op(self, reduce: str) -> ReduceOp:
        if self.is_consecutive:
            return SegmentReduce(self.axis, reduce)
        return UnsortedReduce(self.axis, reduce, self.segment_count)

    def reduce_segments(self, x: Array, reduce: str = "sum") -> Array:
        return self.get_reduce_op(reduce)(x, self.operand)

    def broadcast_segments(self, x: Array) -> Array:
        """The value of each entry's segment, and 0 in the padding."""
        broadcast = SegmentBroadcast(self.axis, self.size) if self.is_consecutive else UnsortedBroadcast(self.axis)
        return broadcast(x, jnp.zeros((), x.dtype), self.operand)

    def expand_vector(self, vector: Array) -> Array:
        return align_with_axis(vector, self.axis, self.rank)

    def compute_lengths(self) -> Array:
        lengths = jnp.diff(self.operand) if self.is_consecutive else CountIds(self.segment_count)(self.operand)
        return self.expand_vector(lengths)

    def mask_padding(self, x: Array) -> Array:
        if self.is_consecutive:
            is_in_segment = lax.iota(self.operand.dtype, self.size) < self.operand[-1]
        else:
            is_in_segment = clamp_ids(self.operand, self.segment_count) < self.segment_count
        return jnp.where(self.expand_vector(is_in_segment), x, jnp.zeros((), x.dtype))
