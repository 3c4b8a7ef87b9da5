"""The dimensions of a triangle of a rectangular matrix."""

from typing import NamedTuple, Self

from jax.core import max_dim, min_dim

from jops._common.sizes import Size


class Triangle(NamedTuple):
    """A triangle of a `rows` by `cols` matrix.

    A lower triangle has empty rows, then a trapezoid whose rows grow by one element, then full rows. An upper
    triangle is the lower triangle of the matrix with both axes reversed, in reverse order.

    Attributes:
        diagonal: The diagonal offset of the lower triangle, clamped to the matrix.
        first_row: The first row of the lower triangle that is not empty.
        first_full_row: The first row of the lower triangle that has `cols` elements, or `rows` if there is none.
    """

    rows: Size
    cols: Size
    upper: bool
    diagonal: Size
    first_row: Size
    first_full_row: Size

    @classmethod
    def from_offset(cls, rows: Size, cols: Size, offset: Size, upper: bool) -> Self:
        lower_offset = cols - rows - offset if upper else offset
        diagonal = min_dim(max_dim(lower_offset, -rows), cols)
        first_row = max_dim(-diagonal, 0)
        first_full_row = min_dim(max_dim(cols - 1 - diagonal, first_row), rows)
        return cls(rows, cols, upper, diagonal, first_row, first_full_row)

    @property
    def first_row_length(self) -> Size:
        return max_dim(self.diagonal, 0) + 1

    @property
    def trapezoid_height(self) -> Size:
        return self.first_full_row - self.first_row

    @property
    def trapezoid_size(self) -> Size:
        height = self.trapezoid_height
        return height * self.first_row_length + height * (height - 1) // 2

    @property
    def full_row_count(self) -> Size:
        return self.rows - self.first_full_row

    @property
    def size(self) -> Size:
        # JAX cannot always prove that a symbolic size is not negative.
        return max_dim(self.trapezoid_size + self.full_row_count * self.cols, 0)
