"""Compares jops with stock JAX, NumPy and PyTorch. Run it with `python -m benchmarks`."""
