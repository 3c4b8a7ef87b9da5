"""Shape rules of `unfold`, `fold`, `im2col` and `col2im`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import max_dim

from jops._common.arguments import (
    Ints,
    as_axes,
    as_choice,
    as_ints,
    as_shape,
    as_size,
    broadcast_to_axes,
    is_sequence,
    validate_element_count,
)
from jops._common.dtypes import get_accumulation_dtype, get_dtype_kind, get_mean_dtype
from jops._common.operands import Operand, as_array, as_array_of_dtype, as_array_or_key, as_fill_value
from jops._common.sizes import Shape, Size, ceil_div, is_provably_true
from jops._common.windows import Windows
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.shape_rule import shape_rule
from jops.errors import ArgumentError, ShapeError

type Padding = Ints | str | Sequence[Ints | str]

_PADDING_MODES = ("constant", "reflect", "edge", "wrap")


@dataclass(frozen=True)
class WindowParams:
    windows: tuple[Windows, ...]


@dataclass(frozen=True)
class UnfoldParams:
    windows: tuple[Windows, ...]
    padding_mode: str


@dataclass(frozen=True)
class FoldParams:
    windows: tuple[Windows, ...]
    reduce: str
    dtype: np.dtype


def _broadcast_sizes(name: str, values: Any, axis_count: int, min_value: int) -> list[Size]:
    return [as_size(name, value, min_value) for value in broadcast_to_axes(name, values, axis_count)]


def _broadcast_padding(padding: Any, axis: Ints) -> tuple[Any, ...]:
    """One entry per axis. If `axis` is a tuple, a flat tuple is per axis, and `[(before, after)]` applies to all."""
    if not is_sequence(axis):
        return (padding,)
    axis_count = len(as_ints("axis", axis))
    if is_sequence(padding) and len(padding) == 1 and is_sequence(padding[0]):
        return (padding[0],) * axis_count
    return broadcast_to_axes("padding", padding, axis_count)


def _compute_named_padding(window: Windows, padding: str) -> tuple[Size, Size]:
    as_choice("padding", padding, ("same", "causal", "cover"))
    if padding == "causal":
        return max_dim(window.span - 1, 0), 0
    if padding == "same":
        last_start = (ceil_div(window.length, window.step) - 1) * window.step
        total = max_dim(last_start + window.span - window.length, 0)
        return total // 2, total - total // 2
    last_start = ceil_div(max_dim(window.length - window.span, 0), window.step) * window.step
    return 0, last_start + window.span - window.length


def _parse_explicit_padding(padding: Ints) -> tuple[Size, Size]:
    widths = as_shape("padding", padding)
    if is_sequence(padding) and len(widths) != 2:
        raise ShapeError(f"padding of an axis must be an int, a (before, after) pair or a name; got padding={padding}.")
    return widths[0], widths[-1]


def _add_padding(window: Windows, padding: Any) -> Windows:
    """Add `padding` to a `window` whose `length` is unpadded."""
    before, after = (
        _compute_named_padding(window, padding) if isinstance(padding, str) else _parse_explicit_padding(padding)
    )
    padded_length = before + window.length + after
    validate_element_count(f"axis {window.axis}", padded_length)
    return window._replace(length=padded_length, before=before, after=after)


def _count_windows(window: Windows, padding: Any, array_name: str) -> Size:
    length = window.unpadded_length
    if isinstance(padding, str):
        if padding == "cover" and length != 0:
            return ceil_div(max_dim(length - window.span, 0), window.step) + 1
        return ceil_div(length, window.step)
    if window.span > window.length:
        raise ShapeError(
            f"a window of size={window.size} and dilation={window.dilation} spans {window.span} elements, but axis "
            f"{window.axis} of {array_name} has {length}, or {window.length} with padding={padding}. "
            "Use a smaller window, or more padding, such as padding='cover'."
        )
    return (window.length - window.span) // window.step + 1


def bind_windows(
    shape: Shape,
    axis: Ints,
    size: Ints,
    step: Ints,
    dilation: Ints,
    padding: Padding,
    min_size: int,
    array_name: str = "x",
) -> tuple[Windows, ...]:
    """Validate the arguments that describe windows of an array of `shape`, and return one `Windows` per axis."""
    axes = as_axes(axis, len(shape))
    sizes = _broadcast_sizes("size", size, len(axes), min_size)
    steps = _broadcast_sizes("step", step, len(axes), 1)
    dilations = _broadcast_sizes("dilation", dilation, len(axes), 1)
    paddings = _broadcast_padding(padding, axis)
    windows = []
    for i, array_axis in enumerate(axes):
        window = Windows(array_axis, shape[array_axis], count=0, size=sizes[i], step=steps[i], dilation=dilations[i])
        window = _add_padding(window, paddings[i])
        count = _count_windows(window, paddings[i], array_name)
        windows.append(window._replace(count=count).canonicalize_strides())
    return tuple(windows)


def resize_axes(shape: Shape, sizes: dict[int, Size]) -> tuple[Shape, tuple[int | None, ...]]:
    """`shape` with new `sizes` along some axes, and an `OutSharding` that replicates those axes."""
    resized_shape = tuple([sizes.get(axis, size) for axis, size in enumerate(shape)])
    return resized_shape, tuple([None if axis in sizes else axis for axis in range(len(shape))])


def _validate_padding_mode(padding_mode: str, fill_value: Operand, windows: Sequence[Windows]) -> None:
    if as_choice("padding_mode", padding_mode, _PADDING_MODES) == "constant":
        return
    is_default_fill = isinstance(fill_value, int | float | np.number) and fill_value == 0
    if not is_default_fill:
        raise ArgumentError(
            f"fill_value requires padding_mode='constant'; got fill_value={fill_value} with "
            f"padding_mode={padding_mode!r}. Omit one of them."
        )
    for window in windows:
        if (window.before, window.after) != (0, 0) and window.unpadded_length < 1:
            raise ShapeError(
                f"padding_mode={padding_mode!r} copies elements of x, but axis {window.axis} is empty; got padding of "
                f"({window.before}, {window.after}) for it. Pass padding_mode='constant', or padding=0."
            )


@shape_rule("x")
def unfold(
    x: Operand,
    axis: Ints,
    size: Ints,
    step: Ints = 1,
    *,
    dilation: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "constant",
    fill_value: Operand = 0,
) -> BoundArguments:
    array = as_array_or_key("x", x)
    fill = as_fill_value("fill_value", fill_value, array.dtype)
    if not array.shape and as_ints("axis", axis) in ((0,), (-1,)):
        # As in PyTorch, a scalar is an axis of length 1, and the result is its first window.
        windows = bind_windows((1,), axis, size, step, dilation, padding, min_size=0)
        shape: Shape = ()
        out_sharding: tuple[int | None, ...] = ()
    else:
        windows = bind_windows(array.shape, axis, size, step, dilation, padding, min_size=0)
        shape, out_sharding = resize_axes(array.shape, {window.axis: window.count for window in windows})
    _validate_padding_mode(padding_mode, fill_value, windows)
    params = UnfoldParams(windows, padding_mode)
    result = ShapeDtype(shape + tuple([window.size for window in windows]), array.dtype)
    return BoundArguments.create(
        result, (array, fill), params, runtime_checks={"fill_value": True}, out_sharding=out_sharding
    )


def _bind_fold_length(window: Windows, length: Any, padding: Any) -> Windows:
    """Set the length and the padding of a `window` whose `count` and `size` are known."""
    covered_length = 0 if window.count == 0 else window.last_start + window.span
    if length is not None:
        window = _add_padding(window._replace(length=as_size("length", length)), padding)
        if not is_provably_true(lambda: window.length >= covered_length) and window.length < covered_length:
            raise ShapeError(
                f"length must be at least {covered_length - window.before - window.after}, which {window.count} "
                f"windows of size {window.size} cover at step={window.step}; got length={length}. "
                "Increase length, or pass the padding that was passed to unfold."
            )
    elif isinstance(padding, str):
        raise ArgumentError(
            f"length is required when padding={padding!r}; got length=None. Pass the unpadded length of the axis."
        )
    else:
        window = _add_padding(window._replace(length=0), padding)
        if covered_length < window.length:
            raise ShapeError(
                f"padding must not exceed the {covered_length} elements that the windows cover; got padding={padding}."
            )
        window = window._replace(length=covered_length)
    validate_element_count(f"axis {window.axis} of the result", covered_length)
    return window.canonicalize_strides()


def _bind_weights(weights: Operand, window_shape: Shape, result_dtype: np.dtype) -> Any:
    is_complex = get_dtype_kind(result_dtype) == "c" and get_dtype_kind(as_array("weights", weights).dtype) == "c"
    dtype = result_dtype if is_complex else jnp.finfo(get_accumulation_dtype(result_dtype)).dtype
    array = as_array_of_dtype("weights", weights, dtype)
    if array.shape != window_shape:
        raise ShapeError(f"weights must have the shape of a window, {window_shape}; got shape {array.shape}.")
    return array


@shape_rule("windows")
def fold(
    windows: Operand,
    axis: Ints,
    step: Ints = 1,
    *,
    length: Ints | None = None,
    dilation: Ints = 1,
    padding: Padding = 0,
    reduce: str = "sum",
    weights: Operand | None = None,
    check: bool = True,
) -> BoundArguments:
    array = as_array("windows", windows)
    axis_count = len(as_ints("axis", axis))
    result_rank = len(array.shape) - axis_count
    if result_rank < axis_count:
        raise ShapeError(
            f"windows must have at least {2 * axis_count} axes for axis={axis}; got shape {array.shape}. Each folded "
            "axis needs an axis that indexes the windows and a trailing axis for their elements, as unfold returns."
        )
    window_shape = array.shape[result_rank:]
    axes = as_axes(axis, result_rank, array_name="the result")
    steps = _broadcast_sizes("step", step, axis_count, 1)
    dilations = _broadcast_sizes("dilation", dilation, axis_count, 1)
    lengths = broadcast_to_axes("length", length, axis_count)
    paddings = _broadcast_padding(padding, axis)
    geometry = []
    for i, result_axis in enumerate(axes):
        window = Windows(result_axis, 0, array.shape[result_axis], window_shape[i], steps[i], dilations[i])
        geometry.append(_bind_fold_length(window, lengths[i], paddings[i]))

    result_lengths = {window.axis: window.unpadded_length for window in geometry}
    shape, out_sharding = resize_axes(array.shape[:result_rank], result_lengths)
    as_choice("reduce", reduce, ("sum", "mean"))
    dtype = get_mean_dtype(array.dtype) if reduce == "mean" or weights is not None else array.dtype
    weights_array = None if weights is None else _bind_weights(weights, window_shape, dtype)
    return BoundArguments.create(
        ShapeDtype(shape, dtype),
        (array, weights_array),
        FoldParams(tuple(geometry), reduce, dtype),
        runtime_checks={"windows": check},
        out_sharding=out_sharding,
    )


@shape_rule("x")
def im2col(x: Operand, size: Ints, step: Ints = 1, *, dilation: Ints = 1, padding: Padding = 0) -> BoundArguments:
    array = as_array_or_key("x", x)
    rank = len(array.shape)
    if rank < 3 or (is_sequence(size) and len(as_ints("size", size)) != rank - 2):
        raise ShapeError(
            "x must have shape (batch, channels, *spatial), and size one entry per spatial axis; "
            f"got shape {array.shape} and size={size}. Use x[None] to add a batch axis."
        )
    windows = bind_windows(array.shape, range(2, rank), size, step, dilation, padding, min_size=1)
    tap_count = math.prod(window.size for window in windows)
    window_count = math.prod(window.count for window in windows)
    result = ShapeDtype((array.shape[0], array.shape[1] * tap_count, window_count), array.dtype)
    return BoundArguments.create(result, (array,), WindowParams(windows), out_sharding=(0,))


@shape_rule("columns")
def col2im(
    columns: Operand, shape: Ints, size: Ints, step: Ints = 1, *, dilation: Ints = 1, padding: Padding = 0
) -> BoundArguments:
    array = as_array("columns", columns)
    spatial_shape = as_shape("shape", shape)
    axes = range(2, 2 + len(spatial_shape))
    windows = bind_windows(
        (0, 0, *spatial_shape), axes, size, step, dilation, padding, min_size=1, array_name="the result"
    )
    tap_count = math.prod(window.size for window in windows)
    window_count = math.prod(window.count for window in windows)
    if len(array.shape) != 3 or array.shape[1] % tap_count != 0 or array.shape[2] != window_count:
        raise ShapeError(
            f"columns must have shape (batch, channels * {tap_count}, {window_count}) for shape={spatial_shape} and "
            f"size={size}; got shape {array.shape}. Check that shape has one length per spatial axis."
        )
    result = ShapeDtype((array.shape[0], array.shape[1] // tap_count, *spatial_shape), array.dtype)
    return BoundArguments.create(
        result, (array,), WindowParams(windows), runtime_checks={"columns": True}, out_sharding=(0,)
    )
