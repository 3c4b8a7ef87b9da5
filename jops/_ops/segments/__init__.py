"""Reductions and scans over segments of an axis."""

# Importing these registers their implementations.
from jops._ops.segments import accelerator, accelerator_scan, cpu, cpu_broadcast, cpu_unsorted  # noqa: F401
