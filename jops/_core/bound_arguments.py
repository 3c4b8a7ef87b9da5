"""What a shape rule returns: the arguments of a call in canonical form, and the type of its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import NamedSharding

from jops._common.sizes import Shape
from jops.errors import ShapeError


@dataclass(frozen=True)
class LeafShardings:
    """One sharding for each leaf of a result, all on the same mesh. Unlike most pytrees, it is hashable."""

    leaves: tuple[NamedSharding, ...]
    treedef: jax.tree_util.PyTreeDef

    @property
    def mesh(self) -> Any:
        return self.leaves[0].mesh


# The result's sharding on an explicit mesh. A tuple gives, for each leading axis of the result, the axis of the first
# operand whose sharding it inherits; all other axes are replicated. `None` leaves the sharding to JAX.
type OutSharding = tuple[int | None, ...] | NamedSharding | LeafShardings | None


def get_sharding_tree(sharding: NamedSharding | LeafShardings) -> Any:
    """`sharding` as a pytree prefix of the result, as `jax.jit` and `jax.device_put` take it."""
    return jax.tree.unflatten(sharding.treedef, sharding.leaves) if isinstance(sharding, LeafShardings) else sharding


class ShapeDtype(NamedTuple):
    """Like `jax.ShapeDtypeStruct`, but cheap enough to create on every call."""

    shape: Shape
    dtype: np.dtype


class Constant(NamedTuple):
    """The arguments of `jnp.full`."""

    shape: Shape
    fill_value: int
    dtype: np.dtype


def is_shape_dtype(node: object) -> bool:
    return isinstance(node, ShapeDtype)


class StaticParams(NamedTuple):
    """Everything static about a call, and therefore the cache key of its compiled program.

    Attributes:
        out_types: The type of each leaf of the result.
        op_params: The op's own parameters, as a frozen dataclass; `None` if it has none.
        runtime_checks: For each assertion of the op function, its name and whether it must be evaluated at run time.
        out_sharding: See `OutSharding`.
        constant_operands: The index and the value of each operand that is compiled in as a constant.
    """

    out_types: tuple[ShapeDtype, ...]
    op_params: Any
    runtime_checks: tuple[tuple[str, bool], ...]
    out_sharding: OutSharding
    constant_operands: tuple[tuple[int, Constant], ...]


class BoundArguments(NamedTuple):
    """The validated arguments of a call.

    Attributes:
        result: A `ShapeDtype`, or a pytree of them.
        operands: The traced arguments, in the order of the op function's parameters. `None` replaces a constant.
        static: The static arguments.
    """

    result: Any
    operands: tuple[Any, ...]
    static: StaticParams

    @classmethod
    def create(
        cls,
        result: Any,
        operands: tuple[Any, ...],
        params: Any = None,
        runtime_checks: Mapping[str, bool] = {},
        out_sharding: OutSharding = (),
    ) -> Self:
        out_types = (result,) if is_shape_dtype(result) else tuple(jax.tree.leaves(result, is_shape_dtype))
        for shape, _ in out_types:
            _validate_result_shape(shape)
        constants = {index: constant for index, x in enumerate(operands) if (constant := _as_constant(x))}
        operands = tuple([None if index in constants else x for index, x in enumerate(operands)])
        static = StaticParams(out_types, params, tuple(runtime_checks.items()), out_sharding, tuple(constants.items()))
        return cls(result, operands, static)


def _validate_result_shape(shape: Shape) -> None:
    element_count = 1
    for size in shape:
        element_count *= max(size, 1) if type(size) is int else 1
    if element_count >= 2**63:
        raise ShapeError(f"the result would have shape {shape}, which is too large to index. Pass smaller sizes.")


def _as_constant(operand: Any) -> Constant | None:
    """`operand` if it is a concrete scalar 0 or 1, or a tuple of zeros, and otherwise `None`.

    These are the usual fill values, offsets and parameters of a distribution. A constant needs no transfer, and XLA
    can simplify around it.
    """
    if type(operand) is np.ndarray and operand.ndim == 0:
        # Bytes distinguish -0.0 from 0.0.
        is_constant = not any(operand.tobytes()) or operand.tobytes() == np.ones_like(operand).tobytes()
        return Constant((), int(bool(operand)), operand.dtype) if is_constant else None
    if type(operand) is int and operand == 0:
        return Constant((), 0, np.dtype(np.int32))
    if type(operand) is tuple and operand and all(type(entry) is int and entry == 0 for entry in operand):
        return Constant((len(operand),), 0, np.dtype(np.int32))
    return None
