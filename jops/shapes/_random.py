"""Shape rules of the samplers. They take the arguments of the op except `key`."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jops._common.arguments import Int, Ints, as_dtype, as_shape, as_size, validate_element_count, validate_index_dtype
from jops._common.dtypes import (
    DTypeLike,
    get_accumulation_dtype,
    get_dtype_kind,
    get_exact_integer_range,
    get_integer_dtype,
    get_max_float,
    is_integer,
    is_key_dtype,
)
from jops._common.operands import (
    Operand,
    as_array,
    as_array_of_dtype,
    as_numpy,
    contains_abstract,
    is_abstract,
    is_traced,
)
from jops._common.sizes import Shape, Size, get_value_range, is_symbolic
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.shape_rule import shape_rule
from jops.errors import ArgumentError, DTypeError, ShapeError
from jops.shapes._creation import broadcast_named_shapes
from jops.shapes._sharding import Sharding, as_sharding, infer_broadcast_sharding


@dataclass(frozen=True)
class SampleParams:
    shape: Shape
    dtype: np.dtype


@dataclass(frozen=True)
class RandpermParams:
    n: Size
    k: Size | None
    dtype: np.dtype


def _as_float_type(shape: Ints, dtype: DTypeLike, kinds: str = "f") -> ShapeDtype:
    float_dtype = as_dtype(dtype, kinds, "a floating-point")
    if float_dtype.itemsize < 2:
        raise DTypeError(f"dtype must have at least 16 bits; got dtype={float_dtype}. Sample in bfloat16 and cast.")
    return ShapeDtype(as_shape("shape", shape), float_dtype)


def _validate_broadcast(name: str, value: Any, shape: Shape) -> None:
    if value.shape and broadcast_named_shapes({"shape": shape, name: value.shape}) != shape:
        raise ShapeError(f"{name} has shape {value.shape}, which cannot be broadcast to shape={shape}.")


def _as_parameter(name: str, value: Operand, out_type: ShapeDtype, *, is_real: bool = False) -> Any:
    """A parameter of a distribution, in the dtype in which samples are computed."""
    if is_real and get_dtype_kind(out_type.dtype) == "c":
        dtype = np.finfo(out_type.dtype).dtype
    else:
        dtype = get_accumulation_dtype(out_type.dtype)
    parameter = as_array_of_dtype(name, value, dtype)
    _validate_broadcast(name, parameter, out_type.shape)
    return parameter


def _validate_parameters(predicate: Callable[..., Any], message: str, **parameters: Any) -> None:
    """Raise unless `predicate(*parameters)` is true elementwise. Traced parameters are checked at run time instead."""
    values = parameters.values()
    if any(map(is_abstract, values)):
        return
    is_valid = predicate(*[value if value.shape else value.item() for value in values])
    if is_valid is True or np.all(is_valid):
        return
    invalid_values = (np.broadcast_to(value, np.shape(is_valid)).flat[np.argmin(is_valid)] for value in values)
    arguments = " with ".join(f"{name}={value!s}" for name, value in zip(parameters, invalid_values, strict=True))
    raise ArgumentError(f"{arguments} {message}")


def _validate_finite(dtype: np.dtype, **parameters: Any) -> None:
    max_float = get_max_float(dtype)
    message = "is not finite in the requested dtype. Pass a finite value, or a wider dtype."
    for name, value in parameters.items():
        _validate_parameters(lambda x: abs(x) <= max_float, message, **{name: value})


def _validate_bound_order(low: Any, high: Any) -> None:
    _validate_parameters(operator.le, "is reversed; low must not exceed high.", low=low, high=high)


def _validate_nonempty_range(dtype: np.dtype, low: Any, high: Any, *, includes_high: bool) -> None:
    """Reject distinct bounds that have no value of `dtype` between them."""
    if contains_abstract([low, high]):
        return

    def is_nonempty(low: Any, high: Any) -> Any:
        with np.errstate(all="ignore"):
            nearest = np.asarray(low).astype(dtype)
            successor = np.nextafter(nearest, dtype.type(np.inf))
        min_value = np.where(nearest.astype(float) < low, successor, nearest).astype(float)
        return (low == high) | (min_value < high) | (includes_high & (min_value == high))

    message = f"contains no value of {dtype}. Pass a wider range, or a wider dtype."
    _validate_parameters(is_nonempty, message, low=np.asarray(low, float), high=np.asarray(high, float))


def _validate_argument_order(shape: Any, second: Any, third: Any, *, is_range: bool) -> None:
    """Reject a call with the shape last, as in PyTorch, Paddle and NumPy, which could broadcast silently."""
    if not (isinstance(third, tuple | list) and third and isinstance(shape, Real) and isinstance(second, Real)):
        return
    are_parameters = float(shape) < float(second) if is_range else float(second) > 0 and len(third) != shape
    if are_parameters and all(isinstance(size, Integral) for size in third):
        raise ArgumentError(
            f"got shape={shape} followed by {second} and {third}, which looks like a call with the shape last. Pass "
            f"the shape first, as in (key, {third}, {shape}, {second}). If {third} is a parameter of the "
            f"distribution, pass shape=({shape},)."
        )


def _validate_symbolic_parameters(
    bind_arguments: Callable[..., BoundArguments], shape: Ints, dtype: DTypeLike, *parameters: Any
) -> bool:
    """Validate parameters that depend only on symbolic sizes, and return whether they did.

    The shape rule is evaluated at the minimum of each symbolic size, and at a value far above it.
    """
    if not any(map(is_symbolic, parameters)) or is_traced(parameters):
        return False
    low, high = parameters[-2:]
    has_bounds = bind_arguments is not gaussian.bind_arguments
    if has_bounds and is_symbolic(low) and is_symbolic(high) and not low < high:
        raise ArgumentError(f"low must be less than high; got low={low} and high={high}.")
    for increment in (0, 2**30):
        values = [_substitute_symbolic_value(parameter, increment) for parameter in parameters]
        inspect.unwrap(bind_arguments)(shape, *values, dtype)
    return True


def _substitute_symbolic_value(parameter: Any, increment: int) -> Any:
    if not is_symbolic(parameter):
        return parameter
    min_value, max_value = get_value_range(parameter)
    return min(min_value + increment, max_value)


def _bind_sampler(
    out_type: ShapeDtype, operands: tuple[Any, ...], check: bool, out_sharding: Sharding, raw_arguments: tuple[Any, ...]
) -> BoundArguments:
    """`raw_arguments` are the parameters as the caller passed them, with their shardings."""
    return BoundArguments.create(
        out_type,
        operands,
        SampleParams(out_type.shape, out_type.dtype),
        runtime_checks=dict(parameters=check and any(map(is_abstract, operands))),
        out_sharding=as_sharding(out_sharding, out_type.shape)
        or infer_broadcast_sharding(raw_arguments, out_type.shape),
    )


@shape_rule()
def uniform(
    shape: Ints,
    low: Operand = 0.0,
    high: Operand = 1.0,
    dtype: DTypeLike = jnp.float32,
    *,
    check: bool = True,
    out_sharding: Sharding = None,
) -> BoundArguments:
    raw_arguments = (low, high)
    _validate_argument_order(shape, low, high, is_range=True)
    check = check and not _validate_symbolic_parameters(uniform.bind_arguments, shape, dtype, low, high)
    out_type = _as_float_type(shape, dtype)
    low = _as_parameter("low", low, out_type)
    high = _as_parameter("high", high, out_type)
    if check:
        _validate_finite(out_type.dtype, low=low, high=high)
        _validate_bound_order(low, high)
        # The cast may merge distinct bounds, so check them both before and after it.
        _validate_nonempty_range(out_type.dtype, *raw_arguments, includes_high=False)
        _validate_nonempty_range(out_type.dtype, low, high, includes_high=False)
    return _bind_sampler(out_type, (low, high), check, out_sharding, raw_arguments)


def _as_mean_and_std(mean: Operand, std: Operand, out_type: ShapeDtype, check: bool) -> tuple[Any, Any]:
    mean = _as_parameter("mean", mean, out_type)
    std = _as_parameter("std", std, out_type, is_real=True)
    if check:
        _validate_finite(out_type.dtype, mean=mean, std=std)
        _validate_parameters(lambda std: std >= 0, "is negative; std must be at least 0.", std=std)
    return mean, std


@shape_rule()
def gaussian(
    shape: Ints,
    mean: Operand = 0.0,
    std: Operand = 1.0,
    dtype: DTypeLike = jnp.float32,
    *,
    check: bool = True,
    out_sharding: Sharding = None,
) -> BoundArguments:
    _validate_argument_order(shape, mean, std, is_range=False)
    check = check and not _validate_symbolic_parameters(gaussian.bind_arguments, shape, dtype, mean, std)
    out_type = _as_float_type(shape, dtype, "fc")
    return _bind_sampler(out_type, _as_mean_and_std(mean, std, out_type, check), check, out_sharding, (mean, std))


def _validate_truncation_bounds(dtype: np.dtype, mean: Any, std: Any, low: Any, high: Any) -> None:
    max_float = get_max_float(dtype)
    message = "excludes every finite value of the requested dtype."
    if low is not None:
        _validate_parameters(lambda low: low <= max_float, message, low=low)
    if high is not None:
        _validate_parameters(lambda high: high >= -max_float, message, high=high)

    message = "is reversed: the other bound defaults to 2 * std from the mean. Pass both low and high."
    if low is not None and high is not None:
        _validate_bound_order(low, high)
    elif low is not None:
        _validate_parameters(lambda low, mean, std: low <= mean + 2 * std, message, low=low, mean=mean, std=std)
    elif high is not None:
        _validate_parameters(lambda high, mean, std: high >= mean - 2 * std, message, high=high, mean=mean, std=std)


def _validate_nonempty_truncation(dtype: np.dtype, mean: Any, std: Any, low: Any, high: Any) -> None:
    if contains_abstract([mean, std]):
        return
    with np.errstate(over="ignore"):
        low = mean - 2 * std if low is None else low
        high = mean + 2 * std if high is None else high
    _validate_nonempty_range(dtype, low, high, includes_high=True)


@shape_rule()
def truncated_gaussian(
    shape: Ints,
    mean: Operand = 0.0,
    std: Operand = 1.0,
    low: Operand | None = None,
    high: Operand | None = None,
    dtype: DTypeLike = jnp.float32,
    *,
    check: bool = True,
    out_sharding: Sharding = None,
) -> BoundArguments:
    raw_arguments = (mean, std, low, high)
    _validate_argument_order(shape, mean, std, is_range=False)
    check = check and not _validate_symbolic_parameters(truncated_gaussian.bind_arguments, shape, dtype, *raw_arguments)
    out_type = _as_float_type(shape, dtype)
    mean, std = _as_mean_and_std(mean, std, out_type, check)
    low = None if low is None else _as_parameter("low", low, out_type)
    high = None if high is None else _as_parameter("high", high, out_type)
    if check:
        _validate_truncation_bounds(out_type.dtype, mean, std, low, high)
        # The cast may merge distinct bounds, so check them both before and after it.
        if low is not None and high is not None:
            _validate_nonempty_range(out_type.dtype, *raw_arguments[2:], includes_high=True)
        _validate_nonempty_truncation(out_type.dtype, mean, std, low, high)
    return _bind_sampler(out_type, (mean, std, low, high), check, out_sharding, raw_arguments)


def _as_integer_bound(name: str, value: Operand, shape: Shape) -> Any:
    """A traced bound unchanged, or a concrete one as Python ints, because `high` may exceed the dtype's maximum."""
    if type(value) is int:
        return np.asarray(value, object)
    bound = as_array(name, value) if contains_abstract([value]) else as_numpy(name, value)
    if not is_integer(bound.dtype):
        raise DTypeError(f"{name} must have an integer dtype; got {bound.dtype}.")
    _validate_broadcast(name, bound, shape)
    return bound if is_abstract(bound) else bound.astype(object)


