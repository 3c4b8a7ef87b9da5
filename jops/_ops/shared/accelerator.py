"""Gathers and scatters in the forms that XLA compiles to one fast kernel."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.sizes import INT32_MAX
from jops._core.op import Op
from jops._core.registry import register_implementation
from jops._ops.shared.ops import Gather, Scatter, ScatterRows


def _is_componentwise_complex128(op: Scatter | ScatterRows, table: Array, *other_operands: Array) -> bool:
    return table.dtype == np.complex128 and (isinstance(op, Scatter) or op.reduce in (None, "sum"))


@register_implementation(Scatter, ScatterRows, platform="accelerator", supports=_is_componentwise_complex128)
def scatter_complex_parts(op: Scatter | ScatterRows, table: Array, indices: Array, values: Array) -> Array:
    """XLA expands a scatter of elements wider than 64 bits into a serial loop."""
    return lax.complex(op(table.real, indices, values.real), op(table.imag, indices, values.imag))


def _has_int32_flat_indices(op: Op, table: Array, *other_operands: Array) -> bool:
    return table.size <= INT32_MAX


def _has_batch_axes(op: Op, table: Array, *other_operands: Array) -> bool:
    return table.ndim > 1


def _compute_flat_indices(table: Array, indices: Array) -> Array:
    *batch_shape, row_length = table.shape
    row_indices = lax.iota(indices.dtype, math.prod(batch_shape)).reshape(*batch_shape, 1)
    return row_indices * row_length + indices


@register_implementation(
    Gather,
    platform="accelerator",
    supports=_has_int32_flat_indices,
    is_faster=_has_batch_axes,
    requires_unpartitioned=True,
)
def gather_from_flat_table(op: Gather, table: Array, indices: Array) -> Array:
    return op.gather_from_vector(table.reshape(-1), _compute_flat_indices(table, indices))


@register_implementation(
    Scatter,
    platform="accelerator",
    supports=_has_int32_flat_indices,
    is_faster=_has_batch_axes,
    requires_unpartitioned=True,
)
def scatter_into_flat_table(op: Scatter, table: Array, indices: Array, values: Array) -> Array:
    # An index past the end of its row must be dropped, not applied to the next row.
    flat_indices = jnp.where(indices < table.shape[-1], _compute_flat_indices(table, indices), table.size)
    flat_result = op.scatter_into_vector(table.reshape(-1), flat_indices.reshape(-1), values.reshape(-1))
    return flat_result.reshape(table.shape)
