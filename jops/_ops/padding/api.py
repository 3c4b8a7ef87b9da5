"""Padding with a constant value."""

from collections.abc import Sequence

from jax import Array

from jops import shapes
from jops._checks.assertions import Assertion
from jops._checks.casts import cast_fill_value, clamp_indices
from jops._checks.guard import GuardedResult
from jops._common.arguments import Int, Ints
from jops._common.operands import ArrayLike, Data
from jops._core.dispatch import jit_op
from jops._ops.padding.ops import DynamicPad, Pad
from jops.shapes._padding import PadParams, PadToParams, format_offset_error


def constant_pad_nd(x: Data, pad: Ints, value: ArrayLike = 0) -> Array:
    """Pad `x` with `value`. `pad` is a flat sequence of (before, after) widths, starting with the last axis.

    A negative width crops. `value` is cast to the dtype of `x`, and must be representable in it.

    >>> jops.constant_pad_nd(jnp.array([1, 2, 3]), (-1, 2), value=9).tolist()
    [2, 3, 9, 9]
    """
    return _compute_constant_pad_nd(shapes.constant_pad_nd.bind_arguments(x, pad, value))


def pad_to(
    x: Data, shape: Int | Sequence[Int | None], value: ArrayLike = 0, *, offset: Ints = 0, check: bool = True
) -> Array:
    """Pad `x` with `value` to `shape`, so that `x` starts at `offset`. `None` in `shape` keeps the size of an axis.

    `offset` is one integer per axis, or one for all axes, and may be traced. It is an error if `x` would extend
    outside the result. With `check=False`, the offset is clamped instead.

    >>> jops.pad_to(jnp.array([[1, 2]]), (None, 5), offset=(0, 2)).tolist()
    [[0, 0, 1, 2, 0]]
    """
    return _compute_pad_to(shapes.pad_to.bind_arguments(x, shape, value, offset=offset, check=check))


def pad_to_multiple(x: Data, multiple: Ints, axis: Ints = -1, value: ArrayLike = 0) -> Array:
    """Pad the end of each axis in `axis` with `value`, until its size is a multiple of `multiple`.

    `multiple` is one integer per axis in `axis`, or one for all of them.

    >>> jops.pad_to_multiple(jnp.zeros((2, 30, 50, 96)), 7, axis=(1, 2)).shape
    (2, 35, 56, 96)
    """
    return _compute_pad_to_multiple(shapes.pad_to_multiple.bind_arguments(x, multiple, axis, value))


def _compute_pad(x: Array, value: Array, params: PadParams) -> GuardedResult:
    fill, cast_check = cast_fill_value("value", value, x.dtype)
    return GuardedResult(Pad(params.widths), x, fill, value=cast_check)


_compute_constant_pad_nd = jit_op("constant_pad_nd")(_compute_pad)
_compute_pad_to_multiple = jit_op("pad_to_multiple")(_compute_pad)


@jit_op("pad_to")
def _compute_pad_to(x: Array, value: Array, offsets: tuple[Array, ...], params: PadToParams) -> GuardedResult:
    fill, cast_check = cast_fill_value("value", value, x.dtype)
    clamped_offsets = []
    bounds_checks = []
    for axis, offset in enumerate(offsets):
        max_offset = params.shape[axis] - x.shape[axis]
        clamped_offset, is_in_bounds = clamp_indices(offset, 0, max_offset)
        clamped_offsets.append(clamped_offset)
        bounds_checks.append(Assertion(is_in_bounds, format_offset_error("{}", axis, max_offset), [offset]))
    return GuardedResult(DynamicPad(params.shape), x, fill, *clamped_offsets, offset=bounds_checks, value=cast_check)
