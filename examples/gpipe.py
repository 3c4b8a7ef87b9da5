"""One GPipe training step over four devices, compared with the same step on one device."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jops

STAGE_COUNT = 4
MICROBATCH_COUNT = 6
MICROBATCH_SIZE = 8
WIDTH = 32


def apply_layer(weight, x):
    return jnp.tanh(x @ weight)


def compute_sequential_loss(weights, inputs, targets):
    for weight in weights:
        inputs = apply_layer(weight, inputs)
    return jnp.mean((inputs - targets) ** 2)


@jax.shard_map(in_specs=(P("stage"), P(), P()), out_specs=P())
def compute_pipelined_loss(weights, inputs, targets):
    """Each device holds one layer. In each step it processes one microbatch and sends the result to the next."""
    is_first_stage = jax.lax.axis_index("stage") == 0

    def run_step(received, microbatch):
        output = apply_layer(weights[0], jnp.where(is_first_stage, microbatch, received))
        return jops.shift(output, "stage"), output

    # Empty microbatches at the end drain the pipeline.
    padded_inputs = jops.pad_to(inputs, (MICROBATCH_COUNT + STAGE_COUNT - 1, None, None))
    _, outputs = jax.lax.scan(run_step, jnp.zeros_like(weights, shape=inputs.shape[1:]), padded_inputs)
    return jops.recv(jnp.mean((outputs[STAGE_COUNT - 1 :] - targets) ** 2), STAGE_COUNT - 1, "stage")


def main():
    jax.config.update("jax_num_cpu_devices", STAGE_COUNT)
    jax.config.update("jax_default_matmul_precision", "highest")
    devices = jax.devices() if jax.device_count() >= STAGE_COUNT else jax.devices("cpu")
    weights = jops.gaussian(0, (STAGE_COUNT, WIDTH, WIDTH), std=WIDTH**-0.5)
    inputs, targets = jops.uniform(1, (2, MICROBATCH_COUNT, MICROBATCH_SIZE, WIDTH), -1, 1)
    expected_loss, expected_gradient = jax.value_and_grad(compute_sequential_loss)(weights, inputs, targets)

    with jax.set_mesh(jax.make_mesh((STAGE_COUNT,), ("stage",), devices=devices[:STAGE_COUNT])):
        arguments = jax.device_put((weights, inputs, targets), (P("stage"), P(), P()))
        loss, gradient = jax.jit(jax.value_and_grad(compute_pipelined_loss))(*arguments)

    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-6)
    print(f"The loss, {loss:.6f}, and its gradient over {STAGE_COUNT} stages match the single-device results.")


if __name__ == "__main__":
    main()
