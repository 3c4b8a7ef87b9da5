"""The reductions of `segment_reduce` that are composed of several ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._checks.assertions import Assertion
from jops._common.arithmetic import subtract_as_float, widen_for_subtraction
from jops._common.dtypes import get_dtype_kind, is_integer
from jops._common.sizes import get_index_dtype
from jops._core.op import Op
from jops._ops.segments.formula import EntryFunction, SegmentFormula, SegmentScope
from jops._ops.segments.index import SegmentIndex
from jops._ops.shared.sums import compute_finite_mean

# It is not a power of two, which XLA would factor out of a sum.
_SUM_SCALE = 0.7 * 2.0**-32


def compute_mean(x: Array, index: SegmentIndex, dtype: np.dtype) -> Array:
    """The mean of each segment, and 0 for an empty one."""
    divisors = jnp.maximum(index.compute_lengths(), 1)
    return compute_finite_mean(index.get_reduce_op("sum"), x, index.size, divisors, dtype, index.operand)


def compute_variance(x: Array, index: SegmentIndex, ddof: int) -> Array:
    """The result is finite for a segment of at most `ddof` entries."""
    if get_dtype_kind(x.dtype) == "c":
        return compute_variance(x.real, index, ddof) + compute_variance(x.imag, index, ddof)
    _, shifted = convert_to_shifted_floats(x, index)
    squared_deviations = SquaredDeviations.from_index(index)(shifted, index.operand)
    return squared_deviations / jnp.maximum(index.compute_lengths() - ddof, 1)


def convert_to_shifted_floats(x: Array, index: SegmentIndex) -> tuple[Array | int, Array]:
    """A shift for each segment, and `x` minus that shift as floats. Large integers so keep their differences."""
    x = widen_for_subtraction(x)
    if not is_integer(x.dtype):
        return 0, x
    maxima = index.reduce_segments(x, "max")
    shifted = subtract_as_float(x, index.broadcast_segments(maxima))
    return maxima.astype(shifted.dtype), shifted


def _subtract_mean(scope: SegmentScope) -> EntryFunction:
    """The function `x - mean`. A second subtraction removes the rounding error of the first mean."""
    divisor = jnp.maximum(scope.get_length(), 1)
    # Scaled down, a sum cannot overflow. Values that underflow instead are left to the second subtraction.
    scaled_sum = scope.reduce_entries("sum", lambda x: x * _SUM_SCALE)
    estimate = scope.broadcast_statistic(scaled_sum / (divisor.astype(scaled_sum.dtype) * _SUM_SCALE))
    residual = scope.reduce_entries("sum", lambda x: x - estimate)
    correction = scope.broadcast_statistic(residual / divisor.astype(residual.dtype))
    return lambda x: (x - estimate) - correction


@dataclass(frozen=True)
class Deviations(SegmentFormula):
    """(x, index): `x` minus the mean of its segment. That is an orthogonal projection, and so its own transpose."""

    is_reduction = False
    linear_operand_count = 1

    def evaluate_formula(self, scope: SegmentScope) -> Array:
        return scope.map_entries(_subtract_mean(scope))

    def get_transpose_op(self, *operands: Any) -> Op:
        return self


@dataclass(frozen=True)
class SquaredDeviations(SegmentFormula):
    """(x, index): the sum of `(x - mean) ** 2` in each segment."""

    is_reduction = True

    def evaluate_formula(self, scope: SegmentScope) -> Array:
        subtract_mean = _subtract_mean(scope)
        return scope.reduce_entries("sum", lambda x: subtract_mean(x) ** 2)

    def compute_jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> Array:
        index = self.create_index(*operands)
        return 2 * index.reduce_segments(Deviations.from_index(index)(*operands) * tangents[0])


@dataclass(frozen=True)
class ExtremumWeights(SegmentFormula):
    """(x, index): the derivative of the segment's "max" or "min". Ties share it, and a NaN makes all of it NaN."""

    reduce: str
    is_reduction = False

    def evaluate_formula(self, scope: SegmentScope) -> Array:
        extremum = scope.broadcast_statistic(scope.reduce_entries(self.reduce, lambda x: x))
        tie_count = scope.reduce_entries("sum", lambda x: (x == extremum).astype(x.dtype))
        # A NaN equals nothing, so its count is 0, and 0 / 0 is NaN.
        divisor = scope.broadcast_statistic(tie_count)
        return scope.map_entries(lambda x: (x == extremum).astype(x.dtype) / divisor)


def compute_extremum_index(x: Array, index: SegmentIndex, reduce: str) -> Array:
    """The index of the first "max" or "min" of each segment. A segment that has a NaN has NaN as its extremum."""
    x = lax.stop_gradient(x)
    is_extremum = (x == index.broadcast_segments(index.reduce_segments(x, reduce))) | (x != x)
    indices = index.expand_vector(lax.iota(get_index_dtype(index.size), index.size))
    return index.reduce_segments(jnp.where(is_extremum, indices, index.size), "min")


def make_product_assertion(x: Array, products: Array, index: SegmentIndex) -> Assertion:
    """The assertion that no integer product has wrapped around, which would change it by a multiple of `2**bits`.

    A product that fits has few factors other than 1 and -1, so float32 approximates it closely.
    """
    dtype = products.dtype
    estimates = index.reduce_segments(x.astype(np.float32), "prod")
    # An estimate is NaN only where a partial product overflowed before a factor of 0.
    has_wrapped = abs(estimates - products.astype(np.float32)) >= 2.0 ** (8 * dtype.itemsize - 1)

    def format_message(estimate: np.ndarray) -> str:
        return (
            f"a product of x is about {estimate:.6g}, which does not fit {dtype}. "
            "Cast x to a wider integer dtype or to a floating-point dtype."
        )

    return Assertion(products.size == 0 or x.dtype == np.bool_ or ~has_wrapped, format_message, [estimates])
