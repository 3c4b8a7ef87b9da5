"""Arithmetic on sizes, which are ints or, under `jax.export`, symbolic dimensions."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

type Size = int  # Symbolic dimensions have no public type, and support the arithmetic of ints.
type Shape = tuple[Size, ...]

INT32_MAX = 2**31 - 1

is_symbolic: Callable[[Any], bool] = jax.export.is_symbolic_dim


def are_static(*sizes: Size) -> bool:
    return not any(map(is_symbolic, sizes))


def is_provably_true(comparison: Callable[[], bool]) -> bool:
    """Whether `comparison` is true for all values of its symbolic sizes."""
    try:
        return comparison()
    except jax.errors.InconclusiveDimensionOperation:
        return False


def get_value_range(size: Size) -> tuple[int, int]:
    """The minimum and maximum of a symbolic size within the int32 range, by binary search."""
    candidates = range(-INT32_MAX, INT32_MAX)
    min_index = bisect_left(candidates, True, key=lambda bound: not is_provably_true(lambda: size > bound))
    max_index = bisect_left(candidates, True, key=lambda bound: is_provably_true(lambda: size <= bound))
    return candidates.start + min_index, candidates.start + max_index


def exceeds_limit(size: Size, limit: int) -> bool:
    """Whether `size` is concrete and greater than `limit`."""
    return not is_symbolic(size) and size > limit


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def get_index_dtype(max_index: Size) -> np.dtype:
    return np.dtype(np.int64 if exceeds_limit(max_index, INT32_MAX) else np.int32)


def replace_dims(shape: Shape, axis: int, sizes: Shape, replaced_count: int = 1) -> Shape:
    """`shape` with `sizes` in place of the `replaced_count` axes that start at `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + replaced_count :])
