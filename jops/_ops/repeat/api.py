"""`repeat_indices`, `repeat_interleave` and `segments`: run-length decoding with static shapes."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from jops import shapes
from jops._checks.casts import cast_fill_value, clamp_indices
from jops._checks.guard import GuardedResult
from jops._common.arguments import Int
from jops._common.dtypes import DTypeLike
from jops._common.layout import Layout
from jops._common.operands import ArrayLike, Data
from jops._common.sizes import Size, get_index_dtype
from jops._core.dispatch import jit_op
from jops._ops.repeat.ops import (
    RepeatIndices,
    RunIds,
    RunOffsets,
    compute_offsets,
    compute_positions,
    make_count_assertion,
)
from jops._ops.segments.ops import SegmentBroadcast
from jops._ops.segments.unsorted import UnsortedBroadcast
from jops._ops.shared.ops import FillOp
from jops._ops.views.ops import View
from jops.shapes._counts import format_size_hint
from jops.shapes._repeat import RepeatInterleaveParams, RunIdsParams, Segments
from jops.shapes._sharding import Sharding


def repeat_indices(
    repeats: Data,
    *,
    size: Int | None = None,
    dtype: DTypeLike | None = None,
    check: bool = True,
    out_sharding: Sharding = None,
) -> Array:
    """Return an array in which each index `i` is repeated `repeats[i]` times.

    `size` is the static length of the result, and is required if `repeats` is traced. Elements beyond the sum of
    `repeats` are padded with `len(repeats)`, an id that `jax.ops.segment_sum` drops. By default, the result is int64
    if `repeats` is int64, and int32 otherwise.

    A negative count, or a sum above `size`, is an error. With `check=False`, a negative count is treated as 0 and the
    result is truncated to `size`.

    `out_sharding` is the sharding of the result: a `NamedSharding`, or a `PartitionSpec` under `jax.set_mesh`. The size
    of each sharded axis must be a multiple of its number of shards.

    >>> jops.repeat_indices([2, 0, 3]).tolist()
    [0, 0, 2, 2, 2]
    >>> jops.repeat_indices([2, 0, 3], size=7).tolist()
    [0, 0, 2, 2, 2, 3, 3]
    """
    return _compute_repeat_indices(
        shapes.repeat_indices.bind_arguments(repeats, size=size, dtype=dtype, check=check, out_sharding=out_sharding)
    )


def repeat_interleave(
    x: Data,
    repeats: Data,
    axis: Int | None = None,
    *,
    size: Int | None = None,
    fill_value: ArrayLike = 0,
    check: bool = True,
    out_sharding: Sharding = None,
) -> Array:
    """Repeat each entry of `x` along `axis`. With `axis=None`, `x` is flattened first.

    `repeats` is one count per entry, or a single count for all entries. `size`, `check` and `out_sharding` are as in
    `repeat_indices`. Entries beyond the sum of the counts are padded with `fill_value`, and contribute no gradient
    to `x`.

    >>> jops.repeat_interleave(jnp.array([10, 20, 30]), [1, 0, 2], size=5, fill_value=-1).tolist()
    [10, 30, 30, -1, -1]
    """
    return _compute_repeat_interleave(
        shapes.repeat_interleave.bind_arguments(
            x, repeats, axis, size=size, fill_value=fill_value, check=check, out_sharding=out_sharding
        )
    )


def segments(lengths: Data, size: Int | None = None, *, check: bool = True, out_sharding: Sharding = None) -> Segments:
    """Return the segment ids, positions, mask and offsets of concatenated sequences with these `lengths`.

    `size` and `check` are as in `repeat_indices`. With `check=False`, `offsets[-1] > size` indicates that the
    sequences did not fit. Offsets saturate at 2**31 - 1 instead of wrapping around.

    `out_sharding`, as in `repeat_indices`, applies to `ids`, `positions` and `mask`; `offsets` is replicated.

    >>> ids, positions, mask, offsets = jops.segments([2, 3], size=6)
    >>> ids.tolist(), positions.tolist(), offsets.tolist()
    ([0, 0, 1, 1, 1, 2], [0, 1, 0, 1, 2, 0], [0, 2, 5])
    """
    return _compute_segments(shapes.segments.bind_arguments(lengths, size, check=check, out_sharding=out_sharding))


@jit_op("repeat_indices")
def _compute_repeat_indices(repeats: Array, params: RunIdsParams) -> GuardedResult:
    ids, total = RepeatIndices(params.size, params.negative_is_error)(repeats)
    ids = ids.astype(params.dtype)
    count_check = make_count_assertion("repeats", repeats, total, params.size, format_size_hint(params.size))
    return GuardedResult.from_value(ids, repeats=count_check)


class _GuardedSegments(GuardedResult):
    def poison_result(self, ok: Array, result: Any) -> Any:
        # Poisoned bools are True, which in a mask would mark every element as valid.
        return super().poison_result(ok, result)._replace(mask=result.mask & ok)


@jit_op("segments")
def _compute_segments(lengths: Array, params: RunIdsParams) -> GuardedResult:
    offsets = RunOffsets(params.dtype, params.negative_is_error)(lengths)
    # Cropped as in `compute_offsets`, so that XLA merges these ids with those of other ops.
    ids = RunIds(params.size)(jnp.minimum(offsets, params.size + int(params.negative_is_error)))
    mask = ids < lengths.shape[0]
    positions = jnp.where(mask, compute_positions(ids, offsets), 0)
    result = Segments(ids.astype(params.dtype), positions, mask, offsets)
    count_check = make_count_assertion("lengths", lengths, offsets[-1], params.size, format_size_hint(params.size))
    return _GuardedSegments.from_value(result, lengths=count_check)


def _repeat_uniformly(x: Array, axis: int, count: Size) -> Array:
    """Repeat by a static `count`, as a view with a stride of 0."""
    entry_count = x.shape[axis]
    view = View(axis, Layout((entry_count, count), (1, 0)))
    offset = get_index_dtype(entry_count).type(0)
    return lax.collapse(view(x, offset), axis, axis + 2)


def _compute_uniform_runs(repeats: Array, run_count: Size, size: Size) -> tuple[Array, Array]:
    """The ids and the total of `run_count` runs that share the traced scalar length `repeats`."""
    count, _ = clamp_indices(jnp.reshape(repeats, ()), 0, size + 1)
    divisor = jnp.maximum(count, 1)
    ids = jnp.where(count > 0, jnp.minimum(lax.iota(count.dtype, size) // divisor, run_count), run_count)
    # `count * run_count` could overflow, and the check only needs to know whether the total exceeds `size`.
    exceeds_size = (count > size // max_dim(run_count, 1)) & (run_count != 0)
    total = jnp.where(exceeds_size | (repeats.sum() < 0), size + 1, 0)
    return ids, total


@jit_op("repeat_interleave")
def _compute_repeat_interleave(
    x: Array, repeats: Any, fill_value: Array, params: RepeatInterleaveParams
) -> GuardedResult:
    fill, cast_check = cast_fill_value("fill_value", fill_value, x.dtype)
    x = x.reshape(params.input_shape)
    if params.uniform_count is not None:
        repeat = partial(_repeat_uniformly, axis=params.axis, count=params.uniform_count)
        return GuardedResult(repeat, x, repeats=None, fill_value=cast_check)

    size = params.size
    entry_count = x.shape[params.axis]
    repeats = jnp.asarray(repeats)
    broadcast: FillOp
    if repeats.shape == (entry_count,):
        broadcast = SegmentBroadcast(params.axis, size)
        index = compute_offsets(repeats, size, params.negative_is_error)
        total = index[-1]
        multiplicity = 1
    else:
        broadcast = UnsortedBroadcast(params.axis)  # It takes ids, which here cost only a division.
        index, total = _compute_uniform_runs(repeats, entry_count, size)
        multiplicity = entry_count
    hint = format_size_hint(size)
    count_check = make_count_assertion("repeats", repeats, total, size, hint, multiplicity=multiplicity)
    return GuardedResult(broadcast, x, fill, index, repeats=count_check, fill_value=cast_check)
