import jax.numpy as jnp
import numpy as np
from jax import lax

import jops
from benchmarks.libraries import torch
from benchmarks.registry import Case, register_benchmark

# Not 0 or 1, which jops would compile in as a constant.
FILL_VALUE = 2


def make_pad_case(generator, shape, widths, run_jops=None):
    flat_widths = [amount for pair in reversed(widths) for amount in pair]
    crop_slices = tuple(
        slice(max(-before, 0), size - max(-after, 0)) for size, (before, after) in zip(shape, widths, strict=True)
    )
    positive_widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    return Case(
        (generator.draw_array(*shape),),
        run_jops or (lambda x: jops.constant_pad_nd(x, flat_widths, FILL_VALUE)),
        lambda x: lax.pad(x, jnp.full((), FILL_VALUE, x.dtype), [(before, after, 0) for before, after in widths]),
        lambda x: np.pad(x[crop_slices], positive_widths, constant_values=FILL_VALUE),
        lambda x: torch.nn.functional.pad(x, flat_widths, value=FILL_VALUE),
    )


@register_benchmark("pads", "pad_images")
def make_pad_images_case(generator):
    side = generator.draw_size(224, 0.25)
    return make_pad_case(generator, (generator.draw_size(16, 0.5), 3, side, side), [(0, 0), (0, 0), (3, 3), (3, 3)])


@register_benchmark("pads", "pad_channels_last")
def make_pad_channels_last_case(generator):
    shape = (generator.draw_size(900, 0.5), generator.draw_size(1000, 0.5), 3)
    widths = [(3, 4), (5, 2), (0, 0)]
    return make_pad_case(generator, shape, widths)


@register_benchmark("pads", "pad_short_rows")
def make_pad_short_rows_case(generator):
    return make_pad_case(generator, (generator.draw_size(200_000), 13), [(0, 0), (1, 2)])


@register_benchmark("pads", "causal_trim")
def make_causal_trim_case(generator):
    return make_pad_case(generator, (generator.draw_size(400, 0.5), generator.draw_size(6000, 0.5)), [(0, 0), (6, -6)])


@register_benchmark("pads", "swin_multiple")
def make_swin_multiple_case(generator):
    height, width = (generator.draw_size(8, 0.25) * 7 - 3 for _ in range(2))
    widths = [(0, 0), (0, 3), (0, 3), (0, 0)]
    shape = (generator.draw_size(8, 0.5), height, width, 96)
    return make_pad_case(generator, shape, widths, lambda x: jops.pad_to_multiple(x, 7, (1, 2), FILL_VALUE))


@register_benchmark("pads", "bucket")
def make_bucket_case(generator):
    row_count = generator.draw_size(1200, 0.5)
    column_count = generator.draw_size(1700, 0.5)
    shape = (row_count, column_count)
    widths = [(2, 1), (5, column_count // 5)]
    return make_pad_case(
        generator,
        shape,
        widths,
        lambda x: jops.pad_to(x, (row_count + 3, column_count + 5 + column_count // 5), FILL_VALUE, offset=(2, 5)),
    )
