"""Ragged data as ids and flags: reductions over unsorted ids, grouping, run-length encoding and decayed scans."""

import jax
import jax.numpy as jnp
import numpy as np

import jops
from benchmarks.libraries import torch
from benchmarks.registry import FLOAT_DTYPES, Case, register_benchmark

# Each is (entry_count, segment_count, feature_shape).
ID_VARIANTS = dict(edges=(2_000_000, 100_000, ()), features=(100_000, 5000, (32,)), experts=(1_000_000, 64, ()))


def draw_unsorted_entries(generator, variant_name):
    entry_count, segment_count, feature_shape = ID_VARIANTS[variant_name]
    entry_count = generator.draw_size(entry_count, min_size=8)
    if variant_name != "experts":
        segment_count = generator.draw_size(segment_count, min_size=2)
    ids = generator.rng.permutation(np.arange(entry_count, dtype=np.int32) % segment_count)
    return generator.draw_array(entry_count, *feature_shape), ids, segment_count


def compute_in_float32(function):
    return lambda x, *others: function(x.astype("float32"), *others).astype(x.dtype)


def compute_stock_unsorted_softmax(x, ids, segment_count):
    exponentials = jnp.exp(x - jax.ops.segment_max(jax.lax.stop_gradient(x), ids, segment_count)[ids])
    return exponentials / jax.ops.segment_sum(exponentials, ids, segment_count)[ids]


def sum_with_torch(x, ids, segment_count):
    return x.new_zeros(segment_count, *x.shape[1:]).index_add_(0, ids, x)


def maximize_with_torch(x, ids, segment_count):
    index = ids.long().reshape(-1, *[1] * (x.ndim - 1)).expand(x.shape)
    return x.new_full((segment_count, *x.shape[1:]), -np.inf).scatter_reduce_(0, index, x, "amax")


def compute_two_pass_variance(sum_segments, x, ids, ones):
    counts = sum_segments(ones).reshape(-1, *[1] * (x.ndim - 1))
    return sum_segments((x - (sum_segments(x) / counts)[ids]) ** 2) / counts


@register_benchmark("segment ids", "ids_sum", dtypes=FLOAT_DTYPES, **{name: name for name in ID_VARIANTS})
def make_unsorted_sum_case(generator, variant):
    x, ids, count = draw_unsorted_entries(generator, variant)
    return Case(
        (x, ids),
        lambda x, ids: jops.segment_reduce(x, segment_ids=ids, num_segments=count),
        compute_in_float32(lambda x, ids: jax.ops.segment_sum(x, ids, count)),
        None if x.ndim > 1 else lambda x, ids: np.bincount(ids, x, count),
        lambda x, ids: sum_with_torch(x, ids, count),
    )


@register_benchmark("segment ids", "ids_softmax", dtypes=FLOAT_DTYPES, edges="edges", features="features")
def make_unsorted_softmax_case(generator, variant):
    x, ids, count = draw_unsorted_entries(generator, variant)

    def run_torch(x, ids):
        exponentials = (x - maximize_with_torch(x.detach(), ids, count).index_select(0, ids)).exp()
        return exponentials / sum_with_torch(exponentials, ids, count).index_select(0, ids)

    return Case(
        (x, ids),
        lambda x, ids: jops.segment_softmax(x, segment_ids=ids, num_segments=count),
        compute_in_float32(lambda x, ids: compute_stock_unsorted_softmax(x, ids, count)),
        None,
        run_torch,
    )


@register_benchmark("segment ids", "ids_var", dtypes=FLOAT_DTYPES, edges="edges", features="features")
def make_unsorted_variance_case(generator, variant):
    x, ids, count = draw_unsorted_entries(generator, variant)

    def run_stock(x, ids):
        return compute_two_pass_variance(lambda x: jax.ops.segment_sum(x, ids, count), x, ids, jnp.ones(len(x)))

    return Case(
        (x, ids),
        lambda x, ids: jops.segment_reduce(x, segment_ids=ids, num_segments=count, reduce="var"),
        compute_in_float32(run_stock),
        None,
        lambda x, ids: compute_two_pass_variance(lambda x: sum_with_torch(x, ids, count), x, ids, x.new_ones(len(x))),
    )


INDEX_OPTIONS = dict(modes=("eager", "jit", "vmap"), dtypes=("int32",))


def group_with_stock(ids, segment_count):
    order = jnp.argsort(ids)
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(ids)), unique_indices=True)
    return order, inverse, jnp.bincount(ids, length=segment_count)


@register_benchmark("groups", "group_by", **INDEX_OPTIONS, experts="experts", edges="edges")
def make_group_by_case(generator, variant):
    _, ids, count = draw_unsorted_entries(generator, variant)

    def run_numpy(ids):
        order = np.argsort(ids.astype(np.min_scalar_type(count)), kind="stable")
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(ids))
        return order, inverse, np.bincount(ids, minlength=count)

    def run_torch(ids):
        order = torch.argsort(ids, stable=True)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=ids.device))
        return order, inverse, torch.bincount(ids, minlength=count)

    return Case(
        (ids,), lambda ids: jops.group_by(ids, count), lambda ids: group_with_stock(ids, count), run_numpy, run_torch
    )


@register_benchmark("groups", "run_lengths", modes=("eager", "jit"), dtypes=("int32",), short=3, long=100)
def make_run_lengths_case(generator, variant):
    run_count = generator.draw_size(3_000_000 // variant, min_size=2)
    x = np.repeat(np.arange(run_count, dtype=np.int32) % 5, generator.rng.integers(1, 2 * variant, run_count))

    def run_stock(x):
        (starts,) = jnp.nonzero(jnp.append(True, x[1:] != x[:-1]), size=run_count)
        return x[starts], jnp.diff(starts, append=len(x))

    def run_numpy(x):
        starts = np.flatnonzero(np.append(True, x[1:] != x[:-1]))
        return x[starts], np.diff(starts, append=len(x))

    def run_torch(x):
        return torch.unique_consecutive(x, return_counts=True)

    return Case((x,), lambda x: jops.run_lengths(x, run_count), run_stock, run_numpy, run_torch)


def discount_by_scan(x, decay):
    def add_step(total, step):
        total = step[0] + step[1] * total
        return total, total

    return jax.lax.scan(add_step, jnp.zeros_like(x[0]), (x, decay), reverse=True)[1]


def discount_by_associative_scan(x, decay):
    def combine_steps(later, earlier):
        return earlier[0] + earlier[1] * later[0], earlier[1] * later[1]

    return jax.lax.associative_scan(combine_steps, (x, decay), reverse=True)[0]


@register_benchmark("decayed scans", "returns", dtypes=FLOAT_DTYPES, episodes=(3_000_000, ()), envs=(8000, (256,)))
def make_returns_case(generator, variant):
    step_count, feature_shape = variant
    shape = (generator.draw_size(step_count, min_size=4), *feature_shape)
    decay = np.float32(0.99) * (generator.rng.integers(0, 200, shape, np.uint8) > 0)
    stock_functions = [discount_by_associative_scan]
    # On an accelerator, `lax.scan` launches a kernel for each step.
    if generator.targets_cpu or shape[0] < 10_000:
        stock_functions.append(discount_by_scan)
    return Case(
        (generator.draw_array(*shape), decay),
        lambda x, decay: jops.segment_cumsum(x, decay=decay, reverse=True),
        [compute_in_float32(function) for function in stock_functions],
    )
