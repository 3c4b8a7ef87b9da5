"""The diagrams of `explain`: numbered boxes for a small storage, and a bar per row for a large one.

Grey is reserved for elements that are not read. Text inherits its colour, so it suits light and dark themes.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby, pairwise
from typing import NamedTuple

from jops._common.layout import Layout
from jops._common.sizes import ceil_div

type Grid = list[tuple[str, list[int | None]]]


MAX_BOX_COUNT = 96

_GREY = "#8885"
_BLUE = "#4c9be8"
_RED = "#e44"

_FIRST_ROW_COUNT = 6
_LAST_ROW_COUNT = 3
_MAX_BIN_COUNT = 120
# A longer strided row shows only its first and last elements.
_MAX_MARKED_ELEMENTS = 40

# In pixels.
_PANEL_WIDTH = 600
_LINE_HEIGHT = 16
_CHARACTER_WIDTH = 7

# Counting reads is as hard as detecting overlap. This limit corresponds to a fraction of a second.
_MAX_COUNTING_STEPS = 150_000


def unravel_index(flat_index: int, layout: Layout) -> tuple[list[int], int]:
    """The multi-index of an element and its storage distance from the first, as Python ints to avoid overflow."""
    index: list[int] = []
    for count in reversed(layout.shape):
        flat_index, coordinate = divmod(flat_index, count)
        index.insert(0, coordinate)
    return index, sum(coordinate * step for coordinate, step in zip(index, layout.stride, strict=True))


def count_reads(layout: Layout, offset: int, edges: list[int]) -> list[int] | None:
    """A histogram of the view's storage indices with bin `edges`; `None` if counting exceeds the work limit."""
    if layout.size == 0:
        return [0] * (len(edges) - 1)
    canonical = layout.canonicalize()
    inner_layouts = [canonical.drop_leading_axes(axis + 1) for axis in range(len(canonical.shape))]
    levels = [
        (count, step, inner_layout.extent, inner_layout.size)
        for (count, step), inner_layout in zip(canonical.axes, inner_layouts, strict=True)
    ]
    step_count = 0

    @cache
    def count_indices_below(edge: int, axis: int) -> int:
        nonlocal step_count
        if axis == len(levels):
            return int(edge > 0)
        count, step, extent, size = levels[axis]
        # Recurse only into the blocks that straddle `edge`.
        complete_count = min(max(ceil_div(edge - extent + 1, step), 0), count)
        started_count = min(max(ceil_div(edge, step), 0), count)
        step_count += started_count - complete_count
        if step_count > _MAX_COUNTING_STEPS:
            return 0
        return complete_count * size + sum(
            count_indices_below(edge - block * step, axis + 1) for block in range(complete_count, started_count)
        )

    cumulative_counts = [
        count_indices_below(edge - offset + layout.negative_extent, 0) * (layout.size // canonical.size)
        for edge in edges
    ]
    return (
        None if step_count > _MAX_COUNTING_STEPS else [after - before for before, after in pairwise(cumulative_counts)]
    )


def render_boxes(layout: Layout, offset: int, storage_size: int, storage: int | None, grid: Grid) -> list[str]:
    reads = count_reads(layout, offset, list(range(storage_size + 1)))
    assert reads is not None  # MAX_BOX_COUNT bins never reach the work limit
    read_indices = [index for index in range(storage_size) if reads[index]]
    colours = {
        index: f"hsl({270 * rank // max(len(read_indices) - 1, 1)},75%,78%)" for rank, index in enumerate(read_indices)
    }

    def render_box(index: int | None, is_shared: bool = False) -> str:
        border = "solid transparent"
        fill = ""
        if index is not None:
            fill = f"color:#111;background:{colours[index]}" if index in colours else f"background:{_GREY}"
            if storage is not None and index >= storage:
                border = "dashed #d00"
        mark = "font-weight:bold;box-shadow:inset 0 -4px #111;" if is_shared else ""
        style = f"display:inline-block;width:4ch;margin:1px;text-align:center;border:2px {border};{mark}{fill}"
        return f'<span style="{style}">{"…" if index is None else index}</span>'

    storage_boxes = "".join(render_box(index, is_shared=reads[index] > 1) for index in range(storage_size))
    label_width = max((len(label) for label, _ in grid), default=0)
    storage_part = [
        "\n<b>storage</b> (grey: not read; underlined: read more than once; dashed: past the end)",
        f'<span style="white-space:normal">{storage_boxes}</span>',
    ]
    view_part = [
        "\n<b>view</b> (the storage index of each element)",
        *(f"{label:>{label_width}} " + "".join(map(render_box, row)) for label, row in grid),
    ]
    return (storage_part if storage_size else []) + (view_part if grid else [])


class Bar(NamedTuple):
    label: str
    start: int
    stop: int


class Rows(NamedTuple):
    """A view as rows of evenly spaced elements. `row_axes` index within a row, and the other axes index the rows."""

    layout: Layout
    row_axes: range
    length: int
    step: int

    @classmethod
    def from_layout(cls, layout: Layout) -> "Rows":
        strided_axes = [axis for axis in range(len(layout.shape)) if axis not in layout.broadcast_axes]
        if not strided_axes:
            return cls(layout, range(0), 1, 1)
        # The rows of a transposed view all span the storage and would appear to overlap, so use its columns.
        last_axis = (
            strided_axes[-1] if not layout.is_nested() else min(strided_axes, key=lambda axis: abs(layout.stride[axis]))
        )
        first_axis = last_axis
        length, step = layout.axes[last_axis]
        while first_axis > strided_axes[0] and (
            layout.shape[first_axis - 1] == 1 or layout.stride[first_axis - 1] == length * step
        ):
            first_axis -= 1
            length *= layout.shape[first_axis]
        return cls(layout, range(first_axis, last_axis + 1), length, step)

    @property
    def starts(self) -> Layout:
        return Layout.from_axes((1, 0) if axis in self.row_axes else pair for axis, pair in enumerate(self.layout.axes))

    def get_bar(self, row: int, offset: int) -> Bar:
        index, row_start = unravel_index(row, self.starts)
        label = ", ".join(":" if axis in self.row_axes else str(coordinate) for axis, coordinate in enumerate(index))
        low, high = sorted((row_start, row_start + (self.length - 1) * self.step))
        return Bar(f"[{label}]", offset + low, offset + high + 1)

    def describe_rows(self) -> Iterator[str]:
        spacing = f", {abs(self.step)} apart" * (abs(self.step) > 1) + ", read backwards" * (self.step < 0)
        yield f"{_format_count(self.starts.size, 'row')} of {_format_count(self.length, 'cell')}{spacing}"
        for axis, (count, stride) in enumerate(self.starts.axes):
            if count == 1:
                continue
            shift, interleaved = divmod(abs(stride), abs(self.step))
            shared_count = 0 if interleaved else max(self.length - shift, 0)
            direction = ", going backwards," if stride < 0 else ""
            relation = f"start {abs(stride)} apart{direction} and share {_format_count(shared_count, 'cell')}"
            yield f"along axis {axis}, neighbours {relation if stride else 'are the same cells'}"


def _format_count(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' * (count != 1)}"


def _render_rect(left: float, right: float, top: float, height: float, fill: str) -> str:
    left, right = round(left, 1), round(right, 1)  # avoids seams between adjacent rectangles
    size = f'width="{max(right - left, 1):.1f}" height="{height:.1f}"'
    return f'<rect x="{left:.1f}" y="{top:.1f}" {size} fill="{fill}"/>'


def _render_text(x: float, y: float, content: object, anchor: str = "middle", fill: str = "currentColor") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{fill}">{content}</text>'


def _select_bin_colour(mean_reads: float, max_mean_reads: float) -> str:
    if mean_reads > 1:
        return f"hsl(32,90%,{90 - 38 * mean_reads / max_mean_reads:.0f}%)"
    return _BLUE if mean_reads else _GREY


def _render_histogram(
    edges: list[int], reads: list[int] | None, get_x: Callable[[int], float], top: int
) -> Iterator[str]:
    if reads is None:
        yield _render_text(_PANEL_WIDTH / 2, top + 14, "too many to count")
        return
    means = [count / (stop - start) for count, (start, stop) in zip(reads, pairwise(edges), strict=True)]
    for mean, run in groupby(range(len(means)), means.__getitem__):
        bins = list(run)
        left, right = get_x(edges[bins[0]]), get_x(edges[bins[-1] + 1])
        label = f"{mean:.0f}" if mean % 1 == 0 else f"{mean:.3g}"
        # A bin with gaps too narrow to draw is shorter, to distinguish it from a full bin and from an unread one.
        height = 20 if mean == 0 or mean >= 1 else 4 + 12 * mean
        fill = _select_bin_colour(mean, max(means))
        yield _render_rect(left, right, top + 20 - height, height, fill)
        if right - left > _CHARACTER_WIDTH * len(label) + 2 and height == 20:
            yield _render_text((left + right) / 2, top + 14, label, fill="#111" if mean else "currentColor")


def _render_panel(
    rows: Rows, offset: int, storage: int | None, bars: list[Bar], low: int, high: int, margin: int
) -> str:
    """An SVG of the storage from `low` to `high`: `bars`, a histogram of the reads of all rows, and axis ticks."""

    def get_x(index: int) -> float:
        return _PANEL_WIDTH * (index - low) / (high - low)

    parts = []
    spacing = abs(rows.step)
    for line, (label, start, stop) in enumerate(bars):
        top = line * _LINE_HEIGHT + 2
        parts.append(_render_text(-8, top + 10, label, "end"))
        if spacing == 1:
            parts.append(_render_rect(get_x(start), get_x(stop), top, 12, _BLUE))
        else:
            parts.append(_render_rect(get_x(start), get_x(stop), top + 5, 2, _BLUE))
            marked_indices = range(start, stop, spacing) if rows.length <= _MAX_MARKED_ELEMENTS else (start, stop - 1)
            parts += [_render_rect(get_x(index), get_x(index + 1), top, 12, _BLUE) for index in marked_indices]

    # Rows start and stop on multiples of `bin_width`, so bins of that width have exact counts.
    bin_width = math.gcd(rows.length, *rows.starts.stride) if spacing == 1 else 1
    bin_width *= ceil_div(high - low, bin_width * _MAX_BIN_COUNT)
    min_index = offset - rows.layout.negative_extent
    inner_edges = {*range(low + (min_index - low) % bin_width, high, bin_width), min_index + rows.layout.extent}
    edges = sorted({low, high, *(edge for edge in inner_edges if low < edge < high)})
    top = len(bars) * _LINE_HEIGHT + 4
    parts += [
        _render_text(-8, top + 14, "reads", "end"),
        *_render_histogram(edges, count_reads(rows.layout, offset, edges), get_x, top),
    ]

    tick_label_width = _CHARACTER_WIDTH * (len(str(high)) + 1)
    ticks: list[int] = []
    for index in (low, high, *(bar.start for bar in bars), *(bar.stop for bar in bars)):
        if all(abs(get_x(index) - get_x(other)) >= tick_label_width for other in ticks):
            ticks.append(index)
            parts += [
                _render_rect(get_x(index), get_x(index), top + 20, 4, "currentColor"),
                _render_text(get_x(index), top + 35, index),
            ]
    height = top + 40
    if storage is not None and low <= storage <= high:
        end_x = get_x(storage)
        height += 14
        parts.append(f'<path d="M{end_x:.1f} 0V{top + 24}" stroke="{_RED}" stroke-width="2" stroke-dasharray="4 2"/>')
        parts.append(
            _render_text(
                end_x, top + 49, f"storage ends at {storage}", "end" if end_x > _PANEL_WIDTH / 2 else "start", _RED
            )
        )
    width = margin + _PANEL_WIDTH + tick_label_width
    frame = f'width="{width}" viewBox="{-margin} 0 {width} {height}" font-size="11" shape-rendering="crispEdges"'
    return f'<svg {frame} style="max-width:100%;vertical-align:top">{"".join(parts)}</svg>'


def render_bars(layout: Layout, offset: int, storage_size: int, storage: int | None) -> list[str]:
    if layout.size == 0:
        return []
    rows = Rows.from_layout(layout)
    count = rows.starts.size
    if count <= _FIRST_ROW_COUNT + _LAST_ROW_COUNT:
        groups = {"rows": range(count)}
    else:
        groups = {"first rows": range(_FIRST_ROW_COUNT), "last rows": range(count - _LAST_ROW_COUNT, count)}
    bar_groups = {title: [rows.get_bar(row, offset) for row in group] for title, group in groups.items()}
    labels = ["reads", str(storage_size), *(bar.label for group in bar_groups.values() for bar in group)]
    margin = _CHARACTER_WIDTH * max(map(len, labels)) + 10

    lines = [f"{'' if line else 'rows':9}{sentence}" for line, sentence in enumerate(rows.describe_rows())]
    lines.append("\n<b>storage</b> (mean reads of a cell; grey: not read; low: under 1; orange: over 1)")
    lines.append(_render_panel(rows, offset, storage, [], 0, storage_size, margin))
    for title, group in bar_groups.items():
        low, high = min(bar.start for bar in group), max(bar.stop for bar in group)
        # Include the end of the storage if that at most doubles the displayed range.
        if storage is not None and low - (high - low) <= storage <= high + (high - low):
            low, high = min(low, storage), max(high, storage)
        lines += [f"<b>{title}</b>", _render_panel(rows, offset, storage, group, low, high, margin)]
    return lines
