"""CPU implementations of `Unfold` and `Fold` that handle all axes in one gather or scatter."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jops._common.dtypes import get_accumulation_dtype, get_dtype_kind
from jops._common.layout import Layout
from jops._common.sizes import INT32_MAX, Shape
from jops._core.bits import apply_bit_exact
from jops._core.registry import register_implementation
from jops._ops.shared.cpu_helpers import MIN_MATERIALIZE_ELEMENTS, MIN_ROW_COPY_LENGTH, materialize_result
from jops._ops.views.ops import gather_view, scatter_view
from jops._ops.windows.accelerator import has_few_overlapping_taps
from jops._ops.windows.ops import Fold, PaddedUnfold, Unfold, WindowLayoutOp, is_padded, make_padding_op

# XLA's transpose beats a gather only if the rows of a patch are a multiple of this many elements. [patch14]
VECTOR_LENGTH = 8
# glibc maps new pages for a larger temporary, and their page faults cost more than a fused pad. [padded_frames, large]
MAX_PADDED_COPY_BYTES = 2**25


def _get_flat_layout(op: WindowLayoutOp, shape: Shape) -> Layout:
    """The windows of an array of `shape`, as one strided view of the flattened array."""
    windows = {window.axis: window for window in op.windows}
    interleaved_axes = []
    for axis, (length, stride) in enumerate(Layout.create_contiguous(shape).axes):
        view_axes = windows[axis].layout.axes if axis in windows else [(length, 1)]
        interleaved_axes += [(size, step * stride) for size, step in view_axes]
    return Layout.from_axes(interleaved_axes[axis] for axis in op.get_permutation(len(shape)))


def _gather_flat(x: Array, layout: Layout) -> Array:
    return apply_bit_exact(lambda x: gather_view(x.reshape(-1), 0, jnp.zeros((), np.int32), layout), x)


def _gather_and_materialize(x: Array, layout: Layout) -> Array:
    # With axes of size 1 in the gather, XLA would choose another memory layout and then copy the result.
    return materialize_result(partial(_gather_flat, x, layout.merge_axes())).reshape(layout.shape)


def _supports_flat_gather(op: WindowLayoutOp, x: Array) -> bool:
    return bool(op.windows) and 0 < x.size <= INT32_MAX


def _is_slow_transpose(op: WindowLayoutOp, rank: int) -> bool:
    """Whether the windows are adjacent patches, and so a transpose, of a kind that XLA does not vectorise."""
    if len(op.windows) < 2 or any(window.step != window.size or window.dilation != 1 for window in op.windows):
        return False
    last_window = op.windows[-1]
    return last_window.axis == rank - 1 and (last_window.size % VECTOR_LENGTH != 0 or op.as_columns)


@register_implementation(
    Unfold,
    platform="cpu",
    supports=_supports_flat_gather,
    is_faster=lambda op, x: op.as_columns and has_few_overlapping_taps(op),
)
def gather_columns(op: Unfold, x: Array) -> Array:
    """XLA does not vectorise a gather that is fused with the pad before it or with the reshape after it."""
    source = materialize_result(lambda: x) if is_padded(op.windows) else x
    return _gather_and_materialize(source, _get_flat_layout(op, x.shape))


@register_implementation(
    Unfold,
    platform="cpu",
    supports=_supports_flat_gather,
    is_faster=lambda op, x: not op.as_columns and _is_slow_transpose(op, x.ndim),
)
def gather_patches(op: Unfold, x: Array) -> Array:
    return _gather_flat(x, _get_flat_layout(op, x.shape))


def _supports_tile_scatter(op: Fold, values: Array) -> bool:
    shape, dtype = op.abstract_eval(values)
    return op.has_overlap and get_dtype_kind(dtype) != "b" and values.size > 0 and 0 < math.prod(shape) <= INT32_MAX


def _has_long_tile_rows(op: Fold, values: Array) -> bool:
    if len(op.windows) < 2 or op.as_columns:
        return False
    last_window = op.windows[-1]
    is_contiguous = last_window.axis == op.get_result_rank(values) - 1 and last_window.dilation == 1
    return is_contiguous and last_window.size >= MIN_ROW_COPY_LENGTH


@register_implementation(Fold, platform="cpu", supports=_supports_tile_scatter, is_faster=_has_long_tile_rows)
def scatter_tiles(op: Fold, values: Array) -> Array:
    """Scatter-add the rows of overlapping tiles. Folding axis by axis would write and transpose partial sums."""
    shape, dtype = op.abstract_eval(values)
    zeros = jnp.zeros_like(values, get_accumulation_dtype(dtype), math.prod(shape))
    layout = _get_flat_layout(op, shape)
    sums = scatter_view(zeros, 0, jnp.zeros((), np.int32), layout, values.astype(zeros.dtype), adds=True)
    return sums.reshape(shape).astype(dtype)


@register_implementation(
    Fold,
    platform="cpu",
    supports=lambda op, values: _supports_flat_gather(op, values) and not op.has_overlap,
    is_faster=lambda op, values: _is_slow_transpose(op, op.get_result_rank(values)),
)
def interleave_patches(op: Fold, values: Array) -> Array:
    """The reference implementation, with a gather instead of its transpose."""
    axes = Layout.create_contiguous(values.shape).axes
    permutation = np.argsort(op.get_permutation(op.get_result_rank(values)))
    interleaved = _gather_and_materialize(values, Layout.from_axes(axes[axis] for axis in permutation))
    return op.fold_interleaved(interleaved)


def _is_separate_pad_faster(op: PaddedUnfold, x: Array, fill_value: Array) -> bool:
    return op.unfold.has_overlap and MIN_MATERIALIZE_ELEMENTS <= x.size <= MAX_PADDED_COPY_BYTES // x.dtype.itemsize


@register_implementation(PaddedUnfold, platform="cpu", is_faster=_is_separate_pad_faster)
def pad_before_unfolding(op: PaddedUnfold, x: Array, fill_value: Array) -> Array:
    """A gather that is fused with a pad tests every element, and is not vectorised. [padded_frames_stft]"""
    return op.unfold(materialize_result(lambda: make_padding_op(op.unfold.windows, x.ndim)(x, fill_value)))
