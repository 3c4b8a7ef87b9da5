"""The public functions that read and write strided views, and their op functions."""

import math

import jax.numpy as jnp
from jax import Array

from jops import shapes
from jops._checks.assertions import Assertion
from jops._checks.casts import cast_saturating, cast_values, clamp_indices
from jops._checks.guard import GuardedResult
from jops._checks.poison import poison_gradient, poison_value
from jops._common.arguments import Int, Ints
from jops._common.dtypes import is_in_range, is_integer
from jops._common.operands import Data
from jops._common.sizes import Size, is_symbolic
from jops._core.dispatch import jit_op
from jops._ops.padding.ops import Pad
from jops._ops.shared.sums import compute_checked_sum
from jops._ops.views.ops import View, ViewSum, ViewUpdate, broadcast_scalar
from jops.shapes._views import ScatterParams, ViewParams


def set(
    x: Data,
    source: Data | None = None,
    shape: Ints | None = None,
    stride: Ints | None = None,
    offset: Int = 0,
    *,
    check: bool = True,
) -> Array:
    """Return a strided view of `source`: the value of `x` after PyTorch's `x.set_(source, offset, shape, stride)`.

    If `source` is `None` or empty, the view reads `x` instead, extended with as many zeros as the view needs.
    `x` and `source` must have the same dtype. `stride=None` means contiguous. `shape` defaults to the shape of
    `source`; if both are `None`, the result is empty. `offset` and `check` behave as in `as_strided`.

    >>> jops.set(jnp.zeros(0, int), jnp.arange(8), (2, 3), offset=1).tolist()
    [[1, 2, 3], [4, 5, 6]]
    >>> jops.set(jnp.array([7, 8, 9]), None, (2, 2)).tolist()
    [[7, 8], [9, 0]]
    """
    return _compute_set(shapes.set.bind_arguments(x, source, shape, stride, offset, check=check))


def as_strided(x: Data, shape: Ints, stride: Ints, offset: Int = 0, *, check: bool = True) -> Array:
    """Return the strided view `out[i] = x.ravel()[offset + sum(i[d] * stride[d])]`.

    Strides and `offset` count elements. Strides may be zero or negative, and `offset` may be traced.
    An out-of-bounds view is an error; with `check=False`, `offset` is clamped so that the view is in bounds.

    >>> jops.as_strided(jnp.arange(6), (2, 3), (3, -1), offset=2).tolist()
    [[2, 1, 0], [5, 4, 3]]
    """
    return _compute_as_strided(shapes.as_strided.bind_arguments(x, shape, stride, offset, check=check))


def as_strided_scatter(
    x: Data, src: Data, shape: Ints, stride: Ints, offset: Int = 0, *, reduce: str | None = None, check: bool = True
) -> Array:
    """Return a copy of `x` with `src` written to the elements that `as_strided` reads with the same arguments.

    `src` is a scalar or an array of shape `shape`. Writing to an element twice is an error, unless `reduce="sum"`,
    which adds `src` to `x`. An integer sum that overflows the dtype is an error; with `check=False`, it wraps around.
    Where a failed check does not raise, it poisons only the elements that it writes, at the clamped `offset`.

    >>> jops.as_strided_scatter(jnp.zeros((2, 2), int), [5, 6], 2, 3).tolist()
    [[5, 0], [0, 6]]
    >>> jops.as_strided_scatter(jnp.zeros(4, int), 1, (3, 2), (1, 1), reduce="sum").tolist()
    [1, 2, 2, 1]
    """
    return _compute_as_strided_scatter(
        shapes.as_strided_scatter.bind_arguments(x, src, shape, stride, offset, reduce=reduce, check=check)
    )


@jit_op("set")
def _compute_set(x: Array, offset: Array, params: ViewParams) -> GuardedResult:
    return _read_view(x, offset, params)


@jit_op("as_strided")
def _compute_as_strided(x: Array, offset: Array, params: ViewParams) -> GuardedResult:
    return _read_view(x, offset, params)


