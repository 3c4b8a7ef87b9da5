"""Times `recv`, `shift` and `halo` against `lax` collectives on four devices: `python -m benchmarks.collectives`."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

import jops
from benchmarks.timing import Candidate, measure_best_times

DEVICE_COUNT = 4
COLUMN_COUNT = 1000
TO_NEXT = [(i, i + 1) for i in range(DEVICE_COUNT - 1)]
TO_PREVIOUS = [(j, i) for i, j in TO_NEXT]

# Each entry is (the jops call, the equivalent in lax).
COLLECTIVES = {
    "recv": (lambda x: jops.recv(x, 1, "i"), lambda x: lax.psum(jnp.where(lax.axis_index("i") == 1, x, 0), "i")),
    "recv(to=)": (lambda x: jops.recv(x, 1, "i", to=2), lambda x: lax.ppermute(x, "i", [(1, 2)])),
    "shift": (lambda x: jops.shift(x, "i"), lambda x: lax.ppermute(x, "i", TO_NEXT)),
    "halo": (
        lambda x: jops.halo(x, 2, 2, 0, "i"),
        lambda x: jnp.concatenate([lax.ppermute(x[-2:], "i", TO_NEXT), x, lax.ppermute(x[:2], "i", TO_PREVIOUS)]),
    ),
}


def measure_time_ratio(jops_function, lax_function, x):
    run_jops = jax.jit(jax.shard_map(jops_function, out_specs=P("i")))
    run_lax = jax.jit(jax.shard_map(lax_function, out_specs=P("i")))
    assert (run_jops(x) == run_lax(x)).all()
    candidates = {
        "jops": Candidate(lambda: run_jops(x), jax.block_until_ready),
        "jax": Candidate(lambda: run_lax(x), jax.block_until_ready),
    }
    # With four threads on fewer cores, the rendezvous time depends on scheduling, so take the best of many rounds.
    rounds = [measure_best_times(candidates) for _ in range(10)]
    return min(times["jops"] for times in rounds) / min(times["jax"] for times in rounds)


def main():
    jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)
    devices = jax.devices() if jax.device_count() >= DEVICE_COUNT else jax.devices("cpu")
    print(f"Time relative to the equivalent lax collective, on {DEVICE_COUNT} x {devices[0].device_kind}\n")
    print("| op | 10K elements per device | 1M |\n|---|--:|--:|")
    with jax.set_mesh(jax.make_mesh((DEVICE_COUNT,), ("i",), devices=devices[:DEVICE_COUNT])):
        shapes = [(DEVICE_COUNT * row_count, COLUMN_COUNT) for row_count in (10, 1000)]
        inputs = [jops.uniform(0, shape, out_sharding=P("i")) for shape in shapes]
        for name, functions in COLLECTIVES.items():
            print(f"| `{name}` |", " | ".join(f"{measure_time_ratio(*functions, x):.2f}" for x in inputs), "|")


if __name__ == "__main__":
    main()
