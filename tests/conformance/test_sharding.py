"""Sharded arrays stay sharded, with no collective, on auto and explicit meshes."""

import re
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jops
from jops._core.config import force_implementation
from tests.support import (
    TRACEABLE_OPS,
    assert_matches_oracle,
    assert_trees_equal,
    build_arguments,
    make_data,
    make_mesh,
    partition_arguments,
    perturb_arguments,
    stack_arguments,
)
from tests.table import KEY, TABLE

pytestmark = pytest.mark.usefixtures("skip_llvm_optimization")

MESH_KINDS = pytest.mark.parametrize("kind", ["Auto", "Explicit"])


def run_without_collectives(function, *arguments, **options):
    with jops.checks("poison"):
        program = jax.jit(function, **options).lower(*arguments).compile()
    assert not re.findall("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter", program.as_text())
    return program(*arguments)


def make_sharding(mesh, axis):
    return NamedSharding(mesh, P(*[None] * axis, "d"))


def assert_sharded_along(array, mesh, axis):
    assert array.sharding.is_equivalent_to(make_sharding(mesh, axis), array.ndim)


@pytest.mark.quick
@MESH_KINDS
@pytest.mark.parametrize("op", [op for op in TABLE if TABLE[op].sharded])
def test_other_axes_stay_sharded(op, kind):
    sample, axis, result_axis = TABLE[op].sharded
    mesh = make_mesh(kind, d=4)
    arguments = build_arguments(sample)
    function, traced = partition_arguments(op, arguments)
    primals = {name: value for name, value in traced.items() if value.dtype == np.float32}
    primals = jax.device_put(primals, make_sharding(mesh, axis))
    eager_result = function(traced | primals)
    with jax.set_mesh(mesh):
        result = run_without_collectives(lambda values: function(traced | values), primals)
        gradient = run_without_collectives(
            lambda values, weights: jax.vjp(lambda primals: function(traced | primals), values)[1](weights)[0],
            primals,
            result,
        )
    for array in (eager_result, result):
        assert_sharded_along(array, mesh, result_axis)
        assert_matches_oracle(op, array, arguments)
    assert_sharded_along(gradient[next(iter(sample))], mesh, axis)
    assert_trees_equal(
        gradient,
        jax.vjp(lambda primals: function(traced | primals), jax.device_get(primals))[1](np.asarray(result))[0],
        exact=False,
    )


@MESH_KINDS
@pytest.mark.parametrize("transform", ["vmap", "shard_map"])
@pytest.mark.parametrize("op", TRACEABLE_OPS)
def test_batch_sharded_over_devices_needs_no_collective(op, transform, kind):
    mesh = make_mesh(kind, d=4)
    batch_elements = [perturb_arguments(TABLE[op].samples[0], variant) for variant in range(4)]
    function, traced = partition_arguments(op, batch_elements[0])
    batch = jax.device_put(stack_arguments(batch_elements, traced), make_sharding(mesh, 0))
    mapped = jax.vmap(function)
    with jax.set_mesh(mesh):
        result = run_without_collectives(
            mapped if transform == "vmap" else jax.shard_map(mapped, in_specs=P("d"), out_specs=P("d")), batch
        )
    for device, element in enumerate(batch_elements):
        assert_matches_oracle(op, jax.tree.map(itemgetter(device), jax.device_get(result)), element)


@pytest.mark.parametrize("op", TRACEABLE_OPS)
def test_partially_manual_shard_map_matches_oracle(op):
    mesh = make_mesh("Auto", d=2, e=2)
    batch_elements = [perturb_arguments(TABLE[op].samples[0], variant) for variant in range(2)]
    function, traced = partition_arguments(op, batch_elements[0])
    mapped = jax.shard_map(jax.vmap(function), mesh=mesh, in_specs=P("d"), out_specs=P("d"), axis_names={"d"})
    result = jax.device_get(
        jax.jit(mapped)(jax.device_put(stack_arguments(batch_elements, traced), make_sharding(mesh, 0)))
    )
    for device, element in enumerate(batch_elements):
        assert_matches_oracle(op, jax.tree.map(itemgetter(device), result), element)


