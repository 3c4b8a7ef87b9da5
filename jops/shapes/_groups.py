"""Shape rules of `group_by` and `run_lengths`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jops._common.arguments import Int, as_size, validate_element_count
from jops._common.operands import Operand, as_array, as_fill_value, is_abstract
from jops._common.sizes import Size, get_index_dtype
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.shape_rule import shape_rule
from jops.errors import ArgumentError, ShapeError
from jops.shapes._ids import bind_segment_ids
from jops.shapes._sharding import Sharding, as_leaf_shardings, as_ragged_sharding


class Groups(NamedTuple):
    """A stable sort of entries by their segment id, with padding last.

    Attributes:
        order: The original index of each sorted entry, so that `x[order]` is sorted.
        inverse: The sorted index of each original entry, so that `x[order][inverse]` is `x`.
        lengths: The number of entries with each id.
    """

    order: jax.Array
    inverse: jax.Array
    lengths: jax.Array


jax.export.register_namedtuple_serialization(Groups, serialized_name="jops.Groups")


@dataclass(frozen=True)
class GroupByParams:
    segment_count: Size


@dataclass(frozen=True)
class RunLengthsParams:
    size: Size


@shape_rule()
def group_by(
    segment_ids: Operand, num_segments: Int | None = None, *, check: bool = True, out_sharding: Sharding = None
) -> BoundArguments:
    ids, segment_count, needs_runtime_check = bind_segment_ids(segment_ids, num_segments, check)
    dtype = get_index_dtype(ids.shape[0])
    permutation: Any = ShapeDtype(ids.shape, dtype)
    lengths: Any = ShapeDtype((segment_count,), dtype)
    result = Groups(permutation, permutation, lengths)
    return BoundArguments.create(
        result,
        (ids,),
        GroupByParams(segment_count),
        runtime_checks=dict(segment_ids=needs_runtime_check),
        out_sharding=as_leaf_shardings(out_sharding, result, is_sharded=(True, True, False)),
    )


def format_run_count_error(run_count: int | str, size: Size) -> str:
    return f"x has {run_count} runs, more than size={size}. Raise size, or pass check=False to drop the excess."


def _count_runs(x: np.ndarray) -> int:
    return int(np.count_nonzero(x[1:] != x[:-1])) + (x.size > 0)


@shape_rule()
def run_lengths(
    x: Operand, size: Int | None = None, *, fill_value: Operand = 0, check: bool = True, out_sharding: Sharding = None
) -> BoundArguments:
    vector = as_array("x", x)
    if len(vector.shape) != 1:
        raise ShapeError(f"x must be a 1-D array; got shape {vector.shape}. Use jax.vmap for a batch.")
    validate_element_count("x", vector.shape[0], extra_count=1)
    if size is None and is_abstract(vector):
        raise ArgumentError(
            "size is required when x is traced, because the result's shape must be static; got size=None. "
            "Pass an upper bound on the number of runs."
        )
    reads_x = not is_abstract(vector) and (check or size is None)
    run_count = _count_runs(np.asarray(vector)) if reads_x else 0
    result_size = as_size("size", run_count if size is None else size)
    validate_element_count("the result", result_size, extra_count=2)
    if run_count > result_size:
        raise ShapeError(format_run_count_error(run_count, result_size))
    return BoundArguments.create(
        (ShapeDtype((result_size,), vector.dtype), ShapeDtype((result_size,), get_index_dtype(vector.shape[0] + 1))),
        (vector, as_fill_value("fill_value", fill_value, vector.dtype)),
        RunLengthsParams(result_size),
        runtime_checks=dict(x=check and is_abstract(vector), fill_value=check),
        out_sharding=as_ragged_sharding(out_sharding, (result_size,)),
    )
