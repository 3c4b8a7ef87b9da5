"""CPU implementations of the ops on ids and runs: one serial pass each."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jops._common.indexing import read_block, write_block
from jops._common.sizes import ceil_div
from jops._core.registry import register_implementation
from jops._ops.groups.ops import CountIds, MaxId, RunStarts, SortIds, as_unsigned
from jops._ops.repeat.ops import RunOffsets
from jops._ops.shared.cpu_helpers import MIN_VECTORIZED_ROW_LENGTH, THREAD_PARTITION_MULTIPLE, loop_over_indices


def read_id(ids: Array, index: Array) -> Array:
    """An index into a table whose last row is for padding. XLA clamps every id out of range to that row."""
    return as_unsigned(read_block(ids, index, 1)[0])


@register_implementation(MaxId, platform="cpu", supports=lambda op, ids: len(ids) >= MIN_VECTORIZED_ROW_LENGTH)
def reduce_id_blocks(op: MaxId, ids: Array) -> Array:
    """XLA's own reduction of integers is not vectorised. The last block overlaps the one before it."""
    width = MIN_VECTORIZED_ROW_LENGTH

    @sequential_vmap
    def compute_max(ids: Array) -> Array:
        def update_maxima(block_index: Array, maxima: Array) -> Array:
            return jnp.maximum(maxima, as_unsigned(read_block(ids, block_index * width, width)))

        return loop_over_indices(ceil_div(len(ids), width), update_maxima, as_unsigned(ids[:width])).max()

    return compute_max(ids)


@register_implementation(CountIds, platform="cpu", supports=lambda op, ids: len(ids) > 0)
def count_ids_serially(op: CountIds, ids: Array) -> Array:
    """A scatter would first write the clamped ids and an array of ones."""

    @sequential_vmap
    def count_ids(ids: Array) -> Array:
        def count_entry(index: Array, counts: Array) -> Array:
            segment = read_id(ids, index)
            return write_block(counts, read_block(counts, segment, 1) + 1, segment)

        zeros = jnp.zeros_like(ids, op.abstract_eval(ids).dtype, op.segment_count + 1)
        return loop_over_indices(len(ids), count_entry, zeros)[:-1]

    return count_ids(ids)


@register_implementation(SortIds, platform="cpu")
def sort_by_counting(op: SortIds, ids: Array, lengths: Array) -> tuple[Array, Array]:
    @sequential_vmap
    def sort_ids(ids: Array, offsets: Array) -> tuple[Array, Array]:
        def assign_position(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            order, inverse, cursors = state
            segment = read_id(ids, index)
            # Without the barrier, XLA would read the cursor again after the update, and so copy all cursors.
            position = lax.optimization_barrier(read_block(cursors, segment, 1))
            order = write_block(order, index[None].astype(order.dtype), position[0])
            return order, write_block(inverse, position, index), write_block(cursors, position + 1, segment)

        zeros = jnp.zeros_like(ids, lengths.dtype)
        order, inverse, _ = loop_over_indices(len(ids), assign_position, (zeros, zeros, offsets))
        return order, inverse

    return sort_ids(ids, RunOffsets(lengths.dtype)(lengths))


# The flags in one word of a bit mask.
WORD_BITS = 32


def _pack_flags(flags: Array) -> Array:
    bits = flags.reshape(-1, WORD_BITS).astype(np.uint32) << lax.iota(np.uint32, WORD_BITS)[None]
    return bits.sum(1, dtype=np.uint32)


@register_implementation(RunStarts, platform="cpu", supports=lambda op, is_start: len(is_start) > 0)
def compact_starts_serially(op: RunStarts, is_start: Array) -> tuple[Array, Array]:
    """Pack the flags into words, and visit only their set bits. The leading flags are read singly."""
    (_, dtype), _ = op.abstract_eval(is_start)
    length = len(is_start)
    # XLA vectorises the comparisons that produce the flags only if they divide evenly among its threads.
    leading_count = (length - 1) % (THREAD_PARTITION_MULTIPLE * WORD_BITS) + 1

    @sequential_vmap
    def compact_starts(is_start: Array) -> tuple[Array, Array]:
        leading_flags, words = is_start[:leading_count], _pack_flags(is_start[leading_count:])

        def process_flag(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            starts, count = state
            starts = write_block(starts, index[None].astype(dtype), count)
            return starts, count + read_block(leading_flags, index, 1)[0].astype(dtype)

        def process_word(word_index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            def process_lowest_bit(loop_state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                starts, count, word = loop_state
                bit_index = lax.population_count((word - 1) & ~word).astype(dtype)
                index = leading_count + word_index.astype(dtype) * WORD_BITS + bit_index
                return write_block(starts, index[None], count), count + 1, word & (word - 1)

            word = read_block(words, word_index, 1)[0]
            return lax.while_loop(lambda loop_state: loop_state[2] != 0, process_lowest_bit, (*state, word))[:2]

        # Writes past the end are clamped to one spare entry.
        state = jnp.full_like(is_start, length, dtype, op.size + 2), jnp.zeros_like(is_start, dtype, ())
        state = loop_over_indices(leading_count, process_flag, state)
        starts, count = loop_over_indices(len(words), process_word, state) if len(words) else state
        return write_block(starts, jnp.full(1, length, dtype), count)[:-1], count

    return compact_starts(is_start)
