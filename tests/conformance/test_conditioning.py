"""Values and derivatives on ill-conditioned data, against formulas in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jops
from tests import oracle
from tests.support import make_data

LENGTH = 120
NOISE = np.random.default_rng(0).standard_normal((2, LENGTH))
INDEX = np.arange(LENGTH)
DATASETS = {
    "large offset": np.float32(1e6 + NOISE),
    "level shift": np.float32(NOISE + 1e7 * (INDEX // 45)),
    "outlier": np.float32(np.where(INDEX % 70 == 0, 1e15, NOISE)),
    "ties": np.float32(1000 + (NOISE > 1) / 8192),
    "infinities": np.float32(np.where(NOISE > 2, np.inf, np.where(NOISE < 0.5, -np.inf, NOISE))),
    "missing": np.float32(np.where(NOISE > 0.7, np.nan, 1e5 + NOISE)),
}
GEOMETRIES = {
    "short": dict(axis=1, size=3),
    "causal": dict(axis=1, size=41, padding="causal"),
    "rows": dict(axis=1, size=25, step=11, padding=7),
    "gaps": dict(axis=1, size=10, step=13),
    "two axes": dict(axis=(0, 1), size=(2, 12), step=(1, 2), dilation=(1, 3), padding="same"),
}


def compute_partials(values, is_present, reduce):
    """The derivative of each row's reduction in each of its values."""
    count = is_present.sum(1, keepdims=True)
    if reduce in ("max", "min"):
        identity = -np.inf if reduce == "max" else np.inf
        is_tied = is_present & (
            values == getattr(np, reduce)(values, 1, where=is_present, initial=identity, keepdims=True)
        )
        return is_tied / is_tied.sum(1, keepdims=True)
    if reduce in ("sum", "mean"):
        return is_present / (count if reduce == "mean" else 1)
    if reduce == "logsumexp":
        return special.softmax(np.where(is_present, values, -np.inf), 1)
    deviations = np.where(is_present, values - np.sum(values, 1, where=is_present, keepdims=True) / count, 0)
    std = np.sqrt((deviations**2).sum(1, keepdims=True) / count)
    return 2 * deviations / count if reduce == "var" else deviations / count / np.where(std == 0, 1, std)


def compute_jacobian(x, indices, reduce):
    """Row `i` of the result reduces `x.ravel()[indices[i]]`, in which -1 and NaN are missing."""
    values = np.float64(x).ravel()[indices]
    is_present = (indices >= 0) & ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        partials = np.where(is_present, compute_partials(values, is_present, reduce), 0)
    jacobian = np.zeros((len(indices), x.size))
    np.add.at(jacobian, (np.arange(len(indices))[:, None], indices), partials)
    return jacobian


@partial(jax.jit, static_argnums=0)
def compute_derivatives(function, x, tangent, cotangent):
    result, result_tangent = jax.jvp(function, (x,), (tangent,))
    return result, result_tangent, jax.vjp(function, x)[1](cotangent)[0]


def assert_matches_float64(function, x, expected, jacobian):
    tangent = np.float32(NOISE.ravel()[::-1].reshape(x.shape))
    cotangent = make_data(expected.shape) + 1
    result, result_tangent, gradient = compute_derivatives(function, x, tangent, cotangent)
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
    for actual, matrix, vector in ((result_tangent, jacobian, tangent), (gradient, jacobian.T, cotangent)):
        # Each term has the error of a two-pass formula: rounding, at the scale of its window's largest derivative.
        scales = abs(jacobian).max(1, keepdims=True) * (jacobian != 0)
        tolerance = 1e-5 * (scales if matrix is jacobian else scales.T) @ abs(vector.ravel()) + 1e-6
        np.testing.assert_array_less(abs(np.ravel(actual) - matrix @ vector.ravel()), tolerance)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("reduce", ["mean", "max", "var", "std"])
