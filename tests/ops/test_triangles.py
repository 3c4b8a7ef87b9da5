"""The triangle ops, compared with NumPy."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from jops._common.triangle import Triangle
from jops._ops.triangles.indexing import compute_relative_rows
from tests import oracle
from tests.support import (
    assert_movement_matches_oracle,
    assert_trees_equal,
    cpu_only,
    list_selected_implementations,
    make_data,
    parametrize_boundaries,
)


@pytest.mark.parametrize("upper", [False, True])
def test_small_triangles_match_oracle(upper, implementation):
    def compute_results(module):
        compute_indices = module.triu_indices if upper else module.tril_indices
        results = []
        for rows, cols, offset in itertools.product((0, 1, 5), (0, 1, 4), (-5, -2, 0, 1, 4)):
            flat = module.pack_triangle(make_data((rows, cols)) + 1, offset, upper=upper)
            matrix = module.unpack_triangle(flat, rows, cols, offset, upper=upper)
            results += [compute_indices(rows, cols, offset), flat, matrix]
        return results

    assert_trees_equal(jax.jit(lambda: compute_results(jops))(), compute_results(oracle))


@pytest.mark.parametrize("rows, cols, offset", [(3001, 3001, 0), (4000, 700, -9), (900, 5000, 3000), (3_000_001, 3, 0)])
def test_large_triangle_indices_match_numpy(rows, cols, offset):
    assert_trees_equal(jops.tril_indices(rows, cols, offset), np.int32(np.tril_indices(rows, offset, cols)))
    assert_trees_equal(jops.triu_indices(rows, cols, offset), np.int32(np.triu_indices(rows, offset, cols)))


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("rows, offset", [(513, 0), (700, -9), (700, 9), (40, 500), (1100, -520)])
def test_pack_triangle_with_long_rows_matches_oracle(rows, offset, upper):
    x = make_data((2, rows, 513))
    pack_matrix = partial(jops.pack_triangle, offset=offset, upper=upper)
    expected = oracle.pack_triangle(x, offset, upper=upper)
    assert_trees_equal(pack_matrix(x[0]), expected[0])
    assert_trees_equal(jax.vmap(pack_matrix)(x), expected)


def test_indices_are_exact_in_corner_of_huge_matrix():
    n = 2**31 - 1
    assert jops.tril_indices(n, n, 2 - n).tolist() == [[n - 2, n - 1, n - 1], [0, 0, 1]]
    assert jops.triu_indices(n, n, n - 2).tolist() == [[0, 0, 1], [n - 2, n - 1, n - 1]]


@pytest.mark.parametrize("offset", [0, 9000])
def test_relative_rows_are_exact_up_to_largest_triangle(offset):
    triangle = Triangle.from_offset(65535 - offset, 65535, offset, upper=False)
    rows = np.arange(1, triangle.rows)
    row_starts = rows * (rows + 2 * offset + 1) // 2
    packed_indices = jnp.asarray(np.uint32([row_starts - 1, row_starts]))
    assert_trees_equal(compute_relative_rows(triangle, packed_indices), np.uint32([rows - 1, rows]))


@parametrize_boundaries(512)
def test_pack_triangle_matches_oracle_at_threshold(n):
    assert_movement_matches_oracle("pack_triangle", make_data((n, n)))


@cpu_only
@pytest.mark.parametrize(
    "shape, expected",
    [
        ((511, 511), "pack_with_tiled_indices"),
        ((512, 512), "pack_rows_sequentially"),
        ((511, 512), "pack_with_tiled_indices"),
        ((2, 512, 512), "pack_with_shared_indices"),
    ],
)
def test_pack_triangle_selects_cpu_implementation(shape, expected):
    actual = list_selected_implementations(jops.pack_triangle, jax.ShapeDtypeStruct(shape, np.float32))
    assert actual == {f"PackTriangle.{expected}"}


@cpu_only
@pytest.mark.parametrize("cols, expected", [(3, "unpack_by_row_gather"), (4, "reference")])
def test_unpack_triangle_gathers_rows_only_with_full_row(cols, expected):
    actual = list_selected_implementations(lambda flat: jops.unpack_triangle(flat, 3, cols), make_data((6,)))
    assert actual == {f"UnpackTriangle.{expected}"}
