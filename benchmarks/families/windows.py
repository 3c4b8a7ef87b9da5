import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

import jops
from benchmarks.families.views import compute_flat_indices
from benchmarks.libraries import bottleneck, pandas, torch
from benchmarks.registry import FLOAT_DTYPES, Case, register_benchmark

# Each is (size, step).
FRAME_VARIANTS = dict(whisper=(400, 160), stft=(2048, 512), short=(7, 1), dense=(256, 3))
# Each is (size, step, side_length, plane_count).
IMAGE_VARIANTS = dict(patch14=(14, 14, 224, 48), patch16=(16, 16, 224, 48), conv3=(3, 1, 56, 128))


def draw_frame_sizes(generator, size, step):
    clip_count = generator.draw_size(4, 0.5)
    return clip_count, generator.draw_size(4_000_000 / size / clip_count, min_size=2), size, step


def draw_image_sizes(generator, size, step, side_length, plane_count):
    side_length = 2 * size if generator.is_small else side_length
    return generator.draw_size(plane_count), side_length, (side_length - size) // step + 1, size, step


@register_benchmark("unfold", "frames", **FRAME_VARIANTS)
def make_frames_case(generator, variant):
    clip_count, window_count, size, step = draw_frame_sizes(generator, *variant)
    return Case(
        (generator.draw_array(clip_count, (window_count - 1) * step + size),),
        lambda x: jops.unfold(x, 1, size, step),
        lambda x: x[:, compute_flat_indices((window_count, size), (step, 1), 0)],
        lambda x: sliding_window_view(x, size, 1)[:, ::step].copy(),
        lambda x: x.unfold(1, size, step).contiguous(),
    )


@register_benchmark("unfold", "windows", **IMAGE_VARIANTS)
def make_windows_case(generator, variant):
    plane_count, side_length, window_count, size, step = draw_image_sizes(generator, *variant)

    def run_stock(x):
        if size == step:
            return x.reshape(plane_count, window_count, size, window_count, size).transpose(0, 1, 3, 2, 4)
        return x.reshape(plane_count, -1)[
            :,
            compute_flat_indices(
                (window_count, window_count, size, size), (side_length * step, step, side_length, 1), 0
            ),
        ]

    return Case(
        (generator.draw_array(plane_count, side_length, side_length),),
        lambda x: jops.unfold(x, (1, 2), size, step),
        run_stock,
        lambda x: sliding_window_view(x, (size, size), (1, 2))[:, ::step, ::step].copy(),
        lambda x: x.unfold(1, size, step).unfold(2, size, step).contiguous(),
    )


@register_benchmark("fold", "overlap_add", dtypes=FLOAT_DTYPES, **FRAME_VARIANTS)
def make_overlap_add_case(generator, variant):
    clip_count, window_count, size, step = draw_frame_sizes(generator, *variant)
    length = (window_count - 1) * step + size
    return Case(
        (generator.draw_array(clip_count, window_count, size),),
        lambda windows: jops.fold(windows, 1, step),
        lambda windows: (
            jnp.zeros((clip_count, length), windows.dtype)
            .at[:, compute_flat_indices((window_count, size), (step, 1), 0)]
            .add(windows)
        ),
        None,
        lambda windows: torch.ops.aten.unfold_backward(windows, (clip_count, length), 1, size, step),
    )


@register_benchmark("fold", "col2im", modes=("jit", "vmap", "grad"), dtypes=FLOAT_DTYPES, **IMAGE_VARIANTS)
def make_col2im_case(generator, variant):
    plane_count, side_length, window_count, size, step = draw_image_sizes(generator, *variant)

    def run_stock(windows):
        if size == step:
            return windows.transpose(0, 3, 1, 4, 2).reshape(plane_count, side_length, side_length)
        indices = compute_flat_indices(windows.shape[1:], (side_length, 1, side_length * step, step), 0)
        return jnp.zeros((plane_count, side_length * side_length), windows.dtype).at[:, indices].add(windows)

    return Case(
        (generator.draw_array(plane_count, size, size, window_count, window_count),),
        lambda windows: jops.col2im(
            windows.reshape(1, -1, window_count * window_count), (side_length, side_length), size, step
        )[0],
        run_stock,
        None,
        lambda windows: torch.nn.functional.fold(
            windows.reshape(plane_count, size * size, -1), side_length, size, stride=step
        ),
    )


@register_benchmark("fold", "blend_tiles", modes=("jit", "grad"), dtypes=("float32",))
def make_blend_tiles_case(generator):
    window_count = generator.draw_size(18, 0.5)
    size = 64
    step = 48
    side_length = (window_count - 1) * step + size

    def run_stock(windows):
        indices = compute_flat_indices(windows.shape[1:], (side_length * step, step, side_length, 1), 0)
        return jnp.zeros((3, side_length * side_length)).at[:, indices].add(windows) / jnp.zeros(
            side_length * side_length
        ).at[indices].add(1)

    def run_torch(windows):
        columns = windows.reshape(3, window_count * window_count, -1).transpose(1, 2)
        total = torch.nn.functional.fold(columns, side_length, size, stride=step)
        overlap_counts = torch.nn.functional.fold(torch.ones_like(columns[:1]), side_length, size, stride=step)
        return total / overlap_counts

    def run_jops(windows):
        return jops.fold(windows, (1, 2), step, reduce="mean")

    return Case(
        (generator.draw_array(3, window_count, window_count, size, size),), run_jops, run_stock, None, run_torch
    )


