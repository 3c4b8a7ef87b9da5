"""The public functions `unfold`, `fold`, `im2col` and `col2im`."""

import math

import jax.numpy as jnp
from jax import Array

from jops import shapes
from jops._checks.casts import cast_fill_value
from jops._checks.guard import GuardedResult
from jops._common.arguments import Ints
from jops._common.operands import ArrayLike, Data
from jops._core.dispatch import jit_op
from jops._ops.windows.ops import ExtendedUnfold, Fold, Unfold, is_padded, pad_and_unfold
from jops._ops.windows.reductions import compute_fold_mean, compute_fold_sum
from jops.shapes._windows import FoldParams, Padding, UnfoldParams, WindowParams


def unfold(
    x: Data,
    axis: Ints,
    size: Ints,
    step: Ints = 1,
    *,
    dilation: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "constant",
    fill_value: ArrayLike = 0,
) -> Array:
    """Extract sliding windows along `axis`, like PyTorch's `Tensor.unfold`.

    In the result, `axis` indexes the windows, and a new last axis indexes the elements of each window.
    A tuple of axes gives N-D windows, whose axes come last, in the order given. `size`, `step`, `dilation` and
    `padding` take one value per axis, or one for all axes. A window that is longer than its padded axis is an error.

    `padding` extends an axis. It is an int (for both ends), a `(before, after)` pair or a name:

    - "same" gives `ceil(length / step)` windows. If the total padding is odd, the extra element goes at the end.
    - "causal" adds `(size - 1) * dilation` elements at the start.
    - "cover" adds the fewest elements at the end that let a window reach the last element.

    If `axis` is a tuple, a flat tuple has one padding per axis, and `[(before, after)]` is one pair for all axes.

    `padding_mode` selects the padding's values, as `mode` does in `np.pad`. The padding may be longer than the axis.

    - "constant" repeats `fill_value`. In the other modes, a `fill_value` other than 0 is an error, and so is padding an
      empty axis.
    - "reflect" mirrors the axis about its first and last elements, as `torch.stft(center=True)` does.
    - "edge" repeats the first and last elements.
    - "wrap" continues the axis periodically.

    >>> jops.unfold(jnp.arange(7), 0, size=3, step=2).tolist()
    [[0, 1, 2], [2, 3, 4], [4, 5, 6]]
    >>> jops.unfold(jnp.arange(1, 6), 0, size=3, step=3, padding="cover").tolist()
    [[1, 2, 3], [4, 5, 0]]
    >>> jops.unfold(jnp.arange(4), 0, size=5, step=3, padding=2, padding_mode="reflect").tolist()
    [[2, 1, 0, 1, 2], [1, 2, 3, 2, 1]]
    >>> jops.unfold(jnp.zeros((8, 3, 224, 224)), (2, 3), size=16, step=16).shape
    (8, 3, 14, 14, 16, 16)
    """
    return _compute_unfold(
        shapes.unfold.bind_arguments(
            x, axis, size, step, dilation=dilation, padding=padding, padding_mode=padding_mode, fill_value=fill_value
        )
    )


def fold(
    windows: Data,
    axis: Ints,
    step: Ints = 1,
    *,
    length: Ints | None = None,
    dilation: Ints = 1,
    padding: Padding = 0,
    reduce: str = "sum",
    weights: Data | None = None,
    check: bool = True,
) -> Array:
    """Overlap-add windows into an array. This is the transpose of `unfold` with constant padding.

    `axis` refers to the axes of the result, and `padding` is cropped from the result. `length` is the unpadded
    length of the axis. It defaults to the length that the windows cover, and is required if `padding` is a name.
    Elements that no window covers are 0.

    `reduce="sum"` keeps the dtype. An integer sum that overflows it is an error, or wraps with `check=False`.
    `reduce="mean"` averages the windows that cover each element, which inverts `unfold`.

    `weights` has the shape of a window, and multiplies each window. A mean then divides by the sum of the weights,
    which blends overlapping tiles, and is 0 where that sum is 0. Means and weighted sums of integers are floats.

    >>> windows = jops.unfold(jnp.arange(5.0), 0, size=3)
    >>> jops.fold(windows, 0).tolist()
    [0.0, 2.0, 6.0, 6.0, 4.0]
    >>> jops.fold(windows, 0, length=6, reduce="mean").tolist()
    [0.0, 1.0, 2.0, 3.0, 4.0, 0.0]
    >>> jops.fold([[0, 0], [8, 8]], 0, reduce="mean", weights=[1, 3]).tolist()
    [0.0, 2.0, 8.0]
    """
    return _compute_fold(
        shapes.fold.bind_arguments(
            windows,
            axis,
            step,
            length=length,
            dilation=dilation,
            padding=padding,
            reduce=reduce,
            weights=weights,
            check=check,
        )
    )


