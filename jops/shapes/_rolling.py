"""The shape rule of `rolling`."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jops._common.arguments import Int, Ints, as_choice, as_concrete_int, as_ddof, as_size
from jops._common.dtypes import get_dtype_kind, get_mean_dtype, get_sum_dtype
from jops._common.operands import Operand, as_array
from jops._common.windows import Windows
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.shape_rule import shape_rule
from jops.errors import ArgumentError, DTypeError
from jops.shapes._sharding import get_unchanged_axes
from jops.shapes._windows import Padding, bind_windows, resize_axes


@dataclass(frozen=True)
class RollingParams:
    windows: tuple[Windows, ...]
    reduce: str
    dtype: np.dtype
    min_count: int | None
    ddof: int


def _get_result_dtype(dtype: np.dtype, reduce: str, min_count: int | None) -> np.dtype:
    if reduce in ("var", "std"):
        return jnp.finfo(get_mean_dtype(dtype)).dtype
    if reduce == "mean" or min_count is not None:
        return get_mean_dtype(dtype)
    return get_sum_dtype(dtype) if reduce == "sum" else dtype


def _bind_min_count(min_count: Int, tap_count: int) -> int:
    count = as_size("min_count", as_concrete_int("min_count", min_count))
    if count > tap_count:
        raise ArgumentError(f"min_count must be at most the {tap_count} elements of a window; got min_count={count}.")
    return count


@shape_rule("x")
def rolling(
    x: Operand,
    axis: Ints,
    size: Ints,
    step: Ints = 1,
    *,
    dilation: Ints = 1,
    padding: Padding = 0,
    reduce: str = "mean",
    min_count: Int | None = None,
    ddof: Int = 0,
    check: bool = True,
) -> BoundArguments:
    array = as_array("x", x)
    windows = bind_windows(array.shape, axis, size, step, dilation, padding, min_size=1)
    tap_count = math.prod(as_concrete_int("size", window.size) for window in windows)
    as_choice("reduce", reduce, ("mean", "sum", "max", "min", "var", "std"))
    if reduce in ("max", "min") and get_dtype_kind(array.dtype) == "c":
        raise DTypeError(f"x must be real for reduce={reduce!r}; got dtype {array.dtype}. Pass jnp.abs(x) instead.")
    min_count = None if min_count is None else _bind_min_count(min_count, tap_count)
    ddof = as_ddof(ddof, reduce)

    dtype = _get_result_dtype(array.dtype, reduce, min_count)
    shape, _ = resize_axes(array.shape, {window.axis: window.count for window in windows})
    return BoundArguments.create(
        ShapeDtype(shape, dtype),
        (array,),
        RollingParams(windows, reduce, dtype, min_count, ddof),
        runtime_checks={"x": check},
        out_sharding=get_unchanged_axes(array.shape, shape),
    )
