"""Whole training steps, forward and backward, compared with the same step in stock JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jops
from benchmarks.families.groups import (
    compute_stock_unsorted_softmax,
    discount_by_associative_scan,
    discount_by_scan,
    group_with_stock,
)
from benchmarks.families.segments import (
    compute_segment_ids,
    compute_stock_cumsum,
    compute_stock_reduction,
    compute_stock_softmax,
)
from benchmarks.families.views import compute_flat_indices
from benchmarks.families.windows import compute_window_variance, reduce_windows
from benchmarks.registry import Case, register_benchmark

# The default sizes are already realistic, so they are not scaled up.
register_step = partial(register_benchmark, "whole steps", modes=("jit",), dtypes=("float32",), is_scalable=False)


def make_training_case(inputs, jops_loss, stock_loss):
    """Times the loss and its gradient with respect to the first input."""
    return Case(inputs, jax.value_and_grad(jops_loss), jax.value_and_grad(stock_loss))


@register_step("stft_loss")
def make_stft_loss_case(generator):
    length = generator.draw_size(48_000, min_size=2048)

    def make_loss(extract_frames):
        def compute_loss(x, target):
            total = 0
            for size in (512, 1024, 2048):
                window = np.float32(np.hanning(size))
                spectrum = abs(jnp.fft.rfft(extract_frames(x, size) * window))
                target_spectrum = abs(jnp.fft.rfft(extract_frames(target, size) * window))
                total += jnp.mean((spectrum - target_spectrum) ** 2)
            return total

        return compute_loss

    def gather_frames(x, size):
        step = size // 4
        padded = jnp.pad(x, [(0, 0), (size // 2, size // 2)])
        return padded[:, compute_flat_indices((length // step + 1, size), (step, 1), 0)]

    run_jops = make_loss(lambda x, size: jops.unfold(x, 1, size, size // 4, padding=size // 2))
    inputs = (generator.draw_array(8, length), generator.draw_array(8, length))
    return make_training_case(inputs, run_jops, make_loss(gather_frames))


@register_step("blended_filter")
def make_blended_filter_case(generator):
    shape = (generator.draw_size(2000, 0.5, 300), generator.draw_size(3000, 0.5, 300))
    size = 256
    step = 192
    taper = np.float32(np.outer(*[np.hanning(size + 2)[1:-1]] * 2))

    def filter_tiles(tiles):
        return jnp.tanh(tiles - tiles.mean((-2, -1), keepdims=True))

    def run_jops(image):
        tiles = filter_tiles(jops.unfold(image, (1, 2), size, step, padding="cover"))
        blended = jops.fold(tiles, (1, 2), step, length=shape, padding="cover", reduce="mean", weights=taper)
        return jnp.sum(blended**2)

    def run_stock(image):
        tile_counts = [-(-(length - size) // step) + 1 for length in shape]
        height, width = ((count - 1) * step + size for count in tile_counts)
        flat = jnp.pad(image, [(0, 0), (0, height - shape[0]), (0, width - shape[1])]).reshape(3, -1)
        indices = compute_flat_indices((*tile_counts, size, size), (step * width, step, width, 1), 0)
        total = jnp.zeros_like(flat).at[:, indices].add(filter_tiles(flat[:, indices]) * taper)
        blended = total / jnp.zeros(height * width).at[indices].add(taper)
        return jnp.sum(blended.reshape(3, height, width)[:, : shape[0], : shape[1]] ** 2)

    return make_training_case((generator.draw_array(3, *shape),), run_jops, run_stock)


@register_step("attention_pooling")
def make_attention_pooling_case(generator):
    lengths = np.int32(generator.rng.integers(0, 51, generator.draw_size(20_000, min_size=2)))

    def run_jops(x, gate, lengths):
        return jnp.sum(jops.segment_reduce(jops.segment_softmax(x @ gate, lengths)[:, None] * x, lengths) ** 2)

    def run_stock(x, gate, lengths):
        ids = compute_segment_ids(x, lengths)
        attention = compute_stock_softmax(x @ gate, ids, len(lengths))
        return jnp.sum(compute_stock_reduction("sum", attention[:, None] * x, ids, len(lengths)) ** 2)

    inputs = (generator.draw_array(int(lengths.sum()), 64), np.full(64, 0.01, np.float32), lengths)
    return make_training_case(inputs, run_jops, run_stock)


@register_step("document_losses")
def make_document_losses_case(generator):
    batch_size = generator.draw_size(64, min_size=2)
    token_count = 4096
    lengths = np.int32(generator.rng.multinomial(token_count, generator.rng.dirichlet([1] * 16, batch_size)))

    def run_jops(losses, lengths):
        suffix_sums = jops.segment_cumsum(losses, lengths, reverse=True)
        weights = suffix_sums / (1 + jops.segments(lengths, token_count).positions)
        return jops.segment_reduce(losses * weights, lengths, "mean")

    def run_stock(losses, lengths):
        ids = compute_segment_ids(losses, lengths)
        totals = compute_stock_reduction("sum", losses, ids, len(lengths))[ids]
        suffix_sums = totals - compute_stock_cumsum(losses, ids, lengths) + losses
        weights = suffix_sums / (1 + jnp.arange(token_count) - (jnp.cumsum(lengths) - lengths)[ids])
        return compute_stock_reduction("sum", losses * weights, ids, len(lengths)) / jnp.maximum(lengths, 1)

    def sum_over_batch(function):
        return lambda *inputs: jax.vmap(function)(*inputs).sum()

    inputs = (generator.draw_array(batch_size, token_count), lengths)
    return make_training_case(inputs, sum_over_batch(run_jops), sum_over_batch(run_stock))


@register_step("z_scores")
def make_z_scores_case(generator):
    size = 250

    def make_loss(compute_mean, compute_std):
        return lambda x: jnp.sum(jnp.tanh((x[:, size - 1 :] - compute_mean(x)) / compute_std(x)) ** 2)

    inputs = (generator.draw_array(generator.draw_size(500, min_size=2), generator.jitter_size(20_000)),)
    return make_training_case(
        inputs,
        make_loss(lambda x: jops.rolling(x, 1, size), lambda x: jops.rolling(x, 1, size, reduce="std")),
        make_loss(lambda x: reduce_windows(x, size) / size, lambda x: jnp.sqrt(compute_window_variance(x, size))),
    )


@register_step("mixture_of_experts")
def make_mixture_of_experts_case(generator):
    # On a CPU, `ragged_dot` multiplies every token by every expert, so the layer is smaller there.
    token_count = generator.draw_size(2048 if generator.targets_cpu else 16_384, min_size=8)
    width = 64 if generator.targets_cpu else 256
    expert_count = 64

    def make_loss(group_tokens, sum_by_expert):
        def compute_loss(tokens, router, bias, experts):
            gates, ids = jax.lax.top_k(jax.nn.softmax(tokens @ router + bias), 2)
            order, inverse, lengths = group_tokens(ids.ravel(), expert_count)
            outputs = jax.lax.ragged_dot(tokens[order // 2], experts, lengths)[inverse]
            mixed = jnp.sum(gates[..., None] * outputs.reshape(token_count, 2, width), 1)
            return jnp.mean(mixed**2) + sum_by_expert(gates.ravel(), ids.ravel()) @ (lengths / token_count**2)

        return compute_loss

    router, experts = (np.float32(generator.rng.normal(0, 0.05, shape)) for shape in [(width, 64), (64, width, width)])
    skew = np.linspace(0, 2, expert_count, dtype=np.float32)
    return make_training_case(
        (generator.draw_array(token_count, width), router, skew, experts),
        make_loss(jops.group_by, lambda x, ids: jops.segment_reduce(x, segment_ids=ids, num_segments=expert_count)),
        make_loss(group_with_stock, lambda x, ids: jax.ops.segment_sum(x, ids, expert_count)),
    )


@register_step("graph_attention")
def make_graph_attention_case(generator):
    node_count = generator.draw_size(100_000, min_size=2)
    sources, targets = generator.rng.integers(0, node_count, (2, 20 * node_count), np.int32)

    def make_loss(compute_softmax, sum_by_node):
        def compute_loss(nodes, gates, sources, targets):
            source_scores, target_scores = gates @ nodes.T
            attention = compute_softmax(jax.nn.leaky_relu(source_scores[sources] + target_scores[targets]), targets)
            return jnp.sum(sum_by_node(attention[:, None] * nodes[sources], targets) ** 2)

        return compute_loss

    run_jops = make_loss(
        lambda x, ids: jops.segment_softmax(x, segment_ids=ids, num_segments=node_count),
        lambda x, ids: jops.segment_reduce(x, segment_ids=ids, num_segments=node_count),
    )
    run_stock = make_loss(
        lambda x, ids: compute_stock_unsorted_softmax(x, ids, node_count),
        lambda x, ids: jax.ops.segment_sum(x, ids, node_count),
    )
    inputs = (generator.draw_array(node_count, 32), np.full((2, 32), 0.01, np.float32), sources, targets)
    return make_training_case(inputs, run_jops, run_stock)


@register_step("advantages")
def make_advantages_case(generator):
    shape = (generator.draw_size(4096, min_size=4), generator.jitter_size(256))

    def make_step(discount):
        def compute_loss(values, rewards, is_done):
            decay = jnp.where(is_done, 0, 0.99)
            residuals = rewards + decay * values[1:] - values[:-1]
            return jnp.mean(discount(residuals, 0.95 * decay) ** 2)

        return jax.value_and_grad(compute_loss)

    is_done = generator.rng.integers(0, 200, shape) == 0
    return Case(
        (generator.draw_array(shape[0] + 1, shape[1]), generator.draw_array(*shape), is_done),
        make_step(lambda x, decay: jops.segment_cumsum(x, decay=decay, reverse=True)),
        [make_step(discount_by_scan), make_step(discount_by_associative_scan)],
    )


@register_step("cache_decode")
def make_cache_decode_case(generator):
    """Writes one token into a key-value cache, in place."""
    head_count, length, width = 8, generator.draw_size(16_384, min_size=4), 128

    def run_jops(cache, token, position):
        return jops.as_strided_scatter(cache, token, (head_count, width), (length * width, 1), position * width)

    return Case(
        (generator.draw_array(head_count, length, width), generator.draw_array(head_count, width), np.int32(3)),
        run_jops,
        lambda cache, token, position: jax.lax.dynamic_update_index_in_dim(cache, token, position, 1),
        donates_input=True,
    )
