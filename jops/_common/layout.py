"""Stride algebra on Python ints: extent, overlap, merging of axes, and the selection of a read or sum plan."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.core import max_dim, min_dim

from jops._common.sizes import Shape, Size, are_static, is_provably_true

type ReadPlan = Literal["empty", "slice", "transpose", "rows", "elements"]

type SumPlan = Literal["empty", "pad", "overlap-add", "scatter rows", "scatter elements"]


# An overlap-add also processes the gaps. Above this many storage elements per view element, a scatter is less work.
_MAX_OVERLAP_ADD_EXPANSION = 4

# Detecting overlap is NP-hard. Each of these limits corresponds to a fraction of a second.
_MAX_SEARCH_WORK = 10**5
_MAX_ENUMERATED_INDICES = 2**22


class Layout(NamedTuple):
    """The shape and strides of a view. Element `i` has the storage index `offset + sum(i[d] * stride[d])`."""

    shape: Shape = ()
    stride: Shape = ()

    @classmethod
    def create_contiguous(cls, shape: Shape) -> "Layout":
        return cls(shape, tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))]))

    @classmethod
    def from_axes(cls, axes: Iterable[tuple[Size, Size]]) -> "Layout":
        return cls(*zip(*axes, strict=True))

    @property
    def axes(self) -> list[tuple[Size, Size]]:
        return list(zip(self.shape, self.stride, strict=True))

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def is_static(self) -> bool:
        return are_static(*self.shape, *self.stride)

    @property
    def negative_extent(self) -> Size:
        """The distance from the lowest storage index to that of the first element."""
        return -sum((size - 1) * min_dim(stride, 0) for size, stride in self.axes)

    @property
    def positive_extent(self) -> Size:
        """The distance from the storage index of the first element to the highest one."""
        return sum((size - 1) * max_dim(stride, 0) for size, stride in self.axes)

    @property
    def extent(self) -> Size:
        """The number of storage elements from the lowest index to the highest, inclusive."""
        return 0 if self.size == 0 else self.negative_extent + self.positive_extent + 1

    @property
    def broadcast_axes(self) -> tuple[int, ...]:
        """The axes along which the storage index does not change."""
        return tuple(axis for axis, (size, stride) in enumerate(self.axes) if size == 1 or stride == 0)

    def drop_broadcast_axes(self) -> "Layout":
        broadcast_axes = self.broadcast_axes
        return Layout.from_axes(pair for axis, pair in enumerate(self.axes) if axis not in broadcast_axes)

    def merge_axes(self) -> "Layout":
        """The layout with the fewest axes that has the same storage indices in the same order."""
        axes: list[tuple[Size, Size]] = []
        for size, stride in self.axes:
            if axes and axes[-1][1] == size * stride:
                axes[-1] = (axes[-1][0] * size, stride)
            else:
                axes.append((size, stride))
        return Layout.from_axes(axes)

    def get_storage_order(self) -> tuple[int, ...]:
        """The axes by decreasing absolute stride, or in their original order if a stride is symbolic."""
        axes = range(len(self.shape))
        return tuple(sorted(axes, key=lambda axis: -abs(self.stride[axis])) if are_static(*self.stride) else axes)

    def get_reversed_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, stride in enumerate(self.stride) if stride < 0)

    def canonicalize(self) -> "Layout":
        """The same set of storage indices, with no broadcast or reversed axes, in storage order and merged."""
        unbroadcast = self.drop_broadcast_axes()
        sorted_axes = (unbroadcast.axes[axis] for axis in unbroadcast.get_storage_order())
        return Layout.from_axes((size, -stride if stride < 0 else stride) for size, stride in sorted_axes).merge_axes()

    def split_rows(self) -> tuple["Layout", Size]:
        """The layout of the starts of the contiguous rows, and the row length, which may be 1."""
        if self.stride[-1:] == (1,):
            return Layout(self.shape[:-1], self.stride[:-1]), self.shape[-1]
        return self, 1

    def drop_leading_axes(self, axis: int) -> "Layout":
        return Layout(self.shape[axis:], self.stride[axis:])

    def is_nested(self) -> bool:
        """Whether each stride is provably at least the extent of the axes inside it, which rules out overlap."""
        layout = self.canonicalize()

        def spans_inner_axes(axis: int) -> bool:
            return is_provably_true(lambda: layout.stride[axis] >= layout.drop_leading_axes(axis + 1).extent)

        return all(map(spans_inner_axes, range(len(layout.shape))))

    def has_overlap(self) -> bool | None:
        """Whether two elements share a storage index; `None` if symbolic sizes or the work limit leave it undecided."""
        if self.size == 0:
            return False
        if any(stride == 0 and size != 1 for size, stride in self.axes):
            return True
        if self.is_nested():
            return False
        layout = self.canonicalize()
        if not layout.is_static:
            return None
        stride_gcd = math.gcd(*layout.stride)
        layout = Layout(layout.shape, tuple(stride // stride_gcd for stride in layout.stride))
        return layout.size > layout.extent or layout._search_for_overlap()

    def _search_for_overlap(self) -> bool | None:
        if self.extent >= 2**62:
            return None
        # If two elements collide, translate them so that one has index 0 on the first axis where they differ.
        # NumPy solves the resulting Diophantine equation from addresses alone: these views are never read.
        with suppress(np.exceptions.TooHardError, OverflowError):
            array = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.shape, self.stride)
            views = (array[(0,) * axis] for axis in range(array.ndim))
            max_work: Any = _MAX_SEARCH_WORK  # NumPy's stubs know only its special values
            return any(np.shares_memory(view[:1], view[1:], max_work=max_work) for view in views)
        if self.size > _MAX_ENUMERATED_INDICES:
            return None
        indices = np.sort(sum(np.ix_(*(np.arange(size) * stride for size, stride in self.axes))), axis=None)
        return bool((indices[1:] == indices[:-1]).any())

    def may_overlap(self) -> bool:
        return self.has_overlap() is not False

    def has_gaps(self) -> bool:
        """Whether the view skips a storage index between its lowest and its highest."""
        if self.size == 0:
            return False
        layout = self.canonicalize()
        return any(stride > layout.drop_leading_axes(axis + 1).extent for axis, stride in enumerate(layout.stride))

    def select_read_plan(self) -> ReadPlan:
        """How to read the view, ignoring its broadcast axes."""
        if self.size == 0:
            return "empty"
        layout = self.drop_broadcast_axes().merge_axes()
        if layout.stride in ((), (1,)):
            return "slice"
        if layout.stride[-1] == 1:
            return "rows"
        return "transpose" if self.canonicalize().stride == (1,) else "elements"

    def select_sum_plan(self) -> SumPlan:
        """How to accumulate the view's values into the storage, after its broadcast axes are summed."""
        if self.size == 0:
            return "empty"
        layout = self.canonicalize()
        if layout.is_static and layout.is_nested():
            return "pad"
        if layout.is_static:
            intermediate_sizes = (
                math.prod(layout.shape[:axis]) * layout.drop_leading_axes(axis).extent
                for axis in range(len(layout.shape))
            )
            if max(intermediate_sizes) <= _MAX_OVERLAP_ADD_EXPANSION * layout.size:
                return "overlap-add"
        return "scatter elements" if layout.split_rows()[1] == 1 else "scatter rows"
