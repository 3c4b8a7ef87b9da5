"""The shared ops: selection of their implementations, sums at the limits of a dtype, and 16-bit data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jops
from jops._common.sizes import INT32_MAX
from jops._ops.shared.cpu_helpers import MIN_MATERIALIZE_ELEMENTS
from jops._ops.shared.ops import Gather, Materialize, Scatter, ScatterRows
from tests.support import (
    assert_trees_equal,
    cpu_only,
    expect_runtime_error,
    list_selected_implementations,
    parametrize_boundaries,
)

# Selection of implementations


def make_abstract_array(*shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(
    "table_shape, is_flattened", [((8,), False), ((2, 8), True), ((2, 2**30 - 1), True), ((2, 2**30), False)]
)
def test_batched_table_is_flattened_if_int32_can_index_it(table_shape, is_flattened):
    table = make_abstract_array(*table_shape)
    indices = make_abstract_array(*table_shape[:-1], 3)
    expected_gather = "Gather.gather_from_flat_table" if is_flattened else "Gather.reference"
    expected_scatter = "Scatter.scatter_into_flat_table" if is_flattened else "Scatter.reference"
    assert list_selected_implementations(Gather(), table, indices) == {expected_gather}
    assert list_selected_implementations(Scatter(), table, indices, indices) == {expected_scatter}


@cpu_only
@pytest.mark.parametrize("length, expected", [(INT32_MAX // 2, "scatter_flat_rows"), (2**30, "reference")])
def test_scatter_rows_is_flattened_if_int32_can_index_it(length, expected):
    operands = make_abstract_array(2, length), make_abstract_array(3), make_abstract_array(2, 3, 4)
    assert list_selected_implementations(ScatterRows(1, "sum"), *operands) == {f"ScatterRows.{expected}"}


@cpu_only
@parametrize_boundaries(MIN_MATERIALIZE_ELEMENTS)
def test_materialize_uses_branch_for_large_arrays(n):
    expected = "materialize_in_branch" if n >= MIN_MATERIALIZE_ELEMENTS else "insert_optimization_barrier"
    assert list_selected_implementations(Materialize(), make_abstract_array(n)) == {f"Materialize.{expected}"}


# Sums and means


def sum_with_rolling(x, **options):
    return jops.rolling(x, 0, len(x), reduce="sum", **options)[0]


def sum_with_fold(x, **options):
    return jops.fold(jnp.diag(x)[:, ::-1], 0, **options)[len(x) - 1]


def sum_with_scatter(x, **options):
    return jops.as_strided_scatter(x[:1], x[1:], len(x) - 1, 0, reduce="sum", **options)[0]


SUM_FUNCTIONS = {"rolling": sum_with_rolling, "fold": sum_with_fold, "as_strided_scatter": sum_with_scatter}


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32"])
@pytest.mark.parametrize("op", SUM_FUNCTIONS)
@given(data=st.data())
def test_integer_sum_is_exact_or_raises(op, dtype, count, data):
    min_value = int(np.iinfo(dtype).min)
    max_value = int(np.iinfo(dtype).max)
    edge_cases = st.sampled_from([min_value, max_value, 0, 1, max_value // 2])
    elements = st.one_of(edge_cases, st.integers(min_value, max_value))
    values = data.draw(st.lists(elements, min_size=count, max_size=count))
    x = np.array(values, dtype)
    expected = sum(values)

    unchecked = SUM_FUNCTIONS[op](x, check=False)
    assert (int(unchecked) - expected) % 2 ** (8 * unchecked.itemsize) == 0
    if int(unchecked) == expected:
        assert SUM_FUNCTIONS[op](x) == unchecked
    else:
        with expect_runtime_error(f"{op}: a sum of \\w+ is {expected}, which does not fit"):
            SUM_FUNCTIONS[op](x).block_until_ready()


@pytest.mark.parametrize("last_value, overflows", [(2**31 - 1, False), (-(2**31), True)])
def test_long_cancelling_sum_raises_only_if_total_overflows(last_value, overflows):
    x = np.int32([2**31 - 1] * 70_000 + [1 - 2**31] * 70_000 + [-1, last_value])
    if overflows:
        with expect_runtime_error("does not fit int32"):
            sum_with_rolling(x).block_until_ready()
    else:
        assert sum_with_rolling(x) == last_value - 1


def test_integer_sum_with_float_result_is_exact(implementation):
    x = np.int32([2**31 - 1, -(2**31) + 2, 2**30, 2**30, 2**30])
    assert jops.rolling(x, 0, 2, reduce="sum", min_count=1).tolist() == [1, -(2**30), 2**31, 2**31]
    assert jops.rolling(x, 0, 2).tolist()[::3] == [0.5, 2**30]
    assert jops.segment_reduce(x, [2, 3], "mean").tolist() == [0.5, 2**30]
    assert jops.fold(x[:4].reshape(2, 2)[:, ::-1] * np.int32([[0, 1], [0, 0]]), 0, reduce="mean")[1] == 2**30


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("size", [2, 3, 7, 100])
def test_mean_of_extreme_constant_equals_that_constant(dtype, size, x64, implementation):
    info = jnp.finfo(dtype)
    x = np.stack([np.full(200, value, dtype) for value in (info.max, info.min, 4 * info.tiny)])
    for mean in (jops.rolling(x, 1, size), jops.fold(jops.unfold(x, 1, size), 1, reduce="mean")):
        ratio = np.asarray(mean).real.astype(float) / x[:, :1].real.astype(float)
        np.testing.assert_allclose(ratio, 1, rtol=size * float(info.eps))


# 16-bit floats


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "make_copies",
    [
        lambda x: jops.as_strided(x, 4096, 0),
        lambda x: jops.unfold(jnp.pad(x, 4095), 0, 4096),
        lambda x: jax.vmap(lambda offset: jops.as_strided(x, 1, 1, offset))(jnp.zeros(4096, int)),
        lambda x: jops.constant_pad_nd(jnp.zeros(3, x.dtype), (4096, 0), x[0]),
        lambda x: jops.full(4096, x[0]),
        lambda x: jops.repeat_interleave(x, 4096),
        lambda x: jops.repeat_interleave(jnp.pad(x, 1), [1, 4096, 2]),
    ],
)
def test_16_bit_gradients_accumulate_in_float32(make_copies, dtype, implementation):
    result, pull_back = jax.vjp(make_copies, jnp.ones(1, dtype))
    assert pull_back(jnp.ones_like(result))[0].tolist() == [4096]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "move_data",
    [
        lambda x: jops.constant_pad_nd(x, (2, 3, 1, 1)),
        lambda x: jops.as_strided(x, (256, 256), (1, 256)),
        lambda x: jops.as_strided_scatter(x, x[:200, :200], (200, 200), (300, 1), 7),
        lambda x: jops.pack(x, np.arange(256)),
        lambda x: jops.unpack(x.ravel(), np.arange(256)),
        lambda x: jops.repeat_interleave(x.ravel()[-600:], np.arange(600)),
        lambda x: jops.im2col(x[None, None], 3, padding=1),
        lambda x: jops.unfold(x, (0, 1), 3, 2, padding=1),
        lambda x: jops.set(x, None, (257, 256), (256, 1), 2),
    ],
)
def test_large_data_movement_preserves_every_16_bit_pattern(move_data, dtype):
    bits = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    actual = np.asarray(move_data(bits.view(jnp.dtype(dtype)))).view(np.uint16)
    assert_trees_equal(actual, move_data(bits))
