"""The samplers against known answers and SciPy's distributions. Every sample is seeded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf
from scipy import stats

import jops
from jops._core.config import force_implementation
from jops._ops.random.philox import compute_philox_block
from tests import oracle
from tests.support import assert_trees_equal

SAMPLE_COUNT = 200_001
SIGNIFICANCE_LEVEL = 1e-4
FLOAT_DTYPES = ["float16", "bfloat16", "float32", "float64"]


def sample_words(key, shape):
    """A sample from the full uint32 range equals the first of its two words."""
    return jops.randint(key, shape, 0, 2**32, "uint32")


def assert_matches_distribution(samples, distribution, rounded_down=False):
    """Kolmogorov-Smirnov, taken at the edges of the dtype's rounding intervals; then chi-square."""
    samples = np.asarray(samples).ravel()
    values, counts = np.unique(samples.astype(np.float64), return_counts=True)
    successors = np.nextafter(values.astype(samples.dtype), samples.dtype.type(inf)).astype(np.float64)
    expected = distribution.cdf(successors if rounded_down else (values + successors) / 2)
    cumulative_counts = np.cumsum(counts)
    assert stats.kstwo.sf(np.abs(cumulative_counts / samples.size - expected).max(), samples.size) > SIGNIFICANCE_LEVEL
    bin_edges = np.unique(np.searchsorted(expected[:-1], np.arange(1, 50) / 50))
    bin_edges = bin_edges[bin_edges < len(values) - 1]
    bins = (
        np.diff([0, *cumulative_counts[bin_edges], samples.size]),
        np.diff([0, *expected[bin_edges], 1]) * samples.size,
    )
    assert stats.chisquare(*bins).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize(
    "key, counter, block",
    [
        ([0] * 2, [0] * 4, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 2, [2**32 - 1] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0xA4093822, 0x299F31D0],
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_matches_random123_test_vectors(key, counter, block):
    assert (
        np.array(compute_philox_block(np.uint32(key), np.uint32(counter))).tolist()
        == oracle.compute_philox_block(key, counter)
        == block
    )


@pytest.mark.parametrize("shape", [(1027,), (3, 5, 7), (64, 32)])
def test_samples_match_oracle_stream(shape, implementation):
    stream = np.array(oracle.generate_words(2**40 + 5, 0, 2 * np.prod(shape)), np.uint32)
    assert_trees_equal(sample_words(2**40 + 5, shape), stream[::2].reshape(shape))
    assert_trees_equal(
        jops.uniform(2**40 + 5, shape), np.float32((stream[: stream.size // 2] >> 8) / 2**24).reshape(shape)
    )


@pytest.mark.parametrize("size", [2**23 + 3, 33 * 2**18])
def test_large_samples_are_one_stream(size):
    sample = jax.jit(lambda seed: (jops.uniform(seed, size), sample_words(seed, size // 2)))
    with force_implementation("accelerator"):
        expected = sample(3)
    assert_trees_equal(sample(3), expected)
    assert expected[0][-3:].tolist() == [(word >> 8) / 2**24 for word in oracle.generate_words(3, size - 3, 3)]


def test_stream_continues_past_32_bit_indices():
    row, width = 2**15 + 1, 2**19
    with force_implementation("accelerator"):  # only the reference can compute a slice in isolation
        row_prefix = jax.jit(lambda key: jops.uniform(key, (2**16, width))[row, :4])(jax.random.key(1))
    assert row_prefix.tolist() == [(word >> 8) / 2**24 for word in oracle.generate_words(1, row * width, 4)]


def test_streams_match_pinned_values(implementation):
    assert jops.uniform(0, 2).tolist() == [0.3990464210510254, 0.8805201649665833]
    assert jops.randint(0, 4, -5, 1000).tolist() == [396, 734, 972, 692]
    assert jops.randperm(0, 8).tolist() == [7, 3, 6, 0, 4, 5, 1, 2]
    quantiles = (np.array(oracle.generate_words(0, 0, 1000)) + 0.5) / 2**32
    np.testing.assert_allclose(jops.gaussian(0, 1000), stats.norm.ppf(quantiles), atol=2e-6)
    np.testing.assert_allclose(jops.truncated_gaussian(0, 1000), stats.truncnorm(-2, 2).ppf(quantiles), atol=2e-6)


def test_key_types_are_accepted_or_rejected():
    expected = sample_words(7, 8)
    for key in (np.int8(7), jnp.array(7), jax.random.key(7), jax.random.PRNGKey(7)):
        assert_trees_equal(sample_words(key, 8), expected)
    assert_trees_equal(jax.jit(lambda seed: sample_words(seed, 8))(-7), sample_words(-7, 8))
    samples = [
        sample_words(key, 8)
        for impl in ("rbg", "unsafe_rbg")
        for key in jax.random.split(jax.random.key(7, impl=impl), 3)
    ]
    assert len({tuple(sample.tolist()) for sample in [expected, *samples]}) == 7
    for invalid_key in (1.5, None, jax.random.split(jax.random.key(0), 3), 2**64):
        with pytest.raises(jops.errors.ArgumentError, match="uniform: key is"):
            jops.uniform(invalid_key, 3)


def test_samples_are_uncorrelated():
    key = jax.random.key(3)
    x = np.asarray(jops.gaussian(key, 2 * SAMPLE_COUNT))
    pairs = [(x[:-lag], x[lag:]) for lag in (1, 2, 3, 4, SAMPLE_COUNT)] + [(x[:-1] ** 2, x[1:] ** 2)]
    for other in (*jax.random.split(key), jax.random.fold_in(key, 9), 4):
        pairs.append((x, np.asarray(jops.gaussian(other, 2 * SAMPLE_COUNT))))
    assert min(stats.pearsonr(a, b).pvalue for a, b in pairs) > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_float_samples_match_distribution(dtype, x64):
    assert_matches_distribution(jops.uniform(1, SAMPLE_COUNT, -2, 3, dtype), stats.uniform(-2, 5), rounded_down=True)
    assert_matches_distribution(jops.gaussian(2, SAMPLE_COUNT, 1, 3, dtype), stats.norm(1, 3))
    assert_matches_distribution(
        jops.truncated_gaussian(3, SAMPLE_COUNT, 1, 3, dtype=dtype), stats.truncnorm(-2, 2, 1, 3)
    )


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_gaussian_has_independent_parts(dtype, x64):
    z = jops.gaussian(4, SAMPLE_COUNT, 1 - 2j, 2, dtype)
    assert_matches_distribution(z.real, stats.norm(1, 2**0.5))
    assert_matches_distribution(z.imag, stats.norm(-2, 2**0.5))
    assert stats.pearsonr(z.real, z.imag).pvalue > SIGNIFICANCE_LEVEL


def test_gaussian_tails_have_expected_mass():
    x = np.asarray(jops.gaussian(5, 2**24))
    for z in (3, 4, 4.5, -3, -4, -4.5):
        assert (
            stats.binomtest(int((x * np.sign(z) > abs(z)).sum()), x.size, stats.norm.sf(abs(z))).pvalue
            > SIGNIFICANCE_LEVEL
        )
    assert len(np.unique(np.asarray(jops.gaussian(5, SAMPLE_COUNT, dtype="bfloat16"), np.float32))) > 2000
    assert jnp.isfinite(jops.gaussian(5, SAMPLE_COUNT, std=6e4, dtype="float16")).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "low, high",
    [
        (6, 7),
        (40, inf),
        (-inf, -40),
        (-inf, inf),
        (0, inf),
        (7.9, inf),
        (8.1, 8.2),
        (29, inf),
        (-3, 0.1),
        (0, 1e-6),
        (2, 2.015625),
        (-0.01, 0.01),
    ],
)
def test_truncated_gaussian_matches_distribution_on_any_interval(low, high, dtype, x64):
    x = jops.truncated_gaussian(6, SAMPLE_COUNT, 0, 1, low, high, dtype)
    assert np.array(low, dtype) <= x.min() and x.max() <= np.array(high, dtype) and jnp.isfinite(x).all()
    assert_matches_distribution(x, stats.truncnorm(low, high))


def test_truncation_keeps_precision_at_a_bound_far_from_the_mean():
    assert_matches_distribution(jops.truncated_gaussian(7, SAMPLE_COUNT, -1e6, 1, 0, inf), stats.expon(scale=1e-6))
    assert_matches_distribution(jops.truncated_gaussian(7, SAMPLE_COUNT, 0, 1e9, 0, 1), stats.uniform())
    assert jops.truncated_gaussian(7, 2, 5, 0).tolist() == [5, 5]
    assert jops.truncated_gaussian(7, 3, np.float32([-9, 0.5, 9]), 0, 0, 1).tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:3])
@pytest.mark.parametrize("low, high", [(1000, 1016), (0.1, 0.7), (-1, 0), (-1e-3, 1e-3)])
def test_bounds_hold_after_rounding(low, high, dtype):
    x = np.asarray(jops.uniform(8, SAMPLE_COUNT, low, high, dtype), np.float64)
    assert np.float32(low) <= x.min() and x.max() < min(high, float(jnp.array(high, dtype)))
    x = np.asarray(jops.truncated_gaussian(8, SAMPLE_COUNT, low, high - low, low, high, dtype), np.float64)
    assert np.float32(low) <= x.min() and x.max() <= np.float32(high)


def test_uniform_supports_extreme_ranges():
    assert jops.uniform(9, 3, 2.5, 2.5).tolist() == [2.5] * 3
    assert jops.uniform(9, SAMPLE_COUNT, 1000, 1001).max() < 1001
    max_float = float(np.finfo(np.float32).max)
    assert_matches_distribution(
        jops.uniform(9, SAMPLE_COUNT, -max_float, max_float), stats.uniform(-max_float, 2 * max_float)
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_randint_is_uniform(dtype, x64):
    min_value, stop = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max) + 1
    # Two thirds of the range is where a remainder is most biased.
    for low, high, bins in (
        (min_value, stop, 16),
        (min_value, min_value + (stop - min_value) // 15 * 10, 10),
        (stop - 7, stop, 7),
    ):
        x = np.array(jops.randint(10, SAMPLE_COUNT, low, high, dtype).tolist(), object) - low
        counts = np.bincount((x * bins // (high - low)).astype(int))
        assert len(counts) == bins and stats.chisquare(counts).pvalue > SIGNIFICANCE_LEVEL
    assert (
        stats.binomtest(int(jops.randint(10, SAMPLE_COUNT, 0, 2, bool).sum()), SAMPLE_COUNT).pvalue > SIGNIFICANCE_LEVEL
    )


@pytest.mark.parametrize("n, k", [(1, None), (2, None), (300, None), (300, 300), (300, 120), (10**9, 256), (2**31, 5)])
def test_randperm_is_fisher_yates(n, k, implementation):
    for seed in range(3):
        assert_trees_equal(jops.randperm(seed, n, k), oracle.randperm(seed, n, k))


def test_randperm_supports_64_bit_population(x64):
    x = jops.randperm(0, 10**15, 2000, "int64")
    assert len(set(x.tolist())) == 2000 and stats.kstest(np.asarray(x) / 1e15, "uniform").pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("k, order_count", [(None, 24), (2, 12)])
def test_randperm_orders_are_equally_likely(k, order_count, implementation):
    samples = jax.vmap(lambda key: jops.randperm(key, 4, k))(jax.random.split(jax.random.key(11), 24_000))
    counts = np.unique(np.asarray(samples), axis=0, return_counts=True)[1]
    assert len(counts) == order_count and stats.chisquare(counts).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize(
    "op, point",
    [
        (jops.uniform, (-1.0, 2.0)),
        (jops.gaussian, (1.0, 2.0)),
        (jops.truncated_gaussian, (1.0, 2.0)),
        (jops.truncated_gaussian, (1.0, 2.0, 0.5, 4.0)),
        (jops.truncated_gaussian, (1.0, 2.0, -inf, 0.5)),
        (jops.truncated_gaussian, (1.0, 0.5, 21.0, inf)),
    ],
)
def test_gradients_match_finite_differences(op, point, x64):
    def compute_mean(point, dtype="float64"):
        return op(12, 500, *point, dtype=dtype).mean()

    point, steps = np.array(point), 1e-5 * np.eye(len(point))
    differences = [(jax.jit(compute_mean)(point + step) - jax.jit(compute_mean)(point - step)) / 2e-5 for step in steps]
    np.testing.assert_allclose(jax.grad(compute_mean)(point), differences, rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(jax.jacfwd(compute_mean)(point), differences, rtol=1e-5, atol=1e-7)
    # Another dtype gives different samples, so only the expectation agrees.
    np.testing.assert_allclose(jax.grad(compute_mean)(point, "float32"), differences, rtol=0.2, atol=0.2)


def test_single_word_key_is_repeated():
    typed_key = jax.random.key(5, impl="philox2x32")
    (word,) = jax.random.key_data(typed_key).tolist()
    for key in (typed_key, jax.random.key_data(typed_key)):
        assert sample_words(key, 4).tolist() == oracle.generate_words(word << 32 | word, 0, 8)[::2]


def test_nnx_rng_stream_is_rejected_as_key():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    for rngs in (nnx.Rngs(0), nnx.Rngs(params=0), nnx.Rngs(0).params):
        with pytest.raises(jops.errors.ArgumentError, match=r"uniform: key is .*Call it"):
            jops.uniform(rngs, 3)


def test_range_with_one_value_returns_that_value():
    assert set(jops.uniform(0, 99, 1001, 1005, "bfloat16").tolist()) == {1004}
    assert set(jops.uniform(0, 99, 1000, 1001, "bfloat16").tolist()) == {1000}
    assert set(jops.truncated_gaussian(0, 99, 1000, 9, 1001, 1004, "bfloat16").tolist()) == {1004}
    assert jops.randint(0, 3, 0, [1, 1, 1]).tolist() == [0, 0, 0]


@pytest.mark.parametrize("std", [1e25, 1e30, 1e38, 3e38])
def test_truncated_gaussian_supports_very_large_std(std):
    assert_matches_distribution(jops.truncated_gaussian(7, SAMPLE_COUNT, std=std, low=1, high=2), stats.uniform(1, 1))
    assert_matches_distribution(
        jops.truncated_gaussian(7, SAMPLE_COUNT, std=std, low=-1e-9, high=0), stats.uniform(-1e-9, 1e-9)
    )
    assert_matches_distribution(
        jops.truncated_gaussian(7, SAMPLE_COUNT, std, std, -std, std), stats.truncnorm(-2, 0, std, std)
    )
