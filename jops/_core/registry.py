"""The registry of implementations that are faster than an op's reference implementation.

An op selects its implementation when it is lowered. The first one that applies is used:

1. on a single CPU device, those registered for "cpu";
2. on every platform, those registered for "accelerator";
3. the op's `compute_reference`.

Within one platform they are tried in the order of registration.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import jax

from jops._core.config import force_implementation

type Platform = Literal["cpu", "accelerator"]
type Predicate = Callable[..., Any]


@dataclass(frozen=True)
class Capabilities:
    """Which implementations a program can use. By default, only those that are valid in every program.

    Attributes:
        allows_cpu: It runs unpartitioned on a CPU, where serial loops and fusion barriers pay off.
        is_unpartitioned: Its shapes are concrete and XLA splits no axis over devices, so axes may be merged.
        has_float64: Its platform has fast float64 arithmetic.
    """

    allows_cpu: bool = False
    is_unpartitioned: bool = False
    has_float64: bool = False


@dataclass(frozen=True)
class Implementation:
    """A registered function of `(op, *operands)`. See `register_implementation`."""

    function: Callable[..., Any]
    platform: Platform
    supports: Predicate | None
    is_faster: Predicate | None
    requires_unpartitioned: bool
    requires_float64: bool

    @property
    def name(self) -> str:
        return self.function.__name__

    def is_valid(self, capabilities: Capabilities, op: Any, *operands: Any) -> bool:
        if self.platform == "cpu" and not capabilities.allows_cpu:
            return False
        if self.requires_unpartitioned and not capabilities.is_unpartitioned:
            return False
        if self.requires_float64 and not capabilities.has_float64:
            return False
        return self.supports is None or bool(self.supports(op, *operands))


_implementations: defaultdict[type, list[Implementation]] = defaultdict(list)


def register_implementation[Function: Callable[..., Any]](
    *op_types: type,
    platform: Platform,
    supports: Predicate | None = None,
    is_faster: Predicate | None = None,
    requires_unpartitioned: bool = False,
    requires_float64: bool = False,
) -> Callable[[Function], Function]:
    """A decorator that registers `function(op, *operands)` for exactly these `op_types`, not for their subclasses.

    Args:
        op_types: The subclasses of `Op` that the function implements.
        platform: "cpu" implementations see only concrete, unpartitioned shapes. "accelerator" implementations have
            no serial loop, and a CPU falls back on them; their operands may be partitioned or have symbolic shapes.
        supports: A predicate on `(op, *operands)`: whether the function is correct for those shapes and dtypes.
        is_faster: Likewise, whether it pays off. Thresholds belong here; `force_implementation` ignores them.
        requires_unpartitioned: Use it only where shapes are concrete and XLA splits no axis over devices.
        requires_float64: Use it only on a CPU or a GPU, which have fast float64 arithmetic.
    """

    def register_function(function: Function) -> Function:
        implementation = Implementation(
            function, platform, supports, is_faster, requires_unpartitioned, requires_float64
        )
        for op_type in op_types:
            _implementations[op_type].append(implementation)
            _implementations[op_type].sort(key=lambda entry: entry.platform != "cpu")
        return function

    return register_function


def list_implementations() -> Iterator[tuple[type, Implementation]]:
    for op_type, implementations in _implementations.items():
        for implementation in implementations:
            yield op_type, implementation


def select_implementation(capabilities: Capabilities, op: Any, *operands: Any) -> Implementation | None:
    """The implementation to use, or `None` for the reference implementation."""
    forced_name = force_implementation.value
    if forced_name == "reference":
        return None
    valid = [entry for entry in _implementations.get(type(op), ()) if entry.is_valid(capabilities, op, *operands)]
    forced = (entry for entry in valid if entry.name == forced_name)
    faster = (entry for entry in valid if entry.is_faster is None or entry.is_faster(op, *operands))
    return next(forced, None) or next(faster, None)


def run_implementation(capabilities: Capabilities, op: Any, *operands: Any) -> Any:
    """Trace the selected implementation, in a named scope that shows in profiles and in the lowered program."""
    implementation = select_implementation(capabilities, op, *operands)
    with jax.named_scope(f"jops.{type(op).__name__}.{implementation.name if implementation else 'reference'}"):
        return implementation.function(op, *operands) if implementation else op.compute_reference(*operands)
