"""Shape rules of the padding ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jops._common.arguments import Int, Ints, as_axes, as_ints, as_size, broadcast_to_axes, copy_to_host, is_sequence
from jops._common.operands import Operand, as_array_of_dtype, as_array_or_key, as_fill_value, as_index, is_traced
from jops._common.sizes import Shape, Size, are_static, ceil_div, get_index_dtype
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.shape_rule import shape_rule
from jops.errors import ArgumentError, ShapeError

# One `(before, after)` pair per axis, starting with axis 0.
type Widths = tuple[tuple[Size, Size], ...]


@dataclass(frozen=True)
class PadParams:
    widths: Widths


@dataclass(frozen=True)
class PadToParams:
    shape: Shape


@lru_cache(maxsize=1024)
def _parse_pad_widths(pad: Shape, shape: Shape) -> Widths:
    if len(pad) % 2 or len(pad) > 2 * len(shape):
        raise ShapeError(
            f"pad must have an even length of at most {2 * len(shape)} for x of shape {shape}; got pad={pad}. "
            "Pass a flat sequence of (before, after) widths, last axis first."
        )
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    widths = ((0, 0),) * (len(shape) - len(pairs)) + tuple(reversed(pairs))
    for axis, (size, (before, after)) in enumerate(zip(shape, widths, strict=True)):
        if min(size + before + after, size + before, size + after) < 0:
            raise ShapeError(
                f"pad={pad} crops more than the {size} elements on axis {axis} of x. Crop at most {size} elements."
            )
    return widths


def _bind_pad_arguments(x: Any, widths: Widths, value: Any) -> BoundArguments:
    shape = tuple([size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)])
    return BoundArguments.create(
        ShapeDtype(shape, x.dtype),
        (x, as_fill_value("value", value, x.dtype)),
        PadParams(widths),
        runtime_checks=dict(value=True),
        out_sharding=tuple(range(len(shape))),
    )


@shape_rule("x")
def constant_pad_nd(x: Operand, pad: Ints, value: Operand = 0) -> BoundArguments:
    array = as_array_or_key("x", x)
    if isinstance(pad, tuple | list) and pad and is_sequence(pad[0]):
        raise ArgumentError(
            f"pad must be flat, unlike the widths of jnp.pad; got pad={pad}. "
            "Pass a flat sequence of (before, after) widths, last axis first."
        )
    return _bind_pad_arguments(array, _parse_pad_widths(as_ints("pad", pad), array.shape), value)


@shape_rule("x")
def pad_to_multiple(x: Operand, multiple: Ints, axis: Ints = -1, value: Operand = 0) -> BoundArguments:
    array = as_array_or_key("x", x)
    axes = as_axes(axis, len(array.shape))
    widths = [(0, 0)] * len(array.shape)
    for padded_axis, axis_multiple in zip(axes, broadcast_to_axes("multiple", multiple, len(axes)), strict=True):
        size = array.shape[padded_axis]
        divisor = as_size("multiple", axis_multiple, min_value=1)
        widths[padded_axis] = (0, ceil_div(size, divisor) * divisor - size)
    return _bind_pad_arguments(array, tuple(widths), value)


def format_offset_error(offset: Any, axis: int, max_offset: Size) -> str:
    return f"offset={offset} puts x outside the result on axis {axis}. Pass an offset from 0 to {max_offset}."


def _as_offset(value: Any, axis: int, max_offset: Size, check: bool) -> Any:
    offset = as_index("offset", value)
    if check and not is_traced(offset) and not 0 <= offset <= max_offset:
        raise ShapeError(format_offset_error(offset, axis, max_offset))
    if type(offset) is int and offset == 0:
        return 0
    if type(offset) is int and are_static(max_offset):
        return min(max(offset, 0), max_offset)
    return as_array_of_dtype("offset", offset, get_index_dtype(max_offset))


def _as_padded_shape(shape: Any, x_shape: Shape) -> Shape:
    sizes = copy_to_host(shape) if is_sequence(shape) else (shape,)
    if len(sizes) != len(x_shape):
        raise ShapeError(
            f"shape must have one size per axis of x, which has shape {x_shape}; got shape={shape}. "
            "Pass None to keep the size of an axis."
        )
    padded_shape = tuple([x_shape[i] if size is None else as_size("shape", size) for i, size in enumerate(sizes)])
    if any(size < x_size for size, x_size in zip(padded_shape, x_shape, strict=True)):
        raise ShapeError(
            f"shape must be at least the shape of x, {x_shape}, on every axis; got shape={padded_shape}. "
            "Pass a larger shape, or slice x first."
        )
    return padded_shape


@shape_rule("x")
def pad_to(
    x: Operand, shape: Int | Sequence[Int | None], value: Operand = 0, *, offset: Ints = 0, check: bool = True
) -> BoundArguments:
    array = as_array_or_key("x", x)
    padded_shape = _as_padded_shape(shape, array.shape)
    offsets = [
        _as_offset(axis_offset, axis, padded_shape[axis] - array.shape[axis], check)
        for axis, axis_offset in enumerate(broadcast_to_axes("offset", offset, len(padded_shape)))
    ]
    return BoundArguments.create(
        ShapeDtype(padded_shape, array.dtype),
        (array, as_fill_value("value", value, array.dtype), tuple(offsets)),
        PadToParams(padded_shape),
        runtime_checks=dict(offset=check and is_traced(offset), value=check),
        out_sharding=tuple(range(len(padded_shape))),
    )
