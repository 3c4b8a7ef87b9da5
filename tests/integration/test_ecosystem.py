"""Training through jops with Flax, Equinox and Optax, and JAX's memory tools."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jops

SIGNAL = np.random.default_rng(0).standard_normal(34).astype(np.float32)

DURATIONS = np.arange(16) % 3

TARGET = np.repeat(3 * SIGNAL[1:32:2] - SIGNAL[3::2], DURATIONS)


def compute_loss(gain, linear, durations):
    frames = jops.unfold(gain * SIGNAL, 0, 4, 2)
    return jnp.mean((jops.repeat_interleave(jax.vmap(linear)(frames), durations, size=15) - TARGET) ** 2)


def initialize_kernel(key, shape, dtype=jnp.float32):
    return jops.truncated_gaussian(key, shape, std=0.02, dtype=dtype)


def test_flax_nnx_model_converges():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module):
        def __init__(self):
            self.gain = nnx.Param(jnp.ones(()))
            self.linear = nnx.Linear(4, 1, kernel_init=initialize_kernel, rngs=nnx.Rngs(0))

    @nnx.jit
    def train_step(model, optimizer, durations):
        value, gradients = nnx.value_and_grad(lambda model: compute_loss(model.gain[...], model.linear, durations))(
            model
        )
        optimizer.update(model, gradients)
        return value

    model = Model()
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    losses = [train_step(model, optimizer, DURATIONS) for _ in range(150)]
    assert losses[-1] < 1e-3 * losses[0] and model.gain[...] != 1


def test_equinox_model_converges_under_scan_and_checkpoint():
    class Model(eqx.Module):
        gain: jax.Array
        linear: eqx.nn.Linear

    model = Model(jnp.ones(()), eqx.nn.Linear(4, 1, key=jax.random.key(0)))
    optimizer = optax.adam(0.1)

    def train_step(state, durations):
        model, optimizer_state = state
        value, gradients = jax.value_and_grad(
            jax.checkpoint(lambda model: compute_loss(model.gain, model.linear, durations))
        )(model)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return (eqx.apply_updates(model, updates), optimizer_state), value

    (model, _), losses = jax.lax.scan(train_step, (model, optimizer.init(model)), np.tile(DURATIONS, (150, 1)))
    assert losses[-1] < 1e-3 * losses[0] and model.gain != 1


def test_donated_buffer_is_updated_in_place():
    x = jnp.zeros((512, 512))
    address = x.unsafe_buffer_pointer()
    result = jax.jit(lambda x, offset: jops.as_strided_scatter(x, 1.0, 512, 513, offset), donate_argnums=0)(x, 0)
    assert x.is_deleted() and result.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(result, np.eye(512))


def test_gmres_solves_operator_composed_of_ops():
    def apply_operator(x):
        padded = jops.constant_pad_nd(x, (1, 1), x[0])
        return 4 * x + jops.rolling(padded, 0, 3) + jops.as_strided_scatter(jnp.zeros(8), x[:4], 4, 2)

    solution, _ = jax.scipy.sparse.linalg.gmres(apply_operator, jnp.arange(8.0))
    np.testing.assert_allclose(apply_operator(solution), np.arange(8), atol=1e-4)
