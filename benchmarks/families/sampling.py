import jax
import numpy as np

import jops
from benchmarks.libraries import TORCH_DEVICE, torch
from benchmarks.registry import FLOAT_DTYPES, Case, register_benchmark

KEY = np.uint32([0, 42])
MODES = ("eager", "jit", "vmap")
FLOAT_OPTIONS = dict(modes=MODES, dtypes=FLOAT_DTYPES)
SHAPES = dict(
    flat=lambda generator: (generator.draw_size(2_500_000),),
    nd=lambda generator: (3, 5, 67) if generator.is_small else (generator.draw_size(130), 29, 661),
)
rng = np.random.default_rng(0)


def make_key_variants(sample):
    """Returns `sample` with the default key and with a Philox key. The faster one is reported."""
    return [sample, lambda *inputs: sample(*inputs[:-1], jax.random.wrap_key_data(inputs[-1], impl="philox4x32"))]


def make_sampler_case(run_jops, run_stock, *library_functions):
    return Case((KEY,), run_jops, make_key_variants(run_stock), *library_functions, is_random=True)


def allocate_tensor(generator, shape):
    return torch.empty(shape, dtype=getattr(torch, generator.dtype.name), device=TORCH_DEVICE)


@register_benchmark("samplers", "uniform", **FLOAT_OPTIONS, **SHAPES)
def make_uniform_case(generator, variant):
    shape = variant(generator)
    return make_sampler_case(
        lambda key: jops.uniform(key, shape, dtype=generator.dtype),
        lambda key: jax.random.uniform(key, shape, generator.dtype),
        lambda: rng.random(shape, generator.dtype),
        lambda: allocate_tensor(generator, shape).uniform_(),
    )


@register_benchmark("samplers", "gaussian", **FLOAT_OPTIONS, **SHAPES)
def make_gaussian_case(generator, variant):
    shape = variant(generator)
    return make_sampler_case(
        lambda key: jops.gaussian(key, shape, dtype=generator.dtype),
        lambda key: jax.random.normal(key, shape, generator.dtype),
        lambda: rng.standard_normal(shape, generator.dtype),
        lambda: allocate_tensor(generator, shape).normal_(),
    )


@register_benchmark("samplers", "truncated", **FLOAT_OPTIONS, default=(None, None), bounded=(-1.0, 3.0))
def make_truncated_case(generator, variant):
    shape = SHAPES["flat"](generator)
    low, high = variant
    return make_sampler_case(
        lambda key: jops.truncated_gaussian(key, shape, low=low, high=high, dtype=generator.dtype),
        lambda key: jax.random.truncated_normal(key, low or -2, high or 2, shape, generator.dtype),
        None,
        lambda: torch.nn.init.trunc_normal_(allocate_tensor(generator, shape), a=low or -2, b=high or 2),
    )


@register_benchmark("samplers", "randint", modes=MODES, dtypes=("int32", "uint8"), **SHAPES)
def make_randint_case(generator, variant):
    shape = variant(generator)
    high = min(50_257, np.iinfo(generator.dtype).max)
    return make_sampler_case(
        lambda key: jops.randint(key, shape, 0, high, generator.dtype),
        lambda key: jax.random.randint(key, shape, 0, high, generator.dtype),
        lambda: rng.integers(0, high, shape, generator.dtype),
        lambda: allocate_tensor(generator, shape).random_(0, high),
    )


@register_benchmark("samplers", "reparameterised", modes=("grad",), dtypes=("float32",))
def make_reparameterised_case(generator):
    """The gradient with respect to a per-element `std`, as in a variational autoencoder."""
    shape = generator.draw_size(4000), 256
    return Case(
        (np.ones(shape, np.float32), KEY),
        lambda std, key: jops.gaussian(key, shape, std=std),
        make_key_variants(lambda std, key: std * jax.random.normal(key, shape)),
        is_random=True,
    )


@register_benchmark("randperm", "epoch_shuffle", modes=MODES, dtypes=("int32",))
def make_epoch_shuffle_case(generator):
    element_count = generator.draw_size(1_280_000, 1 if generator.scale <= 1 else 0.7)
    return make_sampler_case(
        lambda key: jops.randperm(key, element_count),
        lambda key: jax.random.permutation(key, element_count),
        lambda: rng.permutation(np.arange(element_count, dtype=np.int32)),
        lambda: torch.randperm(element_count, dtype=torch.int32, device=TORCH_DEVICE),
    )


@register_benchmark("randperm", "negative_sampling", modes=("jit",), dtypes=("int32",))
def make_negative_sampling_case(generator):
    """Draws 256 of 10**9 indices. Stock JAX would permute all of them, so it samples with replacement instead."""
    sample_count = round(256 * generator.scale)
    return make_sampler_case(
        lambda key: jops.randperm(key, 10**9, sample_count),
        lambda key: jax.random.randint(key, (sample_count,), 0, 10**9),
        lambda: rng.choice(10**9, sample_count, replace=False),
    )


@register_benchmark("model init", "initialise_model", modes=("cold",), dtypes=("float32",))
def make_initialise_model_case(generator):
    """Initialises 100 transformer parameters of five shapes. The time includes compilation."""
    width = generator.draw_size(256, 0.25)
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width), (width,)] * 20
    stacked_keys = jax.random.split(KEY, len(shapes))

    def make_initialiser(sample):
        keys = list(stacked_keys)
        return lambda _: [sample(key, shape) for key, shape in zip(keys, shapes, strict=True)]

    return make_sampler_case(
        make_initialiser(lambda key, shape: jops.gaussian(key, shape, std=0.02)),
        make_initialiser(lambda key, shape: 0.02 * jax.random.normal(key, shape)),
        lambda: [0.02 * rng.standard_normal(shape, np.float32) for shape in shapes],
        lambda: [allocate_tensor(generator, shape).normal_(std=0.02) for shape in shapes],
    )
