"""The bit generator of every sampler: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, SC 2011).

The stream of a key is the four 32-bit words of block 0, then those of block 1, and so on. In every implementation, a
value that needs `w` words and has row-major index `i` uses words `i * w` to `i * w + w - 1`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.arithmetic import multiply_high
from jops._common.dtypes import is_integer
from jops._common.sizes import Shape, are_static

WORDS_PER_BLOCK = 4
_ROUND_COUNT = 10
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85


def compute_philox_block(key: Sequence[Array], counter: Sequence[Array]) -> list[Array]:
    """Four words, from a `key` of two words and a `counter` of four."""
    x0, x1, x2, x3 = counter
    xor = lax.bitwise_xor
    for round_index in range(_ROUND_COUNT):
        increments = [np.uint32(round_index * increment % 2**32) for increment in _KEY_INCREMENTS]
        k0, k1 = map(lax.add, key, increments)
        x0, x1, x2, x3 = (
            xor(xor(multiply_high(x2, _MULTIPLIERS[1]), x1), k0),
            lax.mul(x2, _MULTIPLIERS[1]),
            xor(xor(multiply_high(x0, _MULTIPLIERS[0]), x3), k1),
            lax.mul(x0, _MULTIPLIERS[0]),
        )
    return [x0, x1, x2, x3]


def get_key_words(key: Array) -> Array:
    """The two or four words of a typed key, a raw key or an integer seed. A key of one word is repeated."""
    if key.ndim or not is_integer(key.dtype):
        words = key if key.ndim else jax.random.key_data(key)
        return jnp.broadcast_to(words, 2) if len(words) == 1 else words
    seed = key if key.dtype.itemsize >= 4 else key.astype(np.int32)
    # Two shifts by 16 sign-extend a 32-bit seed, as a cast to 64 bits would.
    return jnp.stack([seed >> 16 >> 16, seed]).astype(np.uint32)


def generate_block(key: Array, block_low: Array, block_high: Any = 0) -> list[Array]:
    """The words of the block with the 64-bit index `(block_high, block_low)`."""
    # The second half of a four-word key fills the unused half of the counter.
    extra_words = (key[2], key[3]) if len(key) == 4 else (0, 0)
    counter = [jnp.full_like(block_low, word) for word in (block_high, *extra_words)]
    return compute_philox_block((key[0], key[1]), [block_low, *counter])


def select_lane(lane: Array, values: Sequence[Array]) -> Array:
    """`values[lane]`, elementwise."""
    selected = values[0]
    for lane_index in range(1, len(values)):
        selected = lax.select(lane == lane_index, values[lane_index], selected)
    return selected


def generate_words(key: Array, shape: Shape, words_per_value: int) -> list[Array]:
    """The words of each value of `shape`. They depend only on its index, so shards need no communication.

    If rows consist of whole blocks, the GPU compiler detects that adjacent values share a block and computes it once.
    """
    lane_count = WORDS_PER_BLOCK // words_per_value
    fits_32_bits = are_static(*shape) and math.prod(shape) <= 2**32
    index_dtype = np.uint32 if fits_32_bits else np.uint64
    with jax.enable_x64(not fits_32_bits or jax.enable_x64.value):
        flat_index = jnp.zeros(shape, index_dtype)
        for axis, size in enumerate(shape):
            flat_index *= jnp.asarray(size % 2**32 if fits_32_bits else size, index_dtype)
            flat_index += lax.broadcasted_iota(index_dtype, shape, axis)
        block_index = flat_index >> (lane_count.bit_length() - 1)
        block_low = block_index.astype(np.uint32)
        lane = (flat_index & (lane_count - 1)).astype(np.uint32)
        block_high = np.uint32(0) if fits_32_bits else (block_index >> 32).astype(np.uint32)
    block = generate_block(key, block_low, block_high)
    return [select_lane(lane, block[i::words_per_value]) for i in range(words_per_value)]
