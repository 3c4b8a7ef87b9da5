"""Conversions between padded and packed sequences: `pack`, `unpack` and `from_sequences`."""

from jops._ops.packing import accelerator, cpu  # noqa: F401  (importing them registers their implementations)
