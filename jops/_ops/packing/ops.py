"""`Pack` and `Unpack`, which convert between padded and packed sequences. Each is the transpose of the other."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jops._checks.poison import poison_gradient, poison_value
from jops._common.indexing import gather_or_fill
from jops._common.sizes import Size
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import Op
from jops._ops.repeat.ops import RunIds, compute_positions
from jops._ops.shared.ops import FillOp


def compute_row_origins(offsets: Array, max_length: Size, side: str, truncated_side: str | None) -> Array:
    """The flat index that corresponds to column 0 of each padded row. With left padding, it may be negative."""
    start_aligned = offsets[:-1]
    end_aligned = offsets[1:] - max_length
    if truncated_side in (side, None):
        return end_aligned if side == "left" else start_aligned
    if side == "left":
        return jnp.minimum(start_aligned, end_aligned)
    return jnp.maximum(start_aligned, end_aligned)


def compute_flat_indices(
    offsets: Array, size: Size, max_length: Size, side: str, truncated_side: str | None
) -> tuple[Array, Array]:
    """The flat index of each entry of the padded rows, and a mask that is false for padding and beyond `size`."""
    origins = compute_row_origins(offsets, max_length, side, truncated_side)
    indices = origins[:, None] + lax.iota(offsets.dtype, max_length)
    if side == "left":
        return jnp.maximum(indices, 0), (indices >= offsets[:-1, None]) & (indices < size)
    return indices, (indices < offsets[1:, None]) & (indices < size)


@dataclass(frozen=True)
class Pack(FillOp):
    """(x, fill, offsets): the concatenation of `offsets[i + 1] - offsets[i]` entries from each row `x[i]`.

    The rows are padded on `side`. If a sequence is longer than its row, its excess entries, which are on
    `truncated_side`, are `fill`. With `truncated_side=None`, no sequence is longer. Offsets may exceed `size`.
    """

    size: Size
    side: str
    truncated_side: str | None = None

    def abstract_eval(self, x: Any, fill: Any, offsets: Any) -> ShapeDtype:
        return ShapeDtype((self.size, *x.shape[2:]), x.dtype)

    def compute_reference(self, x: Array, fill: Array, offsets: Array) -> Array:
        row_count, max_length = x.shape[:2]
        rows = RunIds(self.size)(offsets)
        origins = compute_row_origins(offsets, max_length, self.side, self.truncated_side)
        columns = compute_positions(rows, jnp.append(origins, 0))
        if self.truncated_side == "left":
            # Entries that precede column 0 are masked like those that follow the last column.
            columns = jnp.where(columns < 0, max_length, columns)
        indices = rows * max_length + jnp.minimum(columns, max_length)
        is_valid = (rows < row_count) & (columns < max_length)
        return gather_or_fill(lax.collapse(x, 0, 2), 0, indices, is_valid, fill)

    def get_transpose_op(self, x: Any, fill: Any, offsets: Any) -> "Unpack":
        return Unpack(x.shape[1], self.side, self.truncated_side)


@dataclass(frozen=True)
class Unpack(FillOp):
    """(flat, fill, offsets): the inverse of `Pack`. A long sequence loses entries from `truncated_side`."""

    max_length: Size
    side: str
    truncated_side: str | None = None

    def abstract_eval(self, flat: Any, fill: Any, offsets: Any) -> ShapeDtype:
        return ShapeDtype((offsets.shape[0] - 1, self.max_length, *flat.shape[1:]), flat.dtype)

    def compute_reference(self, flat: Array, fill: Array, offsets: Array) -> Array:
        indices, is_valid = compute_flat_indices(
            offsets, flat.shape[0], self.max_length, self.side, self.truncated_side
        )
        return gather_or_fill(flat, 0, indices, is_valid, fill)

    def get_transpose_op(self, flat: Any, fill: Any, offsets: Any) -> Pack:
        return Pack(flat.shape[0], self.side, self.truncated_side)


@dataclass(frozen=True)
class PoisonedPacking(Op):
    """(x, fill, offsets, ok): the result of `inner`. Unless `ok` is true, it and its derivatives are poison.

    As a separate op, poison would take a pass of its own after a scatter.
    """

    inner: Pack | Unpack
    linear_operand_count = 2

    def abstract_eval(self, x: Any, fill: Any, offsets: Any, ok: Any) -> ShapeDtype:
        return self.inner.abstract_eval(x, fill, offsets)

    def compute_reference(self, x: Array, fill: Array, offsets: Array, ok: Array) -> Array:
        return poison_value(ok, self.inner(poison_gradient(ok, x), poison_gradient(ok, fill), offsets))

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Array:
        x, fill, offsets, ok = operands
        if operand_index == 1:
            return poison_value(ok, self.inner.transpose_operand(cotangent, operand_index, x, fill, offsets))
        transpose = PoisonedPacking(self.inner.get_transpose_op(x, fill, offsets))
        return transpose(cotangent, jnp.zeros((), cotangent.dtype), offsets, ok)
