"""`jops.checked` changes nothing but what a failed check does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jops
from jops.errors import ArgumentError
from tests.checks.wrappers import WRAPPERS

VALID_COUNTS, INVALID_COUNTS = np.int32([1, 3]), np.int32([3, 3])


def compute_total(x, counts):
    return x * jops.repeat_indices(counts, size=4).sum()


def test_arguments_keep_their_values_and_types():
    arguments = np.array([2**40]), np.int64(4), np.float64(0.1), 2, "name", None
    received = []
    jops.checked(lambda *args: received.extend(args))(*arguments)
    assert all(actual is expected for actual, expected in zip(received, arguments, strict=True))
    ids, ok = jops.checked(jops.repeat_indices)(jnp.array([1, 3]), size=np.int64(4))
    assert ids.tolist() == [0, 1, 1, 1] and ok


def test_64_bit_counts_are_not_narrowed():
    with pytest.raises(ArgumentError, match=str(2**32 + 3)):
        jops.checked(jops.segment_reduce)(jnp.arange(4.0), np.array([1, 2**32 + 3]))


def test_invalid_numpy_operand_sets_flag():
    assert not jops.checked(jops.segment_reduce)(jnp.arange(4.0), np.array([1, 4]))[1]
    assert not jops.checked(jops.as_strided)(np.arange(4), np.int64(2), 1, np.int64(3))[1]
    assert not jops.checked(jops.gaussian)(0, 2, std=np.array([1, -0.1]))[1]
    with pytest.raises(jops.errors.ShapeError, match="size"):
        jops.checked(jops.repeat_indices)(np.array([1, 1]), size=np.int64(-1))


def test_mutated_argument_must_be_returned():
    def update_state(state):
        state["total"] = compute_total(state["total"], state["counts"])
        return state["total"] + 1

    state = dict(total=jnp.ones(()), counts=jnp.array([1, 3]))
    with pytest.raises(ArgumentError, match="modifies its argument 'state' in place"):
        jops.checked(update_state)(state=state)
    (_, updated), ok = jops.checked(lambda state: (update_state(state), state))(state)
    assert updated["total"] == 3 and state["total"] == 1 and ok


def test_write_to_ref_reaches_caller():
    @jax.jit
    def add_total(ref, counts):
        ref[...] += compute_total(1.0, counts)

    ref = jax.new_ref(jnp.ones(()))
    _, ok = jops.checked(add_total)(ref, jnp.array([1, 3]))
    assert ref[...] == 4 and ok


def test_platform_dependent_keeps_its_platforms():
    def call_missing_kernel(x, counts):
        return jax.ffi.ffi_call("only_on_tpu", jax.ShapeDtypeStruct((), x.dtype))(x)

    function = jops.checked(lambda *args: lax.platform_dependent(*args, tpu=call_missing_kernel, default=compute_total))
    for call in (function, jax.jit(function)):
        assert call(jnp.ones(()), jnp.array(VALID_COUNTS)) == (3, True)
        assert not call(jnp.ones(()), jnp.array(INVALID_COUNTS))[1]


def test_jit_keeps_donation():
    x = jnp.ones(1000)
    address = x.unsafe_buffer_pointer()
    result, ok = jops.checked(jax.jit(compute_total, donate_argnums=0))(x, jnp.array(VALID_COUNTS))
    assert x.is_deleted() and result.unsafe_buffer_pointer() == address and ok


def add_total_to_carry(carry, counts):
    return compute_total(carry, counts), None


def keep_value(x, counts):
    return x


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(compute_total),
        jax.checkpoint(compute_total),
        lambda x, counts: lax.scan(add_total_to_carry, x, counts[None])[0],
        lambda x, counts: lax.cond(x > 0, compute_total, keep_value, x, counts),
    ],
    ids=["jit", "checkpoint", "scan", "cond"],
)
def test_repeated_eager_call_does_not_compile(function, compilations):
    arguments = jnp.ones(()), jnp.array(VALID_COUNTS)
    jops.checked(function)(*arguments)
    compilations.clear()
    assert jax.device_get(jops.checked(function)(*arguments)) == (3, True)
    assert compilations == []


@pytest.mark.parametrize("name", ["custom_jvp", "custom_vjp"])
def test_side_effect_in_custom_derivative_runs_once(name):
    calls = []

    def record_call(x, counts):
        jax.debug.callback(calls.append, x)
        return compute_total(x, counts)

    function = jops.checked(WRAPPERS[name](record_call))
    for call in (function, jax.jit(function), jax.value_and_grad(function, has_aux=True)):
        calls.clear()
        call(jnp.ones(()), jnp.array(VALID_COUNTS))
        jax.effects_barrier()
        assert len(calls) == 1


def test_checkpoint_keeps_closed_over_constants():
    weights = np.arange(4.0)
    function = jax.checkpoint(lambda x, counts: jax.jit(lambda: weights @ jops.repeat_indices(counts, size=4))() * x)
    assert jax.grad(jops.checked(function), has_aux=True)(1.0, jnp.array(VALID_COUNTS)) == (6, True)


def test_flax_nnx_step_that_drops_updates_raises():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    step = nnx.jit(jops.checked(lambda model, counts: compute_total(model(jnp.ones(3)), counts)))
    with pytest.raises(ArgumentError, match=r"modifies its argument 0 in place.*nnx\.update"):
        step(model, VALID_COUNTS)


def write_token(cache, token, offset):
    return jops.as_strided_scatter(cache, token, token.shape, 1, offset)


def test_poison_of_write_into_donated_buffer_touches_only_the_token():
    cache, token = jnp.zeros(2**20), jnp.ones(128)
    compiled = jax.jit(jops.checked(write_token), donate_argnums=0).lower(cache, token, 0).compile()
    assert compiled.cost_analysis()["flops"] < cache.size / 100
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes / 100
    result, ok = compiled(cache, token, cache.size)
    assert not ok and np.isnan(result[-128:]).all() and not result[:-128].any()


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("stride, reduce", [((3, 1), None), ((3, 1), "sum"), ((1, 1), "sum")])
def test_failed_scatter_poisons_only_written_elements(stride, reduce, dtype, implementation):
    x = jnp.arange(1, 9, dtype=dtype)
    result, ok = jops.checked(jops.as_strided_scatter)(x, 5, (2, 2), stride, jnp.array(-3), reduce=reduce)
    written = [0, 1, 3, 4] if stride == (3, 1) else [0, 1, 2]
    expected = x.at[np.array(written)].set(x.at[99].get(mode="fill"))
    np.testing.assert_array_equal(result, expected)
    assert not ok
