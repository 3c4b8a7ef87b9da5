"""JAX's higher-order functions, each as a wrapper of a function from (float scalar, counts) to a float scalar."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
from jax import lax

HIJAX_OPTIONS = ("jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3")


@contextmanager
def enable_hijax(is_enabled):
    previous = {name: getattr(jax.config, name) for name in HIJAX_OPTIONS}
    for name in HIJAX_OPTIONS:
        jax.config.update(name, is_enabled)
    try:
        yield
    finally:
        for name, value in previous.items():
            jax.config.update(name, value)


def wrap_in_custom_jvp(function):
    """The rule doubles the derivative, so a gradient shows whether it ran."""
    wrapped = jax.custom_jvp(lambda x, n: function(x, n))
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), 2 * tangents[0]))
    return wrapped


def wrap_in_custom_vjp(function):
    wrapped = jax.custom_vjp(lambda x, n: function(x, n))
    wrapped.defvjp(lambda x, n: (function(x, n), x), lambda x, cotangent: (cotangent * jnp.cos(x), None))
    return wrapped


def wrap_in_while_loop(function):
    """The trip count depends on the counts. Reverse mode needs a custom rule around such a loop."""

    def run_loop(x, n):
        trip_count = 1 + (n[0] > 1)
        return lax.fori_loop(0, trip_count, lambda _, carry: function(carry, n), x)

    return wrap_in_custom_vjp(run_loop)


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": lambda function: jax.checkpoint(function),
    "custom_jvp": wrap_in_custom_jvp,
    "custom_vjp": wrap_in_custom_vjp,
    "scan": lambda function: lambda x, n: lax.scan(lambda c, n: (function(c, n), None), x, jnp.stack([n, n]))[0],
    "fori_loop": lambda function: lambda x, n: lax.fori_loop(0, 2, lambda _, carry: function(carry, n), x),
    "cond": lambda function: lambda x, n: lax.cond(n[0] > 0, function, lambda x, n: 3 * x, x, n),
    "while_loop": wrap_in_while_loop,
    "vmap": lambda function: lambda x, n: jax.vmap(function, (0, None))(jnp.stack([x, x / 2]), n).sum(),
}
# Under `shard_map`, devices take different paths through these.
DIVERGENT_WRAPPERS = ("cond", "while_loop")
