"""Test data for rolling statistics."""

import numpy as np

REDUCTIONS = ["mean", "sum", "max", "min", "var", "std"]


def make_random_walk(*shape, mean=100.0, nan_fraction=0.0):
    rng = np.random.default_rng(shape)
    x = np.float32(mean + rng.standard_normal(shape).cumsum(-1) / 10)
    return np.where(rng.random(shape) < nan_fraction, np.float32(np.nan), x)
