"""A failed check is never silent: on one device, on meshes, in artifacts and on accelerators."""

import logging
import pickle
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jops
from jops._checks import raising
from jops._core.config import force_implementation
from jops.errors import ArgumentError
from tests.support import (
    TRACEABLE_OPS,
    build_arguments,
    expect_runtime_error,
    is_poisoned,
    make_mesh,
    parametrize_cases,
    partition_arguments,
)
from tests.table import TABLE

pytestmark = [pytest.mark.timeout(120, method="thread"), pytest.mark.usefixtures("skip_llvm_optimization")]


VALID_COUNTS, INVALID_COUNTS = np.int32([[2, 2], [1, 3], [4, 0], [0, 4]]), np.int32([[2, 2], [1, 3], [3, 3], [0, 4]])

MESH_KINDS = pytest.mark.parametrize("kind", ["Auto", "Explicit"])


def compute_total(counts):
    return jops.repeat_interleave(jnp.array([1.0, 10.0]), counts, size=4).sum()


EXPECTED_TOTALS = [22, 31, 4, 40]


def shard_rows(x, mesh):
    return jax.device_put(x, NamedSharding(mesh, P(mesh.axis_names[0])))


def map_over_devices(function, mesh, **options):
    return jax.shard_map(lambda n: function(n[0])[None], mesh=mesh, in_specs=P("d"), out_specs=P("d"), **options)


def bind_invalid_case(op, case):
    return partition_arguments(op, build_arguments(TABLE[op].samples[0] | case[0]))


def is_result_poisoned(op, result):
    if op == "as_strided_scatter":
        return np.isnan(result).sum() == np.prod(TABLE[op].samples[0]["shape"])
    return is_poisoned(result)


@pytest.mark.quick
@MESH_KINDS
@pytest.mark.parametrize("mapping", ["vmap", "shard_map", "some axes manual", "one device"])
def test_invalid_batch_element_raises_and_next_call_succeeds(mapping, kind):
    mesh = make_mesh(kind, d=2, e=2) if mapping == "some axes manual" else make_mesh(kind, d=4)
    mapped, put_on_devices = (
        jax.vmap(compute_total),
        (lambda x: x) if mapping == "one device" else partial(shard_rows, mesh=mesh),
    )
    if mapping in ("shard_map", "some axes manual"):
        mapped = jax.shard_map(mapped, mesh=mesh, in_specs=P("d"), out_specs=P("d"), axis_names={"d"})
    compiled_function = jax.jit(lambda n: mapped(n).sum())
    where = {"shard_map": "element 0 of a vmap, on shard d=2", "some axes manual": "shard d=1"}.get(
        mapping, "element 2"
    )
    for _ in range(3):
        with expect_runtime_error(f"repeat_interleave: repeats add up to 6, more than size=4.*{where}"):
            compiled_function(put_on_devices(INVALID_COUNTS)).block_until_ready()
        assert compiled_function(put_on_devices(VALID_COUNTS)) == sum(EXPECTED_TOTALS)


@parametrize_cases("runtime_errors")
def test_every_check_raises_on_a_mesh(op, case):
    function, operands = bind_invalid_case(op, case)
    with expect_runtime_error(f"{op}: .*{case[1]}"):
        jax.block_until_ready(
            jax.jit(function)(jax.device_put(operands, NamedSharding(make_mesh("Explicit", d=4), P())))
        )


def test_error_shows_sharded_parameter_without_gathering_it():
    mesh, std = make_mesh("Auto", d=4), np.ones((8, 1000), np.float32)
    draw = jax.jit(lambda std: jops.gaussian(0, std.shape, std=std))
    assert "all-gather" not in draw.lower(shard_rows(std, mesh)).compile().as_text()
    std[5, 77] = -3
    with expect_runtime_error("std=-3"):
        draw(shard_rows(std, mesh)).block_until_ready()


