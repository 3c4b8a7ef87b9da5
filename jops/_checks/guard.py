"""What an op function returns if it has run-time checks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import jax
from jax import Array

from jops._checks.assertions import Assertion, evaluate_assertions
from jops._checks.poison import poison_gradient, poison_value
from jops._core.dispatch import DeferredResult


class GuardedResult(DeferredResult):
    """`compute(*inputs)` if all `assertions` pass. Otherwise the result and the gradients of `inputs` are poisoned.

    Each keyword names an argument of the op, and gives its assertions, or `None` if it has none. The shape rule lists
    the same names in `runtime_checks`, and there disables those that it has already checked.
    """

    def __init__(
        self, compute: Callable[..., Any], *inputs: Any, **assertions: Assertion | Sequence[Assertion | None] | None
    ) -> None:
        self.compute = compute
        self.inputs = inputs
        self.assertions = assertions

    @classmethod
    def from_value(cls, result: Any, **assertions: Any) -> Self:
        """Guard a result whose inputs need no poisoned gradient."""
        return cls(lambda: result, **assertions)

    def evaluate(self, op_name: str, runtime_checks: Mapping[str, bool]) -> Any:
        assert self.assertions.keys() == runtime_checks.keys(), (
            f"{op_name} has assertions for {[*self.assertions]}, but its rule declares {[*runtime_checks]}"
        )
        pending = [
            (name, assertion)
            for name, assertions in self.assertions.items()
            for assertion in jax.tree.leaves(assertions, lambda node: isinstance(node, Assertion))
            if runtime_checks[name] and assertion.ok is not True
        ]
        if not pending:
            return self.compute(*self.inputs)
        return self.compute_with_poison(evaluate_assertions(op_name, pending))

    def compute_with_poison(self, ok: Array) -> Any:
        inputs = jax.tree.map(partial(poison_gradient, ok), self.inputs)
        return self.poison_result(ok, self.compute(*inputs))

    def poison_result(self, ok: Array, result: Any) -> Any:
        return jax.tree.map(partial(poison_value, ok), result)
