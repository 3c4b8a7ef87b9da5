"""The values and gradients of `rolling`, against NumPy, pandas, Bottleneck and SciPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import jops
from tests.ops.rolling.data import REDUCTIONS, make_random_walk
from tests.support import assert_trees_equal, make_data


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("size, min_count", [(3, 1), (50, 0), (50, 40), (700, 2)])
def test_rolling_matches_pandas_and_bottleneck(size, min_count, reduce):
    bottleneck = pytest.importorskip("bottleneck")
    x = make_random_walk(3000, nan_fraction=0.15)
    x[1000:1100] = np.nan
    options = dict(ddof=1) if reduce in ("var", "std") else {}
    actual = jops.rolling(x, 0, size, padding="causal", reduce=reduce, min_count=min_count, **options)
    np.testing.assert_allclose(actual, getattr(pd.Series(x).rolling(size, min_count), reduce)(), rtol=1e-4, atol=1e-5)
    if min_count:
        expected = getattr(bottleneck, f"move_{reduce}")(np.float64(x), size, min_count, **options)
        expected[np.isinf(expected)] = np.nan  # Bottleneck divides by zero where the count equals `ddof`.
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_maximum_matches_scipy_maximum_filter():
    x = make_data((40, 50), np.int8) - 9
    expected = ndimage.maximum_filter(x, (11, 5), mode="constant", cval=-128)
    assert_trees_equal(jops.rolling(x, (0, 1), (11, 5), padding="same", reduce="max"), expected)


@pytest.mark.parametrize("size", [5, 250])
@pytest.mark.parametrize("mean", [1e2, 1e5, 1e7])
def test_variance_is_accurate_with_large_mean_and_outlier(mean, size, implementation):
    x = make_random_walk(2, 3000, mean=mean)
    x[:, 1500] = 1e15
    x[1, 2000:2400] = mean
    expected = np.lib.stride_tricks.sliding_window_view(np.float64(x), size, 1).var(-1)
    np.testing.assert_allclose(jops.rolling(x, 1, size, reduce="var"), expected, rtol=3e-6, atol=1e-12)


def test_nan_and_outlier_affect_only_their_own_windows():
    means = jops.rolling(jnp.ones(100).at[10].set(jnp.nan).at[50].set(1e30), 0, 5)
    assert np.isnan(means).nonzero()[0].tolist() == [6, 7, 8, 9, 10]
    assert means[-1] == 1


def test_integer_sum_widens_like_jnp_sum():
    assert jops.rolling(np.full((3000, 3000), 255, np.uint8), (0, 1), 3000, reduce="sum").item() == 255 * 9 * 10**6
    with jax.enable_x64():
        assert jops.rolling(np.int32([2e9, 2e9, 1]), 0, 2, reduce="sum").tolist() == [4 * 10**9, 2 * 10**9 + 1]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_skipped_nans_have_zero_gradient(reduce):
    x = np.float32([np.nan, 1, 1, 1, np.nan, np.nan, np.nan, 4, 2])
    gradient = jax.grad(lambda x: jnp.nansum(jops.rolling(x, 0, 3, padding="causal", reduce=reduce, min_count=2)))(x)
    assert np.isfinite(gradient).all()
    assert not gradient[np.isnan(x)].any()
    assert gradient.any()


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize(
    "geometry",
    [dict(axis=0, size=3), dict(axis=1, size=5, step=3), dict(axis=(1, 0), size=(3, 2), step=(1, 2), dilation=2)],
)
def test_tied_extremes_share_gradient_like_jnp(reduce, geometry, implementation):
    x = make_data((7, 12)) % 3
    x[2, 4] = np.nan
    x[5, 8:] = np.inf
    x[6, :6] = -np.inf

    def reduce_unfolded(x):
        windows = jops.unfold(x, **geometry)
        return getattr(jnp, reduce)(windows, range(2, windows.ndim))

    def compute_derivatives(function):
        result, pull_back = jax.vjp(function, x)
        _, tangent = jax.jvp(function, (x,), (make_data(x.shape, seed=1),))
        return result, pull_back(make_data(result.shape) + 1), tangent

    actual = compute_derivatives(partial(jops.rolling, reduce=reduce, **geometry))
    assert_trees_equal(actual, compute_derivatives(reduce_unfolded), exact=False)


def test_maximum_gradient_splits_three_ties_and_propagates_nan():
    compute_gradient = jax.grad(lambda x: jops.rolling(x, 0, 3, reduce="max").sum())
    np.testing.assert_allclose(compute_gradient(jnp.ones(3)), 1 / 3)
    assert jnp.isnan(compute_gradient(jnp.array([1, jnp.nan, 2]))).all()
