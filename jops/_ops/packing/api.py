"""`pack`, `unpack` and `from_sequences`: conversions between padded and packed sequences."""

from collections.abc import Iterable
from typing import Any, overload

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jops import shapes
from jops._checks.casts import cast_fill_value, clamp_indices
from jops._checks.guard import GuardedResult
from jops._common.arguments import Int
from jops._common.dtypes import DTypeLike
from jops._common.operands import ArrayLike, Data, is_abstract
from jops._common.sizes import Size, get_index_dtype
from jops._core.bound_arguments import LeafShardings
from jops._core.dispatch import jit_op
from jops._core.sharding import transfer_to_mesh
from jops._ops.packing.ops import Pack, PoisonedPacking, Unpack
from jops._ops.repeat.ops import RunOffsets, compute_offsets, make_count_assertion
from jops.errors import ArgumentError
from jops.shapes._counts import format_array_length_hint, format_size_hint
from jops.shapes._packing import PackParams, UnpackParams
from jops.shapes._sharding import Sharding


def pack(
    x: Data,
    lengths: Data,
    size: Int | None = None,
    *,
    fill_value: ArrayLike = 0,
    side: str = "right",
    check: bool = True,
    out_sharding: Sharding = None,
) -> Array:
    """Remove the padding from a batch of sequences and concatenate them: `(n, max_length, ...)` to `(size, ...)`.

    Row `x[i]` has `lengths[i]` valid entries, and `side` is the side that its padding is on. `size`, `check` and
    `out_sharding` are as in `repeat_indices`; unused entries of the result are `fill_value`. A length above
    `max_length` is also an error, and with `check=False` it is clamped to `max_length`. For a Python list of sequences
    of different lengths, use `from_sequences`.

    >>> jops.pack(jnp.array([[1, 2, 0], [3, 0, 0]]), [2, 1], size=4, fill_value=-1).tolist()
    [1, 2, 3, -1]
    """
    return _compute_pack(
        shapes.pack.bind_arguments(
            x, lengths, size, fill_value=fill_value, side=side, check=check, out_sharding=out_sharding
        )
    )


def unpack(
    flat: Data,
    lengths: Data,
    max_length: Int | None = None,
    *,
    fill_value: ArrayLike = 0,
    side: str = "right",
    truncate: bool | str = False,
    check: bool = True,
    out_sharding: Sharding = None,
) -> Array:
    """Split concatenated sequences into a padded batch: `(size, ...)` to `(n, max_length, ...)`. The inverse of `pack`.

    Each row is padded with `fill_value` on the given `side`. `max_length` is required if `lengths` is traced. A longer
    sequence is an error, unless `truncate` is set: "right" or True keeps its first `max_length` entries, and "left"
    keeps its last. With `check=False`, lengths are clamped as in `pack`, and a sequence ends at the end of `flat` at
    the latest. `out_sharding` is as in `repeat_indices`.

    >>> jops.unpack(jnp.array([1, 2, 3]), [2, 1], side="left").tolist()
    [[1, 2], [0, 3]]
    >>> jops.unpack(jnp.arange(1, 9), [5, 1, 2], 3, truncate=True).tolist()
    [[1, 2, 3], [6, 0, 0], [7, 8, 0]]
    >>> jops.unpack(jnp.arange(1, 9), [5, 1, 2], 3, side="left", truncate="left").tolist()
    [[3, 4, 5], [0, 0, 6], [0, 7, 8]]
    """
    return _compute_unpack(
        shapes.unpack.bind_arguments(
            flat,
            lengths,
            max_length,
            fill_value=fill_value,
            side=side,
            truncate=truncate,
            check=check,
            out_sharding=out_sharding,
        )
    )


