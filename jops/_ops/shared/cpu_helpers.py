"""Helpers for CPU implementations: fusion barriers, and loops in shapes that XLA's CPU backend vectorises."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.experimental.layout import Layout, with_layout_constraint

from jops._common.dtypes import get_unsigned_dtype
from jops._common.indexing import write_block
from jops._common.sizes import ceil_div, get_index_dtype
from jops._core.bits import needs_bitcast
from jops._core.jax_internals import LoweringTarget, register_lowering
from jops._core.primitive import create_primitive

# Rows per tile: more amortise the bounds check, fewer need less padding. [uniform_nd, triangle_tril]
TILE_ROWS = 256
MAX_TILE_ROWS = 4096
# The 32-bit lanes of an AVX2 register. The iterations of a loop that do not fill a register run one at a time.
VECTOR_LANES = 8
# A multiple of this divides evenly among XLA's threads, which trades a bounds check for a few elements of padding.
# [epoch_shuffle, pack_tokens]
THREAD_PARTITION_MULTIPLE = 128
# The unroll factor of serial loops. A loop that XLA does not compile to one native function runs 50 times slower;
# `tests/conformance/test_compilation.py` checks for that. [indices_short, epoch_shuffle]
LOOP_UNROLL = 4
# From this size on, a vectorised pass outweighs the temporary and the branch of `materialize_result`. [transposed]
MIN_MATERIALIZE_ELEMENTS = 2**14
# From this many bytes on, a slice amortises its own condition or index. [swin_multiple, pack_features]
CACHE_LINE_BYTES = 64
# From this length on, a row is copied or added at full speed. Shorter rows are faster in an elementwise fusion.
# [overlap_add_dense against overlap_add_short; pad_images against pad_short_rows; blend_tiles]
MIN_ROW_COPY_LENGTH = 32
# XLA unrolls a loop over a shorter last axis into scalar instructions. [longformer_chunks, indices_long]
MIN_VECTORIZED_ROW_LENGTH = 128


def materialize_result(compute: Callable[[], Array]) -> Array:
    """A fusion barrier: XLA writes `compute()` to memory, instead of fusing it into a reshape that does not vectorise.

    The CPU backend removes optimization barriers before fusion, but keeps a conditional whose predicate is one.
    """
    # Without the layout constraint, XLA would defer a transpose by writing the result in another order.
    compute_row_major = jax.jit(lambda: _row_major_p.bind(compute())[0])
    opaque_true = lax.optimization_barrier(jnp.array(True))
    return lax.cond(opaque_true, compute_row_major, lambda: jnp.zeros_like(compute_row_major()))


def _lower_row_major(target: LoweringTarget, x: Array) -> Array:
    if target.is_export:  # An exported module must not contain a layout constraint.
        return x
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


_row_major_p: Any = create_primitive("jops_row_major", lambda x: [x], lambda x, is_batched: (_row_major_p.bind(x), 0))
register_lowering(_row_major_p, _lower_row_major)


def round_up_for_threads(count: int) -> int:
    """Round `count` up so that it divides evenly among XLA's threads. A remainder can prevent vectorisation."""
    return ceil_div(count, THREAD_PARTITION_MULTIPLE) * THREAD_PARTITION_MULTIPLE


def select_tile_rows(row_count: int) -> int:
    """A divisor of `row_count` that leaves few scalar iterations, or `TILE_ROWS` if there is none."""
    for tile_rows in (*range(TILE_ROWS, 0, -1), *range(TILE_ROWS, MAX_TILE_ROWS)):
        vector_count, scalar_count = divmod(tile_rows, VECTOR_LANES)
        if row_count % tile_rows == 0 and 4 * scalar_count < vector_count:
            return tile_rows
    return min(row_count, TILE_ROWS)


def make_tiled_iota(dtype: np.dtype, row_count: int, lane_count: int) -> tuple[Array, Array]:
    """Row and lane indices of shape `(tile_count, tile_rows, lane_count)`, which cover at least `row_count` rows.

    XLA partitions the first axis among its threads. If it does not divide evenly, every iteration along it has a
    bounds check that prevents vectorisation. With tiles, the vectorised loop is an inner one.
    """
    tile_rows = select_tile_rows(row_count)
    shape = (ceil_div(row_count, tile_rows), tile_rows, lane_count)
    tile_index, row_in_tile, lane_index = (lax.broadcasted_iota(dtype, shape, axis) for axis in range(3))
    return tile_index * tile_rows + row_in_tile, lane_index


def compute_in_chunks(compute: Callable[[Array], Array], chunk_rows: int, result: Array) -> Array:
    """Overwrite `result`, `chunk_rows` rows at a time, with `compute(start)`.

    The last chunk overlaps the previous one. Chunks keep temporaries small: the page faults of a temporary as large
    as `result` would cost more than the computation.
    """
    # XLA widens some dtypes in every iteration, which would copy the whole result.
    carry_dtype = get_unsigned_dtype(result.dtype) if needs_bitcast(result.dtype) else result.dtype
    index_dtype = get_index_dtype(len(result))

    def write_chunk(iteration: Array, buffer: Array) -> Array:
        start = jnp.minimum(iteration.astype(index_dtype) * chunk_rows, len(result) - chunk_rows)
        return write_block(buffer, lax.bitcast_convert_type(compute(start), carry_dtype), start)

    buffer = lax.bitcast_convert_type(result, carry_dtype)
    buffer = loop_over_indices(ceil_div(len(result), chunk_rows), write_chunk, buffer)
    return lax.bitcast_convert_type(buffer, result.dtype)


@custom_vmap
def reduce_all_over_batch(predicate: Array) -> Array:
    """The identity, but `jnp.all` over the batch under `vmap`, so that a `cond` on it does not become a `select`."""
    return predicate


@reduce_all_over_batch.def_vmap
def _reduce_batched_predicate(batch_size: int, is_batched: Any, predicate: Array) -> tuple[Array, bool]:
    return reduce_all_over_batch(jnp.all(predicate)), False


def map_sequentially[Result](kernel: Callable[..., Result], axis_count: int, in_axes: Any = 0) -> Callable[..., Result]:
    """Loop `kernel` over `axis_count` leading axes, and over any enclosing `vmap`.

    `vmap` would turn the slices of a serial loop into gathers and scatters.
    """
    mapped = sequential_vmap(kernel)
    for _ in range(axis_count):
        mapped = jax.vmap(mapped, in_axes)
    return mapped


def loop_over_indices[State](count: int, step: Callable[[Array, State], State], state: State) -> State:
    """`lax.fori_loop` from 0 to `count`, with the narrowest index dtype whatever the x64 setting."""
    as_index = get_index_dtype(count).type
    return lax.fori_loop(as_index(0), as_index(count), step, state)
