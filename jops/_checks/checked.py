"""`jops.checked`: a flag in place of a run-time error."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax import Array

from jops._checks.interpreter import call_with_flag
from jops._core.config import defer_value_checks
from jops.errors import ArgumentError


def checked[**P, Result](function: Callable[P, Result]) -> Callable[P, tuple[Result, Array]]:
    """Return a function that returns `(function(...), ok)`, where `ok` is true if every run-time check passed.

    A failed check poisons its op's result instead of raising. The program has no host callback, so it can be exported
    and serialised, and never makes the host wait. JAX arrays among the arguments are traced, and all other arguments
    reach `function` unchanged. If `function` modifies a pytree argument, it must also return that argument.

    >>> decode = jops.checked(lambda counts: jops.repeat_indices(counts, size=4))
    >>> jax.vmap(decode)(jnp.array([[1, 3], [3, 3]]))[1].tolist()
    [True, False]
    """

    @wraps(function)
    def call_checked(*args: P.args, **kwargs: P.kwargs) -> tuple[Result, Array]:
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

        def call_with_tracers(tracers: dict[int, Array]) -> Result:
            args, kwargs = jax.tree.unflatten(tree, [tracers.get(index, leaf) for index, leaf in enumerate(leaves)])
            arguments = dict(enumerate(args)) | kwargs
            original_leaves = {name: jax.tree.leaves(argument) for name, argument in arguments.items()}
            with defer_value_checks():
                result = function(*args, **kwargs)
            for name, argument in arguments.items():
                _validate_updates_are_returned(name, original_leaves[name], jax.tree.leaves(argument), result)
            return result

        return call_with_flag(call_with_tracers, arrays)

    return call_checked


def _validate_updates_are_returned(name: int | str, before: list[Any], after: list[Any], result: Any) -> None:
    """The function sees a copy of each pytree, so an update reaches the caller only through the result."""
    if len(after) == len(before):
        updates = [new for new, old in zip(after, before, strict=True) if new is not old]
    else:
        original_ids = set(map(id, before))
        updates = [leaf for leaf in after if id(leaf) not in original_ids]
    if updates and not set(map(id, updates)) <= set(map(id, jax.tree.leaves(result))):
        raise ArgumentError(
            f"checked: function modifies its argument {name!r} in place, and that update would be lost. Return the "
            "argument, and use the returned copy. For Flax NNX: `(new_model, loss), ok = jops.checked(step)(model, "
            "batch)`, where `step` returns `(model, loss)`, and then `nnx.update(model, nnx.state(new_model))`."
        )
