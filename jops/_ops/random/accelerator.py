"""Fisher-Yates shuffles without a serial loop: a stable sort by swap target, then pointer jumping."""

import itertools
import math

import jax.numpy as jnp
from jax import Array, lax

from jops._common.sizes import Size, are_static
from jops._core.registry import register_implementation
from jops._ops.random.ops import PartialShuffle, Shuffle, sample_swap_targets
from jops._ops.shared.ops import Gather, Scatter

# The log of the probability that a chain of swaps is longer than pointer jumping can resolve.
_LOG_FAILURE_PROBABILITY = -80 * math.log(2)


@register_implementation(PartialShuffle, platform="accelerator")
def shuffle_prefix_by_sorting(op: PartialShuffle, key: Array) -> Array:
    steps, elements = _resolve_swaps(key, op.n, op.k)
    return Scatter()(jnp.zeros_like(elements), steps, elements)


@register_implementation(Shuffle, platform="accelerator")
def shuffle_by_sorting(op: Shuffle, key: Array) -> Array:
    steps, elements = _resolve_swaps(key, op.n, op.n)
    # `Shuffle` swaps in reverse order, which gives the inverse permutation.
    return Scatter()(jnp.zeros_like(steps), elements, steps)


def _resolve_swaps(key: Array, n: Size, k: Size) -> tuple[Array, Array]:
    """The `k` steps of a forward shuffle, sorted by target, and the element that each step selects.

    A step selects the initial element at its target, unless an earlier step with the same target replaced it.
    """
    targets = sample_swap_targets(key, n, k)
    indices = lax.iota(targets.dtype, k)
    targets, steps = lax.sort((targets, indices), num_keys=1, is_stable=True)
    is_repeated_target = (targets == jnp.roll(targets, 1)) & (indices > 0)
    previous_steps = jnp.roll(steps, 1)
    is_last_for_target = (targets != jnp.roll(targets, -1)) | (indices == indices[-1])

    # The element at index `i` before step `i` was written by the last other step with target `i`, and so on.
    # `origins[i]` starts as that step, and pointer jumping follows the chain to the initial index.
    source_steps = jnp.where((steps == targets) & is_repeated_target, previous_steps, steps)
    destinations = jnp.where(is_last_for_target, targets, jnp.asarray(k, indices.dtype))
    origins = Scatter()(indices, destinations, source_steps)
    for _ in range(_count_pointer_jumps(n, k)):
        origins = Gather()(origins, origins)
    return steps, jnp.where(is_repeated_target, Gather()(origins, previous_steps), targets)


def _count_pointer_jumps(n: Size, k: Size) -> int:
    """The number of rounds that resolves every chain of swaps, except with a probability below 2**-80.

    The expected number of chains of `L` swaps is at most `k * H**L / L!`, where `H` sums `1 / (n - i)` over the steps.
    """
    if not are_static(n, k):
        n = k = 2**32
    harmonic_sum = 1 / (n - k + 1) + math.log1p((k - 1) / (n - k + 1))

    def is_negligible(chain_length: int) -> bool:
        if chain_length >= k:
            return True
        log_chain_count = math.log(k) + chain_length * math.log(harmonic_sum) - math.lgamma(chain_length + 1)
        return log_chain_count < _LOG_FAILURE_PROBABILITY

    return next(jump_count for jump_count in itertools.count() if is_negligible(2**jump_count))
