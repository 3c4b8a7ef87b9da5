"""Ops that make several passes over each segment, such as a softmax.

Each states its formula once, in terms of a `SegmentScope`. The reference implementation evaluates it for all segments
at once. A CPU evaluates it for one segment at a time, while that segment is in the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

from jax import Array

from jops._common.sizes import Size, replace_dims
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import AxisOp, Op
from jops._ops.segments.index import SegmentIndex

# An elementwise function. It takes the entries of each of the op's arrays.
type EntryFunction = Callable[..., Array]


class SegmentScope(Protocol):
    def get_length(self) -> Array:
        """The number of entries in the segment."""

    def reduce_entries(self, reduce: str, compute_terms: EntryFunction) -> Array:
        """A statistic of the segment: the "sum", "prod", "max" or "min" of the terms."""

    def broadcast_statistic(self, statistic: Array) -> Array:
        """`statistic` in the form that an `EntryFunction` can combine with entries."""

    def map_entries(self, compute_entries: EntryFunction) -> Array:
        """A result with a value for each entry, and 0 in the padding."""

    def replace_entries(self, compute_entries: EntryFunction) -> "SegmentScope":
        """The scope whose only array is `map_entries(compute_entries)`. Only that scope may be used afterwards."""


class _AllSegments:
    """The `SegmentScope` of whole arrays."""

    def __init__(self, index: SegmentIndex, arrays: list[Array]) -> None:
        self.index = index
        self.arrays = arrays

    def get_length(self) -> Array:
        return self.index.compute_lengths()

    def reduce_entries(self, reduce: str, compute_terms: EntryFunction) -> Array:
        return self.index.reduce_segments(compute_terms(*self.arrays), reduce)

    def broadcast_statistic(self, statistic: Array) -> Array:
        return self.index.broadcast_segments(statistic)

    def map_entries(self, compute_entries: EntryFunction) -> Array:
        return self.index.mask_padding(compute_entries(*self.arrays))

    def replace_entries(self, compute_entries: EntryFunction) -> SegmentScope:
        return _AllSegments(self.index, [compute_entries(*self.arrays)])


@dataclass(frozen=True)
class SegmentFormula(AxisOp):
    """(*arrays, index): the base class. The arrays are floats of one shape, and `index` is `SegmentIndex.operand`.

    Attributes:
        is_reduction: Whether the formula returns a statistic, and not the result of `map_entries`.
    """

    segment_count: Size
    is_consecutive: bool
    is_reduction: ClassVar[bool]

    @classmethod
    def from_index(cls, index: SegmentIndex) -> Self:
        return cls(index.axis, index.segment_count, index.is_consecutive)

    def evaluate_formula(self, scope: SegmentScope) -> Array:
        raise NotImplementedError

    def create_index(self, x: Array, index: Array) -> SegmentIndex:
        return SegmentIndex(index, self.is_consecutive, self.segment_count, x.shape[self.axis], self.axis, x.ndim)

    def abstract_eval(self, x: Any, *other_operands: Any) -> ShapeDtype:
        shape = replace_dims(x.shape, self.axis, (self.segment_count,)) if self.is_reduction else x.shape
        return ShapeDtype(shape, x.dtype)

    def compute_reference(self, *operands: Array) -> Array:
        *arrays, index = operands
        return self.evaluate_formula(_AllSegments(self.create_index(arrays[0], index), arrays))

    def get_batched_op(self, is_batched: tuple[bool, ...]) -> tuple[Op, int] | None:
        return (replace(self, axis=self.axis + 1), 0) if all(is_batched[:-1]) and not is_batched[-1] else None
