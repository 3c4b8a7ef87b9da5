import math

import jax.numpy as jnp
import numpy as np
from jax import lax

import jops
from benchmarks.libraries import torch
from benchmarks.registry import Case, register_benchmark


def compute_flat_indices(shape, stride, offset):
    return offset + sum(lax.broadcasted_iota(np.int32, shape, axis) * step for axis, step in enumerate(stride))


def make_numpy_view(x, shape, stride, offset):
    return np.lib.stride_tricks.as_strided(x[offset:], shape, [step * x.itemsize for step in stride])


def make_strided_case(generator, shape, stride, offset=0, run_stock=None):
    """Stock JAX uses a gather, unless `run_stock` expresses the layout as a transpose or broadcast."""
    return Case(
        (generator.draw_array(jops.shapes.required_storage(shape, stride, offset)),),
        lambda x: jops.as_strided(x, shape, stride, offset),
        run_stock or (lambda x: x[compute_flat_indices(shape, stride, offset)]),
        lambda x: make_numpy_view(x, shape, stride, offset).copy(),
        lambda x: x.as_strided(shape, stride, offset).contiguous(),
    )


@register_benchmark("views", "longformer_chunks")
def make_longformer_chunks_case(generator):
    head_count = generator.draw_size(12, 0.5)
    chunk_count = generator.draw_size(7, 0.5, min_size=2)
    window, width = (8, 16) if generator.is_small else (256, 64)
    shape = (head_count, chunk_count, 2 * window, width)
    stride = ((chunk_count + 1) * window * width, window * width, width, 1)
    return make_strided_case(generator, shape, stride)


@register_benchmark("views", "relative_shift")
def make_relative_shift_case(generator):
    head_count = generator.draw_size(12, 0.5)
    length = generator.draw_size(450, 0.25)
    shape = (head_count, length, length)
    stride = (2 * length * length, 2 * length - 1, 1)
    return make_strided_case(generator, shape, stride, length - 1)


@register_benchmark("views", "transposed")
def make_transposed_case(generator):
    row_count = generator.draw_size(1500, 0.5)
    column_count = generator.draw_size(1700, 0.5)
    shape = (column_count, row_count)
    stride = (1, column_count)
    return make_strided_case(generator, shape, stride, run_stock=lambda x: x.reshape(row_count, column_count).T)


@register_benchmark("views", "every_other")
def make_every_other_case(generator):
    row_count = generator.draw_size(1000, 0.5)
    column_count = generator.draw_size(1200, 0.5)
    return make_strided_case(generator, (row_count, column_count), (4 * column_count, 2), 1)


@register_benchmark("views", "broadcast_rows")
def make_broadcast_rows_case(generator):
    row_count = generator.draw_size(2500)
    column_count = generator.jitter_size(130)
    shape = (row_count, 8, column_count)
    stride = (column_count, 0, 1)
    return make_strided_case(
        generator,
        shape,
        stride,
        run_stock=lambda x: jnp.broadcast_to(x.reshape(row_count, 1, column_count), (row_count, 8, column_count)),
    )


@register_benchmark("views", "flat_parameters", modes=("eager", "jit", "grad"), dtypes=("float32",))
def make_flat_parameters_case(generator):
    parameter_count = 1 if generator.is_small else 100
    exponent = 0.5 if generator.scale < 1 else 0.1
    shapes = [(generator.draw_size(500, exponent), generator.draw_size(500, exponent)) for _ in range(parameter_count)]
    *starts, total_size = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    views = list(zip(shapes, starts, strict=True))
    empty_array = jnp.zeros(0, generator.dtype)
    return Case(
        (generator.draw_array(total_size),),
        lambda x: [jops.set(empty_array, x, shape, offset=offset) for shape, offset in views],
        lambda x: [part.reshape(shape) for part, shape in zip(jnp.split(x, starts[1:]), shapes, strict=True)],
        lambda x: [x[offset : offset + math.prod(shape)].reshape(shape).copy() for shape, offset in views],
        lambda x: [x.new_empty(0).set_(x.untyped_storage(), offset, shape).clone() for shape, offset in views],
    )


@register_benchmark("writes", "scatter", block=False, overlapping=True)
def make_scatter_case(generator, variant):
    row_count = generator.draw_size(1500, 0.5)
    column_count = generator.draw_size(1200, 0.5, min_size=4)
    is_overlapping = variant
    shape = (row_count, column_count)
    stride = (column_count // 2 if is_overlapping else column_count + 9, 1)
    reduce = "sum" if is_overlapping else None
    x = generator.draw_array(row_count * stride[0] + column_count + 3)
    src = generator.draw_array(row_count, column_count)

    def run_numpy(x, src):
        out = x.copy()
        view = make_numpy_view(out, shape, stride, 3)
        if is_overlapping:
            # Rows that are three apart do not overlap.
            for i in range(3):
                view[i::3] += src[i::3]
        else:
            view[...] = src
        return out

    return Case(
        (x, src),
        lambda x, src: jops.as_strided_scatter(x, src, shape, stride, 3, reduce=reduce),
        lambda x, src: getattr(x.at[compute_flat_indices(shape, stride, 3)], "add" if is_overlapping else "set")(src),
        run_numpy,
        None if is_overlapping else lambda x, src: torch.as_strided_scatter(x, src, shape, stride, 3),
    )
