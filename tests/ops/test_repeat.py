"""`repeat_indices`, `repeat_interleave` and `segments` against NumPy, on both sides of each threshold."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

import jops
from jops._core.config import force_implementation
from tests import oracle
from tests.support import (
    assert_movement_matches_oracle,
    assert_trees_equal,
    is_poisoned,
    list_selected_implementations,
    make_data,
    make_mesh,
    parametrize_boundaries,
)


def compute_expected_ids(counts, size):
    return np.int32(np.searchsorted(np.cumsum(counts), np.arange(size), "right"))


def list_run_id_implementations(run_count, size, sharding=None):
    counts = jax.ShapeDtypeStruct((run_count,), np.int32, sharding=sharding)
    return list_selected_implementations(partial(jops.repeat_indices, size=size, check=False), counts)


@pytest.mark.parametrize("size", [50, 400, 1500, 4000, 30_000])
@given(counts=st.lists(st.one_of(st.integers(-1, 9), st.integers(0, 300), st.just(0)), min_size=100, max_size=100))
def test_repeat_indices_supports_counts_unrelated_to_size(implementation, size, counts):
    """`size / len(counts)` selects the widths of the blocks, but the actual counts may have any mean."""
    expected = np.repeat(np.arange(101, dtype=np.int32), [*np.maximum(counts, 0), size])[:size]
    assert_trees_equal(jops.repeat_indices(np.int32(counts), size=size, check=False), expected)


@given(lengths=st.lists(st.integers(0, 6), min_size=7, max_size=7))
def test_segments_matches_oracle(implementation, lengths):
    lengths = np.int32(lengths)
    assert_trees_equal(jops.segments(lengths, 42), oracle.segments(lengths, 42))


def test_repeat_interleave_padding_does_not_propagate_nan(implementation):
    repeat = jax.jit(partial(jops.repeat_interleave, size=6))
    result, pull_back = jax.vjp(lambda x: repeat(x, jnp.array([1, 2])), jnp.ones(2))
    assert result.sum() == 3
    assert pull_back(jnp.where(result == 0, jnp.nan, 1))[0].sum() == 3


def draw_sparse_counts(rng, density, max_count):
    return np.int32((rng.random(9001) < density) * rng.integers(1, max_count + 1, 9001))


@pytest.mark.parametrize("size", [1, 4501, 9000, 9001, 18_002, 18_003])
def test_sparse_counts_match_numpy(size):
    """There are 9001 runs, so these sizes are on both sides of the thresholds. Totals are below and above them."""
    rng = np.random.default_rng(size)
    x = make_data((9001,))
    for density, max_count in [(0, 1), (0.001, 2000), (0.05, 19), (0.5, 1), (0.6, 6), (1, 1)]:
        counts = draw_sparse_counts(rng, density, max_count)
        expected_ids = compute_expected_ids(counts, size)
        np.testing.assert_array_equal(jops.repeat_indices(counts, size=size, check=False), expected_ids)
        np.testing.assert_array_equal(jops.segments(counts, size, check=False).ids, expected_ids)
        actual = jops.repeat_interleave(x, counts, size=size, fill_value=-7, check=False)
        np.testing.assert_array_equal(actual, np.append(x, np.float32(-7))[expected_ids])


@pytest.mark.parametrize("last_count, is_valid", [(0, True), (1, True), (2, False), (-1, False), (2**31 - 1, False)])
def test_sparse_counts_are_checked(last_count, is_valid):
    counts = np.int32([0, 1] * 4500 + [last_count])
    _, ok = jax.jit(jops.checked(partial(jops.repeat_indices, size=4501)))(counts)
    assert bool(ok) == is_valid


def test_sparse_counts_on_a_mesh_match_numpy():
    mesh = make_mesh("Auto", d=4)
    counts = np.stack([draw_sparse_counts(np.random.default_rng(seed), 0.2, 3) for seed in range(mesh.size)])
    x = np.arange(counts.size, dtype=np.float32)

    @partial(jax.shard_map, mesh=mesh, in_specs=PartitionSpec("d"), out_specs=PartitionSpec("d"))
    def repeat_and_reduce(x, counts):
        repeated = jops.repeat_interleave(x, counts, size=5000)
        return jops.segment_reduce(repeated, counts), jops.run_lengths(repeated, 5000)[1]

    sums, run_lengths = map(np.asarray, jax.jit(repeat_and_reduce)(x, counts.ravel()))
    np.testing.assert_allclose(sums, x * counts.ravel(), rtol=1e-6)
    for shard_counts, shard_lengths in zip(counts, run_lengths.reshape(mesh.size, -1), strict=True):
        expected = [*shard_counts[shard_counts > 0], 5000 - shard_counts.sum()]
        np.testing.assert_array_equal(np.trim_zeros(shard_lengths), expected)


def test_size_is_inferred_from_concrete_counts_under_jit():
    counts = jnp.array([2, 1])
    assert jax.jit(lambda x: jops.repeat_interleave(x, counts))(jnp.array([7, 8])).tolist() == [7, 7, 8]


def test_total_of_64_bit_counts_does_not_overflow(x64):
    counts = np.array([2**63, 2**63, 1], np.uint64)
    with pytest.raises(jops.errors.ShapeError, match=str(2**64 + 1)):
        jops.repeat_indices(counts, size=4)
    assert jops.repeat_indices(counts, size=2, check=False).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", ["int32", "uint32", "uint8"])
def test_large_concrete_counts_are_validated_on_device(dtype, implementation):
    host_counts = np.random.default_rng(0).integers(0, 9, 2**18 + 1).astype(dtype)
    counts = jnp.asarray(host_counts)
    total = int(host_counts.sum())
    assert jops.shapes.repeat_indices(counts).shape == (total,)
    assert jax.eval_shape(lambda: jops.repeat_indices(counts)).shape == (total,)
    assert jops.shapes.unpack(np.zeros(total), counts).shape == (len(counts), 8)
    clamped_total = np.minimum(host_counts, 3).sum()
    assert jops.shapes.pack(np.zeros((len(counts), 3)), counts, check=False).shape == (clamped_total,)
    with pytest.raises(jops.errors.ShapeError, match=f"add up to {total},"):
        jops.repeat_indices(counts, size=total - 1)
    host_counts[:3] = np.iinfo(dtype).max
    with pytest.raises(jops.errors.ShapeError, match=f"add up to {host_counts.sum(dtype=int)},"):
        jops.repeat_indices(jnp.asarray(host_counts), size=9)
    with pytest.raises(jops.errors.ArgumentError, match="contains -4"):
        jops.repeat_indices(counts.astype(np.int32).at[77].set(-4))


@pytest.mark.parametrize("mean_length", [1, 2, 12])
@pytest.mark.parametrize("size_delta", [-1, 0, 1])
def test_runs_match_oracle_at_mean_length_thresholds(mean_length, size_delta):
    size = 5000 * mean_length + size_delta
    probabilities = np.random.default_rng(0).dirichlet([0.3] * 5000)
    counts = np.random.default_rng(size).multinomial(size - 5, probabilities)
    assert_trees_equal(jops.segments(np.int32(counts), size), oracle.segments(np.int32(counts), size))
    assert_movement_matches_oracle("repeat_interleave", make_data((5000,)), counts, size=size)


@pytest.mark.parametrize("row_shape", [(3,), (6, 8), (64,)])
@given(counts=st.lists(st.one_of(st.integers(0, 3), st.integers(80, 1500)), min_size=4, max_size=4))
def test_long_runs_of_short_rows_match_numpy(row_shape, counts):
    x = make_data((4, *row_shape))
    expected = np.repeat(np.concatenate([x, np.full_like(x[:1], -1)]), [*counts, 3000], 0)[:3000]
    actual = jops.repeat_interleave(x, np.int32(counts), 0, size=3000, fill_value=-1, check=False)
    assert_trees_equal(actual, expected)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.bool_])
def test_long_runs_of_short_rows_poison_only_the_invalid_shards(dtype):
    x = make_data((4, 3, 6), dtype)
    counts = np.int32([[900, 0, 1100], [1, 2**31 - 1, 5], [700, 600, 1], [5, -1, 5]])

    def repeat_shard(x, counts):
        return jops.repeat_interleave(x[0], counts[0], 0, size=2000)[None]

    sharding = NamedSharding(make_mesh("Auto", d=4), PartitionSpec("d"))
    mapped = jax.shard_map(repeat_shard, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)
    with jops.checks("poison"):
        actual = np.asarray(jax.jit(mapped)(*jax.device_put((x, counts), sharding)))
    for shard in (0, 2):
        assert_trees_equal(actual[shard], oracle.repeat_interleave(x[shard], counts[shard], 0, size=2000))
    assert is_poisoned(actual[1]) and is_poisoned(actual[3])


@parametrize_boundaries(2**12)
@pytest.mark.parametrize("mean_length, concentration", [(0.5, 0.01), (3, 10), (3, 0.001), (40, 0.3)])
def test_blocked_run_ids_match_searchsorted(n, mean_length, concentration):
    rng = np.random.default_rng(n)
    probabilities = rng.dirichlet([concentration] * (int(n / mean_length) + n % 4))
    for total in (n // 3, n - 129, n - 128, n - 1, n, n + 1, 2 * n):
        counts = np.int32(rng.multinomial(total, probabilities))
        assert_trees_equal(jops.repeat_indices(counts, size=n, check=False), compute_expected_ids(counts, n))
        assert_trees_equal(jops.segments(counts, n, check=False).ids, compute_expected_ids(counts, n))
    repeat_checked = jax.jit(jops.checked(partial(jops.repeat_indices, size=n)))
    counts = np.int32(rng.multinomial(n, probabilities))
    assert repeat_checked(counts)[1]
    for last_count in (counts[-1] + 1, -1):
        assert not repeat_checked(np.int32([*counts[:-1], last_count]))[1]


@pytest.mark.parametrize(
    "run_count, size",
    [
        (3, 50),
        (3000, 9000),
        (3000, 90_000),
        (30_000, 400_000),
        (30_000, 1_900_000),
        (30_000, 2_200_000),
        (1_200_000, 2_200_000),
    ],
)
@pytest.mark.parametrize("concentration", [0.01, 10])
def test_accelerator_run_ids_match_searchsorted(run_count, size, concentration):
    rng = np.random.default_rng(size)
    counts = np.int32(rng.multinomial(size - 7, rng.dirichlet([concentration] * run_count)))
    with force_implementation("accelerator"):
        for result_size in (size, size - 7, size - 40):
            actual = jops.repeat_indices(counts, size=result_size, check=False)
            assert_trees_equal(actual, compute_expected_ids(counts, result_size))
        batch = jax.vmap(partial(jops.segments, size=size))(np.stack([counts[::-1], counts]))
    assert_trees_equal(jax.tree.map(lambda x: x[1], batch), jops.segments(counts, size))


@pytest.mark.parametrize(
    "run_count, size, expected",
    [
        (8, 2**25, "search_run_ids"),
        (9, 2**25, "rank_run_starts_in_bitmap"),
        (30_000, 2**20, "search_run_ids"),
        (30_000, 2**20 + 1, "propagate_run_ids_by_cummax"),
        (30_000, 2**21, "propagate_run_ids_by_cummax"),
        (30_000, 2**21 + 1, "rank_run_starts_in_bitmap"),
        (1_100_000, 2_200_000, "rank_run_starts_in_bitmap"),
        (1_100_001, 2_200_000, "propagate_run_ids_by_cummax"),
    ],
)
def test_accelerator_selects_run_ids_by_size(run_count, size, expected):
    with force_implementation("accelerator"):
        selected = list_run_id_implementations(run_count, size)
    assert {f"RunIds.{expected}", "RunOffsets.scan_offsets_with_custom_combiner"} <= selected


def test_partitioned_offsets_use_plain_sums():
    sharding = NamedSharding(make_mesh("Auto", d=4), PartitionSpec("d"))
    assert "RunOffsets.scan_offsets_with_plain_sums" in list_run_id_implementations(8, 20, sharding)


def test_reference_supports_sharded_and_symbolic_counts():
    counts = np.int32([2, 0, 3, 1, 0, 0, 4, 1])
    expected = compute_expected_ids(counts, 16)
    repeat = jax.jit(lambda counts: jops.repeat_indices(counts, size=2 * counts.shape[0], check=False))
    sharding = NamedSharding(make_mesh("Auto", d=4), PartitionSpec("d"))
    with force_implementation("reference"):
        assert_trees_equal(repeat(jax.device_put(counts, sharding)), expected)
        exported = jax.export.export(repeat)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.int32))
    assert_trees_equal(exported.call(counts), expected)
