"""`segment_cumsum` with a decay, compared with SciPy, pandas, PyTorch and a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

import jops
from tests import oracle


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("decay_shape", [(), (70,), (2, 70, 3), (1, 1, 3)])
@given(seed=st.integers(0, 99))
def test_random_decays_match_loop(decay_shape, reverse, seed, implementation):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2, 70, 3)).astype(np.float32)
    decay = rng.choice(np.float32([0, 0.5, 0.99, 1, -1]), decay_shape)
    lengths = rng.multinomial(70, rng.dirichlet([0.5] * 5))[:4]
    x[:, lengths.sum() :] = np.nan
    actual, expected = (m.segment_cumsum(x, lengths, decay=decay, reverse=reverse, axis=1) for m in (jops, oracle))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_long_exponential_average_matches_scipy_and_pandas(implementation):
    x = np.random.default_rng(0).normal(100, 1, 200_000).astype(np.float32)
    decay = np.float32(0.999)
    sums = jops.segment_cumsum(x, decay=decay)
    np.testing.assert_allclose(sums, scipy.signal.lfilter([1], [1, -np.float64(decay)], np.float64(x)), rtol=1e-4)
    expected = pd.Series(x).ewm(alpha=1 - np.float64(decay)).mean()
    np.testing.assert_allclose(sums / jops.segment_cumsum(np.ones_like(x), decay=decay), expected, rtol=1e-5)


def test_16_bit_input_keeps_the_precision_of_decay():
    actual = jops.segment_cumsum(jnp.ones(5000, "bfloat16"), decay=0.999)
    assert actual.dtype == jnp.bfloat16 and abs(float(actual[-1]) - 993.3) < 4


def test_only_a_decay_of_zero_stops_nan_and_infinity(implementation):
    x = np.zeros((600, 2), np.float32)
    x[0] = np.nan, np.inf
    decay = np.full(600, 0.25, np.float32)
    decay[590] = 0
    np.testing.assert_array_equal(jops.segment_cumsum(x, decay=decay), np.repeat([x[0], [0, 0]], [590, 10], 0))


def test_overflowing_product_of_decays_does_not_affect_zeros(implementation):
    x = np.zeros(600, np.float32)
    x[-2] = 1
    np.testing.assert_array_equal(jops.segment_cumsum(x, decay=4), [0] * 598 + [1, 4])


def test_nan_before_a_reset_does_not_reach_gradients(implementation):
    def compute_loss(x, gamma):
        return jops.segment_cumsum(x, decay=gamma * jnp.array([1.0, 0.0, 1.0]))[2]

    x_gradient, gamma_gradient = jax.grad(compute_loss, (0, 1))(jnp.array([np.nan, 2, 3]), 0.5)
    assert x_gradient.tolist() == [0, 0.5, 1] and gamma_gradient == 2


@pytest.mark.parametrize("reverse", [False, True])
def test_gradients_match_pytorch_loop(reverse, implementation):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    arrays = np.float32([rng.normal(size=(23, 2)), rng.choice([0, 0.9, 1.1], (23, 2))])
    x, decay = (torch.tensor(array, requires_grad=True) for array in arrays)
    total = loss = 0
    for index in reversed(range(23)) if reverse else range(23):
        total = x[index] + decay[index] * total
        loss += torch.sum(total**2)
    loss.backward()
    actual = jax.grad(lambda arrays: jnp.sum(jops.segment_cumsum(arrays[0], decay=arrays[1], reverse=reverse) ** 2))(
        arrays
    )
    np.testing.assert_allclose(actual, [x.grad, decay.grad], rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("skip_llvm_optimization")
@pytest.mark.parametrize("decay", [np.float64(0.7), np.float64([0.3, 0, 0.8, 0, -1, 2])])
def test_second_derivatives_match_finite_differences(decay, x64):
    def compute_sums(x, decay):
        return jax.vmap(lambda x: jops.segment_cumsum(x, [2, 3], decay=decay, reverse=True))(x)

    check_grads(jax.jit(compute_sums), (np.random.default_rng(0).normal(size=(2, 6)), decay), order=2)
