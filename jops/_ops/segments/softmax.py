"""Softmax and log-sum-exp within segments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jops._core.op import Op
from jops._ops.segments.formula import EntryFunction, SegmentFormula, SegmentScope


def _shift_exponentials(scope: SegmentScope) -> tuple[Array, EntryFunction]:
    """The maximum of the segment, or 0 unless it is finite, and the function `exp(x - maximum)`."""
    maximum = scope.reduce_entries("max", lambda x: x)
    maximum = jnp.where(jnp.isfinite(maximum), maximum, 0)
    shift = scope.broadcast_statistic(maximum)
    return maximum, lambda x: jnp.exp(x - shift)


@dataclass(frozen=True)
class Softmax(SegmentFormula):
    """(x, index)"""

    is_reduction = False

    def evaluate_formula(self, scope: SegmentScope) -> Array:
        _, exponentiate = _shift_exponentials(scope)
        scope = scope.replace_entries(exponentiate)
        total = scope.broadcast_statistic(scope.reduce_entries("sum", lambda exponentials: exponentials))
        return scope.map_entries(lambda exponentials: exponentials / total)

    def compute_jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> Array:
        tangent_op = SoftmaxTangent.from_index(self.create_index(*operands))
        return tangent_op(tangents[0], self(*operands), operands[1])


@dataclass(frozen=True)
class SoftmaxTangent(SegmentFormula):
    """(tangent, probabilities, index): the product with the Jacobian of `Softmax`, which is symmetric."""

    is_reduction = False
    linear_operand_count = 1

    def evaluate_formula(self, scope: SegmentScope) -> Array:
        mean = scope.broadcast_statistic(scope.reduce_entries("sum", jnp.multiply))
        return scope.map_entries(lambda tangent, probabilities: probabilities * (tangent - mean))

    def compute_reference(self, *operands: Array) -> Array:
        # Higher derivatives differentiate this formula, in which NaN padding would be multiplied by 0.
        tangent, probabilities, index = operands
        return super().compute_reference(self.create_index(tangent, index).mask_padding(tangent), probabilities, index)

    def get_transpose_op(self, *operands: Any) -> Op:
        return self


@dataclass(frozen=True)
class LogSumExp(SegmentFormula):
    """(x, index)"""

    is_reduction = True

    def evaluate_formula(self, scope: SegmentScope) -> Array:
        maximum, exponentiate = _shift_exponentials(scope)
        return maximum + jnp.log(scope.reduce_entries("sum", exponentiate))

    def compute_jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> Array:
        index = self.create_index(*operands)
        return index.reduce_segments(Softmax.from_index(index)(*operands) * index.mask_padding(tangents[0]))
