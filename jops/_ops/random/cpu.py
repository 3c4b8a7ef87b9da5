"""CPU implementations of the samplers: each Philox block is computed once, and shuffles are native loops."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jops._common.indexing import read_block, write_block
from jops._common.sizes import ceil_div
from jops._core.registry import register_implementation
from jops._core.sharding import unify_varying_axes
from jops._ops.random.ops import PartialShuffle, Sample, Shuffle, sample_swap_targets
from jops._ops.random.philox import WORDS_PER_BLOCK, generate_block, select_lane
from jops._ops.shared.cpu_helpers import (
    LOOP_UNROLL,
    TILE_ROWS,
    compute_in_chunks,
    make_tiled_iota,
    materialize_result,
    round_up_for_threads,
    select_tile_rows,
)

# Sampling

# Below this size, the reference implementation takes microseconds too, and compiles faster. [uniform_flat, small]
MIN_BLOCK_SAMPLE_SIZE = 2**12
# The values in one chunk of a sample that has no even tiling. Smaller chunks need more loop iterations, and larger
# ones do not fit in the cache. [uniform_flat]
CHUNK_SIZE = 2**18


def _get_lane_count(op: Sample) -> int:
    return WORDS_PER_BLOCK // op.words_per_value


def _has_32_bit_word_indices(op: Sample) -> bool:
    return math.prod(op.shape) * op.words_per_value <= 2**31


def _is_large(op: Sample, *operands: Array) -> bool:
    return math.prod(op.shape) * op.batch_size >= MIN_BLOCK_SAMPLE_SIZE


def _has_array_parameters(op: Sample, key: Array, *parameters: Array) -> bool:
    return any(parameter.ndim for parameter in parameters)


def _supports_blocks(op: Sample, *operands: Array) -> bool:
    return _has_32_bit_word_indices(op) and not _has_array_parameters(op, *operands)


@register_implementation(
    Sample,
    platform="cpu",
    supports=_has_array_parameters,
    is_faster=lambda op, *operands: _is_large(op) and _has_32_bit_word_indices(op),
)
def sample_from_stream(op: Sample, key: Array, *parameters: Array) -> Array:
    """Generate the words by block in a separate op, and then broadcast the parameters against them."""
    return op.transform_stream(key, *parameters)


def _get_chunk_size(op: Sample) -> int:
    return max(CHUNK_SIZE // (op.batch_size * TILE_ROWS), 1) * TILE_ROWS


def _needs_chunks(op: Sample, *operands: Array) -> bool:
    """Whether whole tiles would exceed a large result, so that `sample_by_block` would have to copy it."""
    block_count, excess = divmod(math.prod(op.shape), _get_lane_count(op))
    return (excess > 0 or block_count % select_tile_rows(block_count) > 0) and block_count >= _get_chunk_size(op)


@register_implementation(
    Sample,
    platform="cpu",
    supports=lambda op, *operands: _supports_blocks(op, *operands) and math.prod(op.shape) >= _get_chunk_size(op),
    is_faster=_needs_chunks,
)
def sample_in_chunks(op: Sample, key: Array, *parameters: Array) -> Array:
    chunk_size = _get_chunk_size(op)
    lane_count = _get_lane_count(op)
    # The last chunk may start inside a block, so each chunk generates a few more values than it writes.
    write_size = chunk_size - lane_count

    def generate_chunk(start: Array) -> Array:
        values = _generate_values(op, (start // lane_count).astype(np.uint32), chunk_size, key, parameters)
        return read_block(values, start % lane_count, write_size)

    result = jnp.zeros_like(key, op.dtype, math.prod(op.shape))
    return compute_in_chunks(generate_chunk, write_size, result).reshape(op.shape)


@register_implementation(Sample, platform="cpu", supports=_supports_blocks, is_faster=_is_large)
def sample_by_block(op: Sample, key: Array, *parameters: Array) -> Array:
    size = math.prod(op.shape)
    return _generate_values(op, 0, size, key, parameters)[:size].reshape(op.shape)


def _generate_values(op: Sample, first_block: Any, min_count: int, key: Array, parameters: Sequence[Array]) -> Array:
    """At least `min_count` consecutive values, starting at Philox block `first_block`, in one fusion."""
    lane_count = _get_lane_count(op)

    def generate_tiles() -> Array:
        block_index, lane = make_tiled_iota(np.dtype(np.uint32), ceil_div(min_count, lane_count), lane_count)
        block = generate_block(key, block_index + first_block)
        # Only the selection depends on the lane, so LLVM computes the rest once per block, and vectorises it.
        values = [op.transform(list(words), op.dtype, *parameters) for words in batched(block, op.words_per_value)]
        return select_lane(lane, values)

    return materialize_result(generate_tiles).reshape(-1)


# Shuffling

# The loop initialises all `n` elements. Above this ratio of `n` to `k`, sorting `k` targets is faster.
# [negative_sampling]
MAX_POPULATION_PER_SAMPLE = 64
# The largest `n` that the loop may allocate for an arbitrarily small `k`: the memory of `randperm` must scale with `k`.
_MAX_SPARSE_POPULATION = 2**24


def _is_dense_sample(op: PartialShuffle, key: Array) -> bool:
    return op.n <= MAX_POPULATION_PER_SAMPLE * op.k


@register_implementation(
    PartialShuffle,
    platform="cpu",
    supports=lambda op, key: op.n <= _MAX_SPARSE_POPULATION or _is_dense_sample(op, key),
    is_faster=_is_dense_sample,
)
def shuffle_prefix_in_place(op: PartialShuffle, key: Array) -> Array:
    def apply_swaps(targets: Array) -> Array:
        def swap_elements(step: Array, permutation: Array) -> Array:
            target = read_block(targets, step, 1)[0]
            pair = jnp.concatenate([read_block(permutation, index, 1) for index in (step, target)])
            # XLA copies the permutation in every iteration unless both reads complete, as one value, before the writes.
            pair = lax.optimization_barrier(pair)
            permutation = write_block(permutation, pair[:1], target)
            return write_block(permutation, pair[1:], step)

        identity, _ = unify_varying_axes([lax.iota(targets.dtype, op.n), targets])
        return lax.fori_loop(0, op.k, swap_elements, identity)[: op.k]

    return sequential_vmap(apply_swaps)(sample_swap_targets(key, op.n, round_up_for_threads(op.k)))


@register_implementation(Shuffle, platform="cpu")
def shuffle_in_place(op: Shuffle, key: Array) -> Array:
    """The inside-out variant: in reverse order, index `step` still contains `step`, which saves a read."""

    def apply_swaps(targets: Array) -> Array:
        def swap_elements(iteration: Array, permutation: Array) -> Array:
            step = (op.n - 1 - iteration).astype(permutation.dtype)
            target = read_block(targets, step, 1)[0]
            permutation = write_block(permutation, read_block(permutation, target, 1), step)
            return write_block(permutation, step[None], target)

        return lax.fori_loop(0, op.n, swap_elements, jnp.zeros_like(targets, shape=op.n), unroll=LOOP_UNROLL)

    return sequential_vmap(apply_swaps)(sample_swap_targets(key, op.n, round_up_for_threads(op.n)))
