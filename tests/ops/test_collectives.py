"""Collectives along a named axis: on four devices, under vmap, and between two processes."""

import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jops
from jops.errors import ArgumentError, ShapeError
from tests.support import assert_trees_equal, expect_runtime_error, make_data, make_mesh
from tests.table import DTYPES


def zero_other_ranks(rank, blocks):
    return np.where(np.arange(len(blocks)).reshape(-1, 1, 1) == rank, blocks, np.zeros_like(blocks))


def compute_expected_halo(blocks, before, after, **mode):
    padded = np.pad(np.concatenate(blocks), [(before, after), (0, 0)], **mode)
    return np.stack([padded[3 * rank : 3 * rank + 3 + before + after] for rank in range(len(blocks))])


# Each collective, and its NumPy oracle on the stacked blocks.
CASES = {
    "recv": (lambda x, axis_name="i": jops.recv(x, 2, axis_name), lambda blocks: blocks[[2, 2, 2, 2]]),
    "recv to": (
        lambda x, axis_name="i": jops.recv(x, 3, axis_name, to=1),
        lambda blocks: zero_other_ranks(1, blocks[[3, 3, 3, 3]]),
    ),
    "recv from itself": (
        lambda x, axis_name="i": jops.recv(x, 1, axis_name, to=1),
        lambda blocks: zero_other_ranks(1, blocks),
    ),
    "shift": (
        lambda x, axis_name="i": jops.shift(x, axis_name),
        lambda blocks: np.concatenate([np.zeros_like(blocks[:1]), blocks[:3]]),
    ),
    "shift back": (
        lambda x, axis_name="i": jops.shift(x, axis_name, -6, wrap=True),
        lambda blocks: np.roll(blocks, -6, 0),
    ),
    "shift out of range": (lambda x, axis_name="i": jops.shift(x, axis_name, 4), np.zeros_like),
    "halo": (
        lambda x, axis_name="i": jops.halo(x, 1, 2, 0, axis_name, value=1),
        lambda blocks: compute_expected_halo(blocks, 1, 2, constant_values=1),
    ),
    "wide halo": (
        lambda x, axis_name="i": jops.halo(x, 7, 0, -2, axis_name, wrap=True),
        lambda blocks: compute_expected_halo(blocks, 7, 0, mode="wrap"),
    ),
    "halo past the ends": (
        lambda x, axis_name="i": jops.halo(x, 4, 14, 0, axis_name, value=1),
        lambda blocks: compute_expected_halo(blocks, 4, 14, constant_values=1),
    ),
}


def map_over_devices(function):
    mesh = make_mesh("Auto", i=4)
    mapped = jax.shard_map(
        lambda x: jax.tree.map(lambda y: y[None], function(jax.tree.map(lambda y: y[0], x))),
        mesh=mesh,
        in_specs=P("i"),
        out_specs=P("i"),
    )
    return jax.jit(mapped, in_shardings=jax.NamedSharding(mesh, P("i")))


TRANSFORMS = {"shard_map": map_over_devices, "vmap": lambda f: jax.vmap(f, axis_name="i")}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", CASES)
def test_collective_supports_pytree_of_every_dtype(name, transform, x64):
    call, oracle = CASES[name]
    tree = {dtype.name: make_data((4, 3, 2), dtype) for dtype in DTYPES}
    assert_trees_equal(TRANSFORMS[transform](call)(tree), jax.tree.map(oracle, tree))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", CASES)
def test_collective_derivatives_match_oracle(name, transform):
    call, oracle = CASES[name]
    x = make_data((4, 3, 2))
    weights, basis = make_data(oracle(x).shape, seed=1), np.eye(x.size, dtype=np.float32).reshape(-1, *x.shape)
    gradient = jax.grad(lambda x: jnp.vdot(TRANSFORMS[transform](call)(x), weights))(x)
    assert_trees_equal(
        gradient, np.reshape([np.vdot(oracle(unit) - oracle(0 * unit), weights) for unit in basis], x.shape)
    )
    assert_trees_equal(jax.linear_transpose(TRANSFORMS[transform](call), x)(weights)[0], gradient)
    assert_trees_equal(jax.jvp(TRANSFORMS[transform](call), (x,), (x,))[1], oracle(x) - oracle(0 * x))


