"""Indices of the triangles of a matrix, and triangles packed into vectors."""

from jops._ops.triangles import cpu  # noqa: F401  (importing it registers its implementations)
