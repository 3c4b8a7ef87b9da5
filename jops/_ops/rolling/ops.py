"""Ops that reduce sliding windows, and their transposes.

A `Window*` op has a result for each window. A `Covering*` op has one for each element, reduced over the windows that
contain it. An optional `weights` operand is 1 for a value and 0 for a missing one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.dtypes import get_accumulation_dtype, get_dtype_kind, get_extreme_value, get_mean_dtype
from jops._common.indexing import gather_rows
from jops._common.sizes import get_index_dtype
from jops._common.windows import Windows
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import Op
from jops._ops.rolling import merges
from jops._ops.rolling.merges import MeanState, Merge, Moments, Parts, TieState, WeightedSum, map_arrays
from jops._ops.shared.ops import Materialize
from jops._ops.windows.ops import WindowOp


class WindowReducer:
    """Applies a merge function to windows, one axis at a time. This base class is the reference implementation."""

    def reduce_axis[State](self, merge: Merge[State], window: Windows, state: State) -> State:
        """Gather the windows, and merge along their tap axis."""
        dtype = get_index_dtype(window.length)
        indices = window.step * lax.iota(dtype, window.count)[:, None] + window.dilation * lax.iota(dtype, window.size)
        tap_axis = window.axis + 1
        taps = map_arrays(lambda x: gather_rows(x, window.axis, indices, 1).squeeze(tap_axis + 1), state)
        return map_arrays(lambda x: x.squeeze(tap_axis), merge(Parts([taps], tap_axis, window.size)))

    def reduce_covering_axis[State](self, merge: Merge[State], window: Windows, state: State, identity: Any) -> State:
        """As in a transposed convolution: dilate and pad the states with `identity`, and reduce with a step of 1."""
        halo = window.span - 1

        def pad_leaf(x: Array, fill_value: Any) -> Array:
            padding_config = [(0, 0, 0)] * x.ndim
            padding_config[window.axis] = (halo, window.length - 1 - window.last_start, window.step - 1)
            return lax.pad(x, jnp.asarray(fill_value, x.dtype), padding_config)

        transposed_window = window._replace(length=window.length + halo, count=window.length, step=1)
        return self.reduce_axis(merge, transposed_window, map_arrays(pad_leaf, state, identity))

    def reduce_windows[State](self, merge: Merge[State], windows: Sequence[Windows], state: State) -> State:
        """From a state for each element to a state for each window."""
        for window in windows:
            state = self.reduce_axis(merge, window, state)
        return state

    def reduce_covering[State](
        self, merge: Merge[State], windows: Sequence[Windows], state: State, identity: Any
    ) -> State:
        """From a state for each window to a state for each element."""
        for window in windows:
            state = self.reduce_covering_axis(merge, window, state, identity)
        return state


@dataclass(frozen=True)
class RollingOp(WindowOp):
    """A subclass defines `compute_with(reducer, *operands)`, which all its implementations share."""

    def compute_with(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def compute_reference(self, *operands: Array) -> Any:
        return self.compute_with(WindowReducer(), *operands)


# Sums and means


@dataclass(frozen=True)
class WindowSum(RollingOp):
    """(x): the sum of each window."""

    linear_operand_count = 1

    def abstract_eval(self, x: Any) -> ShapeDtype:
        return ShapeDtype(self.get_output_shape(x.shape), x.dtype)

    def compute_with(self, reducer: WindowReducer, x: Array) -> Array:
        return reducer.reduce_windows(merges.merge_sums, self.windows, x)

    def get_transpose_op(self, x: Any) -> Op:
        return CoveringSum(self.windows)


@dataclass(frozen=True)
class CoveringSum(RollingOp):
    """(values): the transpose of `WindowSum`."""

    linear_operand_count = 1

    def abstract_eval(self, values: Any) -> ShapeDtype:
        return ShapeDtype(self.get_input_shape(values.shape), values.dtype)

    def compute_with(self, reducer: WindowReducer, values: Array) -> Array:
        return reducer.reduce_covering(merges.merge_sums, self.windows, values, identity=0)

    def get_transpose_op(self, values: Any) -> Op:
        return WindowSum(self.windows)


@dataclass(frozen=True)
class WindowMean(WindowSum):
    """(x): the mean of each window. It is finite if the elements are, even if their sum overflows."""

    def compute_with(self, reducer: WindowReducer, x: Array) -> Array:
        if get_dtype_kind(x.dtype) == "c":
            return lax.complex(self(x.real), self(x.imag))
        return reducer.reduce_windows(merges.merge_means, self.windows, MeanState(1, x)).mean

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Array:
        return CoveringSum(self.windows)(cotangent) / float(self.tap_count)


# Maxima and minima


@dataclass(frozen=True)
class WindowMinMax(RollingOp):
    """(x[, weights]): the maximum or minimum of each window. Ties share the gradient equally, as in `jnp.max`.

    Where `weights` is 0, `x` must be the identity of the reduction. Those elements get no gradient.
    """

    largest: bool

    def abstract_eval(self, x: Any, *weights: Any) -> ShapeDtype:
        return ShapeDtype(self.get_output_shape(x.shape), x.dtype)

    def compute_with(self, reducer: WindowReducer, x: Array, *weights: Array) -> Array:
        merge = partial(merges.merge_extremes, largest=self.largest)
        return reducer.reduce_windows(merge, self.windows, x.astype(get_accumulation_dtype(x.dtype))).astype(x.dtype)

    def compute_jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> Array:
        x, *weights = map(lax.stop_gradient, operands)
        x = x.astype(get_accumulation_dtype(x.dtype))
        extremes, tie_counts = WindowTieCount(self.windows, self.largest)(x, *weights)
        divisor = jnp.where(jnp.isnan(extremes), jnp.nan, jnp.maximum(tie_counts, 1))
        if weights:
            # `x` becomes a residual, and `jax.debug_infs` would report its infinite padding.
            x = jnp.where(weights[0] > 0, x, 0)
        tangent_sums = WindowTieSum(self.windows, self.largest)(tangents[0].astype(x.dtype), x, extremes, *weights)
        return (tangent_sums / divisor).astype(tangents[0].dtype)


@dataclass(frozen=True)
class WindowTieCount(RollingOp):
    """(x[, weights]): the extreme of each window, and the number of values that equal it. It has no derivative."""

    largest: bool

    def abstract_eval(self, x: Any, *weights: Any) -> tuple[ShapeDtype, ShapeDtype]:
        shape = self.get_output_shape(x.shape)
        return ShapeDtype(shape, x.dtype), ShapeDtype(shape, x.dtype)

    def compute_with(self, reducer: WindowReducer, x: Array, *weights: Array) -> tuple[Array, Array]:
        state = TieState(x, weights[0].astype(x.dtype) if weights else jnp.ones_like(x))
        ties = reducer.reduce_windows(partial(merges.merge_ties, largest=self.largest), self.windows, state)
        return ties.extreme, ties.total


@dataclass(frozen=True)
class WindowTieSum(RollingOp):
    """(values, x, extremes[, weights]): for each window, the sum of `values` where `x` equals its extreme."""

    largest: bool
    linear_operand_count = 1

    def abstract_eval(self, values: Any, x: Any, extremes: Any, *weights: Any) -> ShapeDtype:
        return ShapeDtype(extremes.shape, values.dtype)

    def compute_with(self, reducer: WindowReducer, values: Array, x: Array, extremes: Array, *weights: Array) -> Array:
        if weights:
            x = jnp.where(weights[0] > 0, x, get_extreme_value(x.dtype, largest=not self.largest))
        merge = partial(merges.merge_ties, largest=self.largest)
        return reducer.reduce_windows(merge, self.windows, TieState(x, values)).total

    def get_transpose_op(self, *operands: Any) -> Op:
        return CoveringTieSum(self.windows, self.largest)


@dataclass(frozen=True)
class CoveringTieSum(WindowTieSum):
    """(values, x, extremes[, weights]): for each element, the sum of `values` over the windows whose extreme it is."""

    def abstract_eval(self, values: Any, x: Any, extremes: Any, *weights: Any) -> ShapeDtype:
        return ShapeDtype(x.shape, values.dtype)

    def compute_with(self, reducer: WindowReducer, values: Array, x: Array, extremes: Array, *weights: Array) -> Array:
        # The maxima of the windows that contain an element are all >= it, so only the smallest of them can equal it.
        merge = partial(merges.merge_ties, largest=not self.largest)
        identity = TieState(np.inf if self.largest else -np.inf, 0)
        ties = reducer.reduce_covering(merge, self.windows, TieState(extremes, values), identity)
        return jnp.where(jnp.isnan(ties.extreme), jnp.nan, jnp.where(ties.extreme == x, ties.total, 0))

    def get_transpose_op(self, *operands: Any) -> Op:
        return WindowTieSum(self.windows, self.largest)


# Variances


def _compute_moments(reducer: WindowReducer, windows: Sequence[Windows], x: Array, weights: Any = 1) -> Moments:
    return reducer.reduce_windows(merges.merge_moments, windows, Moments(weights, x))


@dataclass(frozen=True)
class WindowSquaredDeviations(RollingOp):
    """(x[, weights]): for each window, the sum of `(x - mean) ** 2`."""

    def abstract_eval(self, x: Any, *weights: Any) -> ShapeDtype:
        return ShapeDtype(self.get_output_shape(x.shape), get_mean_dtype(x.dtype))

    def compute_with(self, reducer: WindowReducer, x: Array, *weights: Array) -> Array:
        return _compute_moments(reducer, self.windows, x, *weights).squared_deviations

    def compute_jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> Array:
        return 2 * WindowCenteredSum(self.windows)(tangents[0], *operands)


@dataclass(frozen=True)
class WindowCenteredSum(RollingOp):
    """(values, x[, weights]): for each window, the sum of `values * (x - mean)`, with the mean of `x` in that window.

    Separate sums of `values * x` and of `values` would cancel catastrophically where the mean is large.
    """

    linear_operand_count = 1

    def abstract_eval(self, values: Any, x: Any, *weights: Any) -> ShapeDtype:
        return ShapeDtype(self.get_output_shape(x.shape), x.dtype)

    def compute_with(self, reducer: WindowReducer, values: Array, x: Array, *weights: Array) -> Array:
        moments = _compute_moments(reducer, self.windows, x, *weights)
        total = reducer.reduce_windows(merges.merge_weighted_sums, self.windows, WeightedSum(values, x))
        return total.compute_moment_about(moments.anchor, moments.offset)

    def expand_product(self, values: Array, x: Array, means: Array) -> Array:
        """The result, written so that it is linear in `x` and its window `means`."""
        sum_windows = WindowSum(self.windows)
        return sum_windows(values * x) - means * sum_windows(values)

    def compute_jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> Array:
        values, x, *weights = operands
        values_tangent, x_tangent = tangents[:2]
        terms = [] if values_tangent is None else [self(values_tangent, x, *weights)]
        if x_tangent is not None:
            sum_windows = WindowSum(self.windows)
            count = jnp.maximum(sum_windows(*weights), 1) if weights else float(self.tap_count)
            terms.append(self.expand_product(values, x_tangent, sum_windows(x_tangent) / count))
        return sum(terms[1:], terms[0])

    def get_transpose_op(self, *operands: Any) -> Op:
        return CoveringCenteredSum(self.windows)


@dataclass(frozen=True)
class CoveringCenteredSum(WindowCenteredSum):
    """(values, x[, weights]): for each element, the sum of `values * (x - mean)` over the windows that contain it."""

    def abstract_eval(self, values: Any, x: Any, *weights: Any) -> ShapeDtype:
        return ShapeDtype(x.shape, x.dtype)

    def compute_with(self, reducer: WindowReducer, values: Array, x: Array, *weights: Array) -> Array:
        moments = _compute_moments(reducer, self.windows, x, *weights)
        state = WeightedSum(values, Materialize()(moments.anchor), Materialize()(values * moments.offset))
        identity = jax.tree.map(lambda _: 0, state)
        total = reducer.reduce_covering(merges.merge_weighted_sums, self.windows, state, identity)
        return -total.compute_moment_about(x)

    def expand_product(self, values: Array, x: Array, means: Array) -> Array:
        sum_covering = CoveringSum(self.windows)
        return x * sum_covering(values) - sum_covering(values * means)

    def get_transpose_op(self, *operands: Any) -> Op:
        return WindowCenteredSum(self.windows)