@pytest.mark.parametrize(
    "divergent_function",
    [
        lambda n: lax.cond(lax.axis_index("d") == 2, compute_total, lambda n: 0.0 * n[0], n),
        lambda n: lax.fori_loop(0, lax.axis_index("d") // 2, lambda _, carry: carry + compute_total(n), 0.0 * n[0]),
        lambda n: lax.cond(lax.axis_index("d") == 2, jax.jit(compute_total), lambda n: 0.0 * n[0], n),
    ],
)
def test_failed_check_in_divergent_branch_logs_error_and_poisons_output(divergent_function, caplog):
    mesh = make_mesh("Auto", d=4)
    compiled_function = jax.jit(map_over_devices(lambda n: divergent_function(n) + 0 * lax.psum(n[0], "d"), mesh))
    assert np.isnan(compiled_function(shard_rows(INVALID_COUNTS, mesh))).tolist() == [False, False, True, False]
    jax.effects_barrier()
    (record,) = caplog.records
    assert record.levelname == "ERROR" and "repeats add up to 6" in record.message and "shard d=2" in record.message
    assert compiled_function(shard_rows(VALID_COUNTS, mesh))[2] == 4 and len(caplog.records) == 1


@parametrize_cases("runtime_errors")
def test_export_requires_checked_or_poison_mode(op, case):
    function, operands = bind_invalid_case(op, case)
    with pytest.raises(ArgumentError, match=rf"{op}: .*jops.checked.*poison.*check=False"):
        jax.export.export(jax.jit(function))(operands)
    result, ok = jax.export.export(jax.jit(jops.checked(function)))(operands).call(operands)
    assert is_result_poisoned(op, result) and not ok
    with jops.checks("poison"):
        assert is_result_poisoned(op, jax.export.export(jax.jit(function))(operands).call(operands))


def test_program_without_callback_support_is_rejected(disable_compilation_cache):
    with pytest.raises(ArgumentError, match=r"repeat_interleave: the run-time check of repeats .*compile-only device"):
        jax.jit(compute_total).trace(VALID_COUNTS[0]).lower(lowering_platforms=("tpu",))
    with pytest.raises(pickle.PicklingError, match="callback"):
        serialize(jax.jit(compute_total).lower(VALID_COUNTS[0]).compile())
    stored = serialize(jax.jit(jops.checked(compute_total)).lower(VALID_COUNTS[0]).compile())
    assert deserialize_and_load(*stored, execution_devices=jax.devices()[:1])(VALID_COUNTS[0]) == (22, True)


def test_mode_is_part_of_cache_key():
    compiled_function = jax.jit(compute_total)
    for _ in range(2):
        with expect_runtime_error("add up to 6"):
            compiled_function(INVALID_COUNTS[2]).block_until_ready()
        with jops.checks("poison"):
            assert np.isnan(compiled_function(INVALID_COUNTS[2]))
    with pytest.raises(ArgumentError, match=r"checks: mode must be .*mode='ignore'"):
        jops.checks("ignore")


@parametrize_cases("runtime_errors")
def test_accelerator_that_ignores_callback_error_gets_poison(op, case, monkeypatch):
    raise_requests, (function, operands) = [], bind_invalid_case(op, case)
    monkeypatch.setattr(
        raising, "_raise_or_log_error", lambda message, should_raise: raise_requests.append(should_raise)
    )
    with force_implementation("accelerator"):
        assert is_result_poisoned(op, jax.jit(function)(operands))
    assert raise_requests == [True]


@pytest.mark.parametrize(
    "function, x, invalid_argument",
    [
        (lambda x, offset: jops.as_strided(x, 2, 1, offset), np.ones(5), 9),
        (lambda x, n: jops.repeat_interleave(x, n, size=4), np.ones(2), np.array([-1, -1])),
        (lambda x, n: jops.pack(x, n, 4), np.ones((2, 3)), np.array([4, 0])),
        (lambda x, n: jops.unpack(x, n, 2), np.ones(6), np.array([1, -1])),
        (lambda src, offset: jops.as_strided_scatter(jnp.ones(5), src, 2, 1, offset)[3:], np.ones(2), 9),
        (lambda src, at: jops.as_strided_scatter(jnp.ones(5), src, 2, 1, at, reduce="sum")[3:], np.ones(2), 9),
        (lambda src, at: jops.as_strided_scatter(jnp.ones(5), src, 2, 0, at, reduce="sum")[4:], np.ones(2), 9),
        (lambda x, std: jops.gaussian(0, 3, x, std), np.ones(3), np.array([1, -1, 1])),
    ],
)
def test_poison_covers_every_derivative(function, x, invalid_argument):
    with jops.checks("poison"):
        result, pull_back = jax.vjp(lambda x: jax.jit(function)(x, invalid_argument), x)
        tangent = jax.jvp(lambda x: jax.jit(function)(x, invalid_argument), (x,), (x,))[1]
        assert is_poisoned((result, tangent, pull_back(jnp.ones_like(result))))


def test_poison_affects_only_failed_batch_element():
    window = jax.vmap(lambda x, offset: jops.as_strided(x, 2, 1, offset), (None, 0))
    with jops.checks("poison"):
        for array in jax.jvp(lambda x: window(x, jnp.array([0, 9])), (jnp.ones(4),), (jnp.ones(4),)):
            assert np.isnan(array).tolist() == [[False] * 2, [True] * 2]


def sum_windows_from(first):
    return lax.fori_loop(first, 7, lambda i, carry: carry + jops.as_strided(jnp.arange(8.0), 2, 1, i).sum(), 0.0)


def test_inactive_batch_elements_fail_only_in_raise_mode():
    start_indices = jnp.array([0, 5])
    with expect_runtime_error('offset=7 .*element 1 of a vmap.*jops.checks\\("poison"\\)'):
        jax.vmap(sum_windows_from)(start_indices).block_until_ready()
    sums, ok = jax.vmap(jops.checked(sum_windows_from))(start_indices)
    assert sums.tolist() == [49, 24] and ok.all()

    def read_if_in_bounds(x, offset):
        return lax.cond(offset < 4, lambda: jops.as_strided(x, 2, 1, offset).sum(), lambda: 0.0)

    with jops.checks("poison"):
        assert jax.vmap(sum_windows_from)(start_indices).tolist() == [49, 24]
        gradient = jax.grad(lambda x: jax.vmap(read_if_in_bounds, (None, 0))(x, start_indices).sum())(jnp.ones(5))
        assert gradient.tolist() == [1, 1, 0, 0, 0]


@jax.custom_vjp
def scale_with_custom_vjp(x, n):
    return x * compute_total(n)


scale_with_custom_vjp.defvjp(lambda x, n: (x * compute_total(n), None), lambda _, cotangent: (cotangent, None))


WRAPPED_FUNCTIONS = {
    "jit": jax.jit(compute_total),
    "grad": lambda n: jax.grad(lambda x: jops.repeat_interleave(x, n, size=4) @ jnp.arange(4.0))(1.0 * n).sum(),
    "vmap": lambda n: jax.vmap(compute_total)(jnp.stack([n[::-1] * 0, n])).sum(),
    "scan": lambda n: lax.scan(lambda carry, n: (carry + compute_total(n), carry), 0.0 * n[0], jnp.stack([n, 0 * n]))[
        0
    ],
    "cond": lambda n: lax.cond(n[0] > 0, compute_total, lambda n: 1.0 * n[0], n),
    "while": lambda n: lax.while_loop(lambda carry: carry < 50, lambda carry: carry + compute_total(n), 0.0 * n[0]),
    "its test": lambda n: lax.while_loop(lambda carry: carry < compute_total(n), lambda carry: carry + 9, 0.0 * n[0]),
    "vmap of while": lambda n: jax.vmap(lambda k: lax.fori_loop(0, k, lambda _, s: s + compute_total(n), 0.0 * n[0]))(
        n
    ).sum(),
    "checkpoint": jax.checkpoint(compute_total),
    "its grad": lambda n: jax.grad(jax.checkpoint(lambda x: jnp.sin(x * compute_total(n))))(1.0 * n[0]),
    "grad of scan": lambda n: jax.grad(lambda x: lax.scan(lambda c, _: (c * compute_total(n), None), x, length=2)[0])(
        1.0 * n[0]
    ),
    "custom_vjp": lambda n: scale_with_custom_vjp(1.0 * n[0], n),
}


@pytest.mark.parametrize("where", ["eager", "inside vmap", "around shard_map", "explicit mesh"])
@pytest.mark.parametrize("name", WRAPPED_FUNCTIONS)
def test_checked_returns_result_and_flag(name, where):
    function, mesh = WRAPPED_FUNCTIONS[name], make_mesh("Explicit" if where == "explicit mesh" else "Auto", d=4)

    def run_checked(counts):
        if where == "eager":
            return map(np.array, zip(*map(jops.checked(function), counts), strict=True))
        if where == "inside vmap":
            return jax.vmap(jops.checked(function))(counts)
        with jax.set_mesh(mesh):
            return jax.jit(jops.checked(map_over_devices(function, mesh)))(shard_rows(counts, mesh))

    results, ok = run_checked(VALID_COUNTS)
    np.testing.assert_allclose(results, [function(jnp.asarray(n)) for n in VALID_COUNTS], rtol=1e-5)
    assert ok.all() and ok.dtype == bool
    assert tuple(run_checked(INVALID_COUNTS))[1].tolist() in (False, [True, True, False, True])
    assert "callback" not in jax.jit(jops.checked(function)).lower(VALID_COUNTS[0]).as_text()


@MESH_KINDS
def test_checked_around_a_loop_of_sharded_steps(kind):
    mesh = make_mesh(kind, d=4)

    @jax.jit
    @jops.checked
    def run_steps(batches):
        return lax.map(
            lambda n: map_over_devices(compute_total, mesh)(n).sum() + jax.vmap(compute_total)(n).sum(), batches
        )

    with jax.set_mesh(mesh):
        for second, expected_ok in ((INVALID_COUNTS, False), (VALID_COUNTS, True)):
            sums, ok = run_steps(jax.device_put(np.stack([VALID_COUNTS, second]), P(None, "d")))
            assert sums[0] == 2 * sum(EXPECTED_TOTALS) and ok.shape == () and ok == expected_ok


def test_checked_takes_static_arguments_and_derivatives():
    window = jops.checked(lambda x, size, offset: jops.as_strided(x, size, 1, offset).sum())
    gradient, ok = jax.grad(window, has_aux=True)(jnp.ones(3), 2, offset=jnp.array(1))
    assert gradient.tolist() == [0, 1, 1] and ok
    assert jops.checked(jnp.sin)(0.0) == (0, True)
    scaled = jax.grad(jops.checked(scale_with_custom_vjp), has_aux=True)
    assert scaled(jnp.array(2.0), VALID_COUNTS[0]) == (1, True)


@pytest.mark.parametrize("op", TRACEABLE_OPS)
def test_op_has_one_callback_if_it_has_assertions(op):
    function, operands = partition_arguments(op, build_arguments(TABLE[op].samples[0]))
    traced = jax.jit(function).trace(operands)
    callback_count = len(re.findall(r"custom_call @\w*callback", traced.lower().as_text()))
    assert callback_count == ("jops_assert" in str(traced.jaxpr))


@pytest.mark.parametrize(
    "call, x",
    [
        (lambda offset: jops.as_strided(jnp.ones(300), 2, 1, offset), np.uint8(3)),
        (lambda offset: jops.set(jnp.ones(3), None, 2, 1, offset), np.uint32(3)),
        (lambda offset: jops.pad_to(jnp.ones(3), 300, offset=offset), np.uint8(3)),
        (lambda n: jops.segments(n, 600), np.uint8([1, 2])),
        (lambda n: jops.pack(jnp.ones((2, 255)), n, 510), np.uint8([1, 2])),
        (lambda x: jops.rolling(x, 0, 2, reduce="sum"), np.int16([1, 2])),
        (lambda value: jops.full(2, value, "float32"), np.int32(1)),
    ],
)
def test_assertion_is_omitted_when_dtypes_and_sizes_prove_it(call, x):
    assert "callback" not in jax.jit(call).lower(x).as_text()


def test_error_ends_with_message():
    with expect_runtime_error("add up to 6") as error:
        jax.jit(compute_total)(INVALID_COUNTS[2]).block_until_ready()
    assert "repeat_interleave: repeats add up to 6" in str(error.value).splitlines()[-1]


def test_import_installs_no_logging_filter():
    assert logging.getLogger("jax._src.callback").filters == []


@MESH_KINDS
def test_checked_keeps_the_shardings_of_a_jit(kind):
    mesh = make_mesh(kind, d=4)
    row_sharded, replicated = NamedSharding(mesh, P("d")), NamedSharding(mesh, P())
    step = jax.jit(jax.vmap(compute_total), in_shardings=row_sharded, out_shardings=replicated)
    counts = shard_rows(VALID_COUNTS, mesh)
    assert jops.checked(step)(counts)[0].sharding.is_fully_replicated
    for checked_step, plain_step in [
        (jops.checked(step), step),
        (jax.jit(jops.checked(step)), jax.jit(lambda n: step(n))),
    ]:
        totals, ok = checked_step(counts)
        assert totals.tolist() == EXPECTED_TOTALS and ok
        assert totals.sharding.is_equivalent_to(plain_step(counts).sharding, 1)
        assert not checked_step(shard_rows(INVALID_COUNTS, mesh))[1]


def test_checked_rejects_assertion_in_unsupported_primitive():
    def solve_system(n):
        return lax.custom_linear_solve(lambda x: x, jnp.ones(()), lambda _, b: b / compute_total(n))

    with pytest.raises(ArgumentError, match=r"checked: .*custom_linear_solve"):
        jops.checked(solve_system)(jnp.array(VALID_COUNTS[0]))
