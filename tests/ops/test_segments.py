"""The segment ops, compared with NumPy, SciPy and PyTorch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jops
from jops._core.config import force_implementation
from tests import oracle
from tests.support import assert_trees_equal, cpu_only, expect_runtime_error, list_selected_implementations, make_data

REDUCTIONS = ["sum", "mean", "max", "min", "logsumexp"]

OPERATIONS = {
    **{name: lambda module, x, lengths, name=name: module.segment_reduce(x, lengths, name) for name in REDUCTIONS},
    "softmax": lambda module, x, lengths: module.segment_softmax(x, lengths),
    "cumsum": lambda module, x, lengths: module.segment_cumsum(x, lengths),
    "reverse cumsum": lambda module, x, lengths: module.segment_cumsum(x, lengths, reverse=True),
}


@pytest.mark.parametrize("shape", [(50,), (95, 2), (96, 2), (700, 40), (40_000,)])
@given(weights=st.lists(st.sampled_from([0, 0, 1, 2, 30, 500]), min_size=7, max_size=7))
def test_random_lengths_match_oracle(implementation, shape, weights):
    lengths = np.int32(np.array(weights[:6]) * shape[0] // max(sum(weights), 1))
    x = make_data(shape)
    x[lengths.sum() :] = np.nan
    for operation in OPERATIONS.values():
        np.testing.assert_allclose(operation(jops, x, lengths), operation(oracle, x, lengths), rtol=1e-4)


@pytest.mark.parametrize("length", [3, 60])
@pytest.mark.parametrize("special_value", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("name", OPERATIONS)
def test_segment_is_independent_of_other_segments_and_tail(name, special_value, length, implementation):
    lengths = jnp.array([length, 0, length, length])
    x = make_data((3 * length + 2, 2))
    corrupted = x.copy()
    corrupted[length + 1] = special_value
    corrupted[-2:] = special_value
    compute_vjp = jax.jit(lambda x: jax.vjp(lambda x: OPERATIONS[name](jops, x, lengths), x))
    expected, expected_pull_back = compute_vjp(x)
    actual, actual_pull_back = compute_vjp(corrupted)

    cotangent = make_data(expected.shape) + 1
    cotangent[1 if name in REDUCTIONS else slice(-2, None)] = np.nan
    (actual_gradient,) = actual_pull_back(cotangent)
    (expected_gradient,) = expected_pull_back(cotangent)

    input_rows = np.r_[:length, 2 * length : len(x)]
    output_rows = np.array([0, 1, 3]) if name in REDUCTIONS else input_rows
    assert_trees_equal(actual[output_rows], expected[output_rows])
    assert_trees_equal(actual_gradient[input_rows], expected_gradient[input_rows])
    assert np.isfinite(expected_gradient).all()
    assert not actual_gradient[-2:].any()


def test_mean_is_exact_for_large_values_and_long_segments(implementation):
    actual = jops.segment_reduce(np.float32([3e38, 3e38, 2e-38]), [2, 1], "mean")
    assert actual.tolist() == np.float32([3e38, 2e-38]).tolist()
    assert jops.segment_reduce(jnp.ones(2**24 + 2**20), [2**24 + 2**20], "mean").tolist() == [1]


@pytest.mark.parametrize("op", [jops.segment_reduce, jops.segment_cumsum])
def test_integer_overflow_raises_unless_unchecked(op):
    x = np.int32([2e9, 2e9, 2e9, 2e9])
    assert op(x, [1, 1])[:2].tolist() == [2 * 10**9] * 2
    with expect_runtime_error("a sum of x is 4000000000"):
        op(x, [1, 2]).block_until_ready()
    assert op(x, [2], check=False).min() == 4 * 10**9 - 2**32


def test_max_gradient_is_split_among_ties_and_propagates_nan():
    compute_gradient = jax.grad(lambda x: jops.segment_reduce(x, [3, 2], "max").sum())
    actual = compute_gradient(jnp.array([2, 1, 2, 0, np.nan, 9]))
    np.testing.assert_array_equal(actual, [0.5, 0, 0.5, np.nan, np.nan, 0])


@pytest.mark.parametrize("reduce", REDUCTIONS[:4])
def test_result_and_gradient_match_pytorch(reduce):
    torch = pytest.importorskip("torch")
    lengths = np.random.default_rng(0).integers(1, 60, 30)
    x = torch.tensor(make_data((lengths.sum(), 5)), requires_grad=True)
    expected = torch.segment_reduce(x, reduce, lengths=torch.tensor(lengths))
    expected.sum().backward()
    actual, pull_back = jax.vjp(lambda x: jops.segment_reduce(x, lengths, reduce), x.detach().numpy())
    assert_trees_equal((actual, pull_back(jnp.ones_like(actual))), (expected.detach(), x.grad), exact=False)


def test_sum_is_accurate_for_one_huge_segment_among_short_ones(implementation):
    lengths = np.random.default_rng(0).integers(0, 3, 1_500_000).astype(np.int32)
    lengths[7] = 2**24 + 2**21
    x = np.ones(lengths.sum() + 9000, np.float32)
    x[-9000:] = np.nan
    np.testing.assert_allclose(jops.segment_reduce(x, lengths), lengths, rtol=1e-6)


@pytest.mark.parametrize("shape, segment_count", [((10**6,), 70_000), ((200_000, 16), 256)])
@pytest.mark.parametrize("mode", ["eager", "vmap", "symbolic", "repeat gradient"])
def test_long_sum_does_not_accumulate_rounding_error(shape, segment_count, mode, implementation):
    x = np.full(shape, 0.1, np.float32)
    lengths = np.ones(segment_count, np.int32)
    lengths[7] = len(x) - segment_count - 50
    sum_segments = partial(jops.segment_reduce, check=False)
    if mode == "eager":
        actual = sum_segments(x, lengths)
    elif mode == "vmap":
        actual = jax.vmap(sum_segments)(np.stack([x, x]), np.stack([np.ones_like(lengths), lengths]))[1]
    elif mode == "symbolic":
        types = jax.export.symbolic_args_specs((x, lengths), ("n, ...", "m"))
        actual = jax.export.export(jax.jit(sum_segments))(*types).call(x, lengths)
    else:
        _, pull_back = jax.vjp(lambda y: jops.repeat_interleave(y, lengths, 0, size=len(x)), x[:segment_count])
        (actual,) = pull_back(x)
    np.testing.assert_allclose(actual.reshape(segment_count, -1)[:, 0], 0.1 * lengths, rtol=1e-4)


def list_reduce_implementations(reduce, shape, segment_count):
    function = partial(jops.segment_reduce, reduce=reduce, check=False)
    types = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct((segment_count,), np.int32)
    return list_selected_implementations(function, *types)


@pytest.mark.parametrize(
    "reduce, name, selected_shape, rejected_shape, segment_count",
    [
        ("sum", "reduce_by_tree", (2**27,), (2**26,), 2**20),
        ("max", "reduce_by_tree", (2**21,), (2**21, 16), 2**17),
        ("sum", "sum_in_chunks_then_float64", (2**22 + 1,), (2**22,), 2**21),
    ],
)
def test_accelerator_reduction_is_selected_at_threshold(reduce, name, selected_shape, rejected_shape, segment_count):
    with force_implementation("accelerator"):
        assert f"SegmentReduce.{name}" in list_reduce_implementations(reduce, selected_shape, segment_count)
        assert f"SegmentReduce.{name}" not in list_reduce_implementations(reduce, rejected_shape, segment_count)


@pytest.mark.parametrize("size", [2**18, 2**18 + 1])
def test_accelerator_scan_matches_oracle_with_and_without_blocks(size):
    x = make_data((size,))
    lengths = np.int32([size // 2, 0, 17, 1, size // 3])
    with force_implementation("accelerator"):
        assert_trees_equal(jops.segment_cumsum(x, lengths), oracle.segment_cumsum(x, lengths))


@pytest.mark.parametrize("shape", [(1024,), (1025,), (70_001,), (9000, 3)])
@given(seed=st.integers(0, 99), alignment=st.sampled_from([1, 4, 32, 256]))
def test_tree_of_several_levels_matches_oracle(shape, seed, alignment):
    """Many segments make the tree deep. Most are empty, and the others start at or near the boundaries of blocks."""
    rng = np.random.default_rng(seed)
    offsets = rng.integers(0, shape[0] // alignment + 1, 40) * alignment + rng.integers(-1, 2, 40)
    lengths = np.zeros(20_000, np.int32)
    lengths[:40] = np.diff(np.sort(np.clip(offsets, 0, shape[0])), prepend=0)
    x = make_data(shape)
    with force_implementation("reduce_by_tree"):
        actual = jops.segment_reduce(x, lengths)
    assert_trees_equal(actual[:50], oracle.segment_reduce(x, lengths[:50]))


@cpu_only
@pytest.mark.parametrize("shape", [(4095,), (4096,), (4099,), (1400, 3), (130, 32)])
@pytest.mark.parametrize("name", ["sum", "max", "logsumexp", "var", "softmax"])
def test_cpu_loop_and_its_gradient_match_reference_around_block_ends(name, shape):
    operation = OPERATIONS.get(name, lambda module, x, lengths: module.segment_reduce(x, lengths, name))

    @jax.jit
    def compute_result_and_gradient(x, lengths):
        result, pull_back = jax.vjp(lambda x: operation(jops, x, lengths), x)
        return result, pull_back(make_data(result.shape) / 100)[0]

    x = np.float32(np.random.default_rng(0).normal(size=shape))
    for lengths in (np.int32([3, 0, len(x) - 9, 1, 0, 5]), np.int32([31, 32, 33, 1, 0, len(x) - 99])):
        actual = compute_result_and_gradient(x, lengths)
        np.testing.assert_allclose(actual[0], operation(oracle, x, lengths), rtol=1e-4, atol=1e-5)
        with force_implementation("accelerator"):
            np.testing.assert_allclose(actual[1], compute_result_and_gradient(x, lengths)[1], rtol=1e-4, atol=1e-5)


@cpu_only
@pytest.mark.parametrize(
    "shape, segment_count, expected",
    [
        ((6400,), 100, "evaluate_formula_serially"),
        ((6399,), 100, "reference"),
        ((2047, 2), 2, "evaluate_formula_serially"),
        ((2048, 2), 2, "reference"),
    ],
)
def test_cpu_softmax_of_rows_or_short_segments_is_fused(shape, segment_count, expected):
    selected = list_selected_implementations(jops.segment_softmax, make_data(shape), np.ones(segment_count, np.int32))
    assert f"Softmax.{expected}" in selected


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("reduce", ["sum", "prod", "max", "min"])
def test_sparse_segments_match_numpy(reduce, dtype):
    """Most segments are empty. NaN and infinity must stay in their own segment, and the tail in none."""
    rng = np.random.default_rng(0)
    lengths = np.int32((rng.random(5000) < 0.2) * rng.integers(1, 5, 5000))
    x = rng.integers(-3, 4, (2, 4999)).astype(dtype)
    if dtype == "float32":
        x[0, ::50], x[1, ::50] = np.nan, np.inf
    actual = np.asarray(jops.segment_reduce(x, lengths, reduce, axis=1, fill_value=9))
    segments = np.split(x, np.cumsum(lengths), axis=1)[:-1]
    with np.errstate(invalid="ignore"):
        expected = [getattr(np, reduce)(segment, axis=1) if segment.size else [9, 9] for segment in segments]
    np.testing.assert_array_equal(actual.T, expected)


@pytest.mark.parametrize("row_size", [7, 8, 32, 33])
@pytest.mark.parametrize("reduce", ["max", "min"])
def test_extrema_of_rows_keep_nan_in_its_segment(reduce, row_size):
    rng = np.random.default_rng(row_size)
    lengths = np.int32(rng.integers(0, 9, 200))
    x = rng.choice(np.float32([np.nan, np.inf, -np.inf, *range(-9, 9)]), (2, lengths.sum() + 3, row_size))
    actual = np.asarray(jops.segment_reduce(x, lengths, reduce, axis=1, fill_value=99))
    segments = np.split(x, np.cumsum(lengths), axis=1)[:-1]
    fill = np.full((2, row_size), 99)
    expected = [getattr(np, reduce)(segment, axis=1) if segment.size else fill for segment in segments]
    np.testing.assert_array_equal(actual, np.stack(expected, 1))


@cpu_only
@pytest.mark.parametrize(
    "reduce, shape, is_selected",
    [
        ("max", (512, 8), True),
        ("max", (511, 8), False),
        ("max", (600, 7), False),
        ("min", (600, 32), True),
        ("min", (600, 33), False),
        ("sum", (600, 16), False),
    ],
)
def test_cpu_scatters_extrema_of_rows_between_thresholds(reduce, shape, is_selected):
    reduce_segments = partial(jops.segment_reduce, reduce=reduce)
    selected = list_selected_implementations(reduce_segments, make_data(shape), np.int32([5, 7]))
    assert ("SegmentReduce.scatter_row_extrema" in selected) == is_selected


def test_long_sum_among_empty_segments_is_accurate():
    lengths = np.zeros(2**20 + 1, np.int32)
    lengths[5] = 2**20
    sums = np.asarray(jops.segment_reduce(np.full(2**20, 0.1, np.float32), lengths))
    np.testing.assert_allclose(sums, lengths * 0.1, rtol=1e-6)


@cpu_only
@pytest.mark.parametrize(
    "shape, segment_count, name",
    [
        ((4095,), 4096, "reduce_sparse_segments"),
        ((4096,), 4096, "reduce_segments_serially"),
        ((4094,), 4095, "reduce_segments_serially"),
        ((1000, 2), 4096, "reduce_segments_serially"),
    ],
)
def test_cpu_reduction_is_selected_by_sparsity(shape, segment_count, name):
    lengths = np.zeros(segment_count, np.int32)
    assert f"SegmentReduce.{name}" in list_selected_implementations(jops.segment_reduce, make_data(shape), lengths)


@cpu_only
@pytest.mark.parametrize(
    "row_size, size, name",
    [
        (1, 16, "broadcast_scalars_serially"),
        (2, 15, "reference"),
        (2, 16, "gather_with_fill_row"),
        (2, 2047, "gather_with_fill_row"),
        (2, 2048, "broadcast_tiled_rows"),
        (64, 64, "broadcast_tiled_rows"),
        (65, 64, "gather_with_fill_row"),
        (3, 2001, "gather_with_fill_row"),
    ],
)
def test_cpu_broadcast_is_selected_by_row_size_and_ratio(row_size, size, name):
    repeat = partial(jops.repeat_interleave, axis=0, size=size)
    assert f"SegmentBroadcast.{name}" in list_selected_implementations(repeat, np.ones((2, row_size)), np.int32([3, 9]))
