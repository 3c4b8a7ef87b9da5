"""CPU implementations of `Pack` and `Unpack`, which copy whole sequences if their entries are narrow."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jops._common.indexing import expand_trailing_dims, gather_rows, pad_axis, read_block
from jops._common.sizes import get_index_dtype
from jops._core.registry import register_implementation
from jops._ops.packing.ops import Pack, PoisonedPacking, Unpack, compute_flat_indices, compute_row_origins
from jops._ops.shared.cpu_helpers import CACHE_LINE_BYTES, materialize_result
from jops._ops.shared.cpu_runs import create_runs, select_block_widths, write_runs


def _has_narrow_entries(x: Array, leading_axis_count: int) -> bool:
    return math.prod(x.shape[leading_axis_count:]) * x.dtype.itemsize < CACHE_LINE_BYTES


@register_implementation(
    Pack,
    platform="cpu",
    supports=lambda op, x, fill, offsets: op.truncated_side is None and x.size > 0,
    is_faster=lambda op, x, fill, offsets: _has_narrow_entries(x, 2),
)
def pack_by_runs(op: Pack, x: Array, fill: Array, offsets: Array) -> Array:
    """Copy each sequence in blocks from the flattened rows, so that little of the padding is read."""
    row_count, max_length = x.shape[:2]
    shape = op.abstract_eval(x, fill, offsets).shape
    width = min(select_block_widths(shape, row_count)[1], max_length)

    @sequential_vmap
    def write_sequences(x: Array, fill: Array, offsets: Array) -> Array:
        entries = lax.collapse(x, 0, 2)

        def read_entries(row: Array, length: Array, position: Array, width: int) -> Array:
            column = position if op.side == "right" else max_length - length + position
            return read_block(entries, row * max_length + column, width)

        index_dtype = get_index_dtype(max(len(entries), op.size + 1))
        end = jnp.minimum(offsets[-1], op.size)
        runs = create_runs(offsets, read_entries)
        # Without the barrier, XLA would read each stop in several independent kernels, and then interpret the loop.
        read_once = runs._replace(get_stop=lambda row, start: lax.optimization_barrier(runs.get_stop(row, start)))
        return write_runs(read_once, fill, shape, (0, width), index_dtype, end)[0]

    return write_sequences(x, fill, offsets)


@register_implementation(Pack, platform="cpu")
def pack_by_gather(op: Pack, x: Array, fill: Array, offsets: Array) -> Array:
    """The reference implementation, registered so that a CPU does not fall back on `pack_by_scatter`."""
    return op.compute_reference(x, fill, offsets)


@register_implementation(
    Unpack,
    platform="cpu",
    supports=lambda op, flat, fill, offsets: op.side == "right" and op.max_length <= len(flat),
    is_faster=lambda op, flat, fill, offsets: _has_narrow_entries(flat, 1),
)
def unpack_by_rows(op: Unpack, flat: Array, fill: Array, offsets: Array) -> Array:
    """Read `max_length` consecutive entries for each row, and mask those that belong to later sequences."""
    starts = compute_row_origins(offsets, op.max_length, op.side, op.truncated_side)
    max_start = len(flat) - op.max_length
    # Rows that extend beyond the end of `flat` are read from a padded copy of its tail.
    padded_tail = materialize_result(lambda: pad_axis(flat[max_start:], 0, 0, op.max_length))
    rows = jnp.where(
        expand_trailing_dims(starts <= max_start, 0, flat.ndim + 1),
        gather_rows(flat, 0, jnp.minimum(starts, max_start), op.max_length),
        gather_rows(padded_tail, 0, jnp.clip(starts - max_start, 0, op.max_length), op.max_length),
    )
    _, is_valid = compute_flat_indices(offsets, len(flat), op.max_length, op.side, op.truncated_side)
    return jnp.where(expand_trailing_dims(is_valid, 0, rows.ndim), rows, fill)


@register_implementation(PoisonedPacking, platform="cpu")
def poison_packed_result(op: PoisonedPacking, *operands: Array) -> Array:
    """The reference implementation. A CPU does not scatter, so poisoning `x` would be a pass over all its padding."""
    return op.compute_reference(*operands)
