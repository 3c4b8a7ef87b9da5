"""Padding with a constant value."""

from jops._ops.padding import cpu  # noqa: F401  (importing it registers its implementations)
