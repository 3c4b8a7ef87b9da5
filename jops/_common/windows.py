"""The geometry of sliding windows along one axis."""

import math
from typing import NamedTuple

from jax.core import min_dim

from jops._common.layout import Layout
from jops._common.sizes import Size, are_static, ceil_div


class Windows(NamedTuple):
    """Sliding windows along one axis of an array. A tap is an index into a window, as in a filter.

    Attributes:
        axis: The axis of the array.
        length: The length of that axis, including the padding.
        count: The number of windows.
        size: The number of taps in a window.
        step: The distance between the starts of consecutive windows.
        dilation: The distance between consecutive taps.
        before: The padding at the start of the axis.
        after: The padding at its end.
    """

    axis: int
    length: Size
    count: Size  # type: ignore[assignment]
    size: Size
    step: Size
    dilation: Size
    before: Size = 0
    after: Size = 0

    def canonicalize_strides(self) -> "Windows":
        """Set `step` to 1 if there is at most one window, and `dilation` if there is at most one tap."""
        step = 1 if self.count in (0, 1) else self.step
        dilation = 1 if self.size in (0, 1) else self.dilation
        return self._replace(step=step, dilation=dilation)

    def get_data_taps(self) -> range:
        """The range of taps outside which every window reads padding."""
        first_tap = max(ceil_div(self.before - self.last_start, self.dilation), 0)
        return range(first_tap, min(ceil_div(self.length - self.after, self.dilation), self.size))

    def trim_padding(self) -> "tuple[Windows, int]":
        """Drop the taps that are padding in every window. Returns the new windows and the first remaining tap.

        The padded length then depends on the unpadded length and on `count`, but not on `size`.
        """
        if not are_static(*self) or self.count == 0:
            return self, 0
        taps = self.get_data_taps()
        if len(taps) == self.size:
            return self, 0
        # If no window reads data, one tap remains, in the padding.
        before = self.before - taps.start * self.dilation if taps else self.last_start + 1
        trimmed = self._replace(size=max(len(taps), 1), before=before).canonicalize_strides()
        after = max(self.last_start + trimmed.span - before - self.unpadded_length, 0)
        trimmed = trimmed._replace(length=before + self.unpadded_length + after, after=after)
        return trimmed, taps.start if taps else 0

    @property
    def unpadded_length(self) -> Size:
        return self.length - self.before - self.after

    @property
    def last_start(self) -> Size:
        """The index at which the last window starts."""
        return (self.count - 1) * self.step

    @property
    def span(self) -> Size:
        """The number of elements from the first tap of a window to its last, inclusive."""
        return 0 if self.size == 0 else (self.size - 1) * self.dilation + 1

    @property
    def layout(self) -> Layout:
        return Layout((self.count, self.size), (self.step, self.dilation))

    @property
    def max_overlap(self) -> Size:
        """An upper bound on the number of windows that contain any one element."""
        if not self.layout.may_overlap():
            return 1
        if not are_static(self.size, self.step, self.dilation):
            return min_dim(self.count, self.size)
        overlap = ceil_div(self.size, self.step // math.gcd(self.step, self.dilation))
        return min(overlap, self.count) if are_static(self.count) else overlap
