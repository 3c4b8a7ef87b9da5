"""Reductions, softmax and cumulative sums within segments, which are given by lengths or by ids."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jops import shapes
from jops._checks.assertions import Assertion
from jops._checks.casts import cast_fill_value
from jops._checks.guard import GuardedResult
from jops._common.arguments import Int
from jops._common.arithmetic import compute_safe_sqrt
from jops._common.dtypes import get_accumulation_dtype, is_integer
from jops._common.operands import ArrayLike, Data
from jops._common.sizes import get_index_dtype
from jops._core.dispatch import jit_op
from jops._ops.groups.ops import cast_checked_ids
from jops._ops.repeat.ops import compute_offsets, make_count_assertion
from jops._ops.segments import statistics
from jops._ops.segments.index import SegmentIndex
from jops._ops.segments.scan import SegmentScan
from jops._ops.segments.softmax import LogSumExp, Softmax
from jops._ops.shared.sums import compute_checked_sum
from jops._ops.views.ops import broadcast_scalar
from jops.shapes._counts import format_array_length_hint
from jops.shapes._segments import Segmentation, SegmentCumsumParams, SegmentReduceParams, SegmentSoftmaxParams
from jops.shapes._sharding import Sharding


def segment_reduce(
    x: Data,
    lengths: Data | None = None,
    reduce: str = "sum",
    *,
    segment_ids: Data | None = None,
    num_segments: Int | None = None,
    axis: Int = 0,
    ddof: Int = 0,
    fill_value: ArrayLike | None = None,
    check: bool = True,
    out_sharding: Sharding = None,
) -> Array:
    """Reduce each segment of `x` along `axis`, which in the result has one entry per segment.

    Pass either the `lengths` of consecutive segments, or `segment_ids` in any order. Entries after the last segment,
    and those whose id is `num_segments`, are padding. Padding and other segments never affect a segment's result, even
    if they are NaN. `num_segments` is required if `segment_ids` is traced, and defaults to the largest id plus 1.

    | `reduce` | an empty segment gives `fill_value`, by default | notes |
    |---|---|---|
    | "sum", "prod" | 0, 1 | The dtype is that of `jnp.sum`. The gradient of a product is exact at zeros. |
    | "mean" | 0 | |
    | "var", "std" | NaN | The divisor is `length - ddof`. The result is NaN unless that is positive. |
    | "max", "min", "logsumexp" | the identity | Tied extrema share the gradient equally, and a NaN propagates to it. |
    | "argmax", "argmin" | `x.shape[axis]` | The index along `axis` of the first extremum or NaN. |

    A negative length, a total length above `x.shape[axis]`, an id outside `[0, num_segments]` and an integer result
    that overflows are errors. With `check=False`, a negative length counts as 0, segments are truncated at the end of
    `x`, ids out of range are padding, and integers wrap around.

    >>> jops.segment_reduce(jnp.array([1.0, 3.0, 5.0, jnp.nan]), [2, 0, 1], "mean").tolist()
    [2.0, 0.0, 5.0]
    >>> jops.segment_reduce([4, 9, 7, 2], segment_ids=[1, 0, 1, 0], reduce="argmax").tolist()
    [1, 2]
    """
    bound = shapes.segment_reduce.bind_arguments(
        x,
        lengths,
        reduce,
        segment_ids=segment_ids,
        num_segments=num_segments,
        axis=axis,
        ddof=ddof,
        fill_value=fill_value,
        check=check,
        out_sharding=out_sharding,
    )
    return _compute_segment_reduce(bound)


def segment_softmax(
    x: Data,
    lengths: Data | None = None,
    *,
    segment_ids: Data | None = None,
    num_segments: Int | None = None,
    axis: Int = 0,
    check: bool = True,
) -> Array:
    """The softmax along `axis` within each segment, with 0 in the padding.

    `lengths`, `segment_ids`, `num_segments` and `check` are as in `segment_reduce`.

    >>> jops.segment_softmax(jnp.array([9.0, 9.0, 1e30, jnp.nan]), [2, 0, 1]).tolist()
    [0.5, 0.5, 1.0, 0.0]
    >>> jops.segment_softmax([3.0, 8.0, 3.0], segment_ids=[1, 0, 1]).tolist()
    [0.5, 1.0, 0.5]
    """
    bound = shapes.segment_softmax.bind_arguments(
        x, lengths, segment_ids=segment_ids, num_segments=num_segments, axis=axis, check=check
    )
    return _compute_segment_softmax(bound)


def segment_cumsum(
    x: Data,
    lengths: Data | None = None,
    *,
    decay: Data | None = None,
    reverse: bool = False,
    axis: Int = 0,
    check: bool = True,
) -> Array:
    """The cumulative sum along `axis` within each segment, with 0 after the last one.

    `lengths`, `check` and the dtype of the sums are as in `segment_reduce`. Without `lengths`, the axis is one segment.

    With `decay`, the result is `y[i] = x[i] + decay[i] * y[i - 1]`, or uses `y[i + 1]` if `reverse` is true. That
    covers discounted returns and exponential averages. `decay` is a scalar, a vector with a value for each entry along
    `axis`, or an array of the rank of `x` that broadcasts to it. It is differentiable. A decay of 0 starts a new sum,
    which nothing earlier reaches, not even NaN. The result has the dtype of `jnp.mean(x)`.

    >>> jops.segment_cumsum(jnp.array([1, 2, 3, 4, 5]), [3, 1], reverse=True).tolist()
    [6, 5, 3, 4, 0]
    >>> rewards, is_done = jnp.array([1.0, 4.0, 2.0, 8.0]), jnp.array([0, 1, 0, 0])
    >>> jops.segment_cumsum(rewards, decay=0.5 * (1 - is_done), reverse=True).tolist()
    [3.0, 4.0, 6.0, 8.0]
    """
    bound = shapes.segment_cumsum.bind_arguments(x, lengths, decay=decay, reverse=reverse, axis=axis, check=check)
    return _compute_segment_cumsum(bound)


def _compute_checked_index(
    x: Array, operand: Array | None, segmentation: Segmentation
) -> tuple[SegmentIndex, dict[str, Assertion | None]]:
    """The index from `operand`, which holds lengths or ids, and its assertion under the name of that argument."""
    size = x.shape[segmentation.axis]
    make_index = partial(
        SegmentIndex, segment_count=segmentation.segment_count, size=size, axis=segmentation.axis, rank=x.ndim
    )
    if operand is None:
        offsets = jnp.stack([jnp.asarray(offset, get_index_dtype(size + 1)) for offset in (0, size)])
        return make_index(offsets, is_consecutive=True), dict(lengths=None)
    if segmentation.argument_name == "segment_ids":
        ids, id_check = cast_checked_ids(operand, segmentation.segment_count)
        return make_index(ids, is_consecutive=False), dict(segment_ids=id_check)
    offsets = compute_offsets(operand, size, segmentation.needs_runtime_check)
    hint = format_array_length_hint("x", size)
    length_check = make_count_assertion("lengths", operand, offsets[-1], size, hint, suffix=segmentation.error_suffix)
    return make_index(offsets, is_consecutive=True), dict(lengths=length_check)


def _reduce_segments(x: Array, index: SegmentIndex, params: SegmentReduceParams) -> tuple[Array, Assertion | None]:
    """The reduction, which is arbitrary in empty segments, and the overflow check of an integer result."""
    dtype = params.dtype
    match params.reduce:
        case "sum":
            return compute_checked_sum("x", index.reduce_segments, [x], index.size, dtype)
        case "prod":
            products = index.reduce_segments(x.astype(dtype), "prod")
            return products, statistics.make_product_assertion(x, products, index) if is_integer(dtype) else None
        case "mean":
            result = statistics.compute_mean(x, index, dtype)
        case "var" | "std":
            result = statistics.compute_variance(x, index, params.ddof)
            if params.reduce == "std":
                result = compute_safe_sqrt(result)
            if params.ddof:
                lengths = index.compute_lengths()
                result = jnp.where((lengths > 0) & (lengths <= params.ddof), np.nan, result)
        case "logsumexp":
            shifts, shifted = statistics.convert_to_shifted_floats(x, index)
            result = shifts + LogSumExp.from_index(index)(shifted, index.operand)
        case "argmax" | "argmin":
            result = statistics.compute_extremum_index(x, index, params.reduce.removeprefix("arg"))
        case _:
            result = index.reduce_segments(x, params.reduce)
    return result.astype(dtype), None


@jit_op("segment_reduce")
def _compute_segment_reduce(
    x: Array, operand: Array, fill_value: Array | None, params: SegmentReduceParams
) -> GuardedResult:
    index, index_check = _compute_checked_index(x, operand, params.segmentation)
    fill, cast_check = (None, None) if fill_value is None else cast_fill_value("fill_value", fill_value, params.dtype)
    overflow_check = None
    if params.reduce in ("sum", "prod") and is_integer(params.dtype):
        _, overflow_check = _reduce_segments(x, index, params)

    def reduce_and_fill(x: Array, fill: Array | None) -> Array:
        result, _ = _reduce_segments(x, index, params)
        if fill is None:
            return result
        return jnp.where(index.compute_lengths() > 0, result, broadcast_scalar(fill, result.shape))

    return GuardedResult(reduce_and_fill, x, fill, **index_check, x=overflow_check, fill_value=cast_check)


@jit_op("segment_softmax")
def _compute_segment_softmax(x: Array, operand: Array, params: SegmentSoftmaxParams) -> GuardedResult:
    index, index_check = _compute_checked_index(x, operand, params.segmentation)

    def apply_softmax(x: Array) -> Array:
        _, shifted = statistics.convert_to_shifted_floats(x, index)
        return Softmax.from_index(index)(shifted, index.operand).astype(params.dtype)

    return GuardedResult(apply_softmax, x, **index_check)


@jit_op("segment_cumsum")
def _compute_segment_cumsum(
    x: Array, lengths: Array | None, decay: Array | None, params: SegmentCumsumParams
) -> GuardedResult:
    index, index_check = _compute_checked_index(x, lengths, params.segmentation)
    scan_op = SegmentScan(index.axis, params.reverse)

    def compute_plain_sums(x: Array) -> tuple[Array, Assertion | None]:
        return compute_checked_sum("x", lambda x: scan_op(x, index.operand), [x], index.size, params.dtype)

    def compute_decayed_sums(x: Array, decay: Array) -> Array:
        dtype = get_accumulation_dtype(params.dtype)
        if decay.ndim < x.ndim:
            decay = index.expand_vector(decay.reshape(-1))
        return scan_op(x.astype(dtype), index.operand, decay.astype(dtype)).astype(params.dtype)

    if decay is not None:
        return GuardedResult(compute_decayed_sums, x, decay, **index_check, x=None)
    overflow_check = compute_plain_sums(x)[1] if is_integer(params.dtype) else None
    return GuardedResult(lambda x: compute_plain_sums(x)[0], x, **index_check, x=overflow_check)
