"""Conversion and validation of the argument types that users pass."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from jops.errors import ArgumentError
from tests.support import TRACEABLE_OPS, assert_matches_oracle, assert_trees_equal, build_arguments, get_traceable_names
from tests.table import COLLECTIVES, TABLE


def convert_to_jax(value):
    if type(value) in (int, tuple):
        return jnp.array(value, np.int32)
    return jnp.asarray(value) if isinstance(value, np.ndarray) else value


CONVERTERS = {
    "lists": lambda value: list(value) if isinstance(value, tuple) else value,
    "numpy": lambda value: np.array(value, np.int16)[()] if type(value) in (int, tuple) else value,
    "jax": convert_to_jax,
}


@pytest.mark.parametrize("container", CONVERTERS)
@pytest.mark.parametrize("op", TABLE)
def test_arguments_accept_lists_and_numpy_and_jax_arrays(op, container):
    arguments = build_arguments(TABLE[op].samples[0])
    converted = {name: CONVERTERS[container](value) for name, value in arguments.items()}
    assert_matches_oracle(op, getattr(jops, op)(**converted), arguments)
    assert_matches_oracle(op, jax.jit(lambda: getattr(jops, op)(**converted))(), arguments)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    "value, dtype, expected",
    [
        (-2.9, "int8", -2),
        (255.9, "uint8", 255),
        (-0.9, "uint8", 0),
        (0.1, bool, True),
        (np.nan, bool, True),
        (65519.0, "float16", 65504),
        (np.inf, "float16", np.inf),
        (-(2.0**31), "int32", -(2**31)),
    ],
)
def test_fill_values_are_cast(value, dtype, expected, is_traced):
    fill = jax.jit(jops.full, static_argnums=(0, 2)) if is_traced else jops.full
    assert_trees_equal(fill((), value, dtype), np.array(expected, dtype))


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    "value, dtype",
    [
        (256.0, "uint8"),
        (-1, "uint8"),
        (2.0**31, "int32"),
        (np.inf, "int8"),
        (65520.0, "float16"),
        (70000, "float16"),
        (np.inf, "float8_e4m3fn"),
        (500, "float8_e4m3fn"),
        (1j, "float32"),
    ],
)
def test_unrepresentable_fill_value_raises(value, dtype, is_traced):
    fill = jax.jit(jops.full, static_argnums=(0, 2)) if is_traced else jops.full
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="full: value"):
        fill((), value, dtype).block_until_ready()


def test_64_bit_input_is_narrowed_or_raises():
    assert jops.unfold(np.arange(3), 0, 3).dtype == np.int32
    for x in (np.array([2**31]), np.array([1e300])):
        with pytest.raises(ArgumentError, match=r"unfold: x contains .*x64"):
            jops.unfold(x, 0, 1)


def test_cached_call_distinguishes_arguments_that_compare_equal():
    x = jnp.ones(2)
    assert not np.signbit(jops.constant_pad_nd(x, (1, 0), 0.0)[0])
    assert np.signbit(jops.constant_pad_nd(x, (1, 0), -0.0)[0])
    for pad in ((1.0, 0), (True, 0)):
        with pytest.raises(ArgumentError):
            jops.constant_pad_nd(x, pad, 0.0)
    pairs = (x, x), (x, 2 * x), (x, 3 * x), (4 * x, None), (5 * x, None)
    assert [jops.set(a, b, 1).item() for a, b in pairs] == [1, 2, 3, 4, 5]
    with jax.enable_x64():
        assert jops.full(1, 1.0).dtype == np.float64
    assert jops.full(1, 1.0).dtype == np.float32


def test_lists_may_contain_tracers():
    assert jax.jit(lambda a: jops.assign_value([a, 2.5], 2, "int8"))(1.5).tolist() == [1, 2]
    assert jax.jit(lambda a: jops.repeat_indices([a, 2], size=3))(1).tolist() == [0, 1, 1]
    assert jax.jit(lambda a: jops.pad_to(jnp.ones((1, 1)), (1, 2), offset=(0, a)))(1).tolist() == [[0, 1]]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.dtype("int8"), float])
@pytest.mark.parametrize(
    "call",
    [
        lambda dtype: jops.uniform(0, 2, dtype),
        lambda dtype: jops.gaussian(0, 2, dtype),
        lambda dtype: jops.truncated_gaussian(0, 2, dtype),
        lambda dtype: jops.randint(0, 2, 5, dtype),
        lambda dtype: jops.full(2, dtype),
    ],
)
def test_positional_dtype_in_jax_random_order_raises(call, dtype):
    with pytest.raises(ArgumentError, match="Pass a dtype by keyword"):
        call(dtype)


def test_tensor_without_numpy_conversion_raises():
    torch = pytest.importorskip("torch")
    for x in (torch.ones(2, requires_grad=True), torch.ones(2, dtype=torch.bfloat16)):
        with pytest.raises(jops.errors.DTypeError, match=r"unfold: x cannot be read .*from_dlpack"):
            jops.unfold(x, 0, 1)
        assert jops.unfold(jnp.from_dlpack(x.detach()), 0, 2).tolist() == [[1, 1]]


BOOLEAN_PARAMETERS = [
    (op, name)
    for op in [*TABLE, *COLLECTIVES]
    for name, parameter in inspect.signature(getattr(jops, op)).parameters.items()
    if isinstance(parameter.default, bool)
]

COLLECTIVE_ARGUMENTS = {
    "shift": dict(x=np.ones(2), axis_name="i"),
    "halo": dict(x=np.ones(2), before=1, after=1, axis=0, axis_name="i"),
}


@pytest.mark.parametrize("op, name", BOOLEAN_PARAMETERS)
def test_boolean_parameter_takes_only_booleans(op, name):
    arguments = COLLECTIVE_ARGUMENTS.get(op) or build_arguments(TABLE[op].samples[0])

    def trace_call(value):
        call = jax.vmap(lambda: getattr(jops, op)(**arguments | {name: value}), axis_name="i", axis_size=2)
        return str(jax.make_jaxpr(call)())

    for value in ("no", "", None, 2, 0.5, [False], np.array([True, False])):
        requirement = "one of" if name == "truncate" and isinstance(value, str) else "a bool"
        with pytest.raises(ArgumentError, match=f"{op}: {name} must be {requirement}"):
            trace_call(value)
    assert {trace_call(value) for value in (1, np.True_, jnp.array(True))} == {trace_call(True)}


@pytest.mark.parametrize("op", TRACEABLE_OPS)
def test_masked_array_is_rejected(op):
    arguments = build_arguments(TABLE[op].samples[0])
    for name in get_traceable_names(TABLE[op].samples[0]):
        with pytest.raises(ArgumentError, match=rf"{op}: {name} is a masked array"):
            getattr(jops, op)(**arguments | {name: np.ma.array(arguments[name], mask=True)})


def test_masked_array_is_rejected_in_lists_and_accepted_without_masked_elements():
    masked = np.ma.array([1, 999, 3], mask=[0, 1, 0])
    for call in (
        lambda: jops.rolling([masked], 1, 2),
        lambda: jops.from_sequences([masked]),
        lambda: jops.empty(masked),
    ):
        with pytest.raises(ArgumentError, match=r"masked array.*filled\(np.nan\)"):
            call()
    assert jops.rolling(np.ma.array([1.0, 3.0]), 0, 2).tolist() == [2]


UNUSUAL_VALUES = [(), [[]], None, "a", -1, 1.5, 2**40, 2**70, (1, 2, 3, 4, 5), np.zeros((2, 2), int), {}]


@pytest.mark.parametrize("op", TABLE)
def test_unusual_argument_gives_a_result_or_a_jops_error(op):
    arguments = build_arguments(TABLE[op].samples[0])
    failures = []
    for name in inspect.signature(getattr(jops, op)).parameters:
        for value in UNUSUAL_VALUES:
            try:
                jax.jit(jops.checked(partial(getattr(jops, op), **arguments | {name: value}))).lower()
            except jops.errors.JopsError:
                pass
            except Exception as error:
                failures.append(f"{name}={value!r}: {error!r:.200}")
    assert failures == []


def test_window_ops_accept_empty_axis_tuple():
    assert jops.rolling(1.0, (), 2).tolist() == 1
    assert jops.rolling([1, 2], (), 2, reduce="var").tolist() == [0, 0]
    assert jops.col2im(np.ones((2, 3, 1)), (), 2).shape == (2, 3)