@overload
def from_sequences(
    sequences: Iterable[Data],
    size: Int | None = None,
    count: Int | None = None,
    *,
    dtype: DTypeLike | None = None,
    out_sharding: None = None,
) -> tuple[np.ndarray, np.ndarray]: ...
@overload
def from_sequences(
    sequences: Iterable[Data],
    size: Int | None = None,
    count: Int | None = None,
    *,
    dtype: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec,
) -> tuple[Array, Array]: ...
def from_sequences(
    sequences: Iterable[Data],
    size: Int | None = None,
    count: Int | None = None,
    *,
    dtype: DTypeLike | None = None,
    out_sharding: Sharding = None,
) -> tuple[Any, Any]:
    """Concatenate arrays or lists of different lengths, and return `(flat, lengths)` as NumPy arrays.

    This runs on the host and compiles nothing. `flat` is padded with zeros to length `size`, and `lengths` to length
    `count`, so that a jitted function that takes them compiles once for all batches. Sequences that exceed `size` or
    `count` are an error. `dtype` defaults to the promoted dtype of the sequences; pass it if a batch may contain only
    empty lists, which have no dtype.

    With `out_sharding`, as in `repeat_indices`, the results are JAX arrays on its mesh: `flat` has that sharding, and
    `lengths` is replicated.

    >>> flat, lengths = jops.from_sequences([[1, 2, 3], [4]], size=6, count=3)
    >>> flat.tolist(), lengths.tolist()
    ([1, 2, 3, 4, 0, 0], [3, 1, 0])
    """
    bound = shapes.from_sequences.bind_arguments(sequences, size, count, dtype=dtype, out_sharding=out_sharding)
    arrays, sequence_lengths = bound.operands
    if any(map(is_abstract, arrays)):
        raise ArgumentError(
            "from_sequences: sequences is traced, but this function runs on the host. Call it outside jax.jit."
        )
    flat, lengths = (np.zeros(*result_type) for result_type in bound.result)
    lengths[: len(sequence_lengths)] = sequence_lengths
    if arrays:
        np.concatenate(arrays, out=flat[: sum(sequence_lengths)], casting="unsafe")
    if isinstance(bound.static.out_sharding, LeafShardings):
        return transfer_to_mesh((flat, lengths), bound.static.out_sharding)
    return flat, lengths


def _clamp_lengths(lengths: Array, max_length: Size, is_checked: bool) -> Array:
    """A negative count saturates the total, so with `is_checked` one assertion also detects a long sequence."""
    counts, is_in_bounds = clamp_indices(lengths, 0, max_length)
    return jnp.where(is_in_bounds, counts, -1) if is_checked and is_in_bounds is not True else counts


class _GuardedPacking(GuardedResult):
    def compute_with_poison(self, ok: Array) -> Any:
        assert isinstance(self.compute, Pack | Unpack)
        return PoisonedPacking(self.compute)(*self.inputs, ok)


@jit_op("pack")
def _compute_pack(x: Array, lengths: Array, fill_value: Array, params: PackParams) -> GuardedResult:
    fill, cast_check = cast_fill_value("fill_value", fill_value, x.dtype)
    hint = format_size_hint(params.size)
    counts = _clamp_lengths(lengths, x.shape[1], params.negative_is_error)
    offsets = RunOffsets(get_index_dtype(params.size + 1), params.negative_is_error)(counts)
    length_check = make_count_assertion("lengths", lengths, offsets[-1], params.size, hint, x.shape[1])
    op = Pack(params.size, params.side)
    return _GuardedPacking(op, x, fill, offsets, lengths=length_check, fill_value=cast_check)


@jit_op("unpack")
def _compute_unpack(flat: Array, lengths: Array, fill_value: Array, params: UnpackParams) -> GuardedResult:
    fill, cast_check = cast_fill_value("fill_value", fill_value, flat.dtype)
    size = flat.shape[0]
    hint = format_array_length_hint("flat", size)
    length_limit = params.max_length if params.truncated_side is None else None
    counts = lengths if length_limit is None else _clamp_lengths(lengths, length_limit, params.negative_is_error)
    offsets = compute_offsets(counts, size, params.negative_is_error)
    length_check = make_count_assertion("lengths", lengths, offsets[-1], size, hint, length_limit)
    op = Unpack(params.max_length, params.side, params.truncated_side)
    return _GuardedPacking(op, flat, fill, offsets, lengths=length_check, fill_value=cast_check)
