"""CPU implementations of the broadcasts over segments."""

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jops._common.indexing import gather_rows, pad_axis, read_block
from jops._common.sizes import INT32_MAX, ceil_div
from jops._core.registry import register_implementation
from jops._ops.groups.ops import clamp_ids
from jops._ops.repeat.ops import RunIds
from jops._ops.segments.cpu import get_row_size
from jops._ops.segments.ops import SegmentBroadcast, has_mean_length
from jops._ops.segments.unsorted import UnsortedBroadcast
from jops._ops.shared.cpu_runs import create_runs, select_block_widths, write_runs
from jops._ops.shared.ops import Materialize


@register_implementation(SegmentBroadcast, platform="cpu", supports=lambda op, x, *_: x.size == x.shape[op.axis] > 0)
def broadcast_scalars_serially(op: SegmentBroadcast, x: Array, fill: Array, offsets: Array) -> Array:
    """Only for scalars: in a loop, XLA broadcasts a wider row element by element. [interleave_narrow]"""
    widths = select_block_widths((op.size,), len(offsets) - 1)

    @sequential_vmap
    def repeat_values(values: Array, fill: Array, offsets: Array) -> Array:
        def repeat_value(segment: Array, length: Array, position: Array, width: int) -> Array:
            return jnp.broadcast_to(read_block(values, segment, 1), width)

        return write_runs(create_runs(offsets, repeat_value), fill, (op.size,), widths, offsets.dtype)[0]

    return repeat_values(x.reshape(-1), fill, offsets).reshape(op.abstract_eval(x, fill, offsets).shape)


# From this mean number of blocks in a segment on, copying blocks of a tiled row beats a gather. [expert_routing]
MIN_TILED_BLOCKS_PER_SEGMENT = 8
# A block has the fewest whole rows with at least this many elements, so that its copy is vectorised.
TILED_BLOCK_ELEMENTS = 256
# XLA gathers rows up to about this size element by element, and longer ones with vector instructions.
MAX_TILED_ROW_ELEMENTS = 64


def _can_tile_rows(op: SegmentBroadcast, x: Array, fill: Array, offsets: Array) -> bool:
    """The offsets, which are at most `size + 1`, must fit in int32 as indices into the flattened result."""
    return op.axis == 0 and x.size > 0 and (op.size + 1) * get_row_size(op, x) <= INT32_MAX


def _is_tiling_faster(op: SegmentBroadcast, x: Array, fill: Array, offsets: Array) -> bool:
    row_size = get_row_size(op, x)
    size = op.size * row_size
    has_long_runs = has_mean_length(size, len(x), MIN_TILED_BLOCKS_PER_SEGMENT * TILED_BLOCK_ELEMENTS)
    # XLA does not vectorise the initialisation of a vector of odd length.
    return row_size <= MAX_TILED_ROW_ELEMENTS and has_long_runs and size % 2 == 0


@register_implementation(SegmentBroadcast, platform="cpu", supports=_can_tile_rows, is_faster=_is_tiling_faster)
def broadcast_tiled_rows(op: SegmentBroadcast, x: Array, fill: Array, offsets: Array) -> Array:
    """Tile each row to the length of a block, and copy those blocks into the flattened result."""
    row_size = get_row_size(op, x)
    tile_count = ceil_div(TILED_BLOCK_ELEMENTS, row_size)
    block_size = tile_count * row_size

    @sequential_vmap
    def repeat_rows(rows: Array, fill: Array, offsets: Array) -> Array:
        tiles = jnp.tile(rows, (1, tile_count))

        def read_tile(segment: Array, length: Array, position: Array, width: int) -> Array:
            return lax.dynamic_slice(tiles, (segment, position % row_size), (1, width), allow_negative_indices=False)[0]

        runs = create_runs(offsets * row_size, read_tile)
        return write_runs(runs, fill, (op.size * row_size,), (0, block_size), offsets.dtype)[0]

    return repeat_rows(x.reshape(len(x), row_size), fill, offsets).reshape(op.size, *x.shape[1:])


# From this many result entries for each entry of `x` on, copying `x` costs less than masking the result.
# [attention_pooling, graph_attention]
MIN_UNMASKED_GATHER_RATIO = 8


def _is_result_much_larger(op: SegmentBroadcast | UnsortedBroadcast, x: Array, *other_operands: Array) -> bool:
    return op.abstract_eval(x, *other_operands).shape[op.axis] >= MIN_UNMASKED_GATHER_RATIO * x.shape[op.axis]


@register_implementation(SegmentBroadcast, UnsortedBroadcast, platform="cpu", is_faster=_is_result_much_larger)
def gather_with_fill_row(op: SegmentBroadcast | UnsortedBroadcast, x: Array, fill: Array, index: Array) -> Array:
    """Append `fill` to `x` as the row of the padding. XLA would often mask the result in a pass of its own."""
    ids = RunIds(op.size)(index) if isinstance(op, SegmentBroadcast) else clamp_ids(index, x.shape[op.axis])
    table = Materialize()(pad_axis(x, op.axis, 0, 1, fill))
    return gather_rows(table, op.axis, ids, 1).squeeze(op.axis + 1)
