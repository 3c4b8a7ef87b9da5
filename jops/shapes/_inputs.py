"""Named inputs with symbolic sizes."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax

from jops._common.arguments import Int, as_dtype, as_int, is_sequence
from jops._common.dtypes import DTypeLike
from jops._common.sizes import Shape, Size, is_symbolic
from jops._core.shape_rule import validate_public_call
from jops.errors import ArgumentError, ShapeError


@cache
def _get_shared_scope() -> Any:
    # JAX cannot mix symbolic sizes from different scopes in one program.
    return jax.export.SymbolicScope()


def _parse_symbolic_size(expression: str, scope: Any) -> Any:
    try:
        (size,) = jax.export.symbolic_shape(expression, scope=scope)
    except ValueError:
        raise ShapeError(
            f"shape contains {expression!r}, which is not a valid size. Pass an expression like 'batch' or 'n + 400'."
        ) from None
    return size


def make_symbolic_shape(name: str, sizes: Sequence[Any]) -> Shape:
    """Parse the strings in `sizes`, and replace -1 and `None` by the symbolic size `<name>_<axis>`."""
    scope = next((size.scope for size in sizes if is_symbolic(size)), _get_shared_scope())
    identifier = re.sub(r"\W|^(?=\d)", "_", name)

    def resolve_size(axis: int, size: Any) -> Size:
        if isinstance(size, str):
            return _parse_symbolic_size(size, scope)
        size = -1 if size is None else as_int("shape", size)
        if size == -1:
            return _parse_symbolic_size(f"{identifier}_{axis}", scope)
        if size < 0:
            raise ShapeError(f"shape contains {size}. Pass non-negative sizes, or -1 or None for a symbolic size.")
        return size

    return tuple(resolve_size(axis, size) for axis, size in enumerate(sizes))


@validate_public_call
def data(name: str, shape: Int | Sequence[Int | str | None], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """Describe a named input as a `jax.ShapeDtypeStruct`, for `jax.export` and `jax.eval_shape`.

    In `shape`, -1 or `None` becomes a symbolic size that is named after the input and the axis. A string is a symbolic
    expression, which lets inputs share a size (`"batch"`) or sets a lower bound (`"n + 399"`).

    >>> jops.shapes.data("audio", (None, "n + 399"), "float32").shape
    (audio_0, n + 399)
    """
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"name must be a non-empty string; got name={name!r}.")
    sizes: Any = shape if is_sequence(shape) else (shape,)
    return jax.ShapeDtypeStruct(make_symbolic_shape(name, sizes), as_dtype(dtype))