def test_rolling_matches_float64(reduce, geometry, implementation):
    options = GEOMETRIES[geometry] | dict(reduce=reduce, min_count=None if geometry in ("short", "gaps") else 1)
    indices = oracle.unfold(np.arange(2 * LENGTH).reshape(2, -1), fill_value=-1, **GEOMETRIES[geometry])
    indices = indices.reshape(np.prod(indices.shape[:2]), -1)
    function = partial(jops.rolling, **options)
    for name, x in DATASETS.items():
        if (name == "infinities" and reduce in ("var", "std")) or (name == "missing" and not options["min_count"]):
            continue
        assert_matches_float64(function, x, oracle.rolling(x, **options), compute_jacobian(x, indices, reduce))


@pytest.mark.parametrize("lengths", [[3] * 79, [100, 1, 130]], ids=["short", "long"])
@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "logsumexp"])
def test_segment_reduce_matches_float64(reduce, lengths, implementation):
    indices = oracle.unpack(np.arange(2 * LENGTH), np.array(lengths), fill_value=-1)
    function = partial(jops.segment_reduce, lengths=lengths, reduce=reduce)
    for name, x in DATASETS.items():
        if name == "missing" or (name == "infinities" and reduce == "logsumexp"):
            continue
        expected = oracle.segment_reduce(x.ravel(), lengths, reduce)
        assert_matches_float64(function, x.ravel(), expected, compute_jacobian(x, indices, reduce))


@pytest.mark.parametrize(
    "x, options, expected",
    [
        ([1000, 1000, 1000.0001, 1000, 1000], dict(size=3, reduce="std"), [-0.2357, -0.4714, 1.4142, -0.4714, -0.2357]),
        ([3e38] * 5, dict(size=3, reduce="var"), [0] * 5),
        ([1, 2, np.nan, 5, 7], dict(size=2, step=3, reduce="var"), [-0.5, 0.5, 0, -1, 1]),
        ([-np.inf, -np.inf, 1], dict(size=3, padding="causal", reduce="max"), [1.5, 0.5, 1]),
        ([np.nan, np.inf, np.inf], dict(size=3, reduce="min", min_count=1), [0, 0.5, 0.5]),
    ],
)
def test_rolling_gradient_matches_known_values(x, options, expected, implementation):
    gradient = jax.grad(lambda x: jops.rolling(x, 0, **options).sum())(np.float32(x))
    np.testing.assert_allclose(gradient, expected, atol=1e-4)


@pytest.mark.parametrize("shape, axis", [((400_003,), 0), ((101, 4000), 1), ((4000, 101), 0)])
def test_variance_gradient_is_correct_at_chunk_boundaries(shape, axis):
    x = np.float32(1e5 + np.random.default_rng(0).standard_normal(shape))
    function = partial(jops.rolling, axis=axis, size=3, padding="causal", reduce="var")
    cotangent = make_data(shape)
    (gradient,) = jax.vjp(function, x)[1](cotangent)
    indices = oracle.unfold(np.arange(x.size).reshape(shape), axis, 3, padding="causal", fill_value=-1).reshape(-1, 3)
    terms = compute_partials(np.float64(x).ravel()[indices], indices >= 0, "var") * cotangent.reshape(-1, 1)
    np.testing.assert_allclose(gradient.ravel(), np.bincount(indices[indices >= 0], terms[indices >= 0]), atol=1e-4)


@pytest.mark.parametrize("dtype, offset", [("int32", 1_700_000_000), ("uint32", 4 * 10**9), ("int64", -(2**62))])
def test_large_integers_are_centred_before_rounding(dtype, offset, x64, implementation):
    deviations = np.array([0, 1, 3, 7, 7, 7], dtype)
    x = deviations + np.dtype(dtype).type(offset)
    np.testing.assert_allclose(jops.rolling(x, 0, 3, reduce="std"), [1.247, 2.494, 1.886, 0], atol=1e-3)
    causal = dict(axis=0, size=4, padding="causal", reduce="var")
    np.testing.assert_allclose(jops.rolling(x, **causal), oracle.rolling(deviations, **causal), rtol=1e-6)
    np.testing.assert_allclose(jops.segment_softmax(x, [2, 3]), oracle.segment_softmax(deviations, [2, 3]), rtol=1e-6)


