"""Invalid input raises at trace time if it is concrete. Otherwise it raises at run time, or poisons the result."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from jops.errors import ArgumentError, JopsError
from tests.support import (
    apply_shape_rule,
    assert_trees_equal,
    build_arguments,
    expect_runtime_error,
    is_poisoned,
    parametrize_cases,
    partition_arguments,
)
from tests.table import SAMPLERS, TABLE

pytestmark = pytest.mark.usefixtures("skip_llvm_optimization")


def override_sample(op, overrides):
    return build_arguments(TABLE[op].samples[0] | overrides)


@pytest.mark.quick
@parametrize_cases("trace_time_errors")
def test_invalid_static_argument_raises_in_op_and_shape_rule(op, case):
    overrides, error_type, fragment = case
    arguments = override_sample(op, overrides)
    with pytest.raises(error_type) as op_error:
        getattr(jops, op)(**arguments)
    with pytest.raises(error_type) as rule_error:
        apply_shape_rule(op, arguments)
    message = str(op_error.value)
    assert message == str(rule_error.value)
    assert message.startswith(f"{op}: ") and fragment in message.removeprefix(op)


@pytest.mark.quick
@parametrize_cases("runtime_errors")
def test_concrete_values_fail_at_trace_time(op, case):
    overrides, fragment = case
    function, traced = partition_arguments(op, override_sample(op, overrides))
    on_device = jax.device_put(traced)
    for call in (
        lambda: function(traced),
        jax.jit(lambda: function(on_device)).trace,
        lambda: apply_shape_rule(op, override_sample(op, overrides)),
    ):
        with pytest.raises(JopsError, match=f"^{op}: .*{fragment}"):
            call()


@parametrize_cases("runtime_errors")
def test_traced_values_fail_at_run_time(op, case, implementation):
    overrides, fragment = case
    function, traced = partition_arguments(op, override_sample(op, overrides))
    with expect_runtime_error(f"{op}: .*{fragment}"):
        jax.block_until_ready(jax.jit(function)(traced))


@parametrize_cases("runtime_errors", where=lambda op, case: "check" in inspect.signature(getattr(jops, op)).parameters)
def test_unchecked_eager_and_jitted_calls_agree(op, case):
    function, traced = partition_arguments(op, override_sample(op, case[0] | {"check": False}))
    result = function(traced)
    assert_trees_equal(jax.jit(function)(traced), result)
    assert is_poisoned(result) == (op in SAMPLERS)


def take_window(x, offset):
    return jops.as_strided(x, 2, 1, offset)


@pytest.mark.quick
@pytest.mark.parametrize(
    "program",
    [
        jax.vmap(take_window, (None, 0)),
        jax.grad(lambda x, offsets: take_window(x, offsets[1]).sum()),
        jax.jit(jax.grad(lambda x, offsets: jax.checkpoint(take_window)(x, offsets[1]).sum())),
        lambda x, offsets: jax.lax.map(lambda offset: take_window(x, offset), offsets),
    ],
    ids=["vmap", "grad", "checkpoint", "scan"],
)
def test_checks_survive_transformations(program):
    x = jnp.arange(5.0)
    offsets = jnp.array([1, 9, 2])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="offset=9"):
        jax.block_until_ready(program(x, offsets))
    assert jnp.isfinite(program(x, offsets % 4)).all()


@pytest.mark.parametrize(
    "call, expected",
    [
        (lambda: jops.as_strided(np.arange(5), 2, -1, 0, check=False), [1, 0]),
        (lambda: jops.as_strided(np.arange(5), 2, 1, 2**40, check=False), [3, 4]),
        (lambda: jops.pad_to([1], 3, offset=7, check=False), [0, 0, 1]),
        (lambda: jops.repeat_indices([2, -1, 3], size=4, check=False), [0, 0, 2, 2]),
        (lambda: jops.repeat_indices([1, -1, 1], check=False), [0, 2]),
        (lambda: jops.repeat_interleave([4, 5], 3, size=4, check=False), [4, 4, 4, 5]),
        (lambda: jops.segments([2, 9], 4, check=False).offsets, [0, 2, 11]),
        (lambda: jops.segments([2**31 - 1] * 3, 4, check=False).offsets, [0, *[2**31 - 1] * 3]),
        (lambda: jops.pack([[1, 2], [3, 4]], [5, 1], check=False), [1, 2, 3]),
        (lambda: jops.unpack([1, 2, 3], [2, 2], check=False), [[1, 2], [3, 0]]),
        (lambda: jops.shape_broadcast([2], [3], check=False), [3]),
        (lambda: jops.shape_broadcast([-1, 3, 1], [1, 3, 0], check=False), [1, 3, 0]),
    ],
)
def test_unchecked_call_clamps_invalid_values(call, expected, implementation):
    assert call().tolist() == expected


@pytest.mark.parametrize(
    "call, name",
    [
        (lambda n: jops.unfold(jnp.ones(9), 0, n), "size"),
        (lambda n: jops.full((2, n), 0), "shape"),
        (lambda n: jops.constant_pad_nd(jnp.ones(2), jnp.stack([n, n])), "pad"),
        (lambda n: jops.repeat_indices(n[None]), "size"),
        (lambda n: jops.unpack(jnp.ones(2), n[None]), "max_length"),
    ],
)
def test_traced_static_argument_raises(call, name):
    with pytest.raises(ArgumentError, match=f": {name} is .*traced.*Pass"):
        jax.jit(call)(2)


@pytest.mark.parametrize(
    "call, message",
    [
        (
            lambda offset: jops.as_strided(jnp.zeros((2, 8, 4)), (2, 3, 4), (32, 4, 1), offset),
            r"offset=24 puts shape=\(2, 3, 4\) with stride=\(32, 4, 1\)",
        ),
        (
            lambda offset: jops.as_strided_scatter(jnp.zeros((2, 8, 4)), 1, (2, 3, 4), (32, 4, 1), offset),
            r"offset=24 puts shape=\(2, 3, 4\) with stride=\(32, 4, 1\)",
        ),
        (lambda low: jops.randint(0, 3, low, 7), "low=24 with high=7"),
    ],
)
def test_runtime_message_shows_the_values_passed(call, message):
    with expect_runtime_error(message):
        jax.jit(call)(24).block_until_ready()
