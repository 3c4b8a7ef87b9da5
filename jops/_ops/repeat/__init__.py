"""Run-length decoding: `repeat_indices`, `repeat_interleave`, `segments`, and the base of all ragged ops."""

from jops._ops.repeat import accelerator, cpu  # noqa: F401  (importing them registers their implementations)
