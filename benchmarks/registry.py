"""The definition of a benchmark, its registration and its seeded inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np

from benchmarks.libraries import ON_CPU

VMAP_BATCH_SIZE = 32
FLOAT_DTYPES = ("float32", "bfloat16")
# Saturating an accelerator takes tens of millions of elements. "step" has tens of thousands, like a training step.
TIMED_SCALES = {"small": 1 / 4000, "step": 1 / 40, "default": 1 if ON_CPU else 10, "large": 10}


@dataclass
class Case:
    """One computation, written for each library as a function of `inputs`. Gradients are taken in the first input."""

    inputs: tuple
    jops: Callable
    jax: Callable | list  # the fastest of several implementations is reported
    numpy: Callable | None = None
    torch: Callable | None = None
    pandas: Callable | None = None
    bottleneck: Callable | None = None
    is_random: bool = False  # only the JAX functions receive `inputs`, and results are not compared
    donates_input: bool = False  # under `jit`, each call updates the first input in place and returns it


@dataclass
class Benchmark:
    name: str  # also seeds the shapes
    family: str
    make_case: Callable  # (InputGenerator) -> Case
    modes: tuple
    dtypes: tuple
    is_scalable: bool  # whether it also runs at ten times the default size


BENCHMARKS: list[Benchmark] = []


def register_benchmark(
    family,
    name,
    *,
    modes=("eager", "jit", "vmap", "grad"),
    dtypes=("float32", "bfloat16", "uint8"),
    is_scalable=True,
    **variants,
):
    """Registers `make_case(generator)` as `name`, or `make_case(generator, variant)` as `<name>_<suffix>`."""

    def register_factory(make_case):
        factories = {f"{name}_{suffix}": partial(make_case, variant=value) for suffix, value in variants.items()}
        for full_name, factory in (factories or {name: make_case}).items():
            BENCHMARKS.append(Benchmark(full_name, family, factory, modes, dtypes, is_scalable))
        return make_case

    return register_factory


class InputGenerator:
    """Draws sizes and data from a seed, so that no implementation can be tuned to round numbers."""

    targets_cpu = ON_CPU

    def __init__(self, seed, scale, dtype):
        self.rng = np.random.default_rng(seed)
        self.scale = scale
        self.dtype = jnp.dtype(dtype)

    @property
    def is_small(self):
        """Whether the scale is so small that fixed dimensions must shrink too."""
        return self.scale <= 0.01

    def jitter_size(self, size):
        return round(size * self.rng.uniform(0.85, 1.15))

    def draw_size(self, default_size, exponent=1.0, min_size=1):
        """Returns a size within 15% of `default_size * scale**exponent`."""
        return max(self.jitter_size(default_size * self.scale**exponent), min_size)

    def draw_array(self, *shape):
        return self.rng.integers(0, 4, shape, np.uint8).astype(self.dtype)

    def remove_ties(self, x):
        """Returns distinct values shaped like `x`: libraries split the gradient of tied maxima differently."""
        return self.rng.permutation(x.size).reshape(x.shape).astype(x.dtype)
