"""Pure, jitted JAX ops that are fast and never silently wrong."""

from jops import errors, shapes
from jops._checks.assertions import checks
from jops._checks.checked import checked
from jops._explain.explanation import Explanation, explain
from jops._ops.collectives.api import halo, recv, shift
from jops._ops.creation import assign_value, empty, eye, full, int_array, shape_broadcast
from jops._ops.groups.api import group_by, run_lengths
from jops._ops.packing.api import from_sequences, pack, unpack
from jops._ops.padding.api import constant_pad_nd, pad_to, pad_to_multiple
from jops._ops.random.api import gaussian, randint, randperm, truncated_gaussian, uniform
from jops._ops.repeat.api import repeat_indices, repeat_interleave, segments
from jops._ops.rolling.api import rolling
from jops._ops.segments.api import segment_cumsum, segment_reduce, segment_softmax
from jops._ops.triangles.api import pack_triangle, tril_indices, triu_indices, unpack_triangle
from jops._ops.views.api import as_strided, as_strided_scatter
from jops._ops.views.api import set as set
from jops._ops.windows.api import col2im, fold, im2col, unfold
from jops.shapes._groups import Groups
from jops.shapes._repeat import Segments

# `set` is left out, so that a star import keeps the builtin.
__all__ = [
    "Explanation", "Groups", "Segments", "as_strided", "as_strided_scatter", "assign_value", "checked", "checks",
    "col2im", "constant_pad_nd", "empty", "errors", "explain", "eye", "fold", "from_sequences", "full", "gaussian",
    "group_by", "halo", "im2col", "int_array", "pack", "pack_triangle", "pad_to", "pad_to_multiple", "randint",
    "randperm", "recv", "repeat_indices", "repeat_interleave", "rolling", "run_lengths", "segment_cumsum",
    "segment_reduce", "segment_softmax", "segments", "shape_broadcast", "shapes", "shift", "tril_indices",
    "triu_indices", "truncated_gaussian", "unfold", "uniform", "unpack", "unpack_triangle",
]  # fmt: skip