def _validate_integer_bounds(dtype: np.dtype, low: Any, high: Any) -> None:
    min_value, max_value = get_exact_integer_range(dtype)
    _validate_parameters(operator.lt, "is an empty range; low must be less than high.", low=low, high=high)
    message = (
        "is outside the range of integers that dtype represents exactly. "
        "Pass a narrower range, or a wider dtype (64-bit dtypes require x64)."
    )
    _validate_parameters(lambda low: (min_value <= low) & (low <= max_value), message, low=low)
    _validate_parameters(lambda high: (min_value < high) & (high <= max_value + 1), message, high=high)


def _cast_integer_bound(values: Any, dtype: np.dtype) -> tuple[np.ndarray, Any]:
    """Cast Python ints to the integer dtype of the computation. Also return where `dtype` represents them."""
    min_value, max_value = get_exact_integer_range(dtype)
    is_representable = (min_value <= values) & (values <= max_value)
    if is_representable is not True:
        values = np.where(is_representable, values, 0) if np.ndim(is_representable) else 0
    return np.asarray(values, get_integer_dtype(dtype)), is_representable


@shape_rule()
def randint(
    shape: Ints,
    low: Operand,
    high: Operand,
    dtype: DTypeLike = jnp.int32,
    *,
    check: bool = True,
    out_sharding: Sharding = None,
) -> BoundArguments:
    _validate_argument_order(shape, low, high, is_range=True)
    check = check and not _validate_symbolic_parameters(randint.bind_arguments, shape, dtype, low, high)
    out_type = ShapeDtype(as_shape("shape", shape), as_dtype(dtype, "biuf", "an integer or float"))
    low_bound = _as_integer_bound("low", low, out_type.shape)
    high_bound = _as_integer_bound("high", high, out_type.shape)
    if check:
        _validate_integer_bounds(out_type.dtype, low_bound, high_bound)

    is_low_representable = is_high_representable = True
    max_value = None
    if not is_abstract(low_bound):
        low_bound, is_low_representable = _cast_integer_bound(low_bound[()], out_type.dtype)
    if not is_abstract(high_bound):
        max_value, is_high_representable = _cast_integer_bound(high_bound[()] - 1, out_type.dtype)
        high_bound = None
    is_representable = None if check else np.asarray(is_low_representable & is_high_representable)
    operands = (low_bound, max_value, high_bound, is_representable)
    return _bind_sampler(out_type, operands, check, out_sharding, (low, high))