def im2col(x: Data, size: Ints, step: Ints = 1, *, dilation: Ints = 1, padding: Padding = 0) -> Array:
    """Extract sliding windows as the columns of a matrix, like PyTorch's `F.unfold`.

    `x` has shape `(batch, channels, *spatial)`, with any number of spatial axes. The result has shape
    `(batch, channels * prod(size), window_count)`. The other arguments are as in `unfold`; the padding is zeros.

    >>> jops.im2col(jnp.zeros((8, 3, 32, 32)), 3, padding=1).shape
    (8, 27, 1024)
    """
    return _compute_im2col(shapes.im2col.bind_arguments(x, size, step, dilation=dilation, padding=padding))


def col2im(
    columns: Data, shape: Ints, size: Ints, step: Ints = 1, *, dilation: Ints = 1, padding: Padding = 0
) -> Array:
    """Overlap-add columns into an image, like PyTorch's `F.fold`. This is the transpose of `im2col`.

    `shape` has the length of each spatial axis. An integer sum that overflows the dtype is an error.

    >>> jops.col2im(jnp.ones((1, 2, 3)), (4,), size=2).tolist()
    [[[1.0, 2.0, 2.0, 1.0]]]
    """
    return _compute_col2im(shapes.col2im.bind_arguments(columns, shape, size, step, dilation=dilation, padding=padding))


@jit_op("unfold")
def _compute_unfold(x: Array, fill_value: Array, params: UnfoldParams) -> GuardedResult:
    def unfold_array(x: Array, fill_value: Array) -> Array:
        if params.padding_mode != "constant" and is_padded(params.windows):
            return ExtendedUnfold(params.windows, params.padding_mode)(x)
        return pad_and_unfold(Unfold(params.windows), x, fill_value)

    def extract_windows(x: Array, fill_value: Array) -> Array:
        if params.windows and x.ndim == 0:
            return unfold_array(x[None], fill_value)[0]
        return unfold_array(x, fill_value)

    fill_value, cast_check = cast_fill_value("fill_value", fill_value, x.dtype)
    return GuardedResult(extract_windows, x, fill_value, fill_value=cast_check)


@jit_op("fold")
def _compute_fold(values: Array, weights: Array | None, params: FoldParams) -> GuardedResult:
    op = Fold(params.windows)
    if params.reduce == "mean":
        return GuardedResult.from_value(compute_fold_mean(op, values, params.dtype, weights), windows=None)
    result, overflow_check = compute_fold_sum("windows", op, values, params.dtype, weights)
    return GuardedResult.from_value(result, windows=overflow_check)


@jit_op("im2col")
def _compute_im2col(x: Array, params: WindowParams) -> Array:
    op = Unfold(params.windows, as_columns=True)
    window_count = math.prod(window.count for window in op.windows)
    columns = pad_and_unfold(op, x, jnp.zeros((), x.dtype))
    return columns.reshape(x.shape[0], x.shape[1] * op.tap_count, window_count)


@jit_op("col2im")
def _compute_col2im(columns: Array, params: WindowParams) -> GuardedResult:
    op = Fold(params.windows, as_columns=True)
    counts = [window.count for window in op.windows]
    values = columns.reshape(columns.shape[0], columns.shape[1] // op.tap_count, *op.window_shape, *counts)
    result, overflow_check = compute_fold_sum("columns", op, values, columns.dtype)
    return GuardedResult.from_value(result, columns=overflow_check)
