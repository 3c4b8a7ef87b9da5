"""Which implementation each sampler selects, and its result, on both sides of each threshold."""

import jax
import numpy as np
import pytest

import jops
from jops._core.config import force_implementation
from tests import oracle
from tests.support import assert_trees_equal, cpu_only, list_selected_implementations, parametrize_boundaries


@cpu_only
@parametrize_boundaries(64)
def test_partial_shuffle_selects_loop_for_dense_samples(n):
    expected = "shuffle_prefix_in_place" if n <= 64 else "shuffle_prefix_by_sorting"
    assert f"PartialShuffle.{expected}" in list_selected_implementations(lambda key: jops.randperm(key, 50 * n, 50), n)
    assert_trees_equal(jops.randperm(n, 50 * n, 50), oracle.randperm(n, 50 * n, 50))


@cpu_only
@pytest.mark.parametrize(
    "n, name",
    [
        (2**12 - 1, "reference"),
        (2**12, "sample_by_block"),
        (2**20 - 1, "sample_by_block"),
        (2**20, "sample_by_block"),
        (2**20 + 1, "sample_in_chunks"),
        (4 * 661 * 401, "sample_by_block"),
        (4 * 262_147, "sample_in_chunks"),  # The number of blocks is prime.
    ],
)
def test_only_large_sample_without_even_tiling_is_generated_in_chunks(n, name):
    expected = f"Sample.{name}"
    assert list_selected_implementations(lambda key: jops.uniform(key, n), n) == {expected}
    samples = np.asarray(jops.uniform(n, n))
    for start in (0, n // 2, max(n - 2**18 - 3, 0), n - 9):
        assert samples[start : start + 9].tolist() == [
            (word >> 8) / 2**24 for word in oracle.generate_words(n, start, 9)
        ]


@cpu_only
@pytest.mark.parametrize("row_count, is_selected", [(2**15, True), (2**15 + 1, False)])
def test_cpu_sampling_requires_32_bit_word_indices(row_count, is_selected):
    selected = list_selected_implementations(lambda key: jops.uniform(key, (row_count, 2**16)), 0)
    assert selected == {"Sample.sample_by_block" if is_selected else "Sample.reference"}


@cpu_only
def test_array_parameters_select_separate_stream():
    selected = list_selected_implementations(lambda key: jops.uniform(key, (2000, 3), high=np.float32([1, 2, 3])), 0)
    assert "Sample.sample_from_stream" in selected


@pytest.mark.parametrize(
    "k, expected", [(None, "Shuffle.shuffle_by_sorting"), (9, "PartialShuffle.shuffle_prefix_by_sorting")]
)
def test_accelerators_shuffle_by_sorting(k, expected):
    with force_implementation("accelerator"):
        assert expected in list_selected_implementations(lambda key: jops.randperm(key, 20, k), 0)


@pytest.mark.parametrize("n, k", [(300, None), (300, 120), (2**31, 5)])
def test_reference_shuffle_matches_oracle(n, k):
    with force_implementation("reference"):
        assert_trees_equal(jax.jit(lambda key: jops.randperm(key, n, k))(1), oracle.randperm(1, n, k))


@pytest.mark.parametrize("n, k", [(200_000, None), (200_000, 150_000), (10**6, 3000)])
def test_pointer_jumping_resolves_long_swap_chains(n, k):
    with force_implementation("accelerator"):
        actual = jops.randperm(5, n, k)
    assert_trees_equal(actual, oracle.randperm(5, n, k) if k == 3000 else jops.randperm(5, n, k))