@register_benchmark(
    "unfold", "padded_frames", dtypes=FLOAT_DTYPES, whisper=FRAME_VARIANTS["whisper"], stft=FRAME_VARIANTS["stft"]
)
def make_padded_frames_case(generator, variant):
    clip_count, window_count, size, step = draw_frame_sizes(generator, *variant)
    padding = size // 2
    return Case(
        (generator.draw_array(clip_count, (window_count - 1) * step),),
        lambda x: jops.unfold(x, 1, size, step, padding=padding),
        lambda x: jnp.pad(x, [(0, 0), (padding, padding)])[:, compute_flat_indices((window_count, size), (step, 1), 0)],
        lambda x: sliding_window_view(np.pad(x, [(0, 0), (padding, padding)]), size, 1)[:, ::step].copy(),
        lambda x: torch.nn.functional.pad(x, (padding, padding)).unfold(1, size, step).contiguous(),
    )


@register_benchmark("unfold", "reflected_frames", dtypes=FLOAT_DTYPES, whisper=FRAME_VARIANTS["whisper"])
def make_reflected_frames_case(generator, variant):
    clip_count, window_count, size, step = draw_frame_sizes(generator, *variant)
    padding = size // 2
    widths = [(0, 0), (padding, padding)]
    # PyTorch reflects only if the clip is longer than the padding.
    window_count = max(window_count, padding // step + 2)
    return Case(
        (generator.draw_array(clip_count, (window_count - 1) * step),),
        lambda x: jops.unfold(x, 1, size, step, padding=padding, padding_mode="reflect"),
        lambda x: jnp.pad(x, widths, "reflect")[:, compute_flat_indices((window_count, size), (step, 1), 0)],
        lambda x: sliding_window_view(np.pad(x, widths, "reflect"), size, 1)[:, ::step].copy(),
        lambda x: torch.nn.functional.pad(x, (padding, padding), "reflect").unfold(1, size, step).contiguous(),
    )


def extract_patches(x, size, step, padding):
    """im2col from shifted slices. `lax.conv_general_dilated_patches` would convolve with an identity kernel."""
    window_count = (x.shape[2] + 2 * padding - size) // step + 1
    x = jnp.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2)
    shifted_slices = [
        x[:, :, i : i + window_count * step : step, j : j + window_count * step : step]
        for i, j in np.ndindex(size, size)
    ]
    return jnp.stack(shifted_slices, 2).reshape(len(x), -1, window_count * window_count)


@register_benchmark("unfold", "im2col", dtypes=FLOAT_DTYPES)
def make_im2col_case(generator):
    side_length = generator.draw_size(56, 0.25, min_size=4)
    return Case(
        (generator.draw_array(generator.draw_size(4, 0.5), 32, side_length, side_length),),
        lambda x: jops.im2col(x, 3, padding=1),
        lambda x: extract_patches(x, 3, 1, 1),
        None,
        lambda x: torch.nn.functional.unfold(x, 3, padding=1),
    )


def reduce_windows(x, size, reduce=lax.add, identity=0.0):
    shape = (1,) * (x.ndim - 1) + (size,)
    return lax.reduce_window(x.astype("float32"), identity, reduce, shape, (1,) * x.ndim, "VALID")


def compute_window_variance(x, size):
    """E[x**2] - E[x]**2, which is fast in stock JAX but suffers cancellation when the mean is large."""
    return jnp.maximum(reduce_windows(x * x, size) / size - (reduce_windows(x, size) / size) ** 2, 0)


STOCK_ROLLING = dict(
    mean=lambda x, size: reduce_windows(x, size) / size,
    max=lambda x, size: reduce_windows(x, size, lax.max, -np.inf),
    var=compute_window_variance,
)


@register_benchmark(
    "rolling",
    "rolling",
    dtypes=FLOAT_DTYPES,
    mean8=("mean", 8),
    mean100=("mean", 100),
    mean1024=("mean", 1024),
    max100=("max", 100),
    var20=("var", 20),
    var250=("var", 250),
)
def make_rolling_case(generator, variant):
    reduce, size = variant
    options = dict(ddof=0) if reduce == "var" else {}
    pool_name = dict(mean="avg_pool1d", max="max_pool1d").get(reduce)
    x = generator.draw_array(generator.draw_size(1_200_000) + size)
    return Case(
        (generator.remove_ties(x) if reduce == "max" else x,),
        lambda x: jops.rolling(x, 0, size, reduce=reduce),
        lambda x: STOCK_ROLLING[reduce](x, size).astype(x.dtype),
        None,
        pool_name and (lambda x: getattr(torch.nn.functional, pool_name)(x[None], size, 1)[0]),
        pandas=lambda x: getattr(pandas.Series(x).rolling(size), reduce)(**options).to_numpy()[size - 1 :],
        # Bottleneck has no fast path for bfloat16.
        bottleneck=None
        if generator.dtype.itemsize == 2
        else lambda x: getattr(bottleneck, f"move_{reduce}")(x, size)[size - 1 :],
    )
