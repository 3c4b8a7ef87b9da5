"""A strided view along one axis, its transpose, and the write through it.

The operand `start` is the lowest storage index that the view reads. It may be an array with one view per entry, so
that a `vmap` over offsets is a single gather.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.dtypes import get_accumulation_dtype
from jops._common.indexing import gather_rows
from jops._common.layout import Layout
from jops._common.sizes import Shape, Size, ceil_div, get_index_dtype, replace_dims
from jops._core.bits import apply_bit_exact
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import AxisOp, Op
from jops._ops.shared.ops import ScatterRows


@dataclass(frozen=True)
class View(AxisOp):
    """(x, start): `x` with `axis` replaced by the axes of `start`, followed by those of `layout`."""

    layout: Layout
    linear_operand_count = 1

    def abstract_eval(self, x: Any, start: Any) -> ShapeDtype:
        return ShapeDtype(replace_dims(x.shape, self.axis, start.shape + self.layout.shape), x.dtype)

    def compute_reference(self, x: Array, start: Array) -> Array:
        indices = _compute_storage_indices(start, self.layout)
        elements = apply_bit_exact(lambda x: gather_rows(x, self.axis, indices, 1), x)
        return elements.squeeze(self.axis + indices.ndim)

    def get_transpose_op(self, x: Any, start: Any) -> Op:
        return ViewSum(self.axis, self.layout, x.shape[self.axis])

    def get_batched_op(self, is_batched: tuple[bool, ...]) -> tuple[Op, int] | None:
        if is_batched == (False, True):
            return self, self.axis
        return super().get_batched_op(is_batched)


@dataclass(frozen=True)
class ViewSum(AxisOp):
    """(values, start): the transpose of `View`. Each of `length` elements is the sum of the `values` that map to it."""

    layout: Layout
    length: Size
    linear_operand_count = 1

    def abstract_eval(self, values: Any, start: Any) -> ShapeDtype:
        view_ndim = len(start.shape) + len(self.layout.shape)
        return ShapeDtype(replace_dims(values.shape, self.axis, (self.length,), view_ndim), values.dtype)

    def compute_reference(self, values: Array, start: Array) -> Array:
        shape, dtype = self.abstract_eval(values, start)
        if values.size == 0:
            return jnp.zeros_like(values, shape=shape)
        indices = _compute_storage_indices(start, self.layout)
        elements = jnp.expand_dims(values.astype(get_scatter_add_dtype(dtype)), self.axis + indices.ndim)
        zeros = jnp.zeros_like(elements, shape=shape)
        return ScatterRows(self.axis, "sum")(zeros, indices, elements).astype(dtype)

    def get_transpose_op(self, values: Any, start: Any) -> Op:
        return View(self.axis, self.layout)


@dataclass(frozen=True)
class ViewUpdate(AxisOp):
    """(x, values, start): `x` with `values` written through a view that does not overlap."""

    layout: Layout
    linear_operand_count = 2
    is_data_movement = True

    def abstract_eval(self, x: Any, values: Any, start: Any) -> ShapeDtype:
        return ShapeDtype(x.shape, x.dtype)

    def compute_reference(self, x: Array, values: Array, start: Array) -> Array:
        indices = _compute_storage_indices(start, self.layout)
        return ScatterRows(self.axis, None)(x, indices, jnp.expand_dims(values, self.axis + indices.ndim))

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Array:
        _, values, start = operands
        if operand_index == 0:
            return self(cotangent, jnp.zeros(values.shape, cotangent.dtype), start)
        return View(self.axis, self.layout)(cotangent, start)


def broadcast_scalar(value: Array, shape: Shape) -> Array:
    """A bit-exact `jnp.broadcast_to`, whose gradient is accumulated in at least 32 bits."""
    return View(0, Layout(shape, (0,) * len(shape)))(value[None], np.int32(0))


def get_scatter_add_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which a scatter accumulates `dtype`. XLA cannot add bools."""
    return np.dtype(np.int32) if dtype == np.bool_ else get_accumulation_dtype(dtype)


