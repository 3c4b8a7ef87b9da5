"""`group_by` and `run_lengths`, compared with NumPy and PyTorch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jops
from tests import oracle
from tests.support import assert_trees_equal, expect_runtime_error, make_data, make_mesh


@pytest.mark.parametrize("size, segment_count", [(5, 3), (1000, 255), (1000, 256), (3000, 70_000)])
@given(seed=st.integers(0, 99))
def test_group_by_is_a_stable_sort(size, segment_count, seed, implementation):
    ids = np.random.default_rng(seed).integers(0, segment_count + 1, size)
    order, inverse, lengths = map(np.asarray, jops.group_by(ids, segment_count))
    np.testing.assert_array_equal(order, np.argsort(ids, kind="stable"))
    np.testing.assert_array_equal(order[inverse], np.arange(size))
    np.testing.assert_array_equal(lengths, np.bincount(ids, minlength=segment_count + 1)[:-1])


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64"])
def test_unchecked_ids_out_of_range_are_padding(dtype, implementation, x64):
    limits = np.iinfo(dtype)
    ids = np.array([limits.max, 1, limits.min or 9, limits.max // 2 + 2, 0], dtype)
    assert_trees_equal(jops.group_by(ids, 2, check=False), oracle.group_by(np.array([2, 1, 2, 2, 0]), 2))
    assert jops.segment_reduce(jnp.arange(5.0), segment_ids=ids, num_segments=2, check=False).tolist() == [4, 1]
    with expect_runtime_error(f"segment_ids contains {limits.min or limits.max}"):
        jax.jit(lambda ids: jops.group_by(ids, 2))(ids).order.block_until_ready()


@pytest.mark.parametrize("index", [0, 127, 128, 300])
def test_invalid_id_is_found_at_any_index(index):
    ids = np.zeros(301, np.int32)
    ids[index] = -1
    assert not jax.jit(jops.checked(lambda ids: jops.group_by(ids, 2)))(ids)[1]


def test_num_segments_is_required_only_for_traced_ids():
    assert jops.group_by(jnp.array([3, 0, 3])).lengths.tolist() == [1, 0, 0, 2]
    assert jops.group_by([]).lengths.shape == (0,)
    with pytest.raises(jops.errors.ArgumentError, match="num_segments is required"):
        jax.jit(jops.group_by)(jnp.array([3, 0, 3]))


def test_groups_feed_ragged_dot():
    x, weights, experts = make_data((9, 4)), make_data((3, 4, 2)), np.int32([2, 0, 0, 2, 1, 2, 0, 2, 2])
    groups = jops.group_by(experts, 3)
    actual = jax.lax.ragged_dot(x[groups.order], weights, groups.lengths)[groups.inverse]
    np.testing.assert_array_equal(actual, np.einsum("ni,nio->no", x, weights[experts]))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "complex64"])
@given(elements=st.lists(st.integers(0, 2), min_size=20, max_size=20))
def test_repeat_interleave_decodes_run_lengths(dtype, elements, implementation):
    x = np.array(elements).astype(jnp.dtype(dtype))
    values, lengths = jops.run_lengths(x, 20)
    assert_trees_equal((values, lengths), oracle.run_lengths(x, 20))
    assert_trees_equal(jops.repeat_interleave(values, lengths), x)


@pytest.mark.parametrize("length", [4096, 4097, 8192, 10_001])
def test_run_lengths_of_long_vectors_match_numpy(length):
    """A CPU reads the flags in words of 32, after a leading part whose size depends on `length`."""
    rng = np.random.default_rng(length)
    batch = np.int32([np.cumsum(rng.random(length) < density) for density in (0, 0.01, 0.5, 1)])
    for size in (length, 3000):
        encode_batch = jax.jit(jax.vmap(partial(jops.run_lengths, size=size, check=False)))
        for x, *actual in zip(batch, *encode_batch(batch), strict=True):
            expected = [np.pad(part, (0, size))[:size] for part in np.unique(x, return_counts=True)]
            np.testing.assert_array_equal(actual, expected)


def test_run_lengths_match_pytorch_on_special_floats():
    torch = pytest.importorskip("torch")
    x = np.float32([np.nan, np.nan, -0.0, 0.0, 1e-40, 1e-40, 2e-40, np.inf, np.inf, 1, np.nan])
    values, lengths = torch.unique_consecutive(torch.tensor(x), return_counts=True)
    assert_trees_equal(jops.run_lengths(x), (values, lengths.int()))


@pytest.mark.parametrize("size", [0, 1, 2])
def test_unchecked_run_lengths_drop_excess_runs(size, implementation):
    values, lengths = jops.run_lengths([5, 5, 6, 7, 7, 8], size, check=False)
    assert (values.tolist(), lengths.tolist()) == ([5, 6][:size], [2, 1][:size])


def test_run_gradient_goes_to_first_element_and_fill_value():
    def compute_loss(x, fill_value):
        return jops.run_lengths(x, 4, fill_value=fill_value)[0] @ jnp.array([1.0, 2.0, 4.0, 8.0])

    x_gradient, fill_gradient = jax.jit(jax.grad(compute_loss, (0, 1)))(jnp.array([3.0, 3.0, 5.0]), 0.0)
    assert x_gradient.tolist() == [1, 0, 2] and fill_gradient == 12


def test_size_is_required_for_traced_vector():
    with pytest.raises(jops.errors.ArgumentError, match="run_lengths: size is required"):
        jax.jit(jops.run_lengths)(jnp.zeros(3))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_out_sharding_applies_to_the_ragged_axis(kind):
    ids = np.int32([2, 0, 0, 2, 1, 2, 0, 2])
    sharding = jax.NamedSharding(make_mesh(kind, d=4), jax.P("d"))
    groups = jops.group_by(ids, 3, out_sharding=sharding)
    runs = jops.run_lengths(ids, 8, out_sharding=sharding)
    sums = jops.segment_reduce(ids, segment_ids=ids, num_segments=4, out_sharding=sharding)
    assert all(x.sharding.is_equivalent_to(sharding, 1) for x in (groups.order, groups.inverse, *runs, sums))
    assert_trees_equal(
        (groups, runs, sums), (oracle.group_by(ids, 3), oracle.run_lengths(ids, 8), np.int32([0, 1, 8, 0]))
    )
