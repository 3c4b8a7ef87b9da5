"""Ops that pad with a constant value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jops._common.sizes import Shape, Size
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import Op
from jops._ops.shared.ops import FillOp


def update_slice(target: Array, update: Array, offsets: Sequence[Any]) -> Array:
    return lax.dynamic_update_slice(target, update, offsets, allow_negative_indices=False)


@dataclass(frozen=True)
class Pad(FillOp):
    """(x, fill): `x` padded by one `(before, after)` pair of `widths` per axis. A negative width crops."""

    widths: tuple[tuple[Size, Size], ...]

    def abstract_eval(self, x: Any, fill: Any) -> ShapeDtype:
        shape = tuple(size + before + after for size, (before, after) in zip(x.shape, self.widths, strict=True))
        return ShapeDtype(shape, x.dtype)

    def compute_reference(self, x: Array, fill: Array) -> Array:
        return lax.pad(x, fill, [(before, after, 0) for before, after in self.widths])

    def get_transpose_op(self, x: Any, fill: Any) -> Op:
        return Pad(tuple((-before, -after) for before, after in self.widths))


@dataclass(frozen=True)
class DynamicPad(FillOp):
    """(x, fill, *offsets): an array of `shape` with `x` at `offsets`, one per axis, and `fill` elsewhere."""

    shape: Shape

    def abstract_eval(self, x: Any, fill: Any, *offsets: Any) -> ShapeDtype:
        return ShapeDtype(self.shape, x.dtype)

    def compute_reference(self, x: Array, fill: Array, *offsets: Array) -> Array:
        return update_slice(jnp.broadcast_to(fill, self.shape), x, offsets)

    def get_transpose_op(self, x: Any, fill: Any, *offsets: Any) -> Op:
        return DynamicSlice(x.shape)


@dataclass(frozen=True)
class DynamicSlice(Op):
    """(x, *offsets): the slice of `shape` at `offsets`. It is the transpose of `DynamicPad`."""

    shape: Shape
    linear_operand_count = 1
    is_data_movement = True

    def abstract_eval(self, x: Any, *offsets: Any) -> ShapeDtype:
        return ShapeDtype(self.shape, x.dtype)

    def compute_reference(self, x: Array, *offsets: Array) -> Array:
        return lax.dynamic_slice(x, offsets, self.shape, allow_negative_indices=False)

    def get_transpose_op(self, x: Any, *offsets: Any) -> Op:
        return DynamicPad(x.shape)
