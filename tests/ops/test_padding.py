"""The padding ops, on both sides of each threshold of their CPU implementations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests.support import (
    assert_movement_matches_oracle,
    cpu_only,
    list_selected_implementations,
    make_data,
    parametrize_boundaries,
)


def test_value_gradient_ignores_cotangent_of_x():
    _, pull_back = jax.vjp(lambda value: jops.constant_pad_nd(jnp.zeros(2), (1, 1), value), 0.0)
    assert pull_back(jnp.array([1, jnp.inf, 1e30, 2]))[0] == 3


@pytest.fixture
def ignore_size_threshold(monkeypatch):
    """Small arrays then select the implementations of large ones."""
    monkeypatch.setattr("jops._ops.padding.cpu.MIN_MATERIALIZE_ELEMENTS", 0)


@cpu_only
@pytest.mark.parametrize("row_count, expected", [(127, "reference"), (128, "pad_by_row_gather")])
def test_small_arrays_select_reference(row_count, expected):
    x = make_data((row_count, 128))
    assert list_selected_implementations(lambda x: jops.constant_pad_nd(x, (1, 2)), x) == {f"Pad.{expected}"}


@pytest.mark.usefixtures("ignore_size_threshold")
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.float16])
@parametrize_boundaries(16, 32, 64)
def test_pads_match_oracle_at_thresholds(n, dtype):
    assert_movement_matches_oracle("constant_pad_nd", make_data((5, n), dtype), (2, 3, 1, 1))
    assert_movement_matches_oracle("constant_pad_nd", make_data((5, 32), dtype), (n - 3, 3))
    assert_movement_matches_oracle("constant_pad_nd", make_data((3, 4, n), dtype), (0, 0, 1, 2))
    assert_movement_matches_oracle("constant_pad_nd", make_data((3, n, 3), dtype), (0, 0, 1, 2, 2, 0))
    assert_movement_matches_oracle("pad_to", make_data((5, n), dtype), (7, 2 * n), offset=(1, n // 2))


@cpu_only
@pytest.mark.usefixtures("ignore_size_threshold")
@pytest.mark.parametrize(
    "shape, dtype, pad, expected",
    [
        ((5, 31), np.float32, (2, 3), "reference"),
        ((5, 32), np.float32, (2, 3), "pad_by_row_gather"),
        ((5, 32), np.float32, (29, 3), "pad_by_row_gather"),
        ((5, 32), np.float32, (30, 3), "pad_by_slice_update"),
        ((5, 32), np.float32, (-1, 3), "reference"),
        ((5, 32), np.int16, (2, 3), "pad_by_row_gather"),
        ((5, 32), np.uint8, (2, 3), "pad_by_slice_update"),
        ((5, 32), np.uint16, (2, 3), "reference"),
        ((4, 63), np.uint8, (0, 0, 1, 2), "pad_merged_axes"),
        ((4, 64), np.uint8, (0, 0, 1, 2), "reference"),
        ((16, 3), np.int16, (0, 0, 1, 2), "pad_merged_axes"),
        ((16, 3), np.float32, (0, 0, 1, 2), "pad_merged_axes"),
        ((16, 3), np.complex64, (0, 0, 1, 2), "reference"),
    ],
)
def test_constant_pad_nd_selects_cpu_implementation(shape, dtype, pad, expected):
    actual = list_selected_implementations(lambda x: jops.constant_pad_nd(x, pad), make_data(shape, dtype))
    assert actual == {f"Pad.{expected}"}


@cpu_only
@pytest.mark.usefixtures("ignore_size_threshold")
@pytest.mark.parametrize("row_length, expected", [(31, "pad_by_slice_update"), (32, "pad_by_row_gather")])
def test_pad_to_selects_cpu_implementation(row_length, expected):
    actual = list_selected_implementations(lambda x: jops.pad_to(x, (7, 40), offset=1), make_data((5, row_length)))
    assert actual == {f"DynamicPad.{expected}"}
