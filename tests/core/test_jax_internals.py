"""Each use of JAX's internals. A failure here means that JAX has changed what `jax_internals.py` reads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jops._core.jax_internals import (
    append_jit_result,
    describe_hijax_primitive,
    get_hijax_primitive,
    get_shard_map_primitive,
    list_enclosing_equations,
    list_subjaxprs,
    register_lowering,
    split_scan_operands,
)
from jops._core.primitive import create_primitive
from tests.checks.wrappers import WRAPPERS, enable_hijax
from tests.support import cpu_only, make_mesh

pytestmark = pytest.mark.quick


def record_target(lower):
    """The `LoweringTarget` of the primitive that `lower` binds through its argument."""
    targets = []
    probe_p = create_primitive("probe", lambda x: [x], lambda x, is_batched: (probe_p.bind(x), 0))
    register_lowering(probe_p, lambda target, x: targets.append(target) or x, cacheable=False)
    lower(lambda x: probe_p.bind(x)[0])
    return targets[0]


def lower_under_shard_map(function, **options):
    mapped = jax.shard_map(function, mesh=make_mesh("Auto", d=4), in_specs=jax.P("d"), out_specs=jax.P("d"), **options)
    return jax.jit(mapped).lower(np.zeros(4, np.float32))


@cpu_only
def test_target_of_single_device_program():
    target = record_target(lambda probe: jax.jit(probe).lower(jnp.zeros(3)))
    assert target.is_cpu and target.supports_callbacks
    assert not (target.is_partitioned or target.is_export or target.has_symbolic_shapes or target.manual_axes)
    assert [aval.shape for aval in target.out_avals] == [(3,)]


def test_target_of_partitioned_program():
    x = jax.device_put(jnp.zeros(4), jax.NamedSharding(make_mesh("Auto", d=4), jax.P("d")))
    target = record_target(lambda probe: jax.jit(probe).lower(x))
    assert target.is_partitioned and target.mesh.size == 4


def test_target_of_exported_module():
    (x,) = jax.export.symbolic_args_specs([np.zeros(3, np.float32)], ["n"])
    target = record_target(lambda probe: jax.export.export(jax.jit(probe))(x))
    assert target.is_export and target.has_symbolic_shapes and not target.supports_callbacks


def test_target_of_compile_only_device():
    target = record_target(lambda probe: jax.jit(probe).trace(1.0).lower(lowering_platforms=("tpu",)))
    assert not target.is_cpu and not target.supports_callbacks


def test_target_under_shard_map():
    target = record_target(lower_under_shard_map)
    assert target.manual_axes == ("d",) and not target.is_partitioned


def test_enclosing_equations_are_found_during_lowering():
    found = []
    probe_p = create_primitive("probe", lambda x: [x], None)
    register_lowering(probe_p, lambda target, x: found.append(list_enclosing_equations()) or x, cacheable=False)
    lower_under_shard_map(jax.jit(lambda x: lax.cond(x[0] > 0, lambda x: probe_p.bind(x)[0], jnp.sin, x)))
    ((program, equations),) = found
    assert [equation.primitive for equation in program.eqns] == [get_shard_map_primitive()]
    assert [equation.primitive.name for equation in equations] == ["shard_map", "jit", "cond"]
    assert equations[0] is program.eqns[0]


def trace_equation(function, *arguments):
    (equation,) = jax.make_jaxpr(function)(*arguments).eqns
    return equation


def test_jit_parameters_have_one_entry_per_result():
    params = trace_equation(jax.jit(lambda x: (jnp.sin(x), jnp.cos(x), jnp.tan(x))), 1.0).params
    longer = trace_equation(jax.jit(lambda x: (jnp.sin(x), jnp.cos(x), jnp.tan(x), -x)), 1.0).params
    assert append_jit_result(params) | dict(jaxpr=None) == longer | dict(jaxpr=None)


@pytest.mark.parametrize(
    "function, expected",
    [
        (
            lambda x: lax.scan(lambda c, y: (c * y, None), x[0], x),
            {"ft_in", "ft_out", "jaxpr", "length", "reverse", "unroll"},
        ),
        (
            jax.shard_map(jnp.sin, mesh=jax.sharding.AbstractMesh((1,), ("d",)), in_specs=jax.P(), out_specs=jax.P()),
            {"jaxpr", "mesh", "in_specs", "out_specs", "check_vma", "newly_manual_axes"},
        ),
    ],
    ids=["scan", "shard_map"],
)
def test_rebuilt_primitives_have_no_unknown_parameters(function, expected):
    """`checked` rebuilds these through their public functions, and would drop a new parameter."""
    assert set(jax.make_jaxpr(function)(np.ones(2, np.float32)).eqns[-1].params) == expected


def test_scan_operands_are_split():
    def scan_array(scale, initial, xs):
        return lax.scan(lambda carry, x: ((carry[0] * scale, carry[1] + x), None), (initial, initial), xs)

    equation = trace_equation(scan_array, np.float32(1), np.float32(1), np.ones(2, np.float32))
    assert split_scan_operands(equation.params, "abcd") == (["a"], ["b", "c"], ["d"])


@pytest.mark.parametrize("name", ["checkpoint", "custom_jvp", "custom_vjp"])
def test_hijax_primitive_is_described(name):
    with enable_hijax(True):
        equation = trace_equation(WRAPPERS[name](lambda x, n: jnp.sin(x)), 1.0, 1)
    assert equation.primitive is get_hijax_primitive()
    assert "sin" in str(list_subjaxprs(equation))
    description = describe_hijax_primitive(equation.params)
    assert (description.checkpoint_options is not None) == (name == "checkpoint")
    assert name == "checkpoint" or description.has_custom_vjp == (name == "custom_vjp")
    np.testing.assert_allclose(description.expand(jnp.array(1.0), jnp.array(1)), [np.sin(1)], rtol=1e-6)


def test_batching_rule_receives_leading_batch_axis():
    received = []

    def batch_probe(x, is_batched):
        received.append((x.shape, is_batched))
        return [x], 0

    probe_p = create_primitive("probe", lambda x: [x], batch_probe)
    jax.vmap(probe_p.bind, 1)(jnp.zeros((2, 3)))
    assert received == [((3, 2), (True,))]
