"""Strided views against the NumPy oracle: every plan and threshold, forward and backward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jops
from jops._common.layout import Layout
from jops._core.config import force_implementation
from tests import oracle
from tests.support import (
    assert_movement_matches_oracle,
    assert_trees_equal,
    cpu_only,
    list_selected_implementations,
    make_data,
    parametrize_boundaries,
)

axes = st.tuples(
    st.sampled_from([1, 2, 3, 4, 5, 19, 40]), st.sampled_from([0, 1, 1, 1, 2, 3, 4, 5, 12, 40, 45, 200, -1, -3, -40])
)
layouts = st.lists(axes, max_size=3).map(Layout.from_axes).filter(lambda layout: layout.size < 3000)

PLANS = {
    Layout((3, 4), (4, 1)): ("slice", "pad"),
    Layout((4, 3), (-1, 4)): ("transpose", "pad"),
    Layout((3, 0), (1, 1)): ("empty", "empty"),
    Layout((5, 4), (2, 1)): ("rows", "overlap-add"),
    Layout((40, 40), (1, 1)): ("rows", "overlap-add"),
    Layout((19, 3), (1, 4)): ("elements", "overlap-add"),
    Layout((3, 2, 4), (50, 0, 1)): ("rows", "pad"),
    Layout((3, 2, 4), (200, 2, 1)): ("rows", "scatter rows"),
    Layout((5, 5), (201, 200)): ("elements", "scatter elements"),
}


def assert_view_matches_oracle(layout):
    x = make_data((layout.extent + 5,))
    values = make_data(layout.shape, seed=1)
    offsets = np.int32([2, 0, 2]) + layout.negative_extent * (layout.size > 0)

    def read_views(x, offsets):
        return jax.vmap(lambda offset: jops.as_strided(x, *layout, offset))(offsets)

    @jax.jit
    def compute_results(x, values, offsets):
        view, pull_back = jax.vjp(lambda x: jops.as_strided(x, *layout, offsets[0]), x)
        views, pull_back_batch = jax.vjp(lambda x: read_views(x, offsets), x)
        added = jops.as_strided_scatter(x, values, *layout, offsets[0], reduce="sum")
        written = added if layout.has_overlap() else jops.as_strided_scatter(x, values, *layout, offsets[0])
        return view, views, pull_back(values), pull_back_batch(jnp.stack([values] * 3)), added, written

    views = [oracle.as_strided(x, *layout, offset) for offset in offsets]
    sums = [oracle.as_strided_scatter(0 * x, values, *layout, offset, "sum") for offset in offsets]
    written = x + sums[0] if layout.has_overlap() else oracle.as_strided_scatter(x, values, *layout, offsets[0])
    expected = views[0], np.stack(views), sums[0], sum(sums), x + sums[0], written
    assert_trees_equal(compute_results(x, values, offsets), expected)


def list_vjp_implementations(op, shape, *arguments):
    """The implementations that `op` and its gradient select."""

    def compute_result_and_gradient(x):
        result, pull_back = jax.vjp(lambda x: getattr(jops, op)(x, *arguments), x)
        return result, pull_back(result)

    return list_selected_implementations(compute_result_and_gradient, make_data(shape))


@pytest.mark.parametrize("layout", PLANS, ids=str)
def test_plan_matches_oracle(layout, implementation):
    assert (layout.select_read_plan(), layout.select_sum_plan()) == PLANS[layout]
    assert_view_matches_oracle(layout)


@pytest.mark.parametrize("layout", [Layout((3, 2, 4), (-2, 0, 1)), Layout((4, 3), (-1, 5)), Layout()], ids=str)
def test_reference_matches_oracle(layout):
    with force_implementation("reference"):
        assert_view_matches_oracle(layout)


@given(layouts)
def test_random_view_matches_oracle(implementation, layout):
    assert_view_matches_oracle(layout)


@pytest.mark.parametrize(
    "layout",
    [
        Layout((150, 130), (1, 150)),
        Layout((30, 1, 20, 31), (-31, 7, 930, -1)),
        Layout((31, 20, 30), (1, -930, 31)),
        Layout((70, 16, 16), (128, 16, 1)),
        Layout((70, 16, 1, 16), (-300, 16, 0, 1)),
    ],
    ids=str,
)
def test_materialized_view_matches_oracle_and_preserves_bits(layout):
    assert_view_matches_oracle(layout)
    bits = np.random.default_rng(0).integers(0, 2**16, layout.extent, np.uint16)
    offset = layout.negative_extent
    actual = np.asarray(jops.as_strided(bits.view(jnp.bfloat16), *layout, offset))
    assert np.isnan(actual.astype(np.float32)).any()
    assert_trees_equal(actual.view(np.uint16), oracle.as_strided(bits, *layout, offset))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_gradient_of_many_small_views_matches_oracle(dtype, implementation):
    x = make_data((900,), dtype)
    cotangents = list(make_data((20, 5, 8), dtype))
    offsets = range(0, 700, 35)
    _, pull_back = jax.vjp(lambda x: [jops.as_strided(x, (5, 8), (8, 1), offset) for offset in offsets], x)
    gradients = [
        oracle.as_strided_scatter(0 * x, cotangent, (5, 8), (8, 1), offset)
        for cotangent, offset in zip(cotangents, offsets, strict=True)
    ]
    assert_trees_equal(jax.jit(pull_back)(cotangents)[0], sum(gradients, 0 * x))


@pytest.mark.parametrize("offset", range(1, 12, 2))
def test_set_extends_storage_only_past_the_end(offset):
    x = np.arange(1, 7, dtype=np.int32).reshape(2, 3)
    padded = np.pad(x.ravel(), (0, 20))
    assert_trees_equal(jops.set(x, None, (2, 2), (3, -1), offset), oracle.as_strided(padded, (2, 2), (3, -1), offset))
    assert_trees_equal(jops.set(x, None, 6, 1, offset - 1), padded[offset - 1 :][:6])


def test_scatter_checks_bounds_before_searching_for_overlap():
    stride = np.random.default_rng(0).integers(10**12, 2 * 10**12, 8)
    with pytest.raises(ValueError, match="x has 10"):
        jops.as_strided_scatter(jnp.zeros(10), 1.0, (20,) * 8, stride)


def test_stride_of_size_1_axis_may_exceed_index_dtype():
    assert jops.as_strided(np.arange(3), (1, 2), (2**70, 1)).tolist() == [[0, 1]]
    assert jops.fold(jops.unfold(np.arange(3), 0, 2, 2**70), 0, 2**70, reduce="mean").tolist() == [0, 1]


# Thresholds


@parametrize_boundaries(128)
def test_materialization_thresholds_match_oracle(n):
    assert_movement_matches_oracle("as_strided", make_data((128 * n,)), (n, 128), (1, n))
    assert_movement_matches_oracle("as_strided", make_data((140 * 130,)), (n, 16, 8), (140, 8, 1))
    assert_movement_matches_oracle("as_strided", make_data((140 * 300,)), (130, 2, n), (2 * n + 9, n, 1))


@parametrize_boundaries(4)
def test_broadcast_and_sparsity_thresholds_match_oracle(n):
    assert_movement_matches_oracle("as_strided", make_data((50,)), (n, 50), (0, 1))
    assert_movement_matches_oracle("as_strided", make_data((40 * n,)), (5, 8), (8, 1))
    assert_movement_matches_oracle("as_strided", make_data((400,)), (9, 9), (n, 9 * n - 1))


@parametrize_boundaries(16, 32)
def test_overlap_add_thresholds_match_oracle(n):
    for step in (1, 2, n - 1):
        assert_movement_matches_oracle("unfold", make_data((2, 20 * n)), 1, n, step)
    assert_movement_matches_oracle("unfold", make_data((2, 40 + n - 1)), 1, 40)


@cpu_only
@pytest.mark.parametrize(
    ("name", "selecting_layout", "adjacent_layout"),
    [
        ("Transpose.materialize_transpose", ((128, 128), (1, 128)), ((127, 128), (1, 127))),
        ("View.materialize_merged_rows", ((128, 16, 8), (140, 8, 1)), ((127, 16, 8), (140, 8, 1))),
        ("View.materialize_merged_rows", ((130, 2, 127), (263, 127, 1)), ((130, 2, 128), (265, 128, 1))),
        ("View.slice_then_gather", ((3, 4), (9, 2)), ((3, 4), (9, 1))),
        ("ViewSum.scatter_separated_rows", ((3, 4), (5, 1)), ((3, 4), (4, 1))),
        ("BroadcastSum.unroll_broadcast_sum", ((4, 50), (0, 1)), ((5, 50), (0, 1))),
        ("OverlapAdd.scatter_long_rows", ((40, 32), (4, 1)), ((40, 31), (4, 1))),
        ("OverlapAdd.materialize_chunk_sums", ((40, 8), (2, 1)), ((40, 8), (1, 1))),
    ],
)
def test_cpu_threshold_selects_implementation(name, selecting_layout, adjacent_layout):
    assert name in list_vjp_implementations("as_strided", (40_000,), *selecting_layout)
    assert name not in list_vjp_implementations("as_strided", (40_000,), *adjacent_layout)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (((40, 16), (1, 1)), "OverlapAdd.add_shifted_chunks"),
        (((40, 17), (1, 1)), "OverlapAdd.reduce_gathered_chunks"),
        (((16, 40), (1, 1)), "OverlapAdd.add_shifted_rows"),
        (((17, 40), (1, 1)), "OverlapAdd.reduce_gathered_chunks"),
        (((9, 9), (4, 31)), "ViewSum.sum_by_overlap_add"),
        (((9, 9), (5, 39)), "ViewSum.sum_by_row_scatter"),
        (((4, 3), (1, 4)), "View.read_transposed_block"),
        (((4, 3), (1, 5)), "View.read_view_rows"),
    ],
)
def test_accelerator_threshold_selects_implementation(layout, expected):
    with force_implementation("accelerator"):
        assert expected in list_vjp_implementations("as_strided", (400,), *layout)


@pytest.mark.parametrize(
    "shape, step, name",
    [
        ((40, 37), 2, "reduce_gathered_chunks"),
        ((17, 100), 3, "reduce_gathered_chunks"),
        ((4096, 256), 7, "reduce_gathered_chunks"),
        ((4097, 256), 7, "reference"),
        ((4097, 256), 8, "reduce_gathered_chunks"),
    ],
)
def test_accelerator_overlap_add_of_many_terms_matches_numpy(shape, step, name):
    rows = make_data(shape)
    expected = np.zeros((shape[0] - 1) * step + shape[1], np.float32)
    np.add.at(expected, step * np.arange(shape[0])[:, None] + np.arange(shape[1]), rows)
    with force_implementation("accelerator"):
        assert f"OverlapAdd.{name}" in list_selected_implementations(lambda rows: jops.fold(rows, 0, step), rows)
        assert_trees_equal(jops.fold(rows, 0, step), expected)
