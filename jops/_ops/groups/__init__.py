"""Ragged structure found in data: groups of equal ids, and runs of equal values."""

from jops._ops.groups import accelerator, cpu  # noqa: F401  (importing them registers their implementations)
