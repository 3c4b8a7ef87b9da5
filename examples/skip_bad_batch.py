"""Train on four devices over ragged batches, one of them invalid: raise an error, or skip it with `jops.checked`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jops

ROW_COUNT = 8
DOCUMENT_COUNT = 5
TOKEN_COUNT = 64
WIDTH = 6
STEP_COUNT = 80
INVALID_STEP = 30


def compute_loss(weights, features, lengths, targets):
    """Each row holds concatenated documents. The model predicts a number from the sum of a document's tokens."""

    def predict_row(features, lengths):
        return jax.ops.segment_sum(features @ weights, jops.segments(lengths, TOKEN_COUNT).ids, DOCUMENT_COUNT)

    return jnp.mean((jax.vmap(predict_row)(features, lengths) - targets) ** 2)


@jax.jit
def run_step(weights, batch):
    loss, gradient = jax.value_and_grad(compute_loss)(weights, *batch)
    return weights - 0.01 * gradient, loss


@jax.jit
def run_checked_step(weights, batch):
    (updated_weights, loss), ok = jops.checked(run_step)(weights, batch)
    return jnp.where(ok, updated_weights, weights), loss, ok


def make_batch(rng, true_weights):
    features = rng.standard_normal((ROW_COUNT, TOKEN_COUNT, WIDTH), np.float32)
    lengths = rng.integers(1, TOKEN_COUNT // DOCUMENT_COUNT, (ROW_COUNT, DOCUMENT_COUNT), np.int32)
    sums = []
    for row_features, row_lengths in zip(features, lengths, strict=True):
        documents = np.split(row_features @ true_weights, row_lengths.cumsum())[:-1]
        sums.append([document.sum() for document in documents])
    return features, lengths, np.float32(sums + 0.1 * rng.standard_normal((ROW_COUNT, DOCUMENT_COUNT)))


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    devices = jax.devices() if jax.device_count() >= 4 else jax.devices("cpu")
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,), devices=devices[:4])
    rng = np.random.default_rng(0)
    true_weights = rng.standard_normal(WIDTH)
    *valid_batches, invalid_batch = (make_batch(rng, true_weights) for _ in range(STEP_COUNT + 1))
    invalid_batch[1][5, 2] = 60  # the lengths in row 5 now add up to more than TOKEN_COUNT
    valid_batches, invalid_batch = jax.device_put((valid_batches, invalid_batch), jax.NamedSharding(mesh, P("rows")))
    mixed_batches = [*valid_batches[:INVALID_STEP], invalid_batch, *valid_batches[INVALID_STEP:]]

    def train_model(step_function, batches):
        weights = jnp.zeros(WIDTH)
        history = []
        for batch in batches:
            weights, *metrics = step_function(weights, batch)
            history.append(jax.device_get(metrics))
        return history

    try:
        train_model(run_step, mixed_batches)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        print("By default, training stops:", str(error).splitlines()[-1], sep="\n")
    else:
        raise AssertionError("the invalid batch did not raise an error")

    expected_loss = train_model(run_step, valid_batches)[-1][0]
    history = train_model(run_checked_step, mixed_batches)
    skipped_steps = [index for index, (_, ok) in enumerate(history) if not ok]
    print(f"\nWith jops.checked, it skips steps {skipped_steps} and ends at loss {history[-1][0]:.5f}.")
    print(f"The clean run ends at {expected_loss:.5f}.")
    assert skipped_steps == [INVALID_STEP] and expected_loss < 0.02
    np.testing.assert_allclose(history[-1][0], expected_loss, rtol=1e-4)


if __name__ == "__main__":
    main()
