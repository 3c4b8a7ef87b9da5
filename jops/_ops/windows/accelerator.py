"""An overlap-add of small windows in a single pass."""

import operator
from functools import reduce

import numpy as np
from jax import Array, lax

from jops._common.dtypes import get_accumulation_dtype
from jops._common.sizes import are_static
from jops._core.registry import register_implementation
from jops._ops.windows.ops import Fold, WindowOp

# Each tap adds an operation to compile, and a bounds test for each element. [col2im]
MAX_UNROLLED_TAPS = 25


def has_few_overlapping_taps(op: WindowOp) -> bool:
    return are_static(*op.window_shape) and 0 < op.tap_count <= MAX_UNROLLED_TAPS and op.has_overlap


@register_implementation(
    Fold,
    platform="accelerator",
    supports=lambda op, values: are_static(*op.window_shape) and op.has_overlap and values.size != 0,
    is_faster=lambda op, values: (len(op.windows) > 1 or op.as_columns) and has_few_overlapping_taps(op),
)
def add_shifted_taps(op: Fold, values: Array) -> Array:
    """Add one padded slice per tap. Folding axis by axis would write the partial sums to memory."""
    rank = op.get_result_rank(values)
    widened = values.astype(get_accumulation_dtype(values.dtype))
    leading_slices = (slice(None),) * op.get_first_tap_axis(rank)

    def shift_tap(tap: tuple[int, ...]) -> Array:
        padding_config = [(0, 0, 0)] * rank
        for window, index in zip(op.windows, tap, strict=True):
            before = index * window.dilation
            after = window.length - before - window.last_start - 1
            padding_config[window.axis] = (before, after, window.step - 1)
        return lax.pad(widened[leading_slices + tap], np.zeros((), widened.dtype), padding_config)

    return reduce(operator.add, map(shift_tap, np.ndindex(*op.window_shape))).astype(values.dtype)
