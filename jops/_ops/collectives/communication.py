"""Transfers of one array between the ranks of a named axis. A rank is the value of `lax.axis_index`."""

from collections.abc import Callable, Hashable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jops._common.dtypes import get_accumulation_dtype, get_dtype_kind
from jops._common.indexing import expand_trailing_dims
from jops._common.sizes import Size, are_static, replace_dims
from jops._core.bits import apply_as_unsigned, needs_bitcast
from jops._ops.collectives.ops import Bitcast, Concatenate, Select, StraightThrough
from jops._ops.segments.unsorted import UnsortedBroadcast
from jops._ops.views.ops import broadcast_scalar

# Pairs of (source rank, destination rank).
type RankPairs = list[tuple[int, int]]


def receive_array(x: Array, peer: int, axis_name: Hashable, to: int | None) -> Array:
    if to is None:
        return _apply_collective_to_bits(partial(_broadcast_from_peer, peer=peer, axis_name=axis_name), x)
    return _send_array(x, axis_name, [(peer, to)])


def shift_array(x: Array, axis_name: Hashable, offset: int, wrap: bool) -> Array:
    axis_size = lax.axis_size(axis_name)
    pairs = [(rank, (rank + offset) % axis_size) for rank in range(axis_size) if wrap or 0 <= rank + offset < axis_size]
    return _send_array(x, axis_name, pairs) if pairs else jnp.zeros_like(x)


def exchange_halo(
    x: Array, fill_value: Array, before: int, after: int, axis: int, axis_name: Hashable, wrap: bool
) -> Array:
    def compute_side(width: int, is_before: bool) -> Array:
        halo = _gather_halo(x, width, is_before, axis, axis_name, wrap)
        if wrap or not width:
            return halo
        index = lax.iota(np.int32, width)
        block_length = x.shape[axis]
        rank_offset = (index - width) // block_length if is_before else index // block_length + 1
        source_rank = lax.axis_index(axis_name) + rank_offset
        has_source = (source_rank >= 0) & (source_rank < lax.axis_size(axis_name))
        return Select()(halo, broadcast_scalar(fill_value, halo.shape), expand_trailing_dims(has_source, axis, x.ndim))

    return Concatenate(axis)(compute_side(before, is_before=True), x, compute_side(after, is_before=False))


def _gather_halo(x: Array, width: int, is_before: bool, axis: int, axis_name: Hashable, wrap: bool) -> Array:
    """The `width` entries on one side of `x`, by recursive doubling: each rank forwards all that it has received."""
    empty = jnp.zeros_like(x, shape=replace_dims(x.shape, axis, (0,)))

    def extend_outwards(inner: Array, outer: Array) -> Array:
        operands = (outer, inner, empty) if is_before else (empty, inner, outer)
        return Concatenate(axis)(*operands)

    halo = empty
    rank_distance = 1
    while halo.shape[axis] < width:
        available = extend_outwards(x, halo)
        length: Size = available.shape[axis]
        send_length = min(width - halo.shape[axis], length) if are_static(length) else width
        start = length - send_length if is_before else 0
        payload = lax.slice_in_dim(available, start, start + send_length, axis=axis)
        received = shift_array(payload, axis_name, rank_distance if is_before else -rank_distance, wrap)
        halo = extend_outwards(halo, received)
        rank_distance *= 2
    return halo


def _apply_collective_to_bits(collective: Callable[[Array], Array], x: Array) -> Array:
    """Apply a collective that only copies to the bits of `x`. Its derivative is the same collective on floats."""
    kind = get_dtype_kind(x.dtype)
    if kind == "b":
        return collective(x.astype(np.uint8)).astype(bool)
    if kind == "c":
        return lax.complex(_apply_collective_to_bits(collective, x.real), _apply_collective_to_bits(collective, x.imag))
    if kind != "f":
        return collective(x)
    value = apply_as_unsigned(collective, x, bitcast=lambda x, dtype: Bitcast(dtype)(x))
    surrogate = collective(x.astype(get_accumulation_dtype(x.dtype))).astype(x.dtype)
    return StraightThrough()(surrogate, value)


def _broadcast_from_peer(x: Array, peer: int, axis_name: Hashable) -> Array:
    return lax.psum(jnp.where(lax.axis_index(axis_name) == peer, x, jnp.zeros((), x.dtype)), axis_name)


def _send_array(x: Array, axis_name: Hashable, pairs: RankPairs) -> Array:
    """Send `x` from each source to its destination. Ranks that are not a destination get zeros."""
    axis_names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not set(axis_names) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        return _send_by_all_gather(x, axis_names, pairs)
    send = partial(_send_by_ppermute, axis_names=axis_names, pairs=pairs)
    return _apply_collective_to_bits(send, x) if needs_bitcast(x.dtype) else send(x)


def _send_by_ppermute(x: Array, axis_names: tuple[Hashable, ...], pairs: RankPairs) -> Array:
    """For mesh axes. `ppermute` numbers ranks in the mesh's axis order, regardless of the order of `axis_names`."""
    mesh_order = tuple(sorted(axis_names, key=jax.sharding.get_abstract_mesh().axis_names.index))
    rank_grid = np.arange(lax.axis_size(axis_names)).reshape([lax.axis_size(name) for name in mesh_order])
    mesh_ranks = rank_grid.transpose([mesh_order.index(name) for name in axis_names]).ravel().tolist()
    return lax.ppermute(x, mesh_order, [(mesh_ranks[source], mesh_ranks[destination]) for source, destination in pairs])


def _send_by_all_gather(x: Array, axis_names: tuple[Hashable, ...], pairs: RankPairs) -> Array:
    """For `vmap` axes, where `ppermute` supports only full permutations of one axis and `all_gather` is free."""
    axis_size = lax.axis_size(axis_names)
    source_ranks = np.full(axis_size, axis_size, np.int32)  # An out-of-bounds source selects the zero fill value.
    source_ranks[[destination for _, destination in pairs]] = [source for source, _ in pairs]
    gathered = x
    for name in reversed(axis_names):
        gathered = lax.all_gather(gathered, name)

    # This is a bit-exact, linear `gathered[source_rank]`.
    source_rank = jnp.asarray(source_ranks)[lax.axis_index(axis_names)]
    gathered = gathered.reshape(axis_size, *x.shape)
    return UnsortedBroadcast(0)(gathered, jnp.zeros((), x.dtype), source_rank[None])[0]
