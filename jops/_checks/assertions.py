"""Assertions on traced values. All assertions of an op are one equation of the primitive `assert_p`.

`raising.py` lowers that equation to a host callback, and `interpreter.py` replaces it by a flag.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jops._checks.raising import ErrorSpec, MessageSpec, raise_on_failure
from jops._core.config import TraceConfig
from jops._core.jax_internals import register_lowering
from jops._core.primitive import create_primitive
from jops.errors import ArgumentError

_check_mode = jax.make_user_context("raise")


class Assertion(NamedTuple):
    """A condition on traced values.

    Attributes:
        ok: Where the condition is true. It is the Python value `True` if dtypes and static sizes prove it.
        message: A format string or a function. It receives `values` at the first index at which `ok` is false, or the
            whole of each value if `ok` is a scalar.
        values: The values that the message shows.
    """

    ok: Array | bool
    message: str | Callable[..., str]
    values: Sequence[Any] = ()


def checks(mode: Literal["raise", "poison"]) -> AbstractContextManager[None]:
    """A context manager that sets what a failed run-time check does, for the ops that are traced inside it.

    With `"raise"`, the default, the check raises. With `"poison"`, it only fills the op's result with NaN or an
    integer sentinel. That needs no host callback, so the program can be exported and never makes the host wait. The
    mode is part of `jax.jit`'s cache key.

    >>> decode = jax.jit(lambda counts: jops.repeat_interleave(jnp.ones(2), counts, size=3))
    >>> with jops.checks("poison"):
    ...     decode(jnp.array([2, 2])).tolist()
    [nan, nan, nan]
    """
    if mode not in ("raise", "poison"):
        raise ArgumentError(f"checks: mode must be 'raise' or 'poison'; got mode={mode!r}.")
    return _check_mode(mode)


def evaluate_assertions(op_name: str, assertions: Sequence[tuple[str, Assertion]]) -> Array:
    """Return whether all `assertions` pass, as a scalar. Each comes with the name of the argument that it checks."""
    ok = reduce(operator.and_, (jnp.all(assertion.ok) for _, assertion in assertions))
    config = TraceConfig.get_current()
    if _check_mode.value == "poison":
        return assert_p.bind(ok, error_spec=None, config=config)[0]

    payload = []
    for _, assertion in assertions:
        mask = jnp.asarray(assertion.ok)
        payload.append(mask)
        for value in map(jnp.asarray, assertion.values):
            payload.append(jnp.expand_dims(lax.stop_gradient(value), range(mask.ndim - value.ndim)))
    messages = tuple(MessageSpec(name, assertion.message, len(assertion.values)) for name, assertion in assertions)
    return assert_p.bind(ok, *payload, error_spec=ErrorSpec(op_name, messages), config=config)[0]


def _batching_rule(ok: Array, *payload: Array, is_batched: tuple[bool, ...], **params: Any) -> tuple[Array, int]:
    """`ok` gets the whole batch axis. An unbatched array of the payload gets one of size 1."""
    pairs = zip((ok, *payload), is_batched, strict=True)
    operands = [x if has_batch_axis else x[None] for x, has_batch_axis in pairs]
    if not is_batched[0]:
        operands[0] = lax.broadcast(ok, operands[is_batched.index(True)].shape[:1])
    return assert_p.bind(*operands, **params), 0


assert_p = create_primitive("jops_assert", lambda ok, *payload, **params: [ok], _batching_rule)
register_lowering(assert_p, raise_on_failure, cacheable=False)
