"""`explain` and its result, which describes a layout as text and as HTML."""

import math
from dataclasses import dataclass
from html import escape

from jops._common.arguments import Int, Ints, as_concrete_int, as_size
from jops._common.layout import Layout
from jops._core.shape_rule import validate_public_call
from jops._explain.pictures import MAX_BOX_COUNT, Grid, render_bars, render_boxes, unravel_index
from jops.errors import ArgumentError, ShapeError
from jops.shapes._views import as_layout, compute_required_storage

# A large layout shows this many leading rows and columns, an ellipsis, and the last row and column.
_LEADING_ROW_COUNT = 9
_LEADING_COLUMN_COUNT = 11

_READ_PLAN_DESCRIPTIONS = {
    "empty": "nothing to read",
    "slice": "one slice",
    "transpose": "a slice, transposed or reversed",
    "rows": "a gather of whole rows",
    "elements": "a gather of single elements",
}

_SUM_PLAN_DESCRIPTIONS = {
    "empty": "zeros",
    "pad": "a pad",
    "overlap-add": "an overlap-add of rows",
    "scatter rows": "a scatter of whole rows",
    "scatter elements": "a scatter of single elements",
}


def _abridge_range(count: int, leading_count: int) -> list[int | None]:
    return list(range(count)) if count <= leading_count + 2 else [*range(leading_count), None, count - 1]


@dataclass(frozen=True, repr=False)
class Explanation:
    """The result of `explain`. It prints as text, and Jupyter displays it as a diagram.

    Attributes:
        required_storage: The number of storage elements that the view needs.
        fits: Whether `storage` is at least `required_storage`; `None` if `storage` was not passed.
        contiguous: Whether the view is one slice of the storage, in order.
        overlaps: Whether two of its elements have the same storage index.
        gaps: Whether it skips a storage index between its lowest and its highest.
        plan: How jops reads it.
        gradient_plan: How jops sums its gradient.
    """

    layout: Layout
    offset: int
    storage: int | None
    required_storage: int
    fits: bool | None
    contiguous: bool
    overlaps: bool
    gaps: bool
    plan: str
    gradient_plan: str

    def _format_title(self) -> str:
        return f"shape={self.layout.shape}, stride={self.layout.stride}, offset={self.offset}"

    def _format_properties(self) -> dict[str, str]:
        verdict = "fits" if self.fits else "does NOT fit"
        suffix = "" if self.storage is None else f"; {verdict} in {self.storage}"
        traits = (
            "contiguous" if self.contiguous else "not contiguous",
            "overlaps" if self.overlaps else "no overlap",
            "has gaps" if self.gaps else "no gaps",
        )
        return {
            "storage": f"needs {self.required_storage} elements{suffix}",
            "layout": ", ".join(traits),
            "read as": self.plan,
            "gradient": self.gradient_plan,
        }

    def _build_grid(self) -> Grid:
        """The label of each displayed row, and the storage index of each of its elements. `None` is an ellipsis."""
        if self.layout.size == 0:
            return []
        *outer_axes, (column_count, column_stride) = self.layout.axes or [(1, 0)]
        columns = _abridge_range(column_count, _LEADING_COLUMN_COUNT)
        grid: Grid = []
        for row in _abridge_range(math.prod(count for count, _ in outer_axes), _LEADING_ROW_COUNT):
            if row is None:
                grid.append(("", [None] * len(columns)))
                continue
            index, distance = unravel_index(row, Layout.from_axes(outer_axes))
            row_start = self.offset + distance
            storage_indices = [None if column is None else row_start + column * column_stride for column in columns]
            grid.append((str(index) if index else "", storage_indices))
        return grid

    def __repr__(self) -> str:
        grid = self._build_grid()
        label_width = max((len(label) for label, _ in grid), default=0)
        width = max(len(str(self.required_storage - 1)), 3)
        properties = (f"{name:9}{description}" for name, description in self._format_properties().items())
        rows = (
            f"{label:>{label_width}} "
            + " ".join(f"{'...' if index is None else index:>{width}}" for index in storage_indices)
            for label, storage_indices in grid
        )
        return "\n".join([self._format_title(), *properties, *rows])

    def _repr_html_(self) -> str:
        lines = [
            f"<b>{escape(self._format_title())}</b>",
            *(f"{name:9}{description}" for name, description in self._format_properties().items()),
        ]
        storage_size = max(self.required_storage, self.storage or 0)
        if storage_size <= MAX_BOX_COUNT:
            lines += render_boxes(self.layout, self.offset, storage_size, self.storage, self._build_grid())
        else:
            lines += render_bars(self.layout, self.offset, storage_size, self.storage)
        return '<div style="font-family:monospace;white-space:pre;line-height:1.5">' + "\n".join(lines) + "</div>"


@validate_public_call
def explain(shape: Ints, stride: Ints | None, offset: Int = 0, *, storage: Int | None = None) -> Explanation:
    """Describe a strided layout: the storage it needs, its overlap and gaps, its indices, and how jops computes it.

    `storage` is the number of available elements, which is compared with the number needed. Jupyter displays the
    result as a diagram: numbered boxes if the storage is small, and a bar per row if it is large.

    >>> jops.explain((3, 4), (2, 1), offset=1, storage=8)
    shape=(3, 4), stride=(2, 1), offset=1
    storage  needs 9 elements; does NOT fit in 8
    layout   not contiguous, overlaps, no gaps
    read as  a gather of whole rows
    gradient an overlap-add of rows
    [0]   1   2   3   4
    [1]   3   4   5   6
    [2]   5   6   7   8
    """
    layout = as_layout(shape, stride)
    concrete_offset = as_concrete_int("offset", offset)
    if not layout.is_static:
        raise ShapeError(
            f"shape and stride must be concrete, not symbolic; got shape={layout.shape}, stride={layout.stride}."
        )
    storage_size = None if storage is None else as_size("storage", as_concrete_int("storage", storage))
    required_size = compute_required_storage(layout, concrete_offset)
    is_broadcast = layout.size > layout.drop_broadcast_axes().size
    overlaps = layout.has_overlap()
    if overlaps is None:
        raise ArgumentError(
            f"the overlap search exceeded its work limit for shape={layout.shape} with stride={layout.stride}. "
            "Pass fewer or shorter axes."
        )
    return Explanation(
        layout,
        concrete_offset,
        storage_size,
        required_size,
        fits=None if storage_size is None else required_size <= storage_size,
        contiguous=layout.select_read_plan() in ("empty", "slice") and not is_broadcast,
        overlaps=overlaps,
        gaps=layout.has_gaps(),
        plan=_READ_PLAN_DESCRIPTIONS[layout.select_read_plan()] + (", then a broadcast" if is_broadcast else ""),
        gradient_plan=("a sum over the broadcast axes, then " if is_broadcast else "")
        + _SUM_PLAN_DESCRIPTIONS[layout.select_sum_plan()],
    )
