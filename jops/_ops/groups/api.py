"""`group_by` and `run_lengths`: from ids and from repeated values to lengths."""

import jax.numpy as jnp
from jax import Array, lax

from jops import shapes
from jops._checks.assertions import Assertion
from jops._checks.casts import cast_fill_value
from jops._checks.guard import GuardedResult
from jops._common.arguments import Int
from jops._common.dtypes import get_dtype_kind, get_unsigned_dtype
from jops._common.operands import ArrayLike, Data
from jops._common.sizes import is_provably_true
from jops._core.dispatch import jit_op
from jops._ops.groups.ops import CountIds, RunStarts, SortIds, cast_checked_ids
from jops._ops.segments.unsorted import UnsortedBroadcast
from jops.shapes._groups import GroupByParams, Groups, RunLengthsParams, format_run_count_error
from jops.shapes._sharding import Sharding


def group_by(
    segment_ids: Data, num_segments: Int | None = None, *, check: bool = True, out_sharding: Sharding = None
) -> Groups:
    """Sort entries by id, stably: `x[order]` is packed by `lengths`, and `y[inverse]` restores the original order.

    `lengths` can be passed to `lax.ragged_dot` and to the segment ops. An id equal to `num_segments` marks padding,
    which is sorted last and counts in no length. Any other id out of range is an error; with `check=False`, it is
    padding too. `num_segments` is required if `segment_ids` is traced. `out_sharding` shards `order` and `inverse`.

    >>> order, inverse, lengths = jops.group_by([2, 0, 3, 2, 0], 3)
    >>> order.tolist(), inverse.tolist(), lengths.tolist()
    ([1, 4, 0, 3, 2], [2, 0, 4, 3, 1], [2, 0, 2])
    """
    bound = shapes.group_by.bind_arguments(segment_ids, num_segments, check=check, out_sharding=out_sharding)
    return _compute_group_by(bound)


def run_lengths(
    x: Data, size: Int | None = None, *, fill_value: ArrayLike = 0, check: bool = True, out_sharding: Sharding = None
) -> tuple[Array, Array]:
    """Return the value and the length of each run of equal elements in a vector. `repeat_interleave` is the inverse.

    `size` is the static number of runs in the result, and is required if `x` is traced. Unused runs have the value
    `fill_value` and length 0. More runs than `size` is an error; with `check=False`, the excess is dropped. Elements
    are compared by `==`, so each NaN is a run of its own. A run's value is its first element.

    >>> values, lengths = jops.run_lengths([7, 7, 3, 7, 7, 7], size=4)
    >>> values.tolist(), lengths.tolist()
    ([7, 3, 7, 0], [2, 1, 3, 0])
    """
    bound = shapes.run_lengths.bind_arguments(x, size, fill_value=fill_value, check=check, out_sharding=out_sharding)
    return _compute_run_lengths(bound)


@jit_op("group_by")
def _compute_group_by(segment_ids: Array, params: GroupByParams) -> GuardedResult:
    ids, id_check = cast_checked_ids(segment_ids, params.segment_count)
    lengths = CountIds(params.segment_count)(ids)
    order, inverse = SortIds()(ids, lengths)
    return GuardedResult.from_value(Groups(order, inverse, lengths), segment_ids=id_check)


def _compare_neighbours(x: Array) -> Array:
    """`x[1:] != x[:-1]`. Floats are compared by their bits, because a CPU would treat all subnormals as equal."""
    if get_dtype_kind(x.dtype) == "c":
        return _compare_neighbours(x.real) | _compare_neighbours(x.imag)
    if get_dtype_kind(x.dtype) != "f" or x.dtype.itemsize == 1:
        return x[1:] != x[:-1]
    bits = lax.bitcast_convert_type(x, get_unsigned_dtype(x.dtype))
    bits = jnp.where(bits << 1 == 0, 0, bits)  # -0.0 equals 0.0
    return (bits[1:] != bits[:-1]) | jnp.isnan(x[1:])


@jit_op("run_lengths")
def _compute_run_lengths(x: Array, fill_value: Array, params: RunLengthsParams) -> GuardedResult:
    size = params.size
    fill, cast_check = cast_fill_value("fill_value", fill_value, x.dtype)
    is_start = jnp.concatenate([jnp.ones_like(x[:1], bool), _compare_neighbours(x)])
    starts, run_count = RunStarts(size)(is_start)
    ok = is_provably_true(lambda: x.shape[0] <= size) or run_count <= size
    count_check = Assertion(ok, format_run_count_error("{}", size), [run_count])

    def gather_runs(x: Array, fill: Array) -> tuple[Array, Array]:
        return UnsortedBroadcast(0)(x, fill, starts[:-1]), jnp.diff(starts)

    return GuardedResult(gather_runs, x, fill, x=count_check, fill_value=cast_check)
