"""Shape rules of the strided views."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jax.core import max_dim

from jops._common.arguments import Int, Ints, as_choice, as_int, as_ints, as_shape, validate_element_count
from jops._common.dtypes import is_key_dtype
from jops._common.layout import Layout
from jops._common.operands import Operand, as_array_of_dtype, as_array_or_key, as_index, is_traced
from jops._common.sizes import Shape, Size, are_static, get_index_dtype, is_provably_true
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.shape_rule import shape_rule, validate_public_call
from jops.errors import ArgumentError, DTypeError, ShapeError
from jops.shapes._sharding import get_surrounding_axes


@dataclass(frozen=True)
class ViewParams:
    """The static parameters of `set` and `as_strided`.

    Attributes:
        layout: The shape and the strides of the view.
        batch_ndim: The number of leading axes that the view shares with the array. They are not flattened.
        extends_storage: Whether the view may read past the end of the array, where it reads zeros.
    """

    layout: Layout
    batch_ndim: int
    extends_storage: bool = False

    @property
    def inner_layout(self) -> Layout:
        """The layout without its batch axes."""
        return self.layout.drop_leading_axes(self.batch_ndim)


@dataclass(frozen=True)
class ScatterParams(ViewParams):
    """The static parameters of `as_strided_scatter`."""

    reduce: str | None = None


@shape_rule("x", "source")
def set(
    x: Operand,
    source: Operand | None = None,
    shape: Ints | None = None,
    stride: Ints | None = None,
    offset: Int = 0,
    *,
    check: bool = True,
) -> BoundArguments:
    array = as_array_or_key("x", x)
    storage = None if source is None else as_array_or_key("source", source)
    if shape is None:
        shape = (0,) if storage is None else storage.shape
    layout = as_layout(shape, stride)
    if storage is not None:
        is_empty = 0 in storage.shape
        # An empty list has no dtype of its own.
        if storage.dtype != array.dtype and (hasattr(source, "dtype") or not is_empty):
            raise _make_dtype_mismatch_error("source", storage, array)
        if not is_empty:
            return _bind_view("source", storage, layout, offset, check)
    return _bind_view("x", array, layout, offset, check, extends_storage=True)


@shape_rule("x")
def as_strided(x: Operand, shape: Ints, stride: Ints, offset: Int = 0, *, check: bool = True) -> BoundArguments:
    return _bind_view("x", as_array_or_key("x", x), as_layout(shape, stride), offset, check)


@shape_rule("x")
def as_strided_scatter(
    x: Operand,
    src: Operand,
    shape: Ints,
    stride: Ints,
    offset: Int = 0,
    *,
    reduce: str | None = None,
    check: bool = True,
) -> BoundArguments:
    array = as_array_or_key("x", x)
    layout = as_layout(shape, stride)
    values = _as_src(src, array, layout)
    needs_runtime_check = check and is_traced(offset)
    if as_choice("reduce", reduce, (None, "sum")) and is_key_dtype(array.dtype):
        raise DTypeError(f"reduce='sum' requires a numeric x; got dtype {array.dtype}. Pass reduce=None.")
    offset = _as_offset("x", layout, offset, math.prod(array.shape), check)
    if reduce is None:
        _validate_no_overlap(layout)
    return BoundArguments.create(
        ShapeDtype(array.shape, array.dtype),
        (array, values, offset),
        ScatterParams(layout, _count_batch_axes(array.shape, layout), reduce=reduce),
        runtime_checks=dict(offset=needs_runtime_check, src=check),
        out_sharding=tuple(range(len(array.shape))),
    )


@validate_public_call
def required_storage(shape: Ints, stride: Ints | None, offset: Int = 0) -> int:
    """Return the number of storage elements that a view needs, which is 0 for an empty view.

    >>> jops.shapes.required_storage((3, 4), (10, 1), offset=2)
    26
    """
    return compute_required_storage(as_layout(shape, stride), as_int("offset", offset))


def compute_required_storage(layout: Layout, offset: Size) -> Size:
    if layout.size == 0:
        return 0
    if offset < layout.negative_extent:
        raise _make_negative_index_error(layout, offset)
    return offset + layout.positive_extent + 1


def as_layout(shape: Ints, stride: Ints | None) -> Layout:
    sizes = as_shape("shape", shape)
    if stride is None:
        return Layout.create_contiguous(sizes)
    strides = as_ints("stride", stride)
    if len(strides) != len(sizes):
        raise ShapeError(f"stride must have one entry per axis, in elements; got stride={strides} for shape={sizes}.")
    return Layout(sizes, strides)


def _bind_view(
    name: str, x: Any, layout: Layout, offset: Any, check: bool, extends_storage: bool = False
) -> BoundArguments:
    needs_runtime_check = check and is_traced(offset)
    storage_size = math.prod(x.shape)
    offset = _as_offset(name, layout, offset, storage_size, check, extends_storage)
    if extends_storage and type(offset) is int:
        # Extending the storage makes the read several times slower, so in-bounds views get a program without it.
        _, positive_extent = _get_extents(layout)
        extends_storage = not is_provably_true(lambda: offset + positive_extent < storage_size)
    batch_ndim = 0 if extends_storage else _count_batch_axes(x.shape, layout)
    return BoundArguments.create(
        ShapeDtype(layout.shape, x.dtype),
        (x, offset),
        ViewParams(layout, batch_ndim, extends_storage),
        runtime_checks=dict(offset=needs_runtime_check),
        out_sharding=get_surrounding_axes(batch_ndim, batch_ndim, added=len(layout.shape) - batch_ndim),
    )


def _as_offset(
    name: str, layout: Layout, offset: Any, storage_size: Size, check: bool, extends_storage: bool = False
) -> Any:
    """Check the bounds of the view as far as they are static, and return `offset` as an operand."""
    offset = as_index("offset", offset)
    if layout.size == 0:
        return 0
    min_offset, positive_extent = _get_extents(layout)
    if extends_storage:
        storage_size += min_offset + positive_extent + 1
    validate_element_count(name, storage_size)
    max_offset = storage_size - positive_extent - 1
    is_concrete = not is_traced(offset)
    if max_offset < min_offset or (check and is_concrete and not extends_storage and offset > max_offset):
        required_size = (max_dim(offset, min_offset) if is_concrete else min_offset) + positive_extent + 1
        raise ShapeError(
            f"{_describe_view(layout, offset)} needs {required_size} elements, but {name} has {storage_size}. "
            "Reduce shape, stride or offset; strides and offsets count elements, not bytes."
        )
    if check and is_concrete and offset < min_offset:
        raise _make_negative_index_error(layout, offset)
    if is_concrete and are_static(offset, min_offset, max_offset):
        return min(max(offset, min_offset), max_offset)
    return as_array_of_dtype("offset", offset, get_index_dtype(storage_size))


def _as_src(src: Operand, x: Any, layout: Layout) -> Any:
    values = as_array_or_key("src", src) if hasattr(src, "dtype") else as_array_of_dtype("src", src, x.dtype)
    if values.dtype != x.dtype:
        if values.shape:
            raise _make_dtype_mismatch_error("src", values, x)
        values = as_array_of_dtype("src", values, x.dtype)
    if values.shape not in (layout.shape, ()):
        raise ShapeError(f"src must be a scalar or have the view's shape={layout.shape}; got shape {values.shape}.")
    return values


def _validate_no_overlap(layout: Layout) -> None:
    has_overlap = _has_overlap(layout)
    if has_overlap is False:
        return
    if has_overlap:
        problem = "writes to an element more than once"
    elif layout.is_static:
        problem = "may write to an element more than once; the overlap search exceeded its work limit"
    else:
        problem = "may, at some symbolic size, write to an element more than once"
    raise ArgumentError(
        f"shape={layout.shape} with stride={layout.stride} {problem}. "
        "Pass reduce='sum' to accumulate the writes, or use strides that do not overlap."
    )


_has_overlap = lru_cache(maxsize=1024)(Layout.has_overlap)


@lru_cache(maxsize=1024)
def _get_extents(layout: Layout) -> tuple[Size, Size]:
    return layout.negative_extent, layout.positive_extent


@lru_cache(maxsize=1024)
def _count_batch_axes(shape: Shape, layout: Layout) -> int:
    """The number of leading axes with the same size and stride in the view and in a contiguous array of `shape`."""
    array_axes = Layout.create_contiguous(shape).axes[:-1]
    for axis, (array_axis, view_axis) in enumerate(zip(array_axes, layout.axes, strict=False)):
        if array_axis != view_axis:
            return axis
    return min(len(array_axes), len(layout.shape))


def _describe_view(layout: Layout, offset: Any) -> str:
    position = "any offset" if is_traced(offset) else f"offset={offset}"
    return f"shape={layout.shape} with stride={layout.stride} at {position}"


def _make_negative_index_error(layout: Layout, offset: Size) -> ShapeError:
    return ShapeError(
        f"{_describe_view(layout, offset)} reaches element {offset - layout.negative_extent}, before the start of "
        f"the storage. Pass an offset of at least {layout.negative_extent}."
    )


def _make_dtype_mismatch_error(name: str, operand: Any, x: Any) -> DTypeError:
    return DTypeError(
        f"x and {name} must have the same dtype; got {x.dtype} and {operand.dtype}. Cast one with astype."
    )
