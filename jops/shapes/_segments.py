"""Shape rules of the reductions and scans over segments."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.dtypes import canonicalize_dtype

from jops._common.arguments import Int, as_axis, as_choice, as_ddof, validate_element_count
from jops._common.dtypes import get_dtype_kind, get_extreme_value, get_mean_dtype, get_sum_dtype
from jops._common.operands import Operand, as_array, as_fill_value, as_int_vector
from jops._common.sizes import INT32_MAX, Shape, Size, replace_dims
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.shape_rule import shape_rule
from jops.errors import ArgumentError, DTypeError, JopsError, ShapeError
from jops.shapes._counts import summarize_counts, validate_total
from jops.shapes._ids import bind_segment_ids
from jops.shapes._sharding import Sharding, as_ragged_sharding, get_surrounding_axes

_ORDERED_REDUCTIONS = ("max", "min", "argmax", "argmin", "logsumexp")
_REDUCTIONS = ("sum", "prod", "mean", "var", "std", *_ORDERED_REDUCTIONS)


@dataclass(frozen=True)
class Segmentation:
    """How an axis is divided into segments.

    Attributes:
        argument_name: "lengths" or "segment_ids".
        error_suffix: Is appended to the message if the lengths are invalid.
    """

    argument_name: str
    axis: int
    segment_count: Size
    needs_runtime_check: bool
    error_suffix: str = ""

    @property
    def runtime_checks(self) -> dict[str, bool]:
        return {self.argument_name: self.needs_runtime_check}


@dataclass(frozen=True)
class SegmentReduceParams:
    segmentation: Segmentation
    reduce: str
    dtype: np.dtype
    ddof: int


@dataclass(frozen=True)
class SegmentSoftmaxParams:
    segmentation: Segmentation
    dtype: np.dtype


@dataclass(frozen=True)
class SegmentCumsumParams:
    segmentation: Segmentation
    reverse: bool
    dtype: np.dtype


def _bind_array(x: Operand, axis: Int) -> tuple[Any, int]:
    array = as_array("x", x)
    if not array.shape:
        raise ShapeError("x must have at least one axis; got shape (). Concatenate the segments along axis 0.")
    axis = as_axis(axis, len(array.shape))
    validate_element_count("x", array.shape[axis], extra_count=1)
    return array, axis


def _bind_lengths(size: Size, axis: int, lengths: Operand, check: bool, suffix: str = "") -> tuple[Any, Segmentation]:
    """`suffix` ends the error message if there are as many invalid lengths as entries."""
    counts = as_int_vector("lengths", lengths)
    suffix = suffix if counts.shape[0] == size else ""
    try:
        needs_runtime_check = check and validate_total("x", size, summarize_counts("lengths", lengths, counts, check))
    except JopsError as error:
        raise type(error)(f"{error}{suffix}") from None
    return counts, Segmentation("lengths", axis, counts.shape[0], needs_runtime_check, suffix)


def _bind_segments(
    size: Size, axis: int, lengths: Operand | None, segment_ids: Operand | None, num_segments: Int | None, check: bool
) -> tuple[Any, Segmentation]:
    """The canonical lengths or ids, whichever were passed."""
    if lengths is not None and segment_ids is None:
        if num_segments is not None:
            raise ArgumentError(
                f"num_segments requires segment_ids; got num_segments={num_segments} with lengths. "
                "Pass ids by keyword, as segment_ids=, or remove num_segments."
            )
        return _bind_lengths(size, axis, lengths, check, " If these are ids, pass them by keyword, as segment_ids=.")
    if segment_ids is None or lengths is not None:
        received = "neither" if lengths is None else "both"
        raise ArgumentError(f"exactly one of lengths and segment_ids is required; got {received}.")
    ids, segment_count, needs_runtime_check = bind_segment_ids(segment_ids, num_segments, check)
    if ids.shape[0] != size:
        raise ShapeError(
            f"segment_ids has {ids.shape[0]} entries, but axis {axis} of x has {size}. Pass one id for each entry."
        )
    return ids, Segmentation("segment_ids", axis, segment_count, needs_runtime_check)


def _validate_ordered_dtype(dtype: np.dtype, operation: str) -> None:
    if get_dtype_kind(dtype) == "c":
        raise DTypeError(f"x must be real for {operation}; got {dtype}, which has no order. Pass jnp.abs(x) instead.")


def _get_reduction_dtype(reduce: str, dtype: np.dtype) -> np.dtype:
    if reduce in ("max", "min"):
        return dtype
    if reduce in ("argmax", "argmin"):
        return canonicalize_dtype(np.int64)
    if reduce in ("var", "std") and get_dtype_kind(dtype) == "c":
        return np.finfo(dtype).dtype
    return get_sum_dtype(dtype) if reduce in ("sum", "prod") else get_mean_dtype(dtype)


def _get_default_fill_value(reduce: str, dtype: np.dtype, size: Size) -> Any:
    """`None` if the reduction of an empty segment is the default already, so that ids need not be counted."""
    if reduce in ("argmax", "argmin"):
        return size
    if reduce == "logsumexp":
        return get_extreme_value(dtype, largest=False)
    return np.nan if reduce in ("var", "std") else None


@shape_rule("x")
def segment_reduce(
    x: Operand,
    lengths: Operand | None = None,
    reduce: str = "sum",
    *,
    segment_ids: Operand | None = None,
    num_segments: Int | None = None,
    axis: Int = 0,
    ddof: Int = 0,
    fill_value: Operand | None = None,
    check: bool = True,
    out_sharding: Sharding = None,
) -> BoundArguments:
    reduce = as_choice("reduce", reduce, _REDUCTIONS)
    array, axis = _bind_array(x, axis)
    if reduce in _ORDERED_REDUCTIONS:
        _validate_ordered_dtype(array.dtype, f"reduce={reduce!r}")
    ddof = as_ddof(ddof, reduce)
    size = array.shape[axis]
    operand, segmentation = _bind_segments(size, axis, lengths, segment_ids, num_segments, check)
    shape = replace_dims(array.shape, axis, (segmentation.segment_count,))
    dtype = _get_reduction_dtype(reduce, array.dtype)
    if fill_value is None:
        fill_value = _get_default_fill_value(reduce, dtype, size)
    return BoundArguments.create(
        ShapeDtype(shape, dtype),
        (array, operand, None if fill_value is None else as_fill_value("fill_value", fill_value, dtype)),
        SegmentReduceParams(segmentation, reduce, dtype, min(ddof, INT32_MAX)),
        runtime_checks=dict(**segmentation.runtime_checks, x=check, fill_value=check),
        out_sharding=as_ragged_sharding(out_sharding, shape, default=get_surrounding_axes(len(shape), axis)),
    )


@shape_rule("x")
def segment_softmax(
    x: Operand,
    lengths: Operand | None = None,
    *,
    segment_ids: Operand | None = None,
    num_segments: Int | None = None,
    axis: Int = 0,
    check: bool = True,
) -> BoundArguments:
    array, axis = _bind_array(x, axis)
    _validate_ordered_dtype(array.dtype, "a softmax")
    operand, segmentation = _bind_segments(array.shape[axis], axis, lengths, segment_ids, num_segments, check)
    dtype = get_mean_dtype(array.dtype)
    return BoundArguments.create(
        ShapeDtype(array.shape, dtype),
        (array, operand),
        SegmentSoftmaxParams(segmentation, dtype),
        runtime_checks=segmentation.runtime_checks,
        out_sharding=tuple(range(len(array.shape))),
    )


def _as_decay(decay: Operand, shape: Shape, axis: int, dtype: np.dtype) -> Any:
    array = as_array("decay", decay)
    if get_dtype_kind(array.dtype) == "c" and get_dtype_kind(dtype) != "c":
        raise DTypeError(f"decay is {array.dtype}, but x is {dtype}. Cast x to a complex dtype.")
    is_broadcastable = len(array.shape) == len(shape) and all(
        decay_size in (1, size) for decay_size, size in zip(array.shape, shape, strict=True)
    )
    if array.shape not in ((), (shape[axis],)) and not is_broadcastable:
        raise ShapeError(
            f"decay has shape {array.shape}, but x has shape {shape}. Pass a scalar, a vector of the {shape[axis]} "
            f"entries along axis {axis}, or an array of rank {len(shape)} that broadcasts to x."
        )
    return array


@shape_rule("x")
def segment_cumsum(
    x: Operand,
    lengths: Operand | None = None,
    *,
    decay: Operand | None = None,
    reverse: bool = False,
    axis: Int = 0,
    check: bool = True,
) -> BoundArguments:
    array, axis = _bind_array(x, axis)
    if lengths is None:
        segmentation = Segmentation("lengths", axis, segment_count=1, needs_runtime_check=False)
    else:
        lengths, segmentation = _bind_lengths(array.shape[axis], axis, lengths, check)
    dtype = get_sum_dtype(array.dtype) if decay is None else get_mean_dtype(array.dtype)
    return BoundArguments.create(
        ShapeDtype(array.shape, dtype),
        (array, lengths, None if decay is None else _as_decay(decay, array.shape, axis, array.dtype)),
        SegmentCumsumParams(segmentation, reverse, dtype),
        runtime_checks=dict(**segmentation.runtime_checks, x=check),
        out_sharding=tuple(range(len(array.shape))),
    )
