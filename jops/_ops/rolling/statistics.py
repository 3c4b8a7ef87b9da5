"""The reductions of `rolling` in terms of ops, with the handling of padding, NaN and `min_count`."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jops._checks.assertions import Assertion
from jops._common.arithmetic import compute_safe_sqrt, widen_for_subtraction
from jops._common.dtypes import (
    get_accumulation_dtype,
    get_dtype_kind,
    get_extreme_value,
    get_mean_dtype,
    get_sum_dtype,
    is_inexact,
)
from jops._common.sizes import get_index_dtype
from jops._common.windows import Windows
from jops._ops.rolling.ops import WindowMean, WindowMinMax, WindowSquaredDeviations, WindowSum
from jops._ops.shared.ops import Materialize
from jops._ops.shared.sums import compute_checked_sum, compute_finite_mean, sum_integers_as_float
from jops._ops.windows.ops import is_padded, make_padding_op


@dataclass(frozen=True)
class _WindowedData:
    """An array and its windows. Padding is a missing value, and so is NaN if `skips_nan`."""

    x: Array
    windows: tuple[Windows, ...]
    skips_nan: bool

    @property
    def tap_count(self) -> int:
        return math.prod(window.size for window in self.windows)

    @property
    def has_missing_values(self) -> bool:
        return self.skips_nan or is_padded(self.windows)

    def fill_missing(self, values: Array, fill_value: Any = 0) -> Array:
        """Pad `values`, which broadcast against `x`, and replace each missing value with `fill_value`."""
        fill = jnp.asarray(fill_value, values.dtype)
        if self.skips_nan:
            values = jnp.where(jnp.isnan(self.x), fill, values)
        return make_padding_op(self.windows, values.ndim)(values, fill) if is_padded(self.windows) else values

    def make_weights(self, dtype: np.dtype) -> Array:
        """1 for a value and 0 for a missing one. Axes along which the weights are constant have size 1."""
        lengths = {window.axis: self.x.shape[window.axis] for window in self.windows}
        return self.fill_missing(jnp.ones([lengths.get(axis, 1) for axis in range(self.x.ndim)], dtype))

    def make_weight_operands(self, padded: Array) -> list[Array]:
        """The optional `weights` operand of an op, which is omitted if no value can be missing."""
        dtype = jnp.finfo(get_accumulation_dtype(get_mean_dtype(self.x.dtype))).dtype
        return [jnp.broadcast_to(self.make_weights(dtype), padded.shape)] if self.has_missing_values else []

    def count_values(self) -> Array | int:
        if not self.has_missing_values:
            return self.tap_count
        return WindowSum(self.windows)(self.make_weights(get_index_dtype(self.tap_count)))


def compute_statistic(
    x: Array, windows: tuple[Windows, ...], reduce: str, min_count: int | None, ddof: int
) -> tuple[Array, Assertion | None]:
    """The reduction of each window, and for a sum of integers a check for overflow."""
    trimmed_windows = tuple(window.trim_padding()[0] for window in windows)
    data = _WindowedData(x, trimmed_windows, skips_nan=min_count is not None and is_inexact(x.dtype))
    count = data.count_values()
    overflow_check = None
    if reduce == "sum":
        result, overflow_check = _compute_sum(data, as_float=min_count is not None)
    elif reduce in ("max", "min"):
        result = _compute_extreme(data, largest=reduce == "max")
    elif reduce == "mean":
        result = _compute_mean(data, count)
    elif reduce == "var":
        result = _compute_variance(data, count, ddof)
    else:
        result = compute_safe_sqrt(_compute_variance(data, count, ddof))

    required_count = _get_required_count(reduce, min_count, ddof)
    if required_count == 0 or (isinstance(count, int) and count >= required_count):
        return result, overflow_check
    has_enough_values = required_count <= data.tap_count and count >= required_count
    result = result.astype(get_accumulation_dtype(get_mean_dtype(result.dtype)))
    return jnp.where(has_enough_values, result, np.nan), overflow_check


def _get_required_count(reduce: str, min_count: int | None, ddof: int) -> int:
    """The number of values below which the result of a window is NaN."""
    if reduce == "sum" or (reduce in ("max", "min") and min_count is None):
        return min_count or 0
    return max(min_count or 0, ddof + 1)


def _materialize_if_widened(x: Array, widened: Array) -> Array:
    """Convert each element once, not once for each read."""
    return x if x.dtype == widened.dtype else Materialize()(widened)


def _compute_sum(data: _WindowedData, as_float: bool) -> tuple[Array, Assertion | None]:
    values = data.fill_missing(data.x)
    sum_fn = WindowSum(data.windows)
    if as_float and not is_inexact(values.dtype):
        return sum_integers_as_float(sum_fn, values, data.tap_count, get_mean_dtype(values.dtype)), None
    return compute_checked_sum("x", sum_fn, [values], data.tap_count, get_sum_dtype(values.dtype))


def _compute_extreme(data: _WindowedData, largest: bool) -> Array:
    values = data.fill_missing(data.x, get_extreme_value(data.x.dtype, largest=not largest))
    return WindowMinMax(data.windows, largest)(values, *data.make_weight_operands(values))


def _compute_mean(data: _WindowedData, count: Array | int) -> Array:
    x = data.x
    dtype = get_accumulation_dtype(get_mean_dtype(data.x.dtype))
    values = data.fill_missing(_materialize_if_widened(x, x.astype(dtype)) if is_inexact(x.dtype) else x)
    if is_inexact(x.dtype) and not data.has_missing_values:
        return WindowMean(data.windows)(values)
    divisor = count if isinstance(count, int) else jnp.maximum(count, 1)
    return compute_finite_mean(WindowSum(data.windows), values, data.tap_count, divisor, dtype)


def _compute_variance(data: _WindowedData, count: Array | int, ddof: int) -> Array:
    values = data.fill_missing(_materialize_if_widened(data.x, widen_for_subtraction(data.x)))
    weights = data.make_weight_operands(values)
    components = (values.real, values.imag) if get_dtype_kind(values.dtype) == "c" else (values,)
    squared_deviations: Any = sum(
        WindowSquaredDeviations(data.windows)(component, *weights) for component in components
    )
    degrees_of_freedom = jnp.asarray(count - min(ddof, data.tap_count), squared_deviations.dtype)
    return squared_deviations / jnp.maximum(degrees_of_freedom, 1)
