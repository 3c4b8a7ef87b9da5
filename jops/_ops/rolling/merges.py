"""The associative merge function of each reduction, and the state that it merges.

A state summarises a set of elements. It is a pytree whose leaves are arrays of one shape, or Python numbers that are
the same for all elements. No merge subtracts partial results, so a NaN or a rounding error stays in its own windows.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.arithmetic import subtract_as_float
from jops._common.dtypes import get_dtype_kind, get_extreme_value
from jops._ops.shared.sums import compute_mean_without_overflow


@dataclass(frozen=True)
class Parts[State]:
    """The input of a merge: several states, or one whose arrays stack `length` states along `axis`.

    Each method reduces `get_term(state)` over the states. It keeps `axis`, with size 1.
    """

    states: Sequence[State]
    axis: int | None = None
    length: int = 1

    def add_terms(self, get_term: Callable[[State], Any]) -> Any:
        total = reduce(operator.add, map(get_term, self.states))
        if self.axis is None or not isinstance(total, Array):
            return total if self.length == 1 else total * self.length
        return jnp.sum(total, self.axis, total.dtype, keepdims=True)

    def find_extreme(self, get_term: Callable[[State], Array], largest: bool = True) -> Array:
        terms = reduce(lax.max if largest else lax.min, map(get_term, self.states))
        if self.axis is None:
            return terms
        extreme = (jnp.max if largest else jnp.min)(terms, self.axis, keepdims=True)
        if get_dtype_kind(terms.dtype) != "f":
            return extreme
        # Over a sharded axis the reduction is an all-reduce, which drops NaN on a CPU.
        return jnp.where(jnp.any(jnp.isnan(terms), self.axis, keepdims=True), np.nan, extreme)

    def get_first(self, get_term: Callable[[State], Array]) -> Array:
        term = get_term(self.states[0])
        return term if self.axis is None else lax.slice_in_dim(term, 0, 1, axis=self.axis)


type Merge[State] = Callable[[Parts[State]], State]


def map_arrays[State](function: Callable[..., Array], *states: State) -> State:
    """Like `jax.tree.map`, but the Python numbers of the first state pass through."""
    return jax.tree.map(lambda x, *others: function(x, *others) if isinstance(x, Array) else x, *states)


def merge_sums(parts: Parts[Array]) -> Array:
    return parts.add_terms(lambda value: value)


class MeanState(NamedTuple):
    element_count: int
    mean: Array


def merge_means(parts: Parts[MeanState]) -> MeanState:
    """A mean of means, weighted by their counts, each of which is a multiple of the smallest."""
    element_count = parts.add_terms(lambda part: part.element_count)
    min_count = min(part.element_count for part in parts.states)
    total_weight = element_count // min_count

    def add_scaled(scale: float) -> Array:
        return parts.add_terms(lambda part: part.mean * (part.element_count // min_count * scale))

    return MeanState(element_count, compute_mean_without_overflow(add_scaled, total_weight, total_weight))


def merge_extremes(parts: Parts[Array], largest: bool) -> Array:
    return parts.find_extreme(lambda value: value, largest)


class TieState(NamedTuple):
    """The maximum or minimum of some keys, and the sum of the values whose key equals it."""

    extreme: Any
    total: Any


def merge_ties(parts: Parts[TieState], largest: bool) -> TieState:
    extreme = parts.find_extreme(lambda part: part.extreme, largest)
    return TieState(extreme, parts.add_terms(lambda part: jnp.where(part.extreme == extreme, part.total, 0)))


class Moments(NamedTuple):
    """The mean is `anchor + offset`. `anchor` is one of the elements, so a large mean costs no precision."""

    element_count: Any
    anchor: Array
    offset: Any = 0.0
    squared_deviations: Any = 0.0


def merge_moments(parts: Parts[Moments]) -> Moments:
    """Chan's parallel variance: add the two-pass squared deviations of the parts' means to those of the parts."""
    element_count = parts.add_terms(lambda part: part.element_count)
    divisor: Any
    if isinstance(element_count, int):
        anchor = parts.get_first(lambda part: part.anchor)
        divisor = float(element_count)
    else:
        # The anchor must come from a part that is not empty.
        min_value = get_extreme_value(parts.states[0].anchor.dtype, largest=False)
        anchor = parts.find_extreme(lambda part: jnp.where(part.element_count > 0, part.anchor, min_value))
        divisor = jnp.maximum(element_count, 1)

    def get_offset(part: Moments) -> Array:
        part_offset = subtract_as_float(part.anchor, anchor) + part.offset
        return part_offset if isinstance(part.element_count, int) else jnp.where(part.element_count > 0, part_offset, 0)

    offset = parts.add_terms(lambda part: get_offset(part) * part.element_count) / divisor
    squared_deviations = parts.add_terms(
        lambda part: part.squared_deviations + part.element_count * (get_offset(part) - offset) ** 2
    )
    return Moments(element_count, anchor, offset, squared_deviations)


class WeightedSum(NamedTuple):
    """Of weighted points: `weight` is `sum(weights)`, and `moment` is `sum(weights * (points - anchor))`."""

    weight: Array
    anchor: Array
    moment: Any = 0.0

    def compute_moment_about(self, point: Array, offset: Any = 0.0) -> Array:
        distance = self.anchor - point - offset
        return self.moment + jnp.where(self.weight == 0, 0, self.weight * distance)


def merge_weighted_sums(parts: Parts[WeightedSum]) -> WeightedSum:
    """Keep the anchor of the part with the largest weight, so that an outlier loses only its own precision."""
    max_weight = parts.find_extreme(lambda part: abs(part.weight))
    anchor = parts.find_extreme(lambda part: jnp.where(abs(part.weight) == max_weight, part.anchor, -np.inf))
    weight = parts.add_terms(lambda part: part.weight)
    return WeightedSum(weight, anchor, parts.add_terms(lambda part: part.compute_moment_about(anchor)))
