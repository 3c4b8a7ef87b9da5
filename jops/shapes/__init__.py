"""Shape rules: the shape and dtype of an op's result, without running the op.

`jops.shapes.<op>` takes the same arguments as the op, except that samplers take no key. Any object with a `.shape`
and a `.dtype` can replace an array. It returns a `jax.ShapeDtypeStruct`, or raises the same error as the op, because
the op validates its arguments with this rule.

>>> jops.shapes.unfold(jax.ShapeDtypeStruct((16, 480_000), "float32"), -1, 400, 160)
ShapeDtypeStruct(shape=(16, 2998, 400), dtype=float32)
"""

from jops.shapes._collectives import halo, receive, recv, shift
from jops.shapes._creation import assign_value, broadcast, empty, eye, full, int_array, shape_broadcast
from jops.shapes._groups import group_by, run_lengths
from jops.shapes._inputs import data
from jops.shapes._packing import from_sequences, pack, unpack
from jops.shapes._padding import constant_pad_nd, pad_to, pad_to_multiple
from jops.shapes._random import gaussian, randint, randperm, truncated_gaussian, uniform
from jops.shapes._repeat import repeat_indices, repeat_interleave, segments
from jops.shapes._rolling import rolling
from jops.shapes._segments import segment_cumsum, segment_reduce, segment_softmax
from jops.shapes._triangles import pack_triangle, tril_indices, triu_indices, unpack_triangle
from jops.shapes._views import as_strided, as_strided_scatter, required_storage
from jops.shapes._views import set as set
from jops.shapes._windows import col2im, fold, im2col, unfold

__all__ = [
    "as_strided", "as_strided_scatter", "assign_value", "broadcast", "col2im", "constant_pad_nd", "data", "empty",
    "eye", "fold", "from_sequences", "full", "gaussian", "group_by", "halo", "im2col", "int_array", "pack",
    "pack_triangle", "pad_to", "pad_to_multiple", "randint", "randperm", "receive", "recv", "repeat_indices",
    "repeat_interleave", "required_storage", "rolling", "run_lengths", "segment_cumsum", "segment_reduce",
    "segment_softmax", "segments", "shape_broadcast", "shift", "tril_indices", "triu_indices", "truncated_gaussian",
    "unfold", "uniform", "unpack", "unpack_triangle",
]  # fmt: skip
