"""From `BoundArguments` to a result: one `jax.jit` per op, which also evaluates its run-time checks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from jops._core.bound_arguments import BoundArguments, LeafShardings, ShapeDtype, StaticParams, get_sharding_tree
from jops._core.config import use_standard_promotion
from jops._core.keys import apply_to_key_words
from jops._core.sharding import apply_with_out_sharding


class DeferredResult(ABC):
    """A result that is computed after its run-time checks. `jops._checks.guard.GuardedResult` implements it."""

    @abstractmethod
    def evaluate(self, op_name: str, runtime_checks: Mapping[str, bool]) -> Any: ...


def jit_op(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that turns an op function into a jitted function of `BoundArguments`.

    The op function takes the operands, and then the op's parameters if it has any. It returns arrays, or a
    `DeferredResult`. Operands that the shape rule does not see, such as a PRNG key, follow the `BoundArguments`.
    """
    return lambda op_function: _create_dispatcher(name, op_function)


def _trace_op(name: str, op_function: Callable[..., Any], static: StaticParams, *operands: Any) -> Any:
    params = () if static.op_params is None else (static.op_params,)
    result = op_function(*operands, *params)
    if isinstance(result, DeferredResult):
        result = result.evaluate(name, dict(static.runtime_checks))
    else:
        assert not static.runtime_checks, f"{name} has no assertions, but its rule declares {static.runtime_checks}"
    actual_types = tuple(ShapeDtype(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(result))
    assert actual_types == static.out_types, f"{name} returned {actual_types}; its rule expected {static.out_types}"
    return result


def _create_dispatcher(name: str, op_function: Callable[..., Any]) -> Callable[..., Any]:
    def stage_op(static: StaticParams, *arguments: Any) -> Any:
        operands = list(arguments)
        for index, constant in static.constant_operands:
            operands[index] = jnp.full(*constant)

        def compute_result(*operands: Any) -> Any:
            return apply_to_key_words(partial(_trace_op, name, op_function), static, operands)

        with use_standard_promotion(), jax.named_scope(name):
            return apply_with_out_sharding(compute_result, operands, static)

    stage_op.__name__ = name
    jitted = jax.jit(stage_op, static_argnums=0)
    # Inlined, each call has its own assertion, so a call in a divergent branch does not keep the others from raising.
    inlined = jax.jit(stage_op, static_argnums=0, inline=jax.Inline.JAX_EARLY)

    @lru_cache(maxsize=64)
    def jit_with_out_sharding(sharding: NamedSharding | LeafShardings) -> Callable[..., Any]:
        """If no operand is on the mesh, only `out_shardings` tells JAX which devices to compile for."""
        return jax.jit(stage_op, static_argnums=0, out_shardings=get_sharding_tree(sharding))

    def dispatch_op(bound: BoundArguments, *extra_operands: Any) -> Any:
        if jax.config.jax_disable_jit:
            # An op stays opaque, as a primitive does, so that `jax.debug_nans` does not report values that it masks.
            with jax.disable_jit(False):
                return dispatch_op(bound, *extra_operands)
        out_sharding = bound.static.out_sharding
        if isinstance(out_sharding, (NamedSharding, LeafShardings)) and isinstance(out_sharding.mesh, Mesh):
            function = jit_with_out_sharding(out_sharding)
        else:
            function = inlined if jax.sharding.get_abstract_mesh().manual_axes else jitted
        return function(bound.static, *bound.operands, *extra_operands)

    return dispatch_op
