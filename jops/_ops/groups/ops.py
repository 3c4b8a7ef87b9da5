"""Ops that count and sort segment ids, and that find the starts of runs.

An id outside `[0, segment_count)` marks padding.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._checks.assertions import Assertion
from jops._checks.casts import cast_saturating
from jops._common.dtypes import get_integer_range, get_unsigned_dtype
from jops._common.sizes import Size, get_index_dtype, is_provably_true
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import Op
from jops._ops.repeat.ops import RunOffsets
from jops._ops.shared.ops import Scatter
from jops.shapes._ids import format_id_error


def as_unsigned(ids: Array) -> Array:
    """As an unsigned integer, a negative id exceeds every valid one."""
    return ids.astype(get_unsigned_dtype(ids.dtype))


def clamp_ids(ids: Array, segment_count: Size) -> Array:
    """Replace each id outside `[0, segment_count)` by `segment_count`."""
    unsigned_ids = as_unsigned(ids)
    return jnp.minimum(unsigned_ids, jnp.asarray(segment_count, unsigned_ids.dtype)).astype(ids.dtype)


def cast_checked_ids(segment_ids: Array, segment_count: Size) -> tuple[Array, Assertion]:
    """`segment_ids` in an index dtype, and the assertion that all are in `[0, segment_count]`."""
    ids, _ = cast_saturating(segment_ids, get_index_dtype(segment_count + 1))
    min_value, max_value = get_integer_range(segment_ids.dtype)
    if min_value == 0 and is_provably_true(lambda: max_value <= segment_count):
        return ids, Assertion(True, "")

    def format_message(segment_ids: np.ndarray, segment_count: np.ndarray) -> str:
        invalid_id = segment_ids.min() if segment_ids.min() < 0 else segment_ids.max()
        return format_id_error(int(invalid_id), int(segment_count))

    max_id = MaxId()(ids)
    ok = ids.size == 0 or max_id <= jnp.asarray(segment_count, max_id.dtype)
    return ids, Assertion(ok, format_message, [segment_ids, segment_count])


@dataclass(frozen=True)
class MaxId(Op):
    """(ids): the maximum of `as_unsigned(ids)`, or 0 if there are none."""

    def abstract_eval(self, ids: Any) -> ShapeDtype:
        return ShapeDtype((), get_unsigned_dtype(ids.dtype))

    def compute_reference(self, ids: Array) -> Array:
        return jnp.max(as_unsigned(ids), initial=0)


@dataclass(frozen=True)
class CountIds(Op):
    """(ids): the number of entries in each segment."""

    segment_count: Size

    def abstract_eval(self, ids: Any) -> ShapeDtype:
        return ShapeDtype((self.segment_count,), get_index_dtype(ids.shape[0]))

    def compute_reference(self, ids: Array) -> Array:
        shape, dtype = self.abstract_eval(ids)
        return Scatter(adds=True)(
            jnp.zeros(shape, dtype), clamp_ids(ids, self.segment_count), jnp.ones_like(ids, dtype)
        )


@dataclass(frozen=True)
class SortIds(Op):
    """(ids, lengths): the permutation that sorts `ids` stably, with padding last, and its inverse.

    `lengths` is the result of `CountIds`.
    """

    def abstract_eval(self, ids: Any, lengths: Any) -> tuple[ShapeDtype, ShapeDtype]:
        return ShapeDtype(ids.shape, lengths.dtype), ShapeDtype(ids.shape, lengths.dtype)

    def compute_reference(self, ids: Array, lengths: Array) -> tuple[Array, Array]:
        return sort_keys(clamp_ids(ids, lengths.shape[0]), lengths.dtype)


def sort_keys(keys: Array, index_dtype: np.dtype) -> tuple[Array, Array]:
    indices = lax.iota(index_dtype, keys.shape[0])
    _, order = lax.sort_key_val(keys, indices, is_stable=True)
    return order, Scatter()(jnp.zeros_like(order), order, indices)


@dataclass(frozen=True)
class RunStarts(Op):
    """(is_start): the indices of the first `size + 1` true flags, padded with `len(is_start)`, and the flags' count."""

    size: Size

    def abstract_eval(self, is_start: Any) -> tuple[ShapeDtype, ShapeDtype]:
        dtype = get_index_dtype(is_start.shape[0] + 1)
        return ShapeDtype((self.size + 1,), dtype), ShapeDtype((), dtype)

    def compute_reference(self, is_start: Array) -> tuple[Array, Array]:
        (shape, dtype), _ = self.abstract_eval(is_start)
        length = is_start.shape[0]
        ranks = RunOffsets(dtype)(is_start.astype(np.uint8))
        run_indices = jnp.where(is_start, ranks[:-1], self.size + 1)
        return Scatter()(jnp.full(shape, length, dtype), run_indices, lax.iota(dtype, length)), ranks[-1]
