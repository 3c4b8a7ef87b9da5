"""Realistic workloads against other libraries. The comparisons with PyTorch run only where it is installed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal

import jops
from benchmarks.command import BENCHMARKS
from benchmarks.registry import InputGenerator

rng = np.random.default_rng(0)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def make_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_value_and_gradient_match(torch, jops_function, run_torch, x, tolerance=1e-4):
    tensor = torch.tensor(x, requires_grad=True)
    expected = run_torch(tensor)
    weights = make_normal(*expected.shape)
    expected.backward(torch.tensor(weights))
    result, pull_back = jax.vjp(jax.jit(jops_function), x)
    np.testing.assert_allclose(result, expected.detach(), rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(pull_back(weights)[0], tensor.grad, rtol=tolerance, atol=10 * tolerance)


def compute_stft(x, size, step):
    frames = jops.unfold(x, 1, size, step, padding=size // 2, padding_mode="reflect")
    return jnp.fft.rfft(frames * np.float32(signal.get_window("hann", size)))


def test_whisper_log_mel_matches_transformers():
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor()
    clip = make_normal(1, 16_000 * 7) * 0.1
    power = abs(compute_stft(jops.pad_to(clip, (None, 480_000)), 400, 160)[:, :-1]) ** 2
    log = jnp.log10(jnp.maximum(power @ np.float32(extractor.mel_filters), 1e-10))
    expected = extractor(clip[0], sampling_rate=16_000, return_tensors="np").input_features
    np.testing.assert_allclose((jnp.maximum(log, log.max() - 8).mT + 4) / 4, expected, atol=1e-4)


def test_stft_loss_and_inverse_matches_pytorch(torch):
    x = make_normal(2, 512 * 20)
    window = torch.hann_window(2048)

    def run_torch(x):
        return torch.stft(x, 2048, 512, window=window, return_complex=True)

    assert_value_and_gradient_match(
        torch, lambda x: abs(compute_stft(x, 2048, 512)).mT / 45, lambda x: run_torch(x).abs() / 45, x, 1e-3
    )
    spectrum = run_torch(torch.tensor(x)) * torch.linspace(0, 1, 1025)[:, None]
    frames = jnp.fft.irfft(spectrum.numpy().mT) * window.numpy()
    inverse = jops.fold(frames, 1, 512) / jops.fold(jnp.broadcast_to(window.numpy() ** 2, frames.shape), 1, 512)
    np.testing.assert_allclose(inverse[:, 1024:-1024], torch.istft(spectrum, 2048, 512, window=window), atol=1e-5)


@pytest.mark.parametrize("window", [8, 100, 1024])
def test_rolling_statistics_matches_numpy(window):
    x = make_normal(20_000)
    for reduce in ("mean", "max"):
        np.testing.assert_allclose(
            jops.rolling(x, 0, window, reduce=reduce), getattr(sliding_window_view(x, window), reduce)(-1), atol=1e-6
        )


@pytest.mark.parametrize(
    "shape, layout",
    [
        ((3, 512, 16), ((3, 7, 128, 16), (512 * 16, 64 * 16, 16, 1), 0)),
        ((3, 64, 128), ((3, 64, 64), (64 * 128, 127, 1), 63)),
    ],
    ids=["longformer", "relative shift"],
)
def test_attention_views_matches_pytorch(torch, shape, layout):
    assert_value_and_gradient_match(
        torch, lambda x: jops.as_strided(x, *layout), lambda x: x.as_strided(*layout), make_normal(*shape)
    )


@pytest.mark.parametrize("size, step, dilation", [(14, 14, 1), (3, 1, 1), (3, 2, 2), (16, 12, 1)])
def test_im2col_and_col2im_matches_pytorch(torch, size, step, dilation):
    functional = torch.nn.functional
    x = make_normal(2, 3, 56, 56)
    count = (56 - (size - 1) * dilation - 1) // step + 1

    def im2col(x):
        return (
            jops.unfold(x, (2, 3), size, step, dilation=dilation).transpose(0, 1, 4, 5, 2, 3).reshape(2, -1, count**2)
        )

    def col2im(columns):
        windows = columns.reshape(2, 3, size, size, count, count).transpose(0, 1, 4, 5, 2, 3)
        return jops.fold(windows, (2, 3), step, length=56, dilation=dilation)

    assert_value_and_gradient_match(torch, im2col, lambda x: functional.unfold(x, size, dilation, 0, step), x)
    assert_value_and_gradient_match(
        torch, col2im, lambda columns: functional.fold(columns, 56, size, dilation, 0, step), np.array(im2col(x))
    )


def test_blending_tiles_matches_original_image():
    image = make_normal(3, 160, 112)
    np.testing.assert_allclose(
        jops.fold(jops.unfold(image, (1, 2), 64, 48), (1, 2), 48, reduce="mean"), image, atol=1e-6
    )


def test_swin_padding_matches_pytorch(torch):
    pad = torch.nn.functional.pad
    assert_value_and_gradient_match(
        torch,
        lambda x: jops.pad_to_multiple(x, 7, (1, 2)),
        lambda x: pad(x, (0, 0, 0, 6, 0, 5)),
        make_normal(2, 30, 50, 8),
    )


def test_length_regulator_matches_pytorch(torch):
    durations = rng.integers(0, 8, (4, 32))

    def run_torch(phones):
        frames = [x.repeat_interleave(torch.tensor(counts), 0) for x, counts in zip(phones, durations, strict=True)]
        return torch.stack([torch.nn.functional.pad(x, (0, 0, 0, 256 - len(x))) for x in frames])

    regulate = jax.vmap(lambda x, counts: jops.repeat_interleave(x, counts, 0, size=256))
    assert_value_and_gradient_match(
        torch, lambda phones: regulate(phones, jnp.asarray(durations)), run_torch, make_normal(4, 32, 24)
    )


def test_grouped_query_heads_matches_pytorch(torch):
    assert_value_and_gradient_match(
        torch, lambda x: jops.repeat_interleave(x, 4, 1), lambda x: x.repeat_interleave(4, 1), make_normal(2, 3, 9, 16)
    )


def test_dlrm_interactions_matches_pytorch(torch):
    rows, cols = torch.tril_indices(27, 27, -1)
    assert_value_and_gradient_match(
        torch, lambda x: jops.pack_triangle(x, -1), lambda x: x[:, rows, cols], make_normal(8, 27, 27)
    )


@pytest.mark.parametrize(
    "counts", [rng.integers(5, 50, 3000), rng.multinomial(65_536, rng.dirichlet([0.2] * 64))], ids=["graphs", "experts"]
)
def test_pooling_by_segment_matches_numpy(counts):
    x = np.float32(rng.integers(0, 9, 100_000))
    pool = jax.jit(lambda x, n: jax.ops.segment_sum(x, jops.repeat_indices(n, size=len(x)), len(n)))
    np.testing.assert_array_equal(pool(x, counts), [part.sum() for part in np.split(x, counts.cumsum())[:-1]])


def test_sequence_packing_matches_numpy():
    lengths = rng.integers(1, 2049, 256)
    tokens = rng.integers(1, 50_000, (256, 2048))
    flat, segments = jax.jit(lambda tokens, n: (jops.pack(tokens, n, 300_000), jops.segments(n, 300_000)))(
        tokens, lengths
    )
    np.testing.assert_array_equal(
        flat[segments.mask], np.concatenate([row[:n] for row, n in zip(tokens, lengths, strict=True)])
    )
    np.testing.assert_array_equal(segments.positions[segments.mask], np.concatenate([np.arange(n) for n in lengths]))
    np.testing.assert_array_equal(jops.unpack(flat, lengths, 2048), tokens * (np.arange(2048) < lengths[:, None]))


@pytest.mark.parametrize("name", ["mixture_of_experts", "graph_attention", "advantages", "cache_decode"])
def test_whole_step_matches_stock_jax(name):
    (benchmark,) = (benchmark for benchmark in BENCHMARKS if benchmark.name == name)
    case = benchmark.make_case(InputGenerator(seed=0, scale=0.005, dtype="float32"))
    stock_function = case.jax[0] if isinstance(case.jax, list) else case.jax
    actual, expected = (jax.tree.leaves(jax.jit(function)(*case.inputs)) for function in (case.jops, stock_function))
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-4, atol=1e-5 * abs(expected_leaf).max())
