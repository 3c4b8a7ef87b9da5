"""Validates static arguments, and converts them to canonical, hashable values."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jops._common.dtypes import get_dtype_kind, get_exact_integer_range
from jops._common.sizes import INT32_MAX, Shape, Size, exceeds_limit, is_symbolic
from jops.errors import ArgumentError, DTypeError, ShapeError

type Int = int | np.integer | np.ndarray | jax.Array
type Ints = Int | Sequence[Int]

X64_HINT = 'enable 64 bits with jax.config.update("jax_enable_x64", True)'


def as_int(name: str, value: Any) -> Size:
    if type(value) is int or is_symbolic(value):
        return value
    if isinstance(value, Tracer):
        raise ArgumentError(
            f"{name} is traced, but it must be static. Pass Python ints (such as x.shape), "
            "or list the argument in jax.jit's static_argnames."
        )
    reject_masked_array(name, value)
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    received = f"an array of shape {tuple(value.shape)}" if getattr(value, "ndim", 0) else repr(value)
    hint = "Divide with //, not /" if isinstance(value, float) else "Pass an int, or check the order of the arguments"
    raise ArgumentError(f"{name} requires integers; got {received}. {hint}.")


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0


def as_ints(name: str, values: Any) -> Shape:
    """A tuple of ints from a sequence, an array or a single int."""
    if not is_sequence(values):
        return (as_int(name, values),)
    return tuple([value if type(value) is int else as_int(name, value) for value in copy_to_host(values)])


def copy_to_host(values: Any) -> Any:
    # Under a trace, iterating over a concrete JAX array would yield tracers.
    return values if isinstance(values, tuple | list | Tracer) else np.asanyarray(values)


def as_size(name: str, value: Any, min_value: int = 0) -> Size:
    size = as_int(name, value)
    if size < min_value:
        raise ShapeError(f"{name} must be at least {min_value}; got {name}={size}.")
    return size


def as_shape(name: str, values: Any, min_value: int = 0) -> Shape:
    shape = as_ints(name, values)
    for size in shape:
        if size < min_value:
            raise ShapeError(f"{name}={shape} contains {size}, but every entry must be at least {min_value}.")
    return shape


def as_concrete_int(name: str, value: Any) -> int:
    if is_symbolic(value):
        raise ShapeError(f"{name}={value} is symbolic, but it must be concrete. Pass an int.")
    return as_int(name, value)


def as_ddof(value: Any, reduce: str) -> int:
    ddof = as_size("ddof", as_concrete_int("ddof", value))
    if ddof and reduce not in ("var", "std"):
        raise ArgumentError(f"ddof requires reduce='var' or 'std'; got ddof={ddof} with reduce={reduce!r}.")
    return ddof


def as_axis(value: Any, rank: int, array_name: str = "x") -> int:
    axis = as_concrete_int("axis", value)
    if not -rank <= axis < rank:
        hint = f"Pass an axis from {-rank} to {rank - 1}." if rank else "Pass an array with at least one axis."
        raise ShapeError(f"axis={axis} is out of range for {array_name}, which has rank {rank}. {hint}")
    return axis % rank


def as_axes(values: Any, rank: int, array_name: str = "x") -> tuple[int, ...]:
    axes = tuple([as_axis(axis, rank, array_name) for axis in as_ints("axis", values)])
    if len(set(axes)) < len(axes):
        raise ShapeError(f"axis={values} contains the same axis twice. Pass distinct axes.")
    return axes


def broadcast_to_axes(name: str, values: Any, axis_count: int) -> tuple[Any, ...]:
    """One value per axis, from a scalar or from a sequence of length `axis_count`."""
    if not is_sequence(values):
        return (values,) * axis_count
    if len(values) != axis_count:
        raise ShapeError(
            f"{name}={values} has {len(values)} entries for {axis_count} axes. Pass one entry per axis, or a scalar."
        )
    if isinstance(values, jax.ShapeDtypeStruct):
        return (jax.ShapeDtypeStruct(values.shape[1:], values.dtype),) * axis_count
    if isinstance(values, Tracer):
        sharding = jax.typeof(values).sharding
        if any(sharding.spec):  # JAX cannot iterate over an explicitly sharded axis.
            values = jax.sharding.reshard(values, sharding.update(spec=jax.P()))
    return tuple(copy_to_host(values))


def as_bool(name: str, value: Any) -> bool:
    """Accepts a Python, NumPy or JAX scalar that is a bool, or the integer 0 or 1."""
    if isinstance(value, Tracer):
        raise ArgumentError(f"{name} is traced, but it must be static. Pass True or False.")
    is_array = isinstance(value, np.generic | np.ndarray | jax.Array)
    is_integral = isinstance(value, int) or (
        is_array and not value.shape and get_dtype_kind(value.dtype) in ("b", "i", "u")
    )
    if not is_integral or np.asarray(value).item() not in (0, 1):
        raise ArgumentError(f"{name} must be a bool; got {name}={value!r}. Pass True or False.")
    return bool(value)


def reject_masked_array(name: str, value: Any) -> None:
    """Converting a NumPy masked array drops its mask, and exposes the values under it."""
    if isinstance(value, list | tuple):
        for entry in value:
            if type(entry) not in (int, float):
                reject_masked_array(name, entry)
    elif isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise ArgumentError(
            f"{name} is a masked array, and JAX has no masks. Fill the masked elements first, "
            f"as with {name}.filled(np.nan)."
        )


def as_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}; got {name}={value!r}.")
    return value


def as_dtype(value: Any, kinds: str = "buifc", description: str = "a numeric") -> np.dtype:
    """The canonical dtype for `value`. Its NumPy kind must be in `kinds`, which `description` names in the error."""
    try:
        dtype = None if value is None else jax.dtypes.canonicalize_dtype(jnp.dtype(value))
    except TypeError:
        dtype = None
    if dtype is None or not get_dtype_kind(dtype) or get_dtype_kind(dtype) not in kinds:
        example = "float32" if "f" in kinds else "int32"
        raise DTypeError(
            f"dtype must be {description} dtype, such as jnp.{example} or '{example}'; got dtype={value!r}."
        )
    return dtype


def validate_element_count(name: str, count: Size, extra_count: Size = 0) -> None:
    """Raise unless the available index dtypes can address `count` elements, and `extra_count` more past the end."""
    index_count = count + extra_count
    if exceeds_limit(index_count, 2**63 - 1):
        raise ShapeError(f"{name} has {count} elements, too many for 64-bit indices. Split it.")
    if exceeds_limit(index_count, INT32_MAX) and not jax.enable_x64.value:
        raise ShapeError(f"{name} has {count} elements, too many for 32-bit indices. Split it, or {X64_HINT}.")


def validate_index_dtype(dtype: np.dtype, max_index: Size) -> None:
    """Raise unless `dtype` can represent `max_index`. Symbolic sizes are assumed to fit in 32 bits."""
    _, max_value = get_exact_integer_range(dtype)
    is_narrow = dtype.itemsize < 4
    overflows = max_index > max_value if is_narrow else exceeds_limit(max_index, max_value)
    if overflows:
        hint = "Pass a wider dtype" if is_narrow or jax.enable_x64.value else f"Pass a wider dtype, and {X64_HINT}"
        raise ArgumentError(f"dtype={dtype} cannot represent the index {max_index}. {hint}.")
