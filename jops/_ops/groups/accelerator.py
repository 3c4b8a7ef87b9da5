"""Loop-free implementations of the ops on segment ids."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jops._common.sizes import are_static
from jops._core.registry import register_implementation
from jops._ops.groups.ops import SortIds, clamp_ids, sort_keys


@register_implementation(
    SortIds,
    platform="accelerator",
    supports=lambda op, ids, lengths: are_static(*lengths.shape) and len(lengths) <= jnp.iinfo(np.uint16).max,
)
def sort_narrow_keys(op: SortIds, ids: Array, lengths: Array) -> tuple[Array, Array]:
    """A radix sort makes one pass for each byte of its keys."""
    segment_count = len(lengths)
    return sort_keys(clamp_ids(ids, segment_count).astype(np.min_scalar_type(segment_count)), lengths.dtype)
