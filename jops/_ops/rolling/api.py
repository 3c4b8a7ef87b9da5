"""The public function `rolling`."""

from jax import Array

from jops import shapes
from jops._checks.guard import GuardedResult
from jops._common.arguments import Int, Ints
from jops._common.operands import Data
from jops._common.windows import Windows
from jops._core.dispatch import jit_op
from jops._ops.rolling.statistics import compute_statistic
from jops.shapes._rolling import RollingParams
from jops.shapes._windows import Padding


def rolling(
    x: Data,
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
) -> Array:
    """Reduce each sliding window to its "mean", "sum", "max", "min", "var" or "std".

    The windows are those of `unfold`, but are not materialized: time and memory do not grow with `size`.
    A variance divides by the number of values minus `ddof`, and is as accurate as the two-pass algorithm.

    Padding is excluded from the reduction, so `padding="causal"` keeps the length of the axis without biasing the
    first windows. By default, a window that contains NaN gives NaN. With `min_count`, NaNs are excluded too,
    a window with fewer than `min_count` values gives NaN, and the result is a float.

    A mean of integers is a float. A sum has the dtype of `jnp.sum`; integer overflow is an error, or wraps with
    `check=False`. As in `jnp.max`, tied extremes share the gradient equally, and NaN propagates to the gradient.

    >>> jops.rolling(jnp.array([1.0, 3.0, 5.0, 9.0]), 0, size=2).tolist()
    [2.0, 4.0, 7.0]
    >>> jops.rolling(jnp.array([1.0, 3.0, jnp.nan, 9.0]), 0, 3, padding="causal", reduce="std", min_count=2).tolist()
    [nan, 1.0, 1.0, 3.0]
    """
    return _compute_rolling(
        shapes.rolling.bind_arguments(
            x,
            axis,
            size,
            step,
            dilation=dilation,
            padding=padding,
            reduce=reduce,
            min_count=min_count,
            ddof=ddof,
            check=check,
        )
    )


@jit_op("rolling")
def _compute_rolling(x: Array, params: RollingParams) -> GuardedResult:
    if params.windows:
        result, overflow_check = compute_statistic(x, params.windows, params.reduce, params.min_count, params.ddof)
    else:
        # With `axis=()`, each element is its own window.
        window = Windows(axis=0, length=1, count=1, size=1, step=1, dilation=1)
        result, overflow_check = compute_statistic(x[None], (window,), params.reduce, params.min_count, params.ddof)
        result = result[0]
    return GuardedResult.from_value(result.astype(params.dtype), x=overflow_check)