@jit_op("as_strided_scatter")
def _compute_as_strided_scatter(x: Array, src: Array, offset: Array, params: ScatterParams) -> GuardedResult:
    layout = params.layout
    if layout.size == 0:
        return GuardedResult.from_value(x, offset=None, src=None)
    src, cast_check = cast_values("src", src, x.dtype)
    start, bounds_check = _compute_start(offset, params, math.prod(x.shape[params.batch_ndim :]))
    overflow_check = None
    if params.reduce and is_integer(x.dtype):
        _, overflow_check = _scatter_src(x, src, start, params)
    return _GuardedScatter(
        lambda src, ok=None: _scatter_src(x, src, start, params, ok)[0].reshape(x.shape),
        src,
        offset=bounds_check,
        src=[cast_check, overflow_check],
    )


class _GuardedScatter(GuardedResult):
    """Poisons only the written elements. Poisoning all of `x` would turn an in-place update into a full copy."""

    def compute_with_poison(self, ok: Array) -> Array:
        (src,) = self.inputs
        return self.compute(poison_gradient(ok, src), ok)


def _scatter_src(
    x: Array, src: Array, start: Array, params: ScatterParams, ok: Array | None = None
) -> tuple[Array, Assertion | None]:
    """The updated storage, and the overflow check of an integer sum. If `ok` is false, poison is written."""
    storage = _flatten_storage(x, params)
    values = src if src.shape == params.layout.shape else broadcast_scalar(src, params.layout.shape)
    if params.reduce and params.inner_layout.may_overlap():
        return _add_overlapping_values(storage, values, start, params, ok)
    overflow_check = None
    if params.reduce:
        old_values = View(params.batch_ndim, params.inner_layout)(storage, start)
        values, overflow_check = compute_checked_sum("src", jnp.add, [old_values, values], 2, storage.dtype)
    if ok is not None:
        values = poison_value(ok, values)
    return ViewUpdate(params.batch_ndim, params.inner_layout)(storage, values, start), overflow_check


def _add_overlapping_values(
    storage: Array, values: Array, start: Array, params: ViewParams, ok: Array | None
) -> tuple[Array, Assertion | None]:
    view_sum = ViewSum(params.batch_ndim, params.inner_layout, storage.shape[-1])

    def add_values(storage: Array, values: Array) -> Array:
        return storage + view_sum(values, start)

    if ok is not None and not is_integer(storage.dtype):
        values = poison_value(ok, values)
    max_term_count = params.inner_layout.size + 1
    sums, overflow_check = compute_checked_sum("src", add_values, [storage, values], max_term_count, storage.dtype)
    if ok is not None and is_integer(storage.dtype):
        # Unlike NaN, an integer sentinel would not survive the sum.
        is_written = view_sum(jnp.ones_like(values, bool), start)
        sums = jnp.where(is_written, poison_value(ok, sums), sums)
    return sums, overflow_check


def _read_view(x: Array, offset: Array, params: ViewParams) -> GuardedResult:
    if params.layout.size == 0:
        return GuardedResult.from_value(jnp.zeros_like(x, shape=params.layout.shape), offset=None)
    storage = _flatten_storage(x, params)
    if params.extends_storage:
        # One extent of zeros suffices: a larger offset is clamped, and then reads only zeros.
        storage = Pad(((0, params.inner_layout.extent),))(storage, jnp.zeros((), x.dtype))
    start, bounds_check = _compute_start(offset, params, storage.shape[-1])
    return GuardedResult(View(params.batch_ndim, params.inner_layout), storage, start, offset=bounds_check)


def _flatten_storage(x: Array, params: ViewParams) -> Array:
    return x.reshape(*x.shape[: params.batch_ndim], math.prod(x.shape[params.batch_ndim :]))


def _compute_start(offset: Array, params: ViewParams, storage_length: Size) -> tuple[Array, Assertion]:
    """The lowest storage index of the view, clamped into bounds, and the bounds check of `offset`."""
    min_offset = params.inner_layout.negative_extent
    max_offset = storage_length - params.inner_layout.positive_extent - 1
    clamped_offset, in_bounds = clamp_indices(offset, min_offset, max_offset)
    problem = f"outside the storage. Pass an offset from {min_offset} to {max_offset}."
    if params.extends_storage:
        problem = f"before the start of the storage. Pass an offset of at least {min_offset}."
        if is_symbolic(min_offset):
            in_bounds = cast_saturating(offset, clamped_offset.dtype)[0] >= min_offset
        else:
            in_bounds = is_in_range(offset, min_offset, 2**64)
    message = f"offset={{}} puts shape={params.layout.shape} with stride={params.layout.stride} {problem}"
    return clamped_offset - min_offset, Assertion(in_bounds, message, [offset])