def test_variance_of_extreme_integers_does_not_overflow():
    x = np.int32([-(2**31), 2**31 - 1, 0])
    np.testing.assert_allclose(jops.rolling(x, 0, 3, reduce="var"), np.float64(x).var(), rtol=1e-6)


@pytest.mark.parametrize(
    "x, size", [(np.float32([7]), 41), (np.float32([1e-36] * 4), 1000), (np.complex64([3.4028235e38 + 3e38j] * 50), 41)]
)
def test_rolling_mean_excludes_padding(x, size, implementation):
    actual = np.asarray(jops.rolling(x, 0, size, padding="causal"))
    np.testing.assert_allclose(np.complex128(actual), x, rtol=0 if len(x) == 1 else 1e-6)


@pytest.mark.parametrize("reduce", ["mean", "max", "std"])
def test_memory_does_not_grow_with_padding(reduce, implementation):
    gradient = jax.grad(lambda x: jnp.sum(jops.rolling(x, 1, 10**7, padding="causal", reduce=reduce) ** 2))
    assert jax.jit(gradient).lower(jnp.zeros((64, 1000))).compile().memory_analysis().temp_size_in_bytes < 2 * 10**7


@pytest.mark.parametrize(
    "options",
    [
        dict(size=2 * 10**9, padding="causal"),
        dict(size=10**9, step=2, padding="same"),
        dict(size=10**8, padding="cover"),
        dict(size=3, dilation=10**8, padding="same"),
        dict(size=2, dilation=10**8, padding="same"),
    ],
)
def test_padded_window_much_longer_than_input_matches_oracle(options):
    x = np.float32([1, 2, 4, 8, 16, 32])
    reduced_options = {
        name: value if name in ("padding", "step") or value < 10 else 20 for name, value in options.items()
    }
    for reduce in ("sum", "var"):
        expected = oracle.rolling(x, 0, reduce=reduce, **reduced_options)
        np.testing.assert_allclose(jops.rolling(x, 0, reduce=reduce, **options), expected, rtol=1e-6)
    if "dilation" in options:
        windows = oracle.unfold(x, 0, fill_value=9, **reduced_options)
        np.testing.assert_array_equal(jops.unfold(x, 0, fill_value=9, **options), windows)
        folded = jops.fold(windows, 0, length=6, dilation=10**8, padding="same", reduce="mean")
        np.testing.assert_array_equal(folded, x * (options["size"] == 3))


def test_two_axis_window_much_larger_than_input_matches_mean():
    x = make_data((3, 4))
    actual = jops.rolling(x, (0, 1), 10**5, padding="same", min_count=1)
    np.testing.assert_allclose(actual, np.full_like(x, x.mean()), rtol=1e-6)
    assert np.isnan(jops.rolling(x, (0, 1), 10**5, padding="same", min_count=10**10)).all()


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-6), ("complex64", 1e-6), ("float64", 4e-15)])
@pytest.mark.parametrize("length, empty_count", [(2**15, 0), (2**15, 16383), (900, 900), (2**22 + 9, 2**20)])
def test_accuracy_does_not_depend_on_other_segments(length, empty_count, dtype, tolerance, implementation):
    with jax.enable_x64(dtype == "float64"):
        x = np.full(length, 0.1, dtype)
        mean = jops.segment_reduce(x, np.int32([length] + [0] * empty_count), "mean")
    np.testing.assert_allclose(np.asarray(mean)[0], 0.1, rtol=tolerance)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_fold_supports_complex_weights(reduce):
    windows = make_data((3, 4), np.complex64)
    weights = np.complex64([1, 2j, 3 - 1j, -1])
    expected = oracle.fold(windows * weights, 0, 2)
    if reduce == "mean":
        expected /= oracle.fold(np.tile(weights, (3, 1)), 0, 2)
    np.testing.assert_allclose(jops.fold(windows, 0, 2, weights=weights, reduce=reduce), expected, rtol=1e-5)
