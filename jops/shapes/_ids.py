"""Validation of `segment_ids`, and the error message that concrete and traced ids share."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jops._common.arguments import Int, as_size, validate_element_count
from jops._common.dtypes import get_integer_range, get_unsigned_dtype
from jops._common.operands import Operand, as_int_vector, is_abstract
from jops._common.sizes import Size
from jops.errors import ArgumentError
from jops.shapes._counts import MIN_DEVICE_SUMMARY_LENGTH


class BoundIds(NamedTuple):
    ids: Any
    segment_count: Size
    needs_runtime_check: bool


def format_id_error(invalid_id: int, segment_count: Size) -> str:
    return (
        f"segment_ids contains {invalid_id}, but ids must be from 0 to num_segments={segment_count}, which marks "
        "padding. Correct the ids or num_segments, or pass check=False to treat every id out of range as padding."
    )


def _compute_id_range(ids: Any) -> tuple[int, int]:
    """The minimum of concrete, nonempty `ids`, or 0 if that is smaller, and their maximum."""
    is_on_accelerator = isinstance(ids, jax.Array) and any(device.platform != "cpu" for device in ids.devices())
    if not is_on_accelerator or ids.size < MIN_DEVICE_SUMMARY_LENGTH:
        ids = np.asarray(ids)
    with jax.ensure_compile_time_eval():
        # Unsigned, a negative id exceeds all others, so one pass suffices if there is none.
        unsigned_max = int(ids.view(get_unsigned_dtype(ids.dtype)).max())
        if unsigned_max <= get_integer_range(ids.dtype)[1]:
            return 0, unsigned_max
        return int(ids.min()), int(ids.max())


def bind_segment_ids(segment_ids: Operand, num_segments: Int | None, check: bool) -> BoundIds:
    ids = as_int_vector("segment_ids", segment_ids)
    validate_element_count("segment_ids", ids.shape[0], extra_count=1)
    if num_segments is None and is_abstract(ids):
        raise ArgumentError(
            "num_segments is required when segment_ids is traced, because the result's shape must be static; "
            "got num_segments=None. Pass the number of segments."
        )
    reads_ids = not is_abstract(ids) and ids.size > 0 and (check or num_segments is None)
    min_id, max_id = _compute_id_range(ids) if reads_ids else (0, -1)
    segment_count = as_size("num_segments", max(max_id + 1, 0) if num_segments is None else num_segments)
    validate_element_count("the list of segments", segment_count, extra_count=1)
    if check and (min_id < 0 or max_id > segment_count):
        raise ArgumentError(format_id_error(min_id if min_id < 0 else max_id, segment_count))
    return BoundIds(ids, segment_count, needs_runtime_check=check and is_abstract(ids))
