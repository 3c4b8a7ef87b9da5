"""Poison: the value that replaces the result of a failed check, so that it cannot be mistaken for a valid one.

`poison_value` is a linear primitive that fills its output with NaN or an integer sentinel when a check fails. Its
transpose, `poison_gradient`, is applied to an op's inputs and fills their cotangents.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jops._common.dtypes import get_dtype_kind, get_integer_range, is_inexact
from jops._core.bits import apply_bit_exact
from jops._core.config import TraceConfig
from jops._core.jax_internals import LoweringTarget, register_lowering
from jops._core.primitive import create_primitive
from jops._core.sharding import unify_varying_axes


def get_poison(dtype: np.dtype) -> np.ndarray:
    """The value that JAX's `mode="fill"` gives for an out-of-bounds index."""
    if is_inexact(dtype):
        return np.array(np.nan, dtype)
    min_value, max_value = get_integer_range(dtype)
    return np.array(min_value if get_dtype_kind(dtype) == "i" else max_value, dtype)


def poison_value(ok: Array, x: Array) -> Array:
    """`x` if the scalar `ok` is true. Otherwise the result and its tangent are poison."""
    return _bind_poison(x, ok.reshape((1,) * x.ndim), is_transposed=False, config=TraceConfig.get_current())


def poison_gradient(ok: Array, x: Array) -> Array:
    """`x`, with a cotangent that is poison unless the scalar `ok` is true."""
    if not is_inexact(jnp.result_type(x)):
        return x
    return _bind_poison(x, ok.reshape((1,) * x.ndim), is_transposed=True, config=TraceConfig.get_current())


def _bind_poison(x: Array, ok: Array, *, is_transposed: bool, config: TraceConfig) -> Array:
    return _poison_p.bind(*unify_varying_axes([x, ok]), is_transposed=is_transposed, config=config)[0]


def _lowering_rule(target: LoweringTarget, x: Array, ok: Array, *, is_transposed: bool) -> Array:
    def select_value(x: Array, poison: Array) -> Array:
        return lax.select(jnp.broadcast_to(ok, x.shape), x, jnp.broadcast_to(poison, x.shape))

    return x if is_transposed else apply_bit_exact(select_value, x, jnp.asarray(get_poison(x.dtype)))


def _batching_rule(x: Array, ok: Array, *, is_batched: tuple[bool, bool], **params: Any) -> Any:
    x_is_batched, ok_is_batched = is_batched
    with params["config"].apply():
        if params["is_transposed"] and not x_is_batched:
            # The batch shares one gradient, which any failed element poisons.
            return [_bind_poison(x, jnp.all(ok, 0), **params)], None
        x = x if x_is_batched else lax.broadcast(x, ok.shape[:1])
        ok = ok if ok_is_batched else ok[None]
        return [_bind_poison(x, ok, **params)], 0


def _jvp_rule(operands: tuple[Array, Array], tangents: tuple[Any, Any], **params: Any) -> Any:
    x, ok = operands
    result = _bind_poison(x, ok, **params)
    if type(tangents[0]) is ad.Zero or not is_inexact(x.dtype):
        return [result], [ad.Zero(jax.typeof(x).to_tangent_aval())]
    return [result], [_bind_poison(tangents[0], ok, **params)]


def _transpose_rule(cotangents: list[Any], x: Any, ok: Array, *, is_transposed: bool, config: TraceConfig) -> list[Any]:
    if type(cotangents[0]) is ad.Zero:
        return [None, None]
    return [_bind_poison(cotangents[0], ok, is_transposed=not is_transposed, config=config), None]


_poison_p = create_primitive("jops_poison", lambda x, ok, **params: [x], _batching_rule)
ad.primitive_jvps[_poison_p] = _jvp_rule
ad.primitive_transposes[_poison_p] = _transpose_rule
register_lowering(_poison_p, _lowering_rule)
