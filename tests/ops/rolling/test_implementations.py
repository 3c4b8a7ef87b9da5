"""The blocked and chunked implementations of `rolling`: their results, memory use and thresholds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from jops._core.config import force_implementation
from jops._ops.rolling.cpu import GRADIENT_CHUNK_ELEMENTS, MAX_SHIFTED_TAPS, MIN_CHUNKED_ELEMENTS
from tests import oracle
from tests.ops.rolling.data import REDUCTIONS, make_random_walk
from tests.support import assert_trees_equal, cpu_only, list_selected_implementations, make_data, parametrize_boundaries


def make_gradient_function(size, **options):
    return jax.grad(lambda x: jnp.sum(jops.rolling(x, 0, size, **options) ** 2))


@pytest.mark.parametrize("size", [8, 9, 12, 35, 36, 39, 40, 147, 148, 700])
def test_blocked_reduction_matches_oracle(size, implementation):
    x = make_data((2, 3 * size + 20_000))
    for options in (dict(reduce="sum"), dict(reduce="max", step=3), dict(reduce="mean", step=2, dilation=3)):
        assert_trees_equal(jops.rolling(x, 1, size, **options), oracle.rolling(x, 1, size, **options), exact=False)


@pytest.mark.parametrize(
    "reduce, name",
    [("mean", "add_shifted_copies"), ("max", "reduce_windows_in_blocks"), ("var", "reduce_covering_in_chunks")],
)
def test_gradient_matches_reference_implementation(reduce, name):
    x = make_data((40, 2))
    with force_implementation(name):
        actual = jax.jit(make_gradient_function(10, reduce=reduce, padding="same"))(x)
    with force_implementation("reference"):
        expected = jax.jit(make_gradient_function(10, reduce=reduce, padding="same"))(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_memory_does_not_grow_with_window_size(reduce, implementation):
    def measure_temporary_bytes(size):
        compiled = jax.jit(make_gradient_function(size, reduce=reduce)).lower(jnp.zeros(10**6)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(20_000) < 1.5 * measure_temporary_bytes(100)


@pytest.mark.parametrize("reduce", ["mean", "max", "var"])
@pytest.mark.parametrize("shape, axis", [((9_000_011,), 0), ((701, 9000), 1), ((9000, 701), 0)])
def test_chunked_reduction_matches_bottleneck(shape, axis, reduce):
    bottleneck = pytest.importorskip("bottleneck")
    x = make_random_walk(*shape)
    actual = np.moveaxis(np.asarray(jops.rolling(x, axis, 30, 2, reduce=reduce)), axis, -1)
    expected = np.moveaxis(getattr(bottleneck, f"move_{reduce}")(np.float64(x), 30, axis=axis), axis, -1)[..., 29::2]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@cpu_only
@parametrize_boundaries(MIN_CHUNKED_ELEMENTS)
def test_large_arrays_are_reduced_in_chunks(n):
    selected = list_selected_implementations(lambda x: jops.rolling(x, 0, 3), jax.ShapeDtypeStruct((n,), np.float32))
    name = "reduce_windows_in_chunks" if n >= MIN_CHUNKED_ELEMENTS else "reduce_windows_in_blocks"
    assert f"WindowMean.{name}" in selected


@cpu_only
@parametrize_boundaries(MAX_SHIFTED_TAPS)
def test_gradient_of_short_windows_adds_shifted_copies(n):
    selected = list_selected_implementations(make_gradient_function(n, reduce="sum"), make_data((30,)))
    name = "add_shifted_copies" if n <= MAX_SHIFTED_TAPS else "reduce_windows_in_blocks"
    assert f"CoveringSum.{name}" in selected


@cpu_only
@parametrize_boundaries(3 * GRADIENT_CHUNK_ELEMENTS)
def test_gradient_of_large_variance_is_computed_in_chunks(n):
    x = jax.ShapeDtypeStruct((n + 1,), np.float32)  # `n` windows of size 2
    selected = list_selected_implementations(make_gradient_function(2, reduce="var"), x)
    name = "reduce_covering_in_chunks" if n >= 3 * GRADIENT_CHUNK_ELEMENTS else "reduce_windows_in_blocks"
    assert f"CoveringCenteredSum.{name}" in selected
