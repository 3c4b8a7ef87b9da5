"""Shape rules of `pack`, `unpack` and `from_sequences`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype

from jops._common.arguments import Int, as_bool, as_choice, as_dtype, as_size, validate_element_count
from jops._common.dtypes import DTypeLike, get_dtype_kind
from jops._common.operands import (
    Operand,
    as_array,
    as_array_of_dtype,
    as_array_or_key,
    as_fill_value,
    as_int_vector,
    as_numpy,
    is_abstract,
)
from jops._common.sizes import Shape, Size, get_index_dtype
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.shape_rule import shape_rule
from jops.errors import ArgumentError, ShapeError
from jops.shapes._counts import (
    CountSummary,
    format_max_length_error,
    get_total,
    resolve_result_size,
    summarize_counts,
    validate_total,
)
from jops.shapes._sharding import Sharding, as_leaf_shardings, as_ragged_sharding, get_surrounding_axes

_SIDES = ("right", "left")


@dataclass(frozen=True)
class PackParams:
    size: Size
    side: str
    negative_is_error: bool


@dataclass(frozen=True)
class UnpackParams:
    max_length: Size
    side: str
    truncated_side: str | None
    negative_is_error: bool


def _validate_max_length(summary: CountSummary | None, max_length: Size) -> None:
    if summary is not None and summary.max_count > max_length:
        raise ShapeError(format_max_length_error("lengths", summary.max_count, max_length))


@shape_rule("x")
def pack(
    x: Operand,
    lengths: Operand,
    size: Int | None = None,
    *,
    fill_value: Operand = 0,
    side: str = "right",
    check: bool = True,
    out_sharding: Sharding = None,
) -> BoundArguments:
    array = as_array_or_key("x", x)
    counts = as_int_vector("lengths", lengths)
    sequence_count = counts.shape[0]
    if len(array.shape) < 2 or array.shape[0] != sequence_count:
        raise ShapeError(
            f"x must have shape ({sequence_count}, max_length, ...), because lengths has {sequence_count} entries; "
            f"got x of shape {array.shape}."
        )
    max_length = array.shape[1]
    validate_element_count("x", sequence_count * max_length)
    summary = None
    if check:
        summary = summarize_counts("lengths", lengths, counts, check)
        _validate_max_length(summary, max_length)
    elif size is None:
        summary = summarize_counts("lengths", lengths, counts, check, max_count=max_length)
    result_size, needs_runtime_check = resolve_result_size("lengths", get_total(summary), size, check)
    fill = as_fill_value("fill_value", fill_value, array.dtype)
    shape = (result_size, *array.shape[2:])
    inherited_axes = get_surrounding_axes(len(array.shape), 0, removed=2)
    return BoundArguments.create(
        ShapeDtype(shape, array.dtype),
        (array, counts, fill),
        PackParams(result_size, as_choice("side", side, _SIDES), negative_is_error=needs_runtime_check),
        runtime_checks=dict(lengths=needs_runtime_check, fill_value=check),
        out_sharding=as_ragged_sharding(out_sharding, shape, default=inherited_axes),
    )


def _resolve_max_length(max_length: Int | None, summary: CountSummary | None) -> Size:
    if max_length is not None:
        return as_size("max_length", max_length)
    if summary is None:
        raise ArgumentError(
            "max_length is required when lengths is traced, because the result's shape must be static; "
            "got max_length=None. Pass an upper bound on the lengths."
        )
    return summary.max_count


def _as_truncated_side(truncate: Any) -> str | None:
    """The side that a long sequence loses entries from, or `None` if a long sequence is an error."""
    if not isinstance(truncate, str):
        return "right" if as_bool("truncate", truncate) else None
    if truncate not in _SIDES:
        raise ArgumentError(
            f"truncate must be one of False, True, 'right', 'left'; got truncate={truncate!r}. "
            "Pass 'right' to keep the start of a long sequence, or 'left' to keep its end."
        )
    return truncate


@shape_rule("flat")
def unpack(
    flat: Operand,
    lengths: Operand,
    max_length: Int | None = None,
    *,
    fill_value: Operand = 0,
    side: str = "right",
    truncate: bool | str = False,
    check: bool = True,
    out_sharding: Sharding = None,
) -> BoundArguments:
    array = as_array_or_key("flat", flat)
    counts = as_int_vector("lengths", lengths)
    if not array.shape:
        raise ShapeError("flat must have shape (size, ...), like the result of pack; got flat of shape ().")
    size = array.shape[0]
    summary = summarize_counts("lengths", lengths, counts, check) if check or max_length is None else None
    row_length = _resolve_max_length(max_length, summary)
    validate_element_count("the result", counts.shape[0] * row_length)
    validate_element_count("flat", size, extra_count=row_length)
    truncated_side = _as_truncated_side(truncate)
    if check and truncated_side is None:
        _validate_max_length(summary, row_length)
    needs_runtime_check = check and validate_total("flat", size, summary)
    fill = as_fill_value("fill_value", fill_value, array.dtype)
    shape = (counts.shape[0], row_length, *array.shape[1:])
    inherited_axes = get_surrounding_axes(len(array.shape), 0, added=2)
    return BoundArguments.create(
        ShapeDtype(shape, array.dtype),
        (array, counts, fill),
        UnpackParams(
            row_length, as_choice("side", side, _SIDES), truncated_side, negative_is_error=needs_runtime_check
        ),
        runtime_checks=dict(lengths=needs_runtime_check, fill_value=check),
        out_sharding=as_ragged_sharding(out_sharding, shape, default=inherited_axes),
    )


def _as_host_arrays(sequences: Iterable[Operand]) -> list[Any]:
    if isinstance(sequences, str) or not isinstance(sequences, Iterable):
        raise ArgumentError(f"sequences must be a list of arrays or of lists; got {type(sequences).__name__}.")
    arrays: list[Any] = [x if type(x) is np.ndarray or is_abstract(x) else as_numpy("sequences", x) for x in sequences]
    if not all(x.shape for x in arrays):
        raise ShapeError("sequences must be a list of arrays or of lists, but it contains a scalar.")
    return arrays


def _get_entry_shape(arrays: list[Any]) -> Shape:
    entry_shapes = {x.shape[1:] for x in arrays} or {()}
    if len(entry_shapes) > 1:
        raise ShapeError(
            f"sequences must have equal shapes after their first axis; got entry shapes {sorted(entry_shapes)}."
        )
    return entry_shapes.pop()


def _unify_dtypes(arrays: list[Any], dtype: DTypeLike | None) -> tuple[list[Any], np.dtype]:
    """The `arrays` converted to `dtype`, which defaults to their promoted dtype; and that dtype."""
    dtypes = {x.dtype for x in arrays}
    if dtype is None:
        if not all(get_dtype_kind(dtype) and dtype == canonicalize_dtype(dtype) for dtype in dtypes):
            arrays = [as_array("sequences", x) for x in arrays]
            dtypes = {x.dtype for x in arrays}
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*dtypes or [float])
    dtype = as_dtype(dtype)
    if dtypes != {dtype}:
        arrays = [x if is_abstract(x) or not x.shape[0] else as_array_of_dtype("sequences", x, dtype) for x in arrays]
    return arrays, dtype


@shape_rule(memoize=False)
def from_sequences(
    sequences: Iterable[Operand],
    size: Int | None = None,
    count: Int | None = None,
    *,
    dtype: DTypeLike | None = None,
    out_sharding: Sharding = None,
) -> BoundArguments:
    arrays = _as_host_arrays(sequences)
    lengths = [x.shape[0] for x in arrays]
    total = sum(lengths)
    # An empty list has no dtype or entry shape of its own, so empty sequences count only if there are no others.
    arrays = [x for x in arrays if x.shape[0]] or arrays
    entry_shape = _get_entry_shape(arrays)
    arrays, dtype = _unify_dtypes(arrays, dtype)

    result_size = total if size is None else as_size("size", size)
    result_count = len(lengths) if count is None else as_size("count", count)
    if total > result_size:
        raise ShapeError(f"sequences has {total} entries in total, more than size={result_size}. Pass a larger size.")
    if len(lengths) > result_count:
        raise ShapeError(f"sequences has length {len(lengths)}, more than count={result_count}. Pass a larger count.")
    validate_element_count("the result", result_size, extra_count=1)
    flat_type = ShapeDtype((result_size, *entry_shape), dtype)
    lengths_type = ShapeDtype((result_count,), get_index_dtype(result_size))
    result = (flat_type, lengths_type)
    shardings = as_leaf_shardings(out_sharding, result, is_sharded=(True, False))
    return BoundArguments.create(result, (arrays if total != 0 else [], lengths), out_sharding=shardings)
