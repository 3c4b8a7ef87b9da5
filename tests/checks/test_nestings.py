"""Seeded random nestings of JAX's higher-order functions around a check, with and without `jops.checked`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jops
from tests.checks.wrappers import DIVERGENT_WRAPPERS, WRAPPERS, enable_hijax
from tests.support import expect_runtime_error, make_mesh

pytestmark = [pytest.mark.timeout(120, method="thread"), pytest.mark.usefixtures("skip_llvm_optimization")]

X = np.float32([0.1, 0.2, 0.3, 0.4])
VALID_COUNTS = np.int32([[2, 2], [1, 3], [4, 0], [0, 4]])
INVALID_COUNTS = np.int32([[2, 2], [1, 3], [3, 3], [0, 4]])


def compute_leaf(x, counts):
    """`segment_sum` drops poisoned ids, so a missed failure would give a finite value."""
    ids = jops.repeat_indices(counts, size=4)
    return jnp.sin(jax.ops.segment_sum(x * jnp.arange(4.0), ids, 2) @ jnp.array([1.0, 0.5]))


def make_nestings():
    """Each wrapper alone under `shard_map`, and then random ones. A nesting lists its wrappers from the inside out."""
    rng = np.random.default_rng(0)
    nestings = [(name, "shard_map") for name in WRAPPERS]
    for _ in range(24):
        names = rng.choice(list(WRAPPERS), 3).tolist()
        if rng.random() < 0.75:
            names.insert(rng.integers(1, 4), "shard_map")
        nestings.append(tuple(names))
    return nestings


def build_function(names):
    """A function of a scalar and of all four rows of counts. Outside `shard_map`, it reads the third row."""
    mesh = make_mesh("Auto", d=4)
    function = compute_leaf
    if "shard_map" in names:
        inner_names, names = names[: names.index("shard_map")], names[names.index("shard_map") + 1 :]
        for name in inner_names:
            function = WRAPPERS[name](function)
        inner = function

        @jax.shard_map(mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
        def run_shards(x, counts):
            return lax.psum(inner(x * (1 + lax.axis_index("d")), counts), "d")

        function = run_shards
    else:
        function = lambda x, counts: compute_leaf(x, counts[4:6])  # noqa: E731
    for name in names:
        function = WRAPPERS[name](function)
    return lambda x, counts: function(x, counts.ravel())


@pytest.mark.parametrize("use_hijax", [False, True], ids=["default", "hijax"])
@pytest.mark.parametrize("names", make_nestings(), ids="-".join)
def test_nesting_reports_every_failure_and_changes_nothing_else(names, use_hijax, caplog):
    x = np.float32(0.1)
    with enable_hijax(use_hijax):
        function = build_function(names)
        unchecked = jax.jit(jax.value_and_grad(function))
        expected = unchecked(x, VALID_COUNTS)

        @jax.jit
        def run_checked(x, counts):
            inside, inside_ok = jops.checked(jax.value_and_grad(function))(x, counts)
            (value, outside_ok), gradient = jax.value_and_grad(jops.checked(function), has_aux=True)(x, counts)
            with jops.checks("poison"):
                plain, plain_ok = jops.checked(function)(x, counts)
            return [inside, (value, gradient), (plain, gradient)], [inside_ok, outside_ok, plain_ok]

        results, flags = jax.device_get(run_checked(x, VALID_COUNTS))
        np.testing.assert_allclose(results, [expected] * 3, rtol=1e-4, atol=1e-6)
        assert flags == [True] * 3
        assert jax.device_get(run_checked(x, INVALID_COUNTS))[1] == [False] * 3

        inner_names = names[: names.index("shard_map")] if "shard_map" in names else ()
        if set(inner_names).isdisjoint(DIVERGENT_WRAPPERS):
            with expect_runtime_error("repeats add up to 6"):
                jax.block_until_ready(unchecked(x, INVALID_COUNTS))
        else:
            jax.block_until_ready(unchecked(x, INVALID_COUNTS))
            assert any(record.name == "jops" and "add up to 6" in record.message for record in caplog.records)
        np.testing.assert_array_equal(unchecked(x, VALID_COUNTS), expected)


def map_over_rows(function, mesh=None, **options):
    def run_shard(x, counts):
        return function(x[0], counts[0])[None]

    return jax.jit(
        jax.shard_map(run_shard, mesh=mesh or make_mesh("Auto", d=4), in_specs=P("d"), out_specs=P("d"), **options)
    )


@pytest.mark.parametrize("name", ["jit", "scan", "cond", "while_loop"])
def test_shard_map_without_varying_types_raises_only_outside_branches(name, caplog):
    function = map_over_rows(WRAPPERS[name](compute_leaf), check_vma=False)
    assert np.isfinite(function(X, VALID_COUNTS)).all()
    if name in DIVERGENT_WRAPPERS:
        function(X, INVALID_COUNTS).block_until_ready()
        assert "add up to 6" in caplog.text
    else:
        with expect_runtime_error("add up to 6.*shard d=2"):
            function(X, INVALID_COUNTS).block_until_ready()


@pytest.mark.parametrize("construct", ["cond", "while_loop"])
def test_branch_that_all_devices_take_raises(construct):
    def run_uniform(x, counts):
        largest = lax.pmax(counts[0], "d")
        if construct == "cond":
            return lax.cond(largest > 0, compute_leaf, lambda x, _: x, x, counts)
        return lax.fori_loop(0, largest, lambda _, carry: compute_leaf(carry, counts), x)

    with expect_runtime_error("add up to 6.*shard d=2"):
        map_over_rows(run_uniform)(X, INVALID_COUNTS).block_until_ready()


@pytest.mark.parametrize("name", ["jit", "checkpoint", "scan", "custom_jvp"])
@pytest.mark.parametrize("branch_first", [False, True])
def test_function_shared_with_divergent_branch_does_not_hang(name, branch_first):
    shared = jax.jit(WRAPPERS[name](compute_leaf))
    in_branch = WRAPPERS["cond"](shared)
    first, second = (in_branch, shared) if branch_first else (shared, in_branch)

    def run_both(x, counts):
        return second(first(x, counts), counts)

    expected = jax.vmap(run_both)(X, VALID_COUNTS)
    np.testing.assert_allclose(map_over_rows(run_both)(X, VALID_COUNTS), expected, rtol=1e-4)


def test_same_op_in_divergent_branch_does_not_stop_raising():
    with expect_runtime_error("add up to 6"):
        function = map_over_rows(lambda x, n: compute_leaf(WRAPPERS["cond"](compute_leaf)(x, n), n))
        function(X, INVALID_COUNTS).block_until_ready()


def test_pmap_of_jit_raises():
    with expect_runtime_error("add up to 6"):
        jax.pmap(jax.jit(compute_leaf), devices=jax.devices("cpu"))(X, INVALID_COUNTS).block_until_ready()


def test_nested_shard_maps_raise():
    mesh = make_mesh("Auto", d=2, e=2)
    inner = jax.shard_map(jax.vmap(jax.jit(compute_leaf)), in_specs=P("e"), out_specs=P("e"), axis_names={"e"})
    function = jax.jit(jax.shard_map(inner, mesh=mesh, in_specs=P("d"), out_specs=P("d"), axis_names={"d"}))
    np.testing.assert_allclose(function(X, VALID_COUNTS), jax.vmap(compute_leaf)(X, VALID_COUNTS), rtol=1e-5)
    with expect_runtime_error("add up to 6"):
        function(X, INVALID_COUNTS).block_until_ready()
