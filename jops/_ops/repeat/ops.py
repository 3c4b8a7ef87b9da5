"""Run-length decoding: from the lengths of consecutive runs to their offsets, and to the run id of each element.

Counts may have any integer dtype. Totals saturate instead of wrapping around, so an overflow stays detectable. A
negative count is treated as 0. With `negative_is_error` it saturates the total instead, so that one comparison of the
total detects both a negative count and an overflow.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._checks.assertions import Assertion
from jops._checks.casts import cast_saturating
from jops._common.dtypes import get_dtype_kind, get_integer_range, get_unsigned_dtype
from jops._common.sizes import Size, are_static, get_index_dtype, is_provably_true
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import BatchSizeAwareOp, Op
from jops._ops.shared.ops import Gather
from jops.shapes._counts import format_max_length_error, format_negative_count_error, format_total_error


def clamp_counts(counts: Array, max_count: Size, negative_is_error: bool) -> Array:
    """`counts` clamped to `[0, max_count]`, in an unsigned dtype in which the sum of two cannot overflow."""
    dtype = get_unsigned_dtype(get_index_dtype(max_count))
    if negative_is_error and get_dtype_kind(counts.dtype) == "i":
        # As an unsigned integer, a negative count exceeds `max_count`.
        wider_dtype = max(dtype, counts.dtype, key=lambda dtype: dtype.itemsize)
        counts = counts.astype(get_unsigned_dtype(wider_dtype))
    counts, _ = cast_saturating(counts, dtype)
    return jnp.minimum(counts, jnp.asarray(max_count, dtype))


@dataclass(frozen=True)
class RunOffsets(BatchSizeAwareOp):
    """(counts): the start index of each run, followed by the total. They saturate at `limit`.

    `limit` defaults to the maximum of `dtype`.
    """

    dtype: np.dtype
    negative_is_error: bool = False
    limit: Size | None = None

    @property
    def max_offset(self) -> int:
        return get_integer_range(self.dtype)[1]

    def apply_limit(self, offsets: Array) -> Array:
        """From unsigned offsets that saturate at `max_offset` to the result."""
        offsets = offsets.astype(self.dtype)
        return offsets if self.limit is None else jnp.minimum(offsets, self.limit)

    def abstract_eval(self, counts: Any) -> ShapeDtype:
        return ShapeDtype((counts.shape[0] + 1,), self.dtype)

    def compute_reference(self, counts: Array) -> Array:
        counts = clamp_counts(counts, self.max_offset, self.negative_is_error)
        totals = jnp.cumsum(jnp.pad(counts, (1, 0)))
        # A total can wrap around only after an earlier one has reached `max_offset`, which `cummax` then propagates.
        return self.apply_limit(lax.cummax(jnp.minimum(totals, np.array(self.max_offset, counts.dtype))))


@dataclass(frozen=True)
class RunIds(BatchSizeAwareOp):
    """(offsets): the run id of each of `size` elements. Elements after the last run have the number of runs."""

    size: Size

    def abstract_eval(self, offsets: Any) -> ShapeDtype:
        return ShapeDtype((self.size,), get_index_dtype(offsets.shape[0] - 1))

    def compute_reference(self, offsets: Array) -> Array:
        # Only "compare_all" supports symbolic sizes, but its cost is quadratic.
        method = "sort" if are_static(self.size, offsets.shape[0]) else "compare_all"
        ids = jnp.searchsorted(offsets[1:], lax.iota(offsets.dtype, self.size), side="right", method=method)
        return ids.astype(self.abstract_eval(offsets).dtype)


@dataclass(frozen=True)
class RepeatIndices(Op):
    """(counts): the `RunIds` of runs with these lengths, and the last offset from `compute_offsets`."""

    size: Size
    negative_is_error: bool

    def abstract_eval(self, counts: Any) -> tuple[ShapeDtype, ShapeDtype]:
        ids_type = ShapeDtype((self.size,), get_index_dtype(counts.shape[0]))
        total_type = ShapeDtype((), get_index_dtype(self.size + 1))
        return ids_type, total_type

    def compute_reference(self, counts: Array) -> tuple[Array, Array]:
        offsets = compute_offsets(counts, self.size, self.negative_is_error)
        return RunIds(self.size)(offsets), offsets[-1]


def compute_offsets(counts: Array, size: Size, is_checked: bool) -> Array:
    """The offsets of runs with the lengths `counts`, cropped to an axis of `size`.

    With `is_checked`, invalid counts make the last offset `size + 1`, and the caller must poison its result.
    """
    return RunOffsets(get_index_dtype(size + 1), is_checked, size + int(is_checked))(counts)


def compute_positions(ids: Array, offsets: Array) -> Array:
    """The index of each element within its run."""
    return lax.iota(offsets.dtype, ids.shape[0]) - Gather()(offsets, ids)


def make_count_assertion(
    name: str,
    counts: Array,
    total: Array,
    size: Size,
    hint: str,
    max_length: Size | None = None,
    multiplicity: Size = 1,
    suffix: str = "",
) -> Assertion:
    """The assertion `total <= size`, with a message that identifies the cause of a failure.

    Args:
        name: The name of the parameter that `counts` was passed as.
        counts: The counts as they were passed, for the message.
        total: Their total. It must also exceed `size` if a count is negative or exceeds `max_length`.
        size: The largest valid total.
        hint: The end of the message for a total above `size`.
        max_length: The largest valid count, if there is one.
        multiplicity: The number of runs that each count applies to.
        suffix: Is appended to every message.
    """
    min_value, max_value = get_integer_range(counts.dtype)
    is_proven_by_dtype = min_value == 0 and is_provably_true(
        lambda: counts.size * multiplicity * max_value <= size and (max_length is None or max_value <= max_length)
    )

    def format_message(counts: np.ndarray) -> str:
        if counts.min() < 0:
            return format_negative_count_error(name, int(counts.min()))
        if max_length is not None and int(counts.max()) > max_length:
            return format_max_length_error(name, int(counts.max()), max_length)
        return format_total_error(name, sum(np.ravel(counts).tolist()) * multiplicity, hint)

    ok = is_proven_by_dtype or counts.size == 0 or total <= size
    return Assertion(ok, lambda counts: format_message(counts) + suffix, [counts])
