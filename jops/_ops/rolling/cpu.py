"""CPU implementations of the rolling reductions. Most run the blocked algorithm on chunks of axis 0."""

from dataclasses import replace
from functools import partial, reduce

import jax.numpy as jnp
from jax import Array, lax

from jops._common.indexing import pad_axis, read_block
from jops._common.windows import Windows
from jops._core.registry import register_implementation
from jops._ops.rolling import ops
from jops._ops.rolling.accelerator import reduce_windows_in_blocks
from jops._ops.rolling.ops import RollingOp
from jops._ops.shared.cpu_helpers import compute_in_chunks, materialize_result

# Up to this window size, adding shifted copies beats reducing a padded array. [rolling_mean8, grad]
MAX_SHIFTED_TAPS = 8
# From this many elements on, temporaries approach the 32 MB at which glibc stops reusing memory. Chunks then cost a
# copy, but avoid page faults. [rolling_mean100, large]
MIN_CHUNKED_ELEMENTS = 2**22
CHUNK_ELEMENTS = 2**20
# The gradient of a variance has a dozen temporaries, so its chunks are smaller. [rolling_var250, grad]
GRADIENT_CHUNK_ELEMENTS = 2**17
# Adjacent chunks overlap by a window. A chunk is at least this many windows long, which bounds the repeated work.
MIN_SPANS_PER_CHUNK = 8


def _has_leading_window(op: RollingOp) -> bool:
    return any(window.axis == 0 for window in op.windows)


def _get_leading_window(op: RollingOp, x: Array) -> Windows:
    """The windows along axis 0. If `op` has none, each row of `x` is a window of size 1."""
    default = Windows(axis=0, length=len(x), count=len(x), size=1, step=1, dilation=1)
    return next((window for window in op.windows if window.axis == 0), default)


def _resize_leading_window(op: RollingOp, length: int, count: int) -> RollingOp:
    windows = [window._replace(length=length, count=count) if window.axis == 0 else window for window in op.windows]
    return replace(op, windows=tuple(windows))


def _read_chunk(x: Array, start: Array, length: int) -> Array:
    return materialize_result(partial(read_block, x, start, length))


@register_implementation(
    ops.CoveringSum,
    platform="cpu",
    supports=lambda op, values: len(op.windows) == 1 and op.windows[0].step == 1,
    is_faster=lambda op, values: op.tap_count <= MAX_SHIFTED_TAPS,
)
def add_shifted_copies(op: ops.CoveringSum, values: Array) -> Array:
    (window,) = op.windows
    padding = window.length - window.count
    shifts = range(0, window.span, window.dilation)
    return reduce(lax.add, (pad_axis(values, window.axis, shift, padding - shift) for shift in shifts))


def _get_chunk_rows(op: RollingOp, x: Array) -> int:
    """The preferred number of result rows in a chunk."""
    window = _get_leading_window(op, x)
    min_rows = MIN_SPANS_PER_CHUNK * window.span // window.step if _has_leading_window(op) else 1
    return max(CHUNK_ELEMENTS * window.count // x.size, min_rows, 1)


def _supports_chunks(op: RollingOp, x: Array, *other_operands: Array) -> bool:
    return x.size > 0 and not (isinstance(op, ops.CoveringSum) and _has_leading_window(op))


def _are_chunks_faster(op: RollingOp, x: Array, *other_operands: Array) -> bool:
    return x.size >= MIN_CHUNKED_ELEMENTS and 2 * _get_chunk_rows(op, x) <= _get_leading_window(op, x).count


@register_implementation(
    ops.WindowSum,
    ops.WindowMean,
    ops.WindowMinMax,
    ops.WindowSquaredDeviations,
    ops.WindowCenteredSum,
    ops.CoveringSum,
    platform="cpu",
    supports=_supports_chunks,
    is_faster=_are_chunks_faster,
)
def reduce_windows_in_chunks(op: RollingOp, *operands: Array) -> Array:
    x = operands[0]
    shape, dtype = op.abstract_eval(*operands)
    window = _get_leading_window(op, x)
    chunk_rows = min(_get_chunk_rows(op, x), max(window.count // 2, 1))
    input_rows = (chunk_rows - 1) * window.step + window.span
    chunk_op = _resize_leading_window(op, input_rows, chunk_rows)

    def compute_chunk(start: Array) -> Array:
        chunks = [_read_chunk(operand, start * window.step, input_rows) for operand in operands]
        return materialize_result(lambda: reduce_windows_in_blocks(chunk_op, *chunks))

    return compute_in_chunks(compute_chunk, chunk_rows, jnp.zeros_like(x, dtype, shape))


def _get_gradient_chunk_rows(op: RollingOp, x: Array) -> int:
    halo = _get_leading_window(op, x).span - 1
    return max(GRADIENT_CHUNK_ELEMENTS * len(x) // x.size, MIN_SPANS_PER_CHUNK * halo, 1)


def _supports_gradient_chunks(op: RollingOp, values: Array, x: Array, *weights: Array) -> bool:
    window = _get_leading_window(op, x)
    halo = window.span - 1
    return x.size > 0 and window.step == 1 and window.length == window.count + halo and window.count > halo


def _are_gradient_chunks_faster(op: RollingOp, values: Array, x: Array, *weights: Array) -> bool:
    return 3 * _get_gradient_chunk_rows(op, x) <= _get_leading_window(op, x).count


@register_implementation(
    ops.CoveringCenteredSum, platform="cpu", supports=_supports_gradient_chunks, is_faster=_are_gradient_chunks_faster
)
def reduce_covering_in_chunks(op: RollingOp, values: Array, x: Array, *weights: Array) -> Array:
    """Keeps the many temporaries in the cache. A chunk reads every window that contains one of its elements."""
    window = _get_leading_window(op, x)
    halo = window.span - 1
    chunk_rows = min(_get_gradient_chunk_rows(op, x), window.count - halo)
    window_count = chunk_rows + halo
    input_rows = window_count + halo
    chunk_op = _resize_leading_window(op, input_rows, window_count)

    def compute_chunk(start: Array) -> Array:
        first_window = jnp.clip(start - halo, 0, window.count - window_count)
        chunks = [_read_chunk(operand, first_window, input_rows) for operand in (x, *weights)]
        chunk_values = _read_chunk(values, first_window, window_count)
        result = materialize_result(lambda: reduce_windows_in_blocks(chunk_op, chunk_values, *chunks))
        return read_block(result, start - first_window, chunk_rows)

    return compute_in_chunks(compute_chunk, chunk_rows, jnp.zeros_like(x))
