"""The benchmarks, one module per op family. Every candidate materialises its result."""

from benchmarks.families import creation, groups, padding, ragged, sampling, segments, steps, views, windows

__all__ = ["creation", "groups", "padding", "ragged", "sampling", "segments", "steps", "views", "windows"]
