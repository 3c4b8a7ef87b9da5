"""Shape rules of `repeat_indices`, `repeat_interleave` and `segments`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jops._common.arguments import Int, as_axis, as_dtype, is_sequence, validate_index_dtype
from jops._common.dtypes import DTypeLike
from jops._common.operands import Operand, as_array_of_dtype, as_array_or_key, as_fill_value, as_index, as_int_vector
from jops._common.sizes import Shape, Size, get_index_dtype, replace_dims
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.shape_rule import shape_rule
from jops.errors import ShapeError
from jops.shapes._counts import CountSummary, get_total, resolve_result_size, summarize_counts
from jops.shapes._sharding import Sharding, as_leaf_shardings, as_ragged_sharding, get_surrounding_axes


class Segments(NamedTuple):
    """The segment structure of a flat array that holds concatenated segments, followed by padding.

    Attributes:
        ids: The index of the segment that each element belongs to; the number of segments in the padding.
        positions: The index of each element within its segment; 0 in the padding.
        mask: True for the elements of a segment, and False in the padding.
        offsets: The start index of each segment, followed by the sum of the lengths.
    """

    ids: jax.Array
    positions: jax.Array
    mask: jax.Array
    offsets: jax.Array


jax.export.register_namedtuple_serialization(Segments, serialized_name="jops.Segments")


@dataclass(frozen=True)
class RunIdsParams:
    """The static parameters of `repeat_indices` and `segments`."""

    size: Size
    dtype: np.dtype
    negative_is_error: bool


@dataclass(frozen=True)
class RepeatInterleaveParams:
    """The static parameters of `repeat_interleave`.

    Attributes:
        input_shape: The shape of `x`, flattened if `axis=None`, and with at least one axis.
        uniform_count: The count of every entry, if it is static and the result has no padding; otherwise `None`.
    """

    input_shape: Shape
    axis: int
    size: Size
    uniform_count: Size | None
    negative_is_error: bool


def _bind_counts(name: str, argument: Operand, size: Int | None, check: bool) -> tuple[Any, Size, bool]:
    """The canonical counts, the length of the result, and whether the counts need a run-time check."""
    counts = as_int_vector(name, argument)
    summary = summarize_counts(name, argument, counts, check) if check or size is None else None
    return counts, *resolve_result_size(name, get_total(summary), size, check)


def _get_id_dtype(counts: Any, max_value: Size) -> np.dtype:
    return np.dtype(np.int64) if counts.dtype == np.int64 else get_index_dtype(max_value)


@shape_rule()
def repeat_indices(
    repeats: Operand,
    *,
    size: Int | None = None,
    dtype: DTypeLike | None = None,
    check: bool = True,
    out_sharding: Sharding = None,
) -> BoundArguments:
    counts, result_size, needs_runtime_check = _bind_counts("repeats", repeats, size, check)
    run_count = counts.shape[0]
    id_dtype = _get_id_dtype(counts, run_count) if dtype is None else as_dtype(dtype, "iu", "an integer")
    # Only padding has the id `run_count`, and without `size` there is no padding.
    validate_index_dtype(id_dtype, run_count - 1 if size is None else run_count)
    return BoundArguments.create(
        ShapeDtype((result_size,), id_dtype),
        (counts,),
        RunIdsParams(result_size, id_dtype, negative_is_error=needs_runtime_check),
        runtime_checks=dict(repeats=needs_runtime_check),
        out_sharding=as_ragged_sharding(out_sharding, (result_size,)),
    )


@shape_rule()
def segments(
    lengths: Operand, size: Int | None = None, *, check: bool = True, out_sharding: Sharding = None
) -> BoundArguments:
    counts, result_size, needs_runtime_check = _bind_counts("lengths", lengths, size, check)
    dtype = _get_id_dtype(counts, result_size + 1)
    index_type: Any = ShapeDtype((result_size,), dtype)
    mask_type: Any = ShapeDtype((result_size,), np.dtype(bool))
    offsets_type: Any = ShapeDtype((counts.shape[0] + 1,), dtype)
    result = Segments(ids=index_type, positions=index_type, mask=mask_type, offsets=offsets_type)
    return BoundArguments.create(
        result,
        (counts,),
        RunIdsParams(result_size, dtype, negative_is_error=needs_runtime_check),
        runtime_checks=dict(lengths=needs_runtime_check),
        out_sharding=as_leaf_shardings(out_sharding, result, is_sharded=(True, True, True, False)),
    )


def _bind_repeats(repeats: Operand, entry_count: Size, axis: int | None) -> Any:
    counts = as_int_vector("repeats", repeats) if is_sequence(repeats) else as_index("repeats", repeats)
    if hasattr(counts, "shape") and counts.shape not in ((), (1,), (entry_count,)):
        location = "in total" if axis is None else f"along axis {axis}"
        raise ShapeError(
            f"repeats must be a single count, or one count for each of the {entry_count} entries of x {location}; "
            f"got repeats of shape {counts.shape}."
        )
    return counts


def _get_uniform_count(summary: CountSummary | None, is_scalar: bool, entry_count: Size, size: Int | None) -> Any:
    """The static count that all entries share, or `None`.

    If `size` is passed, equal counts in a vector are not specialized on, so that new values do not recompile.
    """
    if summary is None:
        return None
    if is_scalar or (size is None and entry_count != 0 and summary.min_count == summary.max_count):
        return summary.max_count
    return None


@shape_rule("x")
def repeat_interleave(
    x: Operand,
    repeats: Operand,
    axis: Int | None = None,
    *,
    size: Int | None = None,
    fill_value: Operand = 0,
    check: bool = True,
    out_sharding: Sharding = None,
) -> BoundArguments:
    array = as_array_or_key("x", x)
    input_shape = (math.prod(array.shape),) if axis is None else array.shape or (1,)
    repeat_axis = 0 if axis is None else as_axis(axis, len(input_shape))
    entry_count = input_shape[repeat_axis]

    counts = _bind_repeats(repeats, entry_count, None if axis is None else repeat_axis)
    is_scalar = getattr(counts, "shape", ()) in ((), (1,))
    summary = summarize_counts("repeats", repeats, counts, check) if check or size is None or is_scalar else None
    uniform_count = _get_uniform_count(summary, is_scalar, entry_count, size)
    total = get_total(summary) if uniform_count is None else uniform_count * entry_count
    result_size, needs_runtime_check = resolve_result_size("repeats", total, size, check)
    if uniform_count is not None and total == result_size:
        counts = None
    else:
        uniform_count = None
        if not hasattr(counts, "shape"):
            counts = as_array_of_dtype("repeats", counts, get_index_dtype(result_size))

    fill = as_fill_value("fill_value", fill_value, array.dtype)
    rank = len(input_shape)
    inherited_axes = tuple(range(rank)) if is_scalar else get_surrounding_axes(rank, repeat_axis)
    shape = replace_dims(input_shape, repeat_axis, (result_size,))
    return BoundArguments.create(
        ShapeDtype(shape, array.dtype),
        (array, counts, fill),
        RepeatInterleaveParams(input_shape, repeat_axis, result_size, uniform_count, needs_runtime_check),
        runtime_checks=dict(repeats=needs_runtime_check, fill_value=check),
        out_sharding=as_ragged_sharding(out_sharding, shape, default=inherited_axes if array.shape else ()),
    )
