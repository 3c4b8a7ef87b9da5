"""One of the two workers that `test_collectives.py` starts: `python -m tests.two_processes PORT RANK`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import PartitionSpec as P

import jops


def check_failures(mesh, rank):
    """Only the second process has invalid input. Both raise, and both can continue."""

    def make_counts(is_invalid):
        return jax.make_array_from_process_local_data(
            jax.NamedSharding(mesh, P("i")), np.int32([[2, 2 + is_invalid * rank]])
        )

    decode = jax.vmap(lambda n: jops.repeat_indices(n, size=4))

    def decode_in_scan(counts):
        ids = jax.lax.map(jax.checkpoint(jax.jit(decode)), counts[None])[0]
        return ids + 0 * jax.lax.psum(ids, "i")

    per_shard_functions = [jax.shard_map(f, mesh=mesh, out_specs=P("i")) for f in (decode, decode_in_scan)]
    for function in (decode, *per_shard_functions):
        compute_total = jax.jit(lambda n, function=function: function(n).sum())
        with jax.set_mesh(mesh):
            for _ in range(2):
                with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="repeats add up to 5"):
                    compute_total(make_counts(True)).block_until_ready()
                assert compute_total(make_counts(False)) == 4
            assert [
                bool(jax.jit(jops.checked(compute_total))(make_counts(is_invalid))[1]) for is_invalid in (True, False)
            ] == [False, True]


def main(port, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    mesh = jax.make_mesh((2,), ("i",))
    x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, P("i")), np.float32([1, 2, 3]) + 3 * rank)

    def exchange_messages(x):
        buffer, length = jops.recv((x, 1 + jax.lax.axis_index("i")), 1, "i", to=0)
        message = jnp.where(jnp.arange(3) < length, buffer, -1)
        with jops.checks("poison"):
            poisoned_view = jops.as_strided(x, 1, 1, 3 * jax.lax.axis_index("i"))
        return message, jops.recv(x, 0, "i"), jops.shift(x, "i"), jops.halo(x, 1, 1, 0, "i"), poisoned_view

    mapped = jax.jit(jax.shard_map(exchange_messages, mesh=mesh, out_specs=P("i")))
    with jax.set_mesh(mesh):
        results = [*mapped(x), jax.jit(jax.grad(lambda x: mapped(x)[3].sum()))(x)]
    expected_results = [
        [4, 5, -1, -1, -1, -1],
        [1, 2, 3] * 2,
        [0, 0, 0, 1, 2, 3],
        [0, 1, 2, 3, 4, 3, 4, 5, 6, 0],
        [1, np.nan],
        [1, 1, 2, 2, 1, 1],
    ]
    for result, expected in zip(results, expected_results, strict=True):
        np.testing.assert_array_equal(process_allgather(result, tiled=True), expected)
    check_failures(mesh, rank)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