def _compute_flat_indices(offset: Array, layout: Layout) -> Array:
    """`offset + sum(i[d] * stride[d])`, with shape `offset.shape + layout.shape`."""
    shape = offset.shape + layout.shape
    indices = lax.broadcast_in_dim(offset, shape, range(offset.ndim))
    for axis, stride in enumerate(layout.stride, offset.ndim):
        indices += lax.broadcasted_iota(offset.dtype, shape, axis) * jnp.asarray(stride, offset.dtype)
    return indices


def _compute_storage_indices(start: Array, layout: Layout) -> Array:
    # The stride of an axis of size 1 is arbitrary, and may overflow the index dtype.
    layout = Layout.from_axes((size, 0 if size == 1 else stride) for size, stride in layout.axes)
    return _compute_flat_indices(start + layout.negative_extent, layout)


# Building blocks of the faster implementations, of windows as well as views


def gather_view(x: Array, axis: int, start: Array, layout: Layout) -> Array:
    """Read a view with one gather index per contiguous row."""
    row_starts, row_length = layout.merge_axes().split_rows()
    rows = gather_rows(x, axis, _compute_flat_indices(start + layout.negative_extent, row_starts), row_length)
    return rows.reshape(replace_dims(x.shape, axis, start.shape + layout.shape))


def scatter_view(x: Array, axis: int, start: Array, layout: Layout, values: Array, adds: bool) -> Array:
    """Write `values` into `x`, or add them if `adds`, with one index per row. `layout` has no negative stride."""
    row_starts, row_length = layout.split_rows()
    rows = values.reshape(replace_dims(x.shape, axis, (*start.shape, *row_starts.shape, row_length)))
    return ScatterRows(axis, "sum" if adds else None)(x, _compute_flat_indices(start, row_starts), rows)


@dataclass(frozen=True)
class Transpose(Op):
    """(x): `x` with `reversed_axes` reversed, and then `permutation` applied. Both count from `first_axis`."""

    first_axis: int
    permutation: tuple[int, ...]
    reversed_axes: tuple[int, ...] = ()

    def _get_full_permutation(self, ndim: int) -> list[int]:
        permuted_axes = [self.first_axis + axis for axis in self.permutation]
        return [*range(self.first_axis), *permuted_axes, *range(self.first_axis + len(permuted_axes), ndim)]

    def abstract_eval(self, x: Any) -> ShapeDtype:
        return ShapeDtype(tuple(x.shape[axis] for axis in self._get_full_permutation(len(x.shape))), x.dtype)

    def compute_reference(self, x: Array) -> Array:
        reversed_axes = [self.first_axis + axis for axis in self.reversed_axes]
        return apply_bit_exact(lambda x: lax.rev(x, reversed_axes).transpose(self._get_full_permutation(x.ndim)), x)


@dataclass(frozen=True)
class BroadcastSum(Op):
    """(values): the sum along an `axis` that a view broadcasts."""

    axis: int

    def abstract_eval(self, values: Any) -> ShapeDtype:
        return ShapeDtype(replace_dims(values.shape, self.axis, ()), values.dtype)

    def compute_reference(self, values: Array) -> Array:
        return jnp.sum(values, self.axis, values.dtype)


@dataclass(frozen=True)
class OverlapAdd(Op):
    """(rows): the sum of the rows, with row `i` shifted by `i * step`. `axis` indexes the rows, `axis + 1` a row."""

    axis: int
    step: int

    def get_row_count(self, rows: Any) -> Size:
        return rows.shape[self.axis]

    def get_row_length(self, rows: Any) -> Size:
        return rows.shape[self.axis + 1]

    def get_chunk_count(self, rows: Any) -> Size:
        """The number of chunks of `step` elements in a row."""
        return ceil_div(self.get_row_length(rows), self.step)

    def get_output_length(self, rows: Any) -> Size:
        return (self.get_row_count(rows) - 1) * self.step + self.get_row_length(rows)

    def abstract_eval(self, rows: Any) -> ShapeDtype:
        return ShapeDtype(replace_dims(rows.shape, self.axis, (self.get_output_length(rows),), 2), rows.dtype)

    def compute_reference(self, rows: Array) -> Array:
        zeros = jnp.zeros_like(rows, shape=self.abstract_eval(rows).shape)
        starts = lax.iota(get_index_dtype(self.get_output_length(rows)), self.get_row_count(rows)) * self.step
        return ScatterRows(self.axis, "sum")(zeros, starts, rows)
