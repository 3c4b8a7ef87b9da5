"""The scan within consecutive segments: cumulative sums, with or without decay."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jops._common.indexing import align_with_axis, gather_rows, pad_axis
from jops._common.sizes import INT32_MAX, get_index_dtype, is_symbolic
from jops._core.bound_arguments import ShapeDtype
from jops._core.op import AxisOp, BatchSizeAwareOp, Op
from jops._ops.repeat.ops import RunIds


def get_max_length(ids: Array) -> int:
    """A static upper bound on the length of a segment."""
    return INT32_MAX if is_symbolic(ids.shape[0]) else ids.shape[0]


class ScanState(NamedTuple):
    """A range of a scan, as the map from the sum `y` before it to its last sum: `total + decay * y`.

    Attributes:
        total: The last sum, if `y` is 0.
        continues: Whether `y` reaches the last sum. It is separate from `decay`, which may underflow to 0.
        decay: The product of the range's decays, or `None` in a plain sum.
    """

    total: Array
    continues: Array
    decay: Array | None

    def advance_sum(self, previous: Array) -> Array:
        if self.decay is not None:
            decayed = self.decay * previous
            # A product of decays may have become 0 or infinite. The exact product leaves an infinity or a 0 as it is.
            previous = jnp.where(jnp.isnan(decayed) & ~jnp.isnan(self.decay), previous, decayed)
        return self.total + jnp.where(self.continues, previous, 0)

    def append_range(self, later: "ScanState") -> "ScanState":
        decay = None if self.decay is None or later.decay is None else self.decay * later.decay
        return ScanState(later.advance_sum(self.total), self.continues & later.continues, decay)


@dataclass(frozen=True)
class SegmentScan(AxisOp, BatchSizeAwareOp):
    """(x, offsets[, decay]): `y[i] = x[i] + decay[i] * y[i - 1]` within each segment, and 0 in the tail.

    With `reverse`, the previous element is `i + 1`. `decay` has the rank and the dtype of `x`, and broadcasts to it.
    Where it is 0, `y[i]` is `x[i]` even if the previous sum is not finite.
    """

    reverse: bool
    linear_operand_count = 1

    def abstract_eval(self, x: Any, *other_operands: Any) -> ShapeDtype:
        return ShapeDtype(x.shape, x.dtype)

    def shift_elements(self, x: Array, fill_value: Any = 0, axis: int | None = None) -> Array:
        """The previous element of each element, in the order of the scan."""
        shift = -1 if self.reverse else 1
        return pad_axis(x, self.axis if axis is None else axis, shift, -shift, fill_value)

    def find_continuations(self, x: Array, offsets: Array) -> Array:
        """Whether each element is in the same segment as its previous one. It broadcasts to `x`."""
        ids = RunIds(x.shape[self.axis])(offsets)
        continues = (ids == self.shift_elements(ids, -1, axis=0)) & (ids < offsets.shape[0] - 1)
        return align_with_axis(continues, self.axis, x.ndim)

    def compute_with(self, scan_forward: Any, x: Array, offsets: Array, decay: Array | None = None) -> Array:
        """Apply `scan_forward(state, axis)`, which returns the sums from a `ScanState` for each element."""
        continues = self.find_continuations(x, offsets)
        if decay is not None:
            continues &= decay != 0
            decay = jnp.broadcast_to(decay, continues.shape)
        state = ScanState(x, continues, decay)
        reversed_axes = (self.axis,) if self.reverse else ()
        sums = scan_forward(jax.tree.map(lambda leaf: lax.rev(leaf, reversed_axes), state), self.axis)
        is_in_segment = align_with_axis(lax.iota(offsets.dtype, x.shape[self.axis]) < offsets[-1], self.axis, x.ndim)
        return jnp.where(is_in_segment, lax.rev(sums, reversed_axes), 0)

    def compute_reference(self, *operands: Array) -> Array:
        return self.compute_with(_scan_by_doubling, *operands)

    def compute_jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> Array:
        if len(operands) == 2 or tangents[2] is None:
            return super().compute_jvp(operands, tangents)
        x, offsets, decay = operands
        previous_sums = self.shift_elements(self(*operands))
        is_reachable = self.find_continuations(x, offsets) & ((decay != 0) | jnp.isfinite(previous_sums))
        terms = jnp.where(is_reachable, tangents[2] * jnp.where(is_reachable, previous_sums, 0), 0)
        return self(terms if tangents[0] is None else tangents[0] + terms, offsets, decay)

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Array:
        """The scan in the other direction. Each decay links two elements, and so moves to the other one."""
        _, offsets, *decays = operands
        transpose = replace(self, reverse=not self.reverse)
        decays = [decay if decay.shape[self.axis] == 1 else transpose.shift_elements(decay) for decay in decays]
        return transpose(cotangent, offsets, *decays)

    def get_batched_op(self, is_batched: tuple[bool, ...]) -> tuple[Op, int] | None:
        x_is_batched, offsets_are_batched, *decay_is_batched = is_batched
        if x_is_batched and all(decay_is_batched) and not offsets_are_batched:
            return replace(self, axis=self.axis + 1), 0
        return None

    def multiply_previous(self, x: Array, offsets: Array) -> Array:
        """The product of the previous elements of each element's segment: a 1 at its start, decayed by `x`."""
        is_start = ~self.find_continuations(x, offsets)
        return self(jnp.broadcast_to(is_start, x.shape).astype(x.dtype), offsets, self.shift_elements(x))


def _scan_by_doubling(state: ScanState, axis: int) -> Array:
    """The Hillis-Steele scan: step `i` prepends the range that ends `2**i` elements earlier.

    Index 0 continues nothing, so a range that has reached it ignores whatever is prepended.
    """
    size = state.total.shape[axis]
    indices = lax.iota(get_index_dtype(size), size)
    for i in range((get_max_length(indices) - 1).bit_length()):
        source_indices = jnp.maximum(indices - 2**i, 0)
        earlier = jax.tree.map(lambda x: gather_rows(x, axis, source_indices, 1).squeeze(axis + 1), state)  # noqa: B023
        state = earlier.append_range(state)
    return state.total
