"""Random samplers and permutations, on a counter-based bit generator."""

from jops._ops.random import accelerator, cpu  # noqa: F401  (importing them registers their implementations)
