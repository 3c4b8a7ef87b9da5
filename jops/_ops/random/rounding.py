"""The last steps of a transform: rounding to the dtype within bounds, and poisoning. Both preserve derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._checks.poison import get_poison
from jops._common.dtypes import is_inexact

_EXPONENT_MASK = np.uint32(0x7F800000)


@jax.custom_jvp
def apply_straight_through(value: Array, rounded: Array) -> Array:
    """The straight-through estimator: `rounded`, with the derivative of `value`."""
    return rounded


@apply_straight_through.defjvp
def _straight_through_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return apply_straight_through(*primals), tangents[0]


def round_to_dtype(x: Array, dtype: np.dtype, round_fn: Callable[[Array], Array]) -> Array:
    """Round `x` to a value of `dtype` with `jnp.floor`, `jnp.ceil` or `jnp.round`. The result keeps `x.dtype`.

    A cast to `dtype` and back would only round to nearest, and XLA may remove it.
    """
    if x.dtype == dtype:
        return x
    info = jnp.finfo(dtype)
    power_of_two = lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint32) & _EXPONENT_MASK, np.float32)
    min_spacing = max(float(info.smallest_subnormal), float(np.finfo(np.float32).tiny))
    spacing = jnp.clip(power_of_two * float(info.eps), min_spacing, float(info.max))
    return round_fn(x / spacing) * spacing


def clip_or_default(x: Array, min_value: Array, max_value: Array, default: Array) -> Array:
    """`x` clipped to `[min_value, max_value]`, or `default` where that interval is empty."""
    is_empty = min_value > max_value
    return jnp.clip(x, jnp.where(is_empty, default, min_value), jnp.where(is_empty, default, max_value))


@jax.custom_jvp
def poison_invalid_elements(is_valid: Array, result: Array) -> Array:
    """Poison each element of `result`, and its derivative, where `is_valid` is false."""
    is_valid = jnp.broadcast_to(is_valid, result.shape)
    return lax.select(is_valid, result, lax.full_like(result, get_poison(result.dtype)))


@poison_invalid_elements.defjvp
def _poison_invalid_elements_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    is_valid, result = primals
    _, tangent = tangents
    if is_inexact(result.dtype):
        tangent = tangent * poison_invalid_elements(is_valid, jnp.ones_like(result))
    return poison_invalid_elements(is_valid, result), tangent
