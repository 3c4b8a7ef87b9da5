"""The JAX configuration that jops's own code is traced under."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

import jax

# `with force_implementation(name):` overrides the choice of implementation, for tests. `name` is "reference",
# "accelerator" (what an accelerator would run), or the name of a registered implementation.
force_implementation = jax.make_user_context(None)


is_deferring_value_checks = ContextVar("is_deferring_value_checks", default=False)


@contextmanager
def defer_value_checks() -> Iterator[None]:
    """Inside, an invalid value in a NumPy operand fails a run-time check instead of raising at trace time."""
    token = is_deferring_value_checks.set(True)
    try:
        yield
    finally:
        is_deferring_value_checks.reset(token)


@contextmanager
def use_standard_promotion() -> Iterator[None]:
    """Strict promotion is meant for the caller's arithmetic. An op's dtypes are fixed by its shape rule."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@dataclass(frozen=True)
class TraceConfig:
    """The configuration at a call. Derivatives and implementations are traced later, when it may have changed."""

    enable_x64: bool
    forced_implementation: str | None

    @classmethod
    def get_current(cls) -> Self:
        return cls(jax.enable_x64.value, force_implementation.value)

    @contextmanager
    def apply(self) -> Iterator[None]:
        with (
            jax.enable_x64(self.enable_x64),
            force_implementation(self.forced_implementation),
            use_standard_promotion(),
        ):
            yield
