"""What the JAX primitives of jops have in common."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jops._core.jax_internals import register_batching_rule


def create_primitive(name: str, abstract_eval: Callable[..., Any], batching_rule: Callable[..., Any]) -> Primitive:
    """Create a primitive with multiple results, which runs eagerly by being compiled.

    `batching_rule(*operands, is_batched, **params)` receives the batched operands with their batch axis first. It
    returns the results, and the batch axis that they share.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(abstract_eval)

    @lru_cache(maxsize=256)
    def jit_primitive(**params: Any) -> Callable[..., Any]:
        return jax.jit(partial(primitive.bind, **params))

    @primitive.def_impl
    def run_eagerly(*operands: Any, **params: Any) -> Any:
        # To locate a NaN, `jax.jit` would call its function eagerly, and so recurse into this one.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = jit_primitive(**params)(*operands)
        _raise_on_invalid_values(type(params["op"]).__name__ if "op" in params else name, results)
        return results

    def batch_primitive(operands: Sequence[Any], batch_axes: Sequence[int | None], **params: Any) -> Any:
        is_batched = tuple(axis is not None for axis in batch_axes)
        if not any(is_batched):
            results = primitive.bind(*operands, **params)
            return results, [None] * len(results)
        moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, batch_axes, strict=True)]
        results, out_axis = batching_rule(*moved, is_batched=is_batched, **params)
        return results, [out_axis] * len(results)

    register_batching_rule(primitive, batch_primitive)
    return primitive


def _raise_on_invalid_values(name: str, results: Sequence[jax.Array]) -> None:
    """What `jax.debug_nans` and `jax.debug_infs` do for JAX's own primitives."""
    for label, mode, is_invalid in (("nan", jax.debug_nans, np.isnan), ("inf", jax.debug_infs, np.isinf)):
        if mode.value and any(is_invalid(shard.data).any() for x in results for shard in x.addressable_shards):
            raise FloatingPointError(f"invalid value ({label}) encountered in jops: {name}")
