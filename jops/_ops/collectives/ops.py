"""Local ops that let the collectives preserve bit patterns and still be differentiated and transposed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.sizes import replace_dims
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import Op


@dataclass(frozen=True)
class Bitcast(Op):
    """(x): `lax.bitcast_convert_type`, except that a jaxpr that contains it can be transposed."""

    dtype: np.dtype

    def abstract_eval(self, x: Any) -> ShapeDtype:
        return ShapeDtype(x.shape, self.dtype)

    def compute_reference(self, x: Array) -> Array:
        return lax.bitcast_convert_type(x, self.dtype)


@dataclass(frozen=True)
class StraightThrough(Op):
    """(surrogate, value): `value`, with the derivative and the transpose of `surrogate`, which is never computed."""

    linear_operand_count = 2

    def abstract_eval(self, surrogate: Any, value: Any) -> ShapeDtype:
        return ShapeDtype(value.shape, value.dtype)

    def compute_reference(self, surrogate: Array, value: Array) -> Array:
        return value

    def compute_jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> Array:
        return tangents[0]

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Any:
        return cotangent if operand_index == 0 else None


@dataclass(frozen=True)
class Select(Op):
    """(on_true, on_false, condition): a bit-exact `jnp.where`."""

    linear_operand_count = 2
    is_data_movement = True

    def abstract_eval(self, on_true: Any, on_false: Any, condition: Any) -> ShapeDtype:
        return ShapeDtype(on_true.shape, on_true.dtype)

    def compute_reference(self, on_true: Array, on_false: Array, condition: Array) -> Array:
        return jnp.where(condition, on_true, on_false)

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Array:
        _, _, condition = operands
        return jnp.where(condition == (operand_index == 0), cotangent, 0)


@dataclass(frozen=True)
class Concatenate(Op):
    """(first, second, third): a bit-exact `jnp.concatenate`."""

    axis: int
    linear_operand_count = 3
    is_data_movement = True

    def abstract_eval(self, *operands: Any) -> ShapeDtype:
        length = sum(x.shape[self.axis] for x in operands)
        return ShapeDtype(replace_dims(operands[0].shape, self.axis, (length,)), operands[0].dtype)

    def compute_reference(self, *operands: Array) -> Array:
        return jnp.concatenate(operands, self.axis)

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Array:
        start = sum(x.shape[self.axis] for x in operands[:operand_index])
        return lax.slice_in_dim(cotangent, start, start + operands[operand_index].shape[self.axis], axis=self.axis)
