"""Validation of counts (`repeats` and `lengths`), and the error messages that concrete and traced counts share."""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, max_dim, min_dim

from jops._common.arguments import Int, as_ints, as_size, validate_element_count
from jops._common.dtypes import get_integer_range
from jops._common.operands import is_abstract, is_traced
from jops._common.sizes import Size, is_symbolic
from jops._core.config import force_implementation
from jops.errors import ArgumentError, ShapeError

# From this many counts on, reducing them on an accelerator is faster than transferring them to the host.
MIN_DEVICE_SUMMARY_LENGTH = 2**18


# Error messages


def format_negative_count_error(name: str, count: Size) -> str:
    return f"{name} contains {count}, but counts must be nonnegative."


def format_max_length_error(name: str, count: Size, max_length: Size) -> str:
    return (
        f"{name} contains {count}, more than max_length={max_length}. "
        "Pass lengths of at most max_length, or call unpack with truncate=True."
    )


def format_total_error(name: str, total: Size, hint: str) -> str:
    """`hint` comes from `format_size_hint` or `format_array_length_hint`."""
    return f"{name} add up to {total}, {hint}"


def format_size_hint(size: Size) -> str:
    return f"more than size={size}. Raise size, or pass check=False to drop the excess."


def format_array_length_hint(name: str, size: Size) -> str:
    return f"but {name} has {size} entries. Pass the lengths that {name} was packed with."


# Summaries of concrete counts


class CountSummary(NamedTuple):
    min_count: Size
    max_count: Size
    total: Size


def summarize_counts(
    name: str, argument: Any, counts: Any, check: bool, max_count: Size | None = None
) -> CountSummary | None:
    """The summary of the counts after clamping them to `[0, max_count]`, or `None` if they are traced.

    `argument` is what the caller passed, and `counts` is its canonical form. With `check`, a negative count raises.
    """
    if is_traced(argument):
        return None
    if is_abstract(counts) or is_symbolic(max_count):
        return _summarize_symbolic_counts(name, as_ints(name, argument), check, max_count)
    summary = _summarize_on_device(counts) or _summarize_on_host(np.asarray(counts))
    if check:
        _validate_nonnegative(name, summary.min_count)
    if summary.min_count >= 0 and (max_count is None or summary.max_count <= max_count):
        return summary
    upper_bound = summary.max_count if max_count is None else min(summary.max_count, max_count)
    return _summarize_on_host(np.clip(np.asarray(counts), 0, max(upper_bound, 0)))


def get_total(summary: CountSummary | None) -> Size | None:
    return None if summary is None else summary.total


def _validate_nonnegative(name: str, count: Size) -> None:
    if count < 0:
        raise ArgumentError(format_negative_count_error(name, count))


def _summarize_symbolic_counts(name: str, counts: Any, check: bool, max_count: Size | None) -> CountSummary:
    if check:
        for count in counts:
            _validate_nonnegative(name, count)
    if max_count is not None:
        counts = [min_dim(count, max_count) for count in counts]
    counts = [max_dim(count, 0) for count in counts]
    return CountSummary(reduce(min_dim, counts or [0]), reduce(max_dim, counts, 0), sum(counts))


def _summarize_on_host(counts: np.ndarray) -> CountSummary:
    if counts.size < 2:
        count = int(counts.item()) if counts.size else 0
        return CountSummary(count, count, count)
    min_count = int(np.minimum.reduce(counts))
    max_count = int(np.maximum.reduce(counts))
    max_total = max_count * counts.size
    # A sum in the counts' own dtype is several times faster, so widen only if it could overflow.
    sum_dtype: Any = counts.dtype
    if max_total > get_integer_range(counts.dtype)[1]:
        sum_dtype = np.int64 if max_total < 2**63 else object
    return CountSummary(min_count, max_count, int(np.add.reduce(counts, dtype=sum_dtype)))


@jax.jit
def _reduce_counts(counts: jax.Array) -> jax.Array:
    """The fields of `CountSummary`. The total is -1 if a count is negative, or if the sum could overflow int32."""
    is_exact = (counts.min() >= 0) & (counts.sum(dtype=np.float32) < 2**30)
    total = jnp.where(is_exact, counts.sum(dtype=np.int32), -1)
    return jnp.stack([counts.min().astype(np.int32), counts.max().astype(np.int32), total])


def _summarize_on_device(counts: Any) -> CountSummary | None:
    """`None` if the host is faster, or if the device cannot produce an exact, concrete summary."""
    if getattr(counts, "size", 1) < MIN_DEVICE_SUMMARY_LENGTH or not isinstance(counts, jax.Array):
        return None
    if all(device.platform == "cpu" for device in counts.devices()) and force_implementation.value != "accelerator":
        return None
    reductions = _reduce_counts(counts)
    if isinstance(reductions, Tracer):
        return None
    summary = CountSummary(*reductions.tolist())
    return summary if summary.total >= 0 else None


# Validation of totals


def resolve_result_size(name: str, total: Size | None, size: Int | None, check: bool) -> tuple[Size, bool]:
    """The length of the result, and whether the counts need a run-time check. `total` is `None` if they are traced."""
    if size is None and total is None:
        raise ArgumentError(
            f"size is required when {name} is traced, because the result's shape must be static; got size=None. "
            f"Pass an upper bound on the sum of {name}."
        )
    result_size = as_size("size", total if size is None else size)
    validate_element_count("the result", result_size, extra_count=1)
    if not check or size is None:
        return result_size, False
    if total is None:
        return result_size, True
    if total > result_size:
        raise ShapeError(format_total_error(name, total, format_size_hint(result_size)))
    return result_size, False


def validate_total(array_name: str, size: Size, summary: CountSummary | None) -> bool:
    """Raise if the lengths add up to more than the array's `size`. Return whether they need a run-time check."""
    if summary is not None and summary.total > size:
        raise ShapeError(format_total_error("lengths", summary.total, format_array_length_hint(array_name, size)))
    return summary is None
