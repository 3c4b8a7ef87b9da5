"""The public samplers and their op functions."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jops import shapes
from jops._checks.assertions import Assertion
from jops._checks.guard import GuardedResult
from jops._common.arguments import Int, Ints
from jops._common.dtypes import (
    DTypeLike,
    get_accumulation_dtype,
    get_exact_integer_range,
    get_integer_dtype,
    get_integer_range,
    is_in_range,
)
from jops._common.operands import Data
from jops._core.dispatch import jit_op
from jops._ops.random import distributions
from jops._ops.random.ops import PartialShuffle, Sample, Shuffle
from jops._ops.random.philox import get_key_words
from jops._ops.random.truncated import is_valid_truncated_gaussian, sample_truncated_gaussian
from jops.shapes._random import RandpermParams, SampleParams, as_key
from jops.shapes._sharding import Sharding

type Key = Array | np.ndarray | np.integer | int


def uniform(
    key: Key,
    shape: Ints,
    low: Data = 0.0,
    high: Data = 1.0,
    dtype: DTypeLike = jnp.float32,
    *,
    check: bool = True,
    out_sharding: Sharding = None,
) -> Array:
    """Sample uniform floats in `[low, high)`. The bounds also hold after rounding to `dtype`.

    If `low == high`, every sample is that value. Otherwise the range must contain a value of `dtype`.

    In every sampler, `key` is a JAX key or an int seed. The parameters of the distribution may be traced, and are
    broadcast to `shape`. Invalid parameters raise an error; with `check=False`, the affected samples are poisoned
    (NaN, or a sentinel in an integer dtype) instead.

    >>> x = jops.uniform(0, 100_000, low=1000, high=1001)
    >>> bool(1000 <= x.min() and x.max() < 1001)
    True
    """
    bound = shapes.uniform.bind_arguments(shape, low, high, dtype, check=check, out_sharding=out_sharding)
    return _compute_uniform(bound, as_key("uniform", key))


def gaussian(
    key: Key,
    shape: Ints,
    mean: Data = 0.0,
    std: Data = 1.0,
    dtype: DTypeLike = jnp.float32,
    *,
    check: bool = True,
    out_sharding: Sharding = None,
) -> Array:
    """Sample from a normal distribution. Every sample is finite.

    For a complex `dtype`, the real and the imaginary part each have variance `std**2 / 2`.

    >>> x = jops.gaussian(jax.random.key(0), 100_000, mean=5, std=2)
    >>> round(float(x.mean()), 1), round(float(x.std()), 1)
    (5.0, 2.0)
    """
    bound = shapes.gaussian.bind_arguments(shape, mean, std, dtype, check=check, out_sharding=out_sharding)
    return _compute_gaussian(bound, as_key("gaussian", key))


def truncated_gaussian(
    key: Key,
    shape: Ints,
    mean: Data = 0.0,
    std: Data = 1.0,
    low: Data | None = None,
    high: Data | None = None,
    dtype: DTypeLike = jnp.float32,
    *,
    check: bool = True,
    out_sharding: Sharding = None,
) -> Array:
    """Sample from a normal distribution truncated to `[low, high]`, which may be arbitrarily far in a tail.

    The bounds are absolute values, not multiples of `std`. They may be infinite, and default to
    `mean - 2 * std` and `mean + 2 * std`.

    >>> x = jops.truncated_gaussian(0, 100_000, low=40, high=jnp.inf)
    >>> round(float(x.mean()), 3)
    40.025
    """
    bound = shapes.truncated_gaussian.bind_arguments(
        shape, mean, std, low, high, dtype, check=check, out_sharding=out_sharding
    )
    return _compute_truncated_gaussian(bound, as_key("truncated_gaussian", key))


def randint(
    key: Key,
    shape: Ints,
    low: Data,
    high: Data,
    dtype: DTypeLike = jnp.int32,
    *,
    check: bool = True,
    out_sharding: Sharding = None,
) -> Array:
    """Sample uniform integers in `[low, high)`, with a bias below 2**-32.

    `dtype` must represent every integer in the range exactly, also if it is a float dtype. The range may cover all
    values of `dtype`.

    >>> jnp.unique(jops.randint(0, 1000, 253, 256, "uint8")).tolist()
    [253, 254, 255]
    """
    bound = shapes.randint.bind_arguments(shape, low, high, dtype, check=check, out_sharding=out_sharding)
    return _compute_randint(bound, as_key("randint", key))


def randperm(key: Key, n: Int, k: Int | None = None, dtype: DTypeLike = jnp.int32) -> Array:
    """Sample a uniform permutation of `range(n)`, or `k` of its elements without replacement.

    If `k` is given, time and memory scale with `k`, not with `n`. A float `dtype` must represent every integer up to
    `n - 1` exactly.

    >>> sorted(jops.randperm(0, 4).tolist())
    [0, 1, 2, 3]
    >>> jops.randperm(0, 10**9, k=256).shape
    (256,)
    """
    return _compute_randperm(shapes.randperm.bind_arguments(n, k, dtype), as_key("randperm", key))


def _cast_parameters(dtype: np.dtype, *parameters: Array) -> list[Array]:
    return [jnp.asarray(parameter).astype(dtype) for parameter in parameters]


@jit_op("uniform")
def _compute_uniform(low: Array, high: Array, key: Array, params: SampleParams) -> GuardedResult:
    dtype = params.dtype
    bounds = _cast_parameters(get_accumulation_dtype(dtype), low, high)
    sample = Sample(params.shape, dtype, distributions.get_words_per_float(dtype), distributions.transform_to_uniform)
    message = (
        f"low={{}} with high={{}} is not a valid range of {dtype}. "
        f"The bounds must be finite and equal, or have a {dtype} value in [low, high)."
    )
    key_words = get_key_words(key)
    assertion = Assertion(distributions.is_valid_uniform(dtype, *bounds), message, bounds)
    return GuardedResult(sample, key_words, *bounds, parameters=assertion)


@jit_op("gaussian")
def _compute_gaussian(mean: Array, std: Array, key: Array, params: SampleParams) -> GuardedResult:
    dtype = params.dtype
    compute_dtype = get_accumulation_dtype(dtype)
    moments = _cast_parameters(compute_dtype, mean) + _cast_parameters(jnp.finfo(compute_dtype).dtype, std)
    sample = Sample(params.shape, dtype, distributions.get_words_per_float(dtype), distributions.transform_to_gaussian)
    message = f"mean and std must be finite in {dtype}, with std >= 0; got mean={{}} and std={{}}."
    key_words = get_key_words(key)
    assertion = Assertion(distributions.is_valid_gaussian(dtype, *moments), message, moments)
    return GuardedResult(sample, key_words, *moments, parameters=assertion)


@jit_op("truncated_gaussian")
def _compute_truncated_gaussian(
    mean: Array, std: Array, low: Array | None, high: Array | None, key: Array, params: SampleParams
) -> GuardedResult:
    dtype = params.dtype
    has_default_bounds = low is None and high is None
    mean, std = _cast_parameters(get_accumulation_dtype(dtype), mean, std)
    low = mean - 2 * std if low is None else low
    high = mean + 2 * std if high is None else high
    parameters = [mean, std, *_cast_parameters(mean.dtype, low, high)]
    sample = partial(sample_truncated_gaussian, shape=params.shape, dtype=dtype, has_default_bounds=has_default_bounds)
    message = (
        f"mean and std must be finite, with std >= 0, and [low, high] must contain a finite {dtype} value; "
        "got mean={}, std={}, low={} and high={}."
    )
    key_words = get_key_words(key)
    assertion = Assertion(is_valid_truncated_gaussian(dtype, *parameters), message, parameters)
    return GuardedResult(sample, key_words, *parameters, parameters=assertion)


@jit_op("randint")
def _compute_randint(
    low: Array, max_value: Any, high: Array | None, is_representable: Array | None, key: Array, params: SampleParams
) -> GuardedResult:
    """The shape rule passes a traced `high` unchanged, and a concrete one as `max_value = high - 1`.

    A concrete `high` may not fit in any dtype. With `check=False`, `is_representable` is false where a concrete
    bound is out of range.
    """
    dtype = params.dtype
    integer_dtype = get_integer_dtype(dtype)
    exact_range = get_exact_integer_range(dtype)
    error_payload = [low, max_value if high is None else high]

    is_valid = is_in_range(low, *exact_range) & (True if is_representable is None else is_representable)
    if high is not None:
        is_valid &= high > get_integer_range(high.dtype)[0]  # `high - 1` must not wrap.
        max_value = high - 1
    is_valid &= is_in_range(max_value, *exact_range)
    min_value = low.astype(integer_dtype)
    max_value = max_value.astype(integer_dtype)
    is_valid &= min_value <= max_value

    # Replace invalid bounds with the empty range [1, 0], which the transform poisons.
    min_value = jnp.where(is_valid, min_value, np.ones((), integer_dtype))
    max_value = jnp.where(is_valid, max_value, np.zeros((), integer_dtype))

    def format_message(low: np.ndarray, upper_bound: np.ndarray) -> str:
        exclusive_bound = int(upper_bound) + (high is None)
        return (
            f"low={low} with high={exclusive_bound} is not a valid range of {dtype}. "
            f"low must be less than high, and {dtype} must represent every integer in [low, high)."
        )

    sample = Sample(params.shape, dtype, distributions.get_words_per_integer(dtype), distributions.transform_to_integer)
    assertion = Assertion(is_valid, format_message, error_payload)
    return GuardedResult(sample, get_key_words(key), min_value, max_value, parameters=assertion)


@jit_op("randperm")
def _compute_randperm(key: Array, params: RandpermParams) -> Array:
    shuffle = Shuffle(params.n) if params.k is None else PartialShuffle(params.n, params.k)
    return shuffle(get_key_words(key)).astype(params.dtype)