@shape_rule()
def randperm(n: Int, k: Int | None = None, dtype: DTypeLike = jnp.int32) -> BoundArguments:
    population_size = as_size("n", n)
    out_dtype = as_dtype(dtype, "iuf", "an integer or float")
    sample_size = population_size if k is None else as_size("k", k)
    if sample_size > population_size:
        raise ShapeError(
            f"k must not exceed n; got k={sample_size} and n={population_size}. Use randint to sample with replacement."
        )
    validate_index_dtype(out_dtype, population_size - 1)
    validate_element_count("the result", sample_size)
    params = RandpermParams(population_size, None if k is None else sample_size, out_dtype)
    return BoundArguments.create(ShapeDtype((sample_size,), out_dtype), (), params)


def as_key(op_name: str, key: Any) -> Any:
    """A JAX key unchanged, or a concrete seed as the words that `jax.random.key` creates from it."""
    if isinstance(key, np.ndarray) and np.ma.is_masked(key):
        raise ArgumentError(f"{op_name}: key is a masked array. Pass a key, or an array of its words.")
    if isinstance(key, jax.Array | np.ndarray) and key.shape in ((1,), (2,), (4,)) and key.dtype == np.uint32:
        return key
    if isinstance(key, jax.Array) and not key.shape and (is_integer(key.dtype) or is_key_dtype(key.dtype)):
        return key
    if isinstance(key, int | np.integer) and not isinstance(key, bool) and -(2**63) <= key < 2**64:
        return np.array(divmod(int(key) % 2**64, 2**32), np.uint32)
    if callable(key):
        raise ArgumentError(
            f"{op_name}: key is a {type(key).__name__}. Call it to get a key, as in rngs() or rngs.params()."
        )
    description = f"{key.dtype}{list(key.shape)}" if isinstance(key, jax.Array | np.ndarray) else repr(key)
    raise ArgumentError(
        f"{op_name}: key is {description}; expected a single jax.random.key or a 64-bit int seed. "
        "Use jax.vmap for a batch of keys."
    )
