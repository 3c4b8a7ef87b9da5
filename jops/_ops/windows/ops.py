"""`Unfold` and `Fold`: one strided view, or its transpose, for each axis that has windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jops._common.dtypes import get_accumulation_dtype
from jops._common.sizes import Shape, Size, get_index_dtype, replace_dims
from jops._common.windows import Windows
from jops._core.bits import apply_bit_exact
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import Op
from jops._ops.padding.ops import Pad
from jops._ops.shared.ops import FillOp
from jops._ops.views.ops import View, ViewSum
from jops._ops.windows.extension import extend_axis, sum_axis_copies


def make_zero_offset(window: Windows) -> np.ndarray:
    return np.zeros((), get_index_dtype(window.length))


@dataclass(frozen=True)
class WindowOp(Op):
    """An op whose operands share the axes of `windows`. The operands are already padded."""

    windows: tuple[Windows, ...]

    @property
    def window_shape(self) -> Shape:
        return tuple(window.size for window in self.windows)

    @property
    def tap_count(self) -> Size:
        """The number of elements in a window."""
        return math.prod(self.window_shape)

    @property
    def has_overlap(self) -> bool:
        return any(window.max_overlap != 1 for window in self.windows)

    def get_output_shape(self, shape: Shape) -> Shape:
        """`shape` with the window count on each axis that has windows."""
        counts = {window.axis: window.count for window in self.windows}
        return tuple(counts.get(axis, size) for axis, size in enumerate(shape))

    def get_input_shape(self, shape: Shape) -> Shape:
        """The inverse of `get_output_shape`."""
        lengths = {window.axis: window.length for window in self.windows}
        return tuple(lengths.get(axis, size) for axis, size in enumerate(shape))

    def get_batched_op(self, is_batched: tuple[bool, ...]) -> tuple[Op, int] | None:
        if not all(is_batched):
            return None
        windows = tuple(window._replace(axis=window.axis + 1) for window in self.windows)
        return replace(self, windows=windows), 0


@dataclass(frozen=True)
class WindowLayoutOp(WindowOp):
    """A linear map between an array and its windows.

    The windows have a count axis and a tap axis for each entry of `windows`. The tap axes come last or, with
    `as_columns`, before the first count axis. In the interleaved order, each tap axis follows its count axis.
    Methods take the `rank` of the array, not of its windows.
    """

    as_columns: bool = False
    linear_operand_count = 1

    def get_first_tap_axis(self, rank: int) -> int:
        return self.windows[0].axis if self.as_columns and self.windows else rank

    def get_permutation(self, rank: int) -> tuple[int, ...]:
        """The permutation from the interleaved order to the order of the windows' axes."""
        axes = [window.axis for window in self.windows]
        tap_axes = tuple(axis + 1 + sorted(axes).index(axis) for axis in axes)
        other_axes = tuple(axis for axis in range(rank + len(axes)) if axis not in tap_axes)
        return replace_dims(other_axes, self.get_first_tap_axis(rank), tap_axes, replaced_count=0)


@dataclass(frozen=True)
class Unfold(WindowLayoutOp):
    """(x): the windows of `x`."""

    def abstract_eval(self, x: Any) -> ShapeDtype:
        first_tap_axis = self.get_first_tap_axis(len(x.shape))
        shape = replace_dims(self.get_output_shape(x.shape), first_tap_axis, self.window_shape, replaced_count=0)
        return ShapeDtype(shape, x.dtype)

    def compute_reference(self, x: Array) -> Array:
        permutation = self.get_permutation(x.ndim)
        for window in sorted(self.windows, key=lambda window: window.axis, reverse=True):
            x = View(window.axis, window.layout)(x, make_zero_offset(window))
        return apply_bit_exact(lambda interleaved: interleaved.transpose(permutation), x)

    def get_transpose_op(self, x: Any) -> Op:
        return Fold(self.windows, self.as_columns)


@dataclass(frozen=True)
class Fold(WindowLayoutOp):
    """(values): overlap-add, the transpose of `Unfold`."""

    def get_result_rank(self, values: Any) -> int:
        return len(values.shape) - len(self.windows)

    def abstract_eval(self, values: Any) -> ShapeDtype:
        first_tap_axis = self.get_first_tap_axis(self.get_result_rank(values))
        count_shape = replace_dims(values.shape, first_tap_axis, (), replaced_count=len(self.windows))
        return ShapeDtype(self.get_input_shape(count_shape), values.dtype)

    def compute_reference(self, values: Array) -> Array:
        widened = values.astype(get_accumulation_dtype(values.dtype)) if self.has_overlap else values
        permutation = np.argsort(self.get_permutation(self.get_result_rank(values)))
        interleaved = apply_bit_exact(lambda x: x.transpose(permutation), widened)
        return self.fold_interleaved(interleaved).astype(values.dtype)

    def fold_interleaved(self, values: Array) -> Array:
        for window in sorted(self.windows, key=lambda window: window.axis):
            values = ViewSum(window.axis, window.layout, window.length)(values, make_zero_offset(window))
        return values

    def get_transpose_op(self, values: Any) -> Op:
        return Unfold(self.windows, self.as_columns)


