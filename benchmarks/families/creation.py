import jax.numpy as jnp
import numpy as np

import jops
from benchmarks.libraries import TORCH_DEVICE, TorchAdapter, torch
from benchmarks.registry import Case, register_benchmark

NO_INPUT_OPTIONS = dict(modes=("eager", "jit"))


@register_benchmark(
    "triangle indices",
    "triangle",
    **NO_INPUT_OPTIONS,
    dtypes=("int32",),
    tril=("tril", 1, 0),
    triu=("triu", 1, 1),
    tall=("tril", 0.4, -7),
    wide=("triu", 1.7, -300),
)
def make_triangle_case(generator, variant):
    side, aspect_ratio, offset = variant
    row_count = generator.draw_size(1900 / aspect_ratio**0.5, 0.5)
    column_count = round(row_count * aspect_ratio)
    name = f"{side}_indices"
    return Case(
        (),
        lambda: getattr(jops, name)(row_count, column_count, offset),
        lambda: jnp.stack(getattr(jnp, name)(row_count, offset, column_count)),
        lambda: np.array(getattr(np, name)(row_count, offset, column_count), np.int32),
        lambda: getattr(torch, name)(row_count, column_count, offset, dtype=torch.int32, device=TORCH_DEVICE),
    )


# Each returns (batch_size, matrix_size, offset).
TRIANGLE_VARIANTS = dict(
    dlrm=lambda generator: (generator.draw_size(4096), 27, -1),
    cholesky=lambda generator: (1, generator.draw_size(1600, 0.5), 0),
)


def draw_triangle(generator, draw_sizes):
    """The baseline libraries get precomputed indices, as they would in a model."""
    batch_size, matrix_size, offset = draw_sizes(generator)
    flat_indices = np.ravel_multi_index(np.tril_indices(matrix_size, offset), (matrix_size, matrix_size))
    return batch_size, matrix_size, offset, flat_indices, torch and TorchAdapter.from_numpy(flat_indices)


@register_benchmark("triangles", "pack_triangle", **TRIANGLE_VARIANTS)
def make_pack_triangle_case(generator, variant):
    batch_size, matrix_size, offset, flat_indices, torch_indices = draw_triangle(generator, variant)
    return Case(
        (generator.draw_array(batch_size, matrix_size, matrix_size),),
        lambda x: jops.pack_triangle(x, offset),
        lambda x: x.reshape(batch_size, -1)[:, flat_indices],
        lambda x: x.reshape(batch_size, -1).take(flat_indices, 1),
        lambda x: x.reshape(batch_size, -1)[:, torch_indices],
    )


@register_benchmark("triangles", "unpack_triangle", **TRIANGLE_VARIANTS)
def make_unpack_triangle_case(generator, variant):
    batch_size, matrix_size, offset, flat_indices, torch_indices = draw_triangle(generator, variant)

    def run_numpy(packed):
        out = np.zeros((batch_size, matrix_size * matrix_size), packed.dtype)
        out[:, flat_indices] = packed
        return out

    return Case(
        (generator.draw_array(batch_size, len(flat_indices)),),
        lambda packed: jops.unpack_triangle(packed, matrix_size, offset=offset),
        lambda packed: (
            jnp.zeros((batch_size, matrix_size * matrix_size), packed.dtype)
            .at[:, flat_indices]
            .set(packed, unique_indices=True)
            .reshape(batch_size, matrix_size, matrix_size)
        ),
        run_numpy,
        lambda packed: packed.new_zeros(batch_size, matrix_size * matrix_size).index_copy(1, torch_indices, packed),
    )


def make_creation_case(generator, name, *arguments):
    dtype = generator.dtype.name
    return Case(
        (),
        lambda: getattr(jops, name)(*arguments, dtype=dtype),
        lambda: getattr(jnp, name)(*arguments, dtype=dtype),
        lambda: getattr(np, name)(*arguments, dtype=generator.dtype),
        lambda: getattr(torch, name)(*arguments, dtype=getattr(torch, dtype), device=TORCH_DEVICE),
    )


@register_benchmark("creation", "full", **NO_INPUT_OPTIONS)
def make_full_case(generator):
    return make_creation_case(generator, "full", (generator.draw_size(1700, 0.5), generator.draw_size(1700, 0.5)), 3)


@register_benchmark("creation", "eye", **NO_INPUT_OPTIONS)
def make_eye_case(generator):
    return make_creation_case(generator, "eye", generator.draw_size(1700, 0.5))


@register_benchmark("creation", "empty", **NO_INPUT_OPTIONS, dtypes=("float32",))
def make_empty_case(generator):
    """jops writes zeros, so the only baseline is stock JAX, which also does."""
    size = generator.draw_size(3_000_000)
    return Case((), lambda: jops.empty(size), lambda: jnp.zeros(size))


@register_benchmark("creation", "assign_value", modes=("eager", "jit", "vmap"), dtypes=("float32",))
def make_assign_value_case(generator):
    shape = generator.draw_size(1700, 0.5), generator.draw_size(1700, 0.5)
    return Case(
        (generator.draw_array(shape[0] * shape[1]),),
        lambda x: jops.assign_value(x, shape),
        lambda x: x.reshape(shape),
        lambda x: x.reshape(shape).copy(),
        lambda x: x.reshape(shape).clone(),
    )


@register_benchmark("shapes", "shape_broadcast", modes=("eager", "jit", "vmap"), dtypes=("int32",))
def make_shape_broadcast_case(generator):
    shapes = np.int32([8, 1, 6, 1]), np.int32([1, 1, 1])
    return Case(shapes, jops.shape_broadcast, lambda a, b: jnp.where(a == 1, jnp.pad(b, (1, 0), constant_values=1), a))


@register_benchmark("shapes", "int_array", **NO_INPUT_OPTIONS, dtypes=("int32",))
def make_int_array_case(generator):
    return Case((), lambda: jops.int_array([8, 3, 224]), lambda: jnp.array([8, 3, 224]))
