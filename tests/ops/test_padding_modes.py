"""`padding_mode` in `unfold`, against NumPy and PyTorch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jops
from jops.errors import ArgumentError, ShapeError
from tests import oracle
from tests.support import (
    assert_movement_matches_oracle,
    assert_trees_equal,
    cpu_only,
    list_selected_implementations,
    make_data,
)

pytestmark = pytest.mark.usefixtures("skip_llvm_optimization")
parametrize_modes = pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])


@parametrize_modes
@pytest.mark.parametrize(
    "shape, axis, size, step, padding",
    [
        ((4, 4, 4), (0, 1, 2), 2, 2, [(3, 0), (4, 4), (1, 5)]),  # both sides of the limits of a slice
        ((3, 2), 0, 4, 3, (11, 8)),
        ((1, 2), (0, 1), 3, 1, 3),
        ((5, 4, 6), (2, 0, 1), (4, 3, 3), 2, ("same", "causal", "cover")),
        ((0, 4), 1, 3, 1, 2),
    ],
)
def test_result_and_gradient_match_numpy(mode, shape, axis, size, step, padding):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    assert_movement_matches_oracle("unfold", x, axis, size, step, padding=padding, padding_mode=mode)


@pytest.mark.parametrize(
    "mode, torch_mode", [("reflect", "reflect"), ("edge", "replicate"), ("wrap", "circular"), ("constant", "constant")]
)
def test_centered_stft_matches_pytorch(mode, torch_mode):
    torch = pytest.importorskip("torch")
    x = make_data((2, 100))
    window = torch.hann_window(16)
    expected = torch.stft(torch.tensor(x), 16, 5, window=window, center=True, pad_mode=torch_mode, return_complex=True)
    frames = np.asarray(jops.unfold(x, 1, 16, 5, padding=8, padding_mode=mode))
    np.testing.assert_allclose(np.fft.rfft(frames * window.numpy()).mT, expected, atol=1e-4)


@pytest.mark.parametrize("padding", [2, 9])
def test_copies_keep_nan_payloads(padding, implementation):
    bits = np.uint16([0x7F81, 0xFFC5, 0x8000, 0x0001, 0x7FA0])
    options = dict(axis=0, size=3, padding=padding, padding_mode="reflect")
    result = jops.unfold(bits.view(jnp.bfloat16), **options)
    assert_trees_equal(np.asarray(result).view(np.uint16), oracle.unfold(bits, **options))


@parametrize_modes
def test_bfloat16_gradient_is_rounded_once(mode):
    unfold = partial(jops.unfold, axis=0, size=9, padding=(7, 20), padding_mode=mode)
    cotangent = np.random.default_rng(0).integers(0, 256, (31, 9))

    @jax.jit
    def compute_gradient(cotangent):
        return jax.linear_transpose(unfold, jnp.zeros(12, cotangent.dtype))(cotangent)[0]

    source_indices = oracle.unfold(np.arange(12), **unfold.keywords)
    expected = np.bincount(source_indices.ravel(), cotangent.ravel()).astype(jnp.bfloat16)
    assert_trees_equal(compute_gradient(cotangent.astype(jnp.bfloat16)), expected)


def test_second_derivatives_under_vmap():
    unfold = jax.vmap(partial(jops.unfold, axis=0, size=3, padding=2, padding_mode="reflect"))
    check_grads(jax.jit(unfold), (make_data((2, 4)),), 2, eps=1.0)


@parametrize_modes
@pytest.mark.parametrize("length, padding", [("n + 4", 3), ("n", 3), ("n", "same"), ("n", "cover")])
def test_symbolic_length_exports_result_and_gradient(mode, length, padding):
    options = dict(axis=0, size=5, step=2, padding=padding, padding_mode=mode)

    def compute_result_and_gradient(x):
        result, pull_back = jax.vjp(partial(jops.unfold, **options), x)
        return result, pull_back(result)[0]

    exported = jax.export.export(jax.jit(compute_result_and_gradient))(jops.shapes.data("x", length, "float32"))
    x = np.arange(1, 3 if length == "n" else 7, dtype=np.float32)
    expected = oracle.unfold(x, **options)
    copy_counts = (expected[..., None] == x).sum((0, 1))
    assert_trees_equal(exported.call(x), (expected, np.float32(x * copy_counts)))


@parametrize_modes
def test_padding_is_gathered_only_if_it_exceeds_the_axis(mode):
    def has_gather(padding):
        # A single window is a slice, so any gather belongs to the padding.
        unfold = partial(jops.unfold, axis=0, size=8 + 2 * padding, padding=padding, padding_mode=mode)
        return "stablehlo.gather" in jax.jit(unfold).lower(make_data((8,))).as_text()

    assert not has_gather(7)
    assert has_gather(9) == (mode != "edge")


def test_scalars_keys_and_unpadded_empty_axes_are_accepted():
    assert jops.unfold(7, 0, 3, padding=1, padding_mode="reflect").tolist() == [7, 7, 7]
    assert jops.unfold(np.zeros(0), 0, 3, padding="same", step=3, padding_mode="wrap").shape == (0, 3)
    keys = jax.random.split(jax.random.key(0), 3)
    windows = jops.unfold(keys, 0, 4, padding=(1, 0), padding_mode="wrap")
    assert_trees_equal(jax.random.key_data(windows)[0], np.asarray(jax.random.key_data(keys))[[2, 0, 1, 2]])


def test_traced_fill_value_and_possibly_empty_axis_raise():
    unfold = partial(jops.unfold, axis=0, size=2, padding=1, padding_mode="edge")
    with pytest.raises(ArgumentError, match="unfold: fill_value requires padding_mode='constant'"):
        jax.jit(lambda fill_value: unfold(np.ones(3), fill_value=fill_value))(0.0)
    with pytest.raises(ShapeError, match=r"unfold: .*lower bound"):
        jax.eval_shape(unfold, jops.shapes.data("x", "n - 1", "float32"))


@cpu_only
@pytest.mark.parametrize(
    "length, step, is_selected", [(2**14 - 1, 4, False), (2**14, 4, True), (2**14, 8, False), (2**23 + 1, 4, False)]
)
def test_cpu_pads_overlapping_windows_separately_between_thresholds(length, step, is_selected):
    x = jax.ShapeDtypeStruct((length,), np.float32)
    selected = list_selected_implementations(lambda x: jops.unfold(x, 0, 8, step, padding=3), x)
    assert ("PaddedUnfold.pad_before_unfolding" in selected) == is_selected
