"""Sliding windows and their overlap-add: `unfold`, `fold`, `im2col` and `col2im`."""

from jops._ops.windows import accelerator, cpu  # noqa: F401  (importing them registers their implementations)
