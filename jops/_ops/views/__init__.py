"""Strided views: `set`, `as_strided` and `as_strided_scatter`."""

from jops._ops.views import accelerator, cpu  # noqa: F401  (importing them registers their implementations)
