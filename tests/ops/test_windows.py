"""`unfold`, `fold`, `im2col` and `col2im`, against NumPy and PyTorch. The random geometries also cover `rolling`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy import signal

import jops
from jops._ops.shared.cpu_helpers import MIN_ROW_COPY_LENGTH
from jops._ops.windows.accelerator import MAX_UNROLLED_TAPS
from jops._ops.windows.cpu import VECTOR_LENGTH
from tests import oracle
from tests.ops.rolling.data import make_random_walk
from tests.support import (
    assert_movement_matches_oracle,
    assert_trees_equal,
    cpu_only,
    list_selected_implementations,
    make_data,
    parametrize_boundaries,
)

PADDINGS = st.one_of(
    st.sampled_from(["same", "causal", "cover"]), st.integers(0, 3), st.tuples(*[st.integers(0, 5)] * 2)
)
# (length, size, step, dilation, padding)
PADDED_AXES = st.tuples(st.integers(7, 14), st.integers(1, 4), st.integers(1, 4), st.integers(1, 2), PADDINGS)
IMAGE_AXES = st.tuples(st.integers(7, 12), st.integers(1, 4), st.integers(1, 4), st.integers(1, 2), st.integers(0, 3))
# (count, size, step, dilation)
UNPADDED_AXES = st.tuples(st.integers(1, 5), st.sampled_from([1, 2, 3, 7]), st.integers(1, 4), st.integers(1, 3))


@given(st.lists(UNPADDED_AXES, min_size=1, max_size=2), st.permutations(range(3)))
def test_random_windows_match_oracle(implementation, geometry, permutation):
    axes = permutation[: len(geometry)]
    counts, sizes, steps, dilations = zip(*geometry, strict=True)
    shape = [2, 2, 2]
    for i, axis in enumerate(axes):
        shape[axis] = (counts[i] - 1) * steps[i] + (sizes[i] - 1) * dilations[i] + 1 + (steps[i] > 2)
    x = make_data(shape)
    options = dict(axis=axes, step=steps, dilation=dilations)
    windows = oracle.unfold(x, size=sizes, **options)
    lengths = [shape[axis] for axis in axes]

    def apply_ops(module, x, windows):
        folds = [module.fold(windows, length=lengths, reduce=reduce, **options) for reduce in ("sum", "mean")]
        statistics = [module.rolling(x, size=sizes, reduce=reduce, **options) for reduce in ("mean", "max", "min")]
        return module.unfold(x, size=sizes, **options), folds, statistics

    assert_trees_equal(jax.jit(partial(apply_ops, jops))(x, windows), apply_ops(oracle, x, windows), exact=False)


@settings(max_examples=20)
@given(st.lists(PADDED_AXES, min_size=1, max_size=2))
def test_random_paddings_match_oracle(implementation, geometry):
    length, size, step, dilation, padding = zip(*geometry, strict=True)
    x = make_data((2, *length))
    options = dict(axis=tuple(range(1, x.ndim)), step=step, dilation=dilation, padding=padding)

    def apply_ops(module, x):
        windows = module.unfold(x, size=size, fill_value=3, **options)
        folds = [
            module.fold(windows, length=length, reduce=reduce, weights=weights, **options)
            for reduce in ("sum", "mean")
            for weights in (None, make_data(size) + 1)
        ]
        statistics = [module.rolling(x, size=size, reduce=reduce, **options) for reduce in ("mean", "max", "var")]
        return windows, folds, statistics

    assert_trees_equal(jax.jit(partial(apply_ops, jops))(x), apply_ops(oracle, x), exact=False)


@pytest.mark.parametrize("padding", [(200, 200), "causal", "cover", (0, 900), (450, 0)])
def test_unfold_of_long_padded_frames_matches_oracle(padding):
    x = make_data((3, 20_011))
    options = dict(axis=1, size=400, step=160, padding=padding, fill_value=9)
    assert_trees_equal(jops.unfold(x, **options), oracle.unfold(x, **options))


@pytest.mark.parametrize("padding", ["same", "causal", "cover"])
def test_empty_axis_has_no_windows(padding):
    assert jops.unfold(np.zeros((0, 2)), 0, 3, padding=padding).shape == (0, 2, 3)
    assert jops.rolling(np.zeros(0), 0, 30, padding=padding, reduce="var").shape == (0,)


def test_weighted_mean_of_tiles_reconstructs_image():
    image = make_random_walk(3, 300, 451)
    taper = np.outer(*[np.hanning(130)[1:-1]] * 2)
    tiles = jops.unfold(image, (1, 2), 128, 96, padding="cover")
    blended = jops.fold(tiles, (1, 2), 96, length=(300, 451), padding="cover", reduce="mean", weights=taper)
    np.testing.assert_allclose(blended, image, rtol=1e-5)


def test_fold_is_differentiable_in_weights(x64):
    def blend_windows(windows, weights):
        return jops.fold(windows, axis=0, step=2, reduce="mean", weights=weights)

    check_grads(blend_windows, (np.float64(make_data((3, 4))), np.array([1.0, 3, 2, 0.5])), order=2)


@pytest.mark.parametrize("size", [3, 17, 41])
def test_fold_of_interleaved_bools_matches_oracle(size, implementation):
    windows = make_data((2, size), bool)
    assert_trees_equal(jops.fold(windows, 0, size, dilation=2), oracle.fold(windows, 0, size, dilation=2))


@settings(max_examples=15)
@given(st.tuples(IMAGE_AXES, IMAGE_AXES))
def test_im2col_and_col2im_match_pytorch(geometry):
    torch = pytest.importorskip("torch")
    shape, size, step, dilation, padding = zip(*geometry, strict=True)
    x = make_data((2, 3, *shape))
    columns = torch.nn.functional.unfold(torch.tensor(x), size, dilation, padding, step)
    assert_trees_equal(jops.im2col(x, size, step, dilation=dilation, padding=padding), columns.numpy())
    image = jops.col2im(columns, shape, size, step, dilation=dilation, padding=padding)
    assert_trees_equal(image, torch.nn.functional.fold(columns, shape, size, dilation, padding, step).numpy())


def test_weighted_fold_matches_pytorch_istft():
    torch = pytest.importorskip("torch")
    window = np.float32(signal.get_window("hann", 512))
    waveform = torch.tensor(make_random_walk(4000, mean=0))
    spectrum = torch.stft(waveform, 512, 128, window=torch.tensor(window), return_complex=True)
    spectrum *= torch.linspace(0, 1, 257)[:, None]
    frames = jnp.fft.irfft(spectrum.numpy().T) / np.where(window, window, 1)
    actual = jops.fold(frames, 0, 128, padding=256, weights=window**2, reduce="mean")
    np.testing.assert_allclose(actual, torch.istft(spectrum, 512, 128, window=torch.tensor(window)), atol=1e-5)


# Thresholds


@parametrize_boundaries(MIN_ROW_COPY_LENGTH)
def test_tiles_match_oracle(n):
    assert_movement_matches_oracle("unfold", make_data((2, 50, 3 * n)), (1, 2), (7, n), (3, n + 2))
    assert_movement_matches_oracle("unfold", make_data((3 * n, 2, 3 * n)), (0, 2), n, 11, padding="cover")
    assert_movement_matches_oracle("unfold", make_data((3 * n, 3 * n)), (1, 0), n, 11)
    for dtype in (np.float16, np.uint8, np.bool_):
        tiles = make_data((2, 3, 4, 5, n), dtype)
        assert_trees_equal(jops.fold(tiles, (1, 2), (2, 20)), oracle.fold(tiles, (1, 2), (2, 20)))


@cpu_only
@parametrize_boundaries(MIN_ROW_COPY_LENGTH)
def test_tiles_with_long_rows_are_scattered(n):
    selected = list_selected_implementations(lambda x: jops.fold(x, (1, 2), (2, 20)), make_data((2, 3, 4, 5, n)))
    assert ("Fold.scatter_tiles" if n >= MIN_ROW_COPY_LENGTH else "Fold.reference") in selected


@parametrize_boundaries(VECTOR_LENGTH)
def test_patches_match_oracle(n):
    assert_movement_matches_oracle("unfold", make_data((2, 3 * n, 2 * n)), (1, 2), n, n)


@cpu_only
@parametrize_boundaries(VECTOR_LENGTH)
def test_patches_with_partial_vectors_are_gathered(n):
    def unfold_and_fold(x):
        return jops.fold(jops.unfold(x, (1, 2), n, n), (1, 2), n)

    selected = list_selected_implementations(unfold_and_fold, make_data((2, 3 * n, 2 * n)))
    if n == VECTOR_LENGTH:
        assert {"Unfold.reference", "Fold.reference"} <= selected
    else:
        assert {"Unfold.gather_patches", "Fold.interleave_patches"} <= selected


@cpu_only
@parametrize_boundaries(MAX_UNROLLED_TAPS)
def test_columns_with_few_taps_are_unrolled(n):
    def unfold_and_fold(x):
        return jops.col2im(jops.im2col(x, n), (40,), n)

    selected = list_selected_implementations(unfold_and_fold, make_data((1, 2, 40)))
    if n <= MAX_UNROLLED_TAPS:
        assert {"Unfold.gather_columns", "Fold.add_shifted_taps"} <= selected
    else:
        assert {"Unfold.reference", "Fold.reference"} <= selected
