"""Gathers, scatters and other building blocks of the op families."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jops._common.dtypes import get_accumulation_dtype
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import Op

_SCATTER_FUNCTIONS: dict[str | None, Any] = {
    None: lax.scatter,
    "sum": lax.scatter_add,
    "prod": lax.scatter_mul,
    "max": lax.scatter_max,
    "min": lax.scatter_min,
}


@dataclass(frozen=True)
class FillOp(Op):
    """(x, fill_value, *indices): the base class of ops whose every output element is one of `x`, or `fill_value`."""

    linear_operand_count = 2
    is_data_movement = True

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Array:
        if operand_index == 0:
            return super().transpose_operand(cotangent, operand_index, *operands)
        # JAX's rule for `pad` subtracts two sums, which suffers cancellation and propagates infinities.
        x, _, *indices = operands
        is_fill = self(jnp.zeros(x.shape, bool), jnp.array(True), *indices)
        total = jnp.sum(jnp.where(is_fill, cotangent, 0), dtype=get_accumulation_dtype(cotangent.dtype))
        return total.astype(cotangent.dtype)


@dataclass(frozen=True)
class Gather(Op):
    """(table, indices): `table[indices]` along the last axis. The indices must be in bounds."""

    supports_batch_dims = True

    def abstract_eval(self, table: Any, indices: Any) -> ShapeDtype:
        return ShapeDtype(indices.shape, table.dtype)

    def gather_from_vector(self, table: Array, indices: Array) -> Array:
        return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def compute_reference(self, table: Array, indices: Array) -> Array:
        return jnp.vectorize(self.gather_from_vector, signature="(n),(m)->(m)")(table, indices)


@dataclass(frozen=True)
class Scatter(Op):
    """(table, indices, values): `table` updated along its last axis. Indices past the end are dropped.

    Attributes:
        adds: Whether `values` are added. Otherwise they overwrite, and `indices` must be unique.
    """

    adds: bool = False
    supports_batch_dims = True

    def abstract_eval(self, table: Any, indices: Any, values: Any) -> ShapeDtype:
        return ShapeDtype(table.shape, table.dtype)

    def scatter_into_vector(self, table: Array, indices: Array, values: Array) -> Array:
        update = table.at[indices].add if self.adds else table.at[indices].set
        return update(values, mode="drop", unique_indices=not self.adds, wrap_negative_indices=False)

    def compute_reference(self, table: Array, indices: Array, values: Array) -> Array:
        return jnp.vectorize(self.scatter_into_vector, signature="(n),(m),(m)->(n)")(table, indices, values)


@dataclass(frozen=True)
class ScatterRows(Op):
    """(x, starts, rows): `x` updated with `rows` at `starts`, in the layout that `gather_rows` returns.

    A row whose start is `x.shape[axis]` is dropped.

    Attributes:
        axis: The axis of `x` that `starts` index.
        reduce: "sum", "prod", "max" or "min". With `None`, rows overwrite `x` and must not overlap.
        in_order: Whether `starts` are sorted.
    """

    axis: int
    reduce: str | None
    in_order: bool = False

    def abstract_eval(self, x: Any, starts: Any, rows: Any) -> ShapeDtype:
        return ShapeDtype(x.shape, x.dtype)

    def apply_scatter(
        self, x: Array, starts: Array, rows: Array, dimension_numbers: lax.ScatterDimensionNumbers
    ) -> Array:
        return _SCATTER_FUNCTIONS[self.reduce](
            x,
            starts[..., None],
            rows,
            dimension_numbers,
            indices_are_sorted=self.in_order,
            unique_indices=self.reduce is None,
            mode="drop",
        )

    def compute_reference(self, x: Array, starts: Array, rows: Array) -> Array:
        batch_axes = tuple(range(self.axis))
        starts = jnp.broadcast_to(starts, x.shape[: self.axis] + starts.shape)
        dimension_numbers = lax.ScatterDimensionNumbers(
            update_window_dims=tuple(range(starts.ndim, rows.ndim)),
            inserted_window_dims=(),
            scatter_dims_to_operand_dims=(self.axis,),
            operand_batching_dims=batch_axes,
            scatter_indices_batching_dims=batch_axes,
        )
        return self.apply_scatter(x, starts, rows, dimension_numbers)


@dataclass(frozen=True)
class Materialize(Op):
    """(x): the identity, as a hint that `x` has several consumers and is cheaper to store than to recompute."""

    linear_operand_count = 1
    supports_batch_dims = True

    def abstract_eval(self, x: Any) -> ShapeDtype:
        return ShapeDtype(x.shape, x.dtype)

    def compute_reference(self, x: Array) -> Array:
        return x

    def get_transpose_op(self, x: Any) -> Op:
        return self