@MESH_KINDS
def test_unfold_along_sharded_axis_matches_one_device(kind):
    mesh = make_mesh(kind, d=4)
    x = make_data((16,))
    assert_trees_equal(jops.unfold(jax.device_put(x, make_sharding(mesh, 0)), 0, 5, 2), jops.unfold(x, 0, 5, 2))


def test_gradient_of_replicated_operand_sums_over_device_offsets():
    def compute_sum(x):
        window = jax.shard_map(
            lambda x: jops.as_strided(x, 2, 1, jax.lax.axis_index("d")),
            mesh=make_mesh("Auto", d=4),
            in_specs=P(),
            out_specs=P("d"),
        )
        return window(x).sum()

    assert jax.grad(compute_sum)(jnp.ones(6)).tolist() == [1, 2, 2, 2, 1, 0]


CREATION_CALLS = {
    "uniform": lambda key, **options: jops.uniform(key, (6, 20), **options),
    "gaussian": lambda key, **options: jops.gaussian(key, (6, 20), **options),
    "truncated_gaussian": lambda key, **options: jops.truncated_gaussian(key, (6, 20), low=1, **options),
    "randint": lambda key, **options: jops.randint(key, (6, 20), 0, 99, **options),
    "full": lambda key, **options: jops.full((6, 20), key[1], **options),
    "empty": lambda key, **options: jops.empty((6, 20), **options),
    "eye": lambda key, **options: jops.eye(6, 20, **options),
    "assign_value": lambda key, **options: jops.assign_value(np.arange(120), (6, 20), **options),
}


@MESH_KINDS
@pytest.mark.parametrize("op", CREATION_CALLS)
def test_out_sharding_needs_no_collective(op, kind):
    mesh = make_mesh(kind, d=4)
    create_array = CREATION_CALLS[op]
    results = [
        create_array(KEY, out_sharding=make_sharding(mesh, 1)),
        run_without_collectives(create_array, KEY, out_shardings=make_sharding(mesh, 1)),
    ]
    with jax.set_mesh(mesh):
        results.append(run_without_collectives(partial(create_array, out_sharding=P(None, "d")), KEY))
    for result in results:
        assert_sharded_along(result, mesh, 1)
        assert_trees_equal(result, create_array(KEY), TABLE[op].is_data_movement)


@pytest.mark.parametrize("run_count, size", [(50, 200), (3000, 9000), (300_000, 400_000), (30_000, 700_000)])
def test_passing_check_of_segments_needs_one_collective(run_count, size):
    counts = jax.ShapeDtypeStruct((8, run_count), np.int32, sharding=make_sharding(make_mesh("Auto", d=4), 0))
    text = jax.jit(jax.vmap(lambda counts: jops.segments(counts, size))).lower(counts).compile().as_text()
    assert re.findall(r"(\w+)\[\] (all-\w+|collective-permute)\(", text[text.index("ENTRY") :]) == [
        ("pred", "all-reduce")
    ]
    with jops.checks("poison"):
        assert (
            "all-"
            not in jax.jit(jax.vmap(lambda counts: jops.segments(counts, size))).lower(counts).compile().as_text()
        )


def test_long_runs_expand_under_shard_map():
    mesh = make_mesh("Auto", d=4)
    counts = np.int32([[200, 0, 300], [1, 499, 0], [0, 0, 0], [400, 99, 1]])

    def repeat_ids(counts):
        return jops.repeat_indices(counts, size=500), jops.repeat_interleave(
            jnp.arange(3), counts, size=500, fill_value=3
        )

    for ids in jax.jit(jax.shard_map(repeat_ids, mesh=mesh, in_specs=P("d"), out_specs=P("d")))(counts.ravel()):
        assert_trees_equal(ids, np.int32([np.repeat(range(4), [*row, 500 - row.sum()]) for row in counts]).ravel())


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_shape_rule_sums_large_sharded_counts(kind):
    mesh = make_mesh(kind, i=4)
    counts = jax.device_put(np.full(2**18, 3, np.int32), jax.sharding.NamedSharding(mesh, jax.P("i")))
    with force_implementation("accelerator"), jax.numpy_dtype_promotion("strict"):
        assert jops.shapes.repeat_indices(counts).shape == (3 * 2**18,)
        with jax.set_mesh(mesh):
            assert jops.shapes.repeat_indices(counts).shape == (3 * 2**18,)
