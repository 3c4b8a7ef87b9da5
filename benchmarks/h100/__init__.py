"""Estimates the benchmarks for an H100 without a GPU: `python -m benchmarks.h100`. Requires the `h100` extra."""
