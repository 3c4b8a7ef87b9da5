"""Internal ops and helpers that several op families use."""

from jops._ops.shared import accelerator, cpu  # noqa: F401  (importing them registers their implementations)