@pytest.mark.parametrize("name", CASES)
def test_collective_preserves_bit_patterns(name):
    call, oracle = CASES[name]
    bits = np.resize(np.uint32([0x80000000, 0xFFC12345, 1, 0x7F800000, 0x7F800001]), (4, 3, 2))
    assert_trees_equal(
        np.asarray(map_over_devices(call)(bits.view(np.float32))).view(np.uint32),
        oracle(bits.view(np.float32)).view(np.uint32),
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_16_bit_payload_preserves_bits_and_transposes(transform):
    bits = np.resize(np.uint16([0x8000, 0xFFC1, 1, 0x7F80, 0x7F81]), (4, 3, 2))
    x, (call, oracle) = bits.view(jnp.bfloat16), CASES["wide halo"]
    assert_trees_equal(np.asarray(TRANSFORMS[transform](call)(x)).view(np.uint16), oracle(bits))
    cotangent = jax.linear_transpose(TRANSFORMS[transform](CASES["shift"][0]), x)(jnp.ones_like(x))[0]
    assert cotangent[:, 0, 0].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("name, collective", [("recv", "all-reduce"), ("shift", "collective-permute")])
def test_payload_is_sent_once(name, collective):
    text = map_over_devices(CASES[name][0]).lower(make_data((4, 3, 2), jnp.bfloat16)).compile().as_text()
    assert text.count(f" {collective}(") == 1


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", CASES)
def test_ranks_match_axis_index(name, transform):
    (call, oracle), blocks, names = CASES[name], make_data((4, 3, 2)), ("b", "a")
    if transform == "vmap":
        mapped = jax.vmap(jax.vmap(partial(call, axis_name=names), axis_name="a"), axis_name="b")
        result = jax.lax.collapse(mapped(blocks.reshape(2, 2, 3, 2)), 0, 2)
    else:
        mesh, spec = make_mesh("Auto", a=2, b=2), P(names)
        result = jax.jit(jax.shard_map(lambda x: call(x[0], names)[None], mesh=mesh, in_specs=spec, out_specs=spec))(
            blocks
        )
    assert_trees_equal(result, oracle(blocks))


@pytest.mark.parametrize("wrap", [False, True])
def test_wide_halo_uses_logarithmic_exchange_count(wrap):
    program = jax.jit(jax.vmap(lambda x: jops.halo(x, 2000, 0, 0, "i", wrap=wrap), axis_name="i"))
    x = np.arange(1, 2501, dtype=np.int32)
    padded = np.pad(x, (2000, 0), "wrap" if wrap else "constant")
    assert_trees_equal(program(x[:, None]), np.lib.stride_tricks.sliding_window_view(padded, 2001))
    lowered_text = map_over_devices(lambda x: jops.halo(x, 2000, 0, 0, "i", wrap=wrap)).lower(x[:4, None]).as_text()
    assert lowered_text.count("collective_permute") <= 11


def test_traced_halo_value_in_list_must_be_representable():
    def pad_with_halo(value):
        return jax.vmap(lambda x: jops.halo(x, 1, 0, 0, "i", value=[value]), axis_name="i")(jnp.ones((2, 2), "uint8"))

    with expect_runtime_error("halo: value contains 300"):
        jax.jit(pad_with_halo)(300).block_until_ready()


@pytest.mark.parametrize("name", CASES)
def test_collective_exports_with_symbolic_shape(name):
    call, oracle = CASES[name]
    program = map_over_devices(call)
    types = jops.shapes.data("x", (4, 3, None), "float32")
    exported = jax.export.export(program, platforms=["cpu", "cuda", "rocm", "tpu"])(types)
    for width in (1, 5):
        x = jax.device_put(make_data((4, 3, width)), jax.NamedSharding(make_mesh("Auto", i=4), P("i")))
        assert_trees_equal(jax.export.deserialize(exported.serialize()).call(x), oracle(np.asarray(x)))


@pytest.mark.quick
def test_collectives_support_two_dimensional_mesh():
    mesh, x = make_mesh("Explicit", a=2, b=2), np.arange(4).reshape(2, 2)

    def apply_collectives(x):
        assert jops.shapes.halo(x, 1, 2, 1, "b").shape == (1, 4)
        return jops.shift(x, "a"), jops.recv(x, 0, "b", to=1), jops.shift(x, ("a", "b"), wrap=True)

    results = jax.shard_map(apply_collectives, mesh=mesh, out_specs=P("a", "b"))(
        jax.device_put(x, jax.NamedSharding(mesh, P("a", "b")))
    )
    assert [r.tolist() for r in results] == [[[0, 0], [0, 1]], [[0, 0], [0, 2]], [[3, 0], [1, 2]]]


def test_halo_value_is_differentiable():
    def compute_sum(value):
        return map_over_devices(lambda x: jops.halo(x, 1, 2, 0, "i", value=value))(jnp.ones((4, 3))).sum()

    assert jax.grad(compute_sum)(0.5) == 3


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: jops.recv(x, 4, "i"), "recv: peer=4"),
        (lambda x: jops.recv(x, 0, "i", to=-1), "recv: to=-1"),
        (lambda x: jops.recv(x, jax.lax.axis_index("i"), "i"), "recv: peer is traced"),
        (lambda x: jops.shift(x, "ring"), "shift: axis_name='ring'"),
        (lambda x: jops.halo(x, -1, 0, 0, "i"), "halo: before must be at least 0"),
        (lambda x: jops.halo(x, 1, 0, 2, "i"), "halo: axis=2"),
        (lambda x: jops.halo(x[:0], 1, 0, 0, "i"), "halo: x has shape"),
    ],
)
def test_invalid_arguments_raise(call, message, transform):
    with pytest.raises((ArgumentError, ShapeError), match=message):
        TRANSFORMS[transform](call)(make_data((4, 3, 2)))


def test_receive_infers_type_and_validates_arguments():
    receive = jops.shapes.receive
    assert receive(1, [2, 3], "int8") == jax.ShapeDtypeStruct((2, 3), np.int8)
    assert receive(0, None, "int8", dynamic_shape=True) == np.int8
    assert [jax.export.is_symbolic_dim(n) for n in receive(0, (0, 3, -1), "int8", dynamic_shape=True).shape] == [
        True,
        False,
        True,
    ]
    for arguments in (dict(peer=-1), dict(ring_id=-1), dict(shape=()), dict(shape=None), dict(shape=(2, 0))):
        with pytest.raises(ValueError, match=f"receive: {next(iter(arguments))}="):
            receive(**{"peer": 0, "shape": (2,), "dtype": "int8"} | arguments)


def test_collectives_run_across_two_processes():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "tests.two_processes", str(port)]
    workers = [subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[2]) for rank in range(2)]
    try:
        assert [worker.wait(timeout=120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
