"""An accelerator implementation of `Pack`, which needs no run ids."""

import jax.numpy as jnp
from jax import Array, lax

from jops._checks.poison import poison_value
from jops._common.sizes import is_provably_true
from jops._core.registry import register_implementation
from jops._ops.packing.ops import Pack, PoisonedPacking, compute_flat_indices
from jops._ops.shared.ops import Scatter

# Up to this many padded elements per packed one, scattering them all is less work than computing run ids. [pack_tokens]
MAX_SCATTER_PADDING_RATIO = 4
# Up to this many pairs of a row and a packed element, the ids take one short launch. [pack_tokens, step]
MAX_DENSE_PAIRS = 2**23


def _has_scalar_entries(op: Pack, x: Array, fill: Array, offsets: Array) -> bool:
    return x.ndim == 2 and is_provably_true(lambda: x.size > 0)


def _is_scatter_faster(op: Pack, x: Array, fill: Array, offsets: Array) -> bool:
    has_cheap_ids = is_provably_true(lambda: x.shape[0] * op.size <= MAX_DENSE_PAIRS)
    return not has_cheap_ids and is_provably_true(lambda: x.size <= MAX_SCATTER_PADDING_RATIO * op.size)


@register_implementation(
    Pack,
    platform="accelerator",
    supports=_has_scalar_entries,
    is_faster=_is_scatter_faster,
)
def pack_by_scatter(op: Pack, x: Array, fill: Array, offsets: Array) -> Array:
    """Scatter each element to its unique flat index. Scatters are slow on a TPU, which gathers instead."""

    def scatter_elements(x: Array, fill: Array, offsets: Array) -> Array:
        indices, is_valid = compute_flat_indices(offsets, op.size, x.shape[1], op.side, op.truncated_side)
        indices = jnp.where(is_valid, indices, op.size)
        return Scatter()(jnp.full(op.size, fill), indices.reshape(-1), x.reshape(-1))

    return lax.platform_dependent(x, fill, offsets, tpu=op.compute_reference, default=scatter_elements)


def _uses_scatter(op: PoisonedPacking, x: Array, fill: Array, offsets: Array, ok: Array) -> bool:
    if not isinstance(op.inner, Pack):
        return False
    return _has_scalar_entries(op.inner, x, fill, offsets) and _is_scatter_faster(op.inner, x, fill, offsets)


@register_implementation(PoisonedPacking, platform="accelerator", is_faster=_uses_scatter, requires_unpartitioned=True)
def poison_packed_operands(op: PoisonedPacking, x: Array, fill: Array, offsets: Array, ok: Array) -> Array:
    """Every element of the result is copied from an operand, and XLA fuses the operands' poison into the scatter."""
    return op.inner(poison_value(ok, x), poison_value(ok, fill), offsets)