@dataclass(frozen=True)
class PaddedUnfold(FillOp):
    """(x, fill_value): the windows of `x`, which is not padded yet. XLA fuses the pad into the read."""

    unfold: Unfold

    def abstract_eval(self, x: Any, fill_value: Any) -> ShapeDtype:
        return self.unfold.abstract_eval(x)

    def compute_reference(self, x: Array, fill_value: Array) -> Array:
        return self.unfold(make_padding_op(self.unfold.windows, x.ndim).compute_reference(x, fill_value))

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Array:
        if operand_index == 1:
            return super().transpose_operand(cotangent, operand_index, *operands)
        return fold_and_crop(Fold(self.unfold.windows, self.unfold.as_columns), cotangent)


@dataclass(frozen=True)
class ExtendedUnfold(Op):
    """(x): the windows of `x`, after it is padded with copies of its own elements as `np.pad` does in `mode`."""

    windows: tuple[Windows, ...]
    mode: str
    linear_operand_count = 1
    is_data_movement = True

    def abstract_eval(self, x: Any) -> ShapeDtype:
        return Unfold(self.windows).abstract_eval(x)

    def compute_reference(self, x: Array) -> Array:
        for window in self.windows:
            x = extend_axis(x, window, self.mode)
        return Unfold(self.windows)(x)

    def get_transpose_op(self, x: Any) -> Op:
        return ExtendedFold(self.windows, self.mode)


@dataclass(frozen=True)
class ExtendedFold(Op):
    """(values): the transpose of `ExtendedUnfold`. The sum over overlaps and copies is rounded once."""

    windows: tuple[Windows, ...]
    mode: str
    linear_operand_count = 1

    def abstract_eval(self, values: Any) -> ShapeDtype:
        lengths = {window.axis: window.unpadded_length for window in self.windows}
        count_shape = values.shape[: -len(self.windows)]
        return ShapeDtype(tuple(lengths.get(axis, size) for axis, size in enumerate(count_shape)), values.dtype)

    def compute_reference(self, values: Array) -> Array:
        sums = Fold(self.windows)(values.astype(get_accumulation_dtype(values.dtype)))
        for window in self.windows:
            sums = sum_axis_copies(sums, window, self.mode)
        return sums.astype(values.dtype)

    def get_transpose_op(self, values: Any) -> Op:
        return ExtendedUnfold(self.windows, self.mode)


def is_padded(windows: Sequence[Windows]) -> bool:
    return any((window.before, window.after) != (0, 0) for window in windows)


def make_padding_op(windows: Sequence[Windows], rank: int) -> Pad:
    widths = {window.axis: (window.before, window.after) for window in windows}
    return Pad(tuple(widths.get(axis, (0, 0)) for axis in range(rank)))


def _undo_padding(pad: Pad, x: Array) -> Array:
    crop = Pad(tuple((-before, -after) for before, after in pad.widths))
    return crop(x, jnp.zeros((), x.dtype))


def crop_padding(x: Array, windows: Sequence[Windows]) -> Array:
    return _undo_padding(make_padding_op(windows, x.ndim), x) if is_padded(windows) else x


def _trim_padding[LayoutOp: WindowLayoutOp](op: LayoutOp, rank: int) -> tuple[LayoutOp, Pad]:
    """`op` without the taps that are padding in every window, and the `Pad` that restores those taps."""
    trimmed_windows = []
    tap_widths = []
    for window in op.windows:
        trimmed, first_tap = window.trim_padding()
        trimmed_windows.append(trimmed)
        tap_widths.append((first_tap, window.size - first_tap - trimmed.size))
    first_tap_axis = op.get_first_tap_axis(rank)
    widths = [(0, 0)] * first_tap_axis + tap_widths + [(0, 0)] * (rank - first_tap_axis)
    return replace(op, windows=tuple(trimmed_windows)), Pad(tuple(widths))


def pad_and_unfold(op: Unfold, x: Array, fill_value: Array) -> Array:
    if not is_padded(op.windows):
        return op(x)
    trimmed_op, pad_taps = _trim_padding(op, x.ndim)
    result = PaddedUnfold(trimmed_op)(x, fill_value)
    return result if trimmed_op == op else pad_taps(result, fill_value)


def fold_and_crop(op: Fold, values: Array) -> Array:
    """The transpose of `pad_and_unfold` with respect to `x`."""
    trimmed_op, pad_taps = _trim_padding(op, op.get_result_rank(values))
    if trimmed_op != op:
        values = _undo_padding(pad_taps, values)
    return crop_padding(trimmed_op(values), trimmed_op.windows)
