"""Shared test helpers: building arguments from the table, calling ops and comparing results."""

import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests import oracle
from tests.table import DTYPE, TABLE, ArraySpec

COUNT_NAMES = ("repeats", "lengths", "x_shape", "segment_ids")


def make_data(shape, dtype=np.float32, seed=0):
    """Small integer values, so that sums are exact in every dtype."""
    rng = np.random.default_rng(seed)
    real, imag = rng.integers(0, 2 if dtype == np.bool_ else 8, (2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def build_arguments(sample, dtype=np.float32, seed=0):
    def build_value(index, name, spec):
        if isinstance(spec, ArraySpec):
            return make_data(spec.shape, np.int32 if name in COUNT_NAMES else dtype, (seed, index))
        return dtype if spec is DTYPE else spec

    return {name: build_value(index, name, spec) for index, (name, spec) in enumerate(sample.items())}


def get_traceable_names(sample):
    return [name for name, value in sample.items() if isinstance(value, ArraySpec | np.ndarray | np.generic)]


TRACEABLE_OPS = [op for op in TABLE if get_traceable_names(TABLE[op].samples[0])]


def _perturb_value(name, value, variant):
    delta = value.dtype.type(variant)
    if name in ("repeats", "lengths") and value.ndim:
        rolled = np.roll(value, variant)
        return rolled - (rolled > 0) * value.dtype.type(variant // 3)
    if name == "segment_ids":
        return np.roll(value, variant)
    if name == "x" and value.dtype.kind in "ib":
        return value ^ delta
    if name in ("x_shape", "y_shape"):
        return value + delta * (np.arange(len(value)) == 0)
    must_decrease = name in ("offset", "repeats", "low") or (name == "high" and value.dtype.kind == "i")
    if must_decrease:
        may_be_negative = np.any(value < 0) or value.dtype.kind == "f"
        return value - (delta if may_be_negative else np.minimum(value, delta))
    return value + delta


def perturb_arguments(sample, variant):
    """Valid arguments in which every traceable value depends on the integer `variant`, where possible."""
    arguments = build_arguments(sample)
    for name in get_traceable_names(sample):
        if isinstance(sample[name], ArraySpec):
            arguments[name] = arguments[name] + variant
        else:
            arguments[name] = _perturb_value(name, sample[name], variant)
    return arguments


def stack_arguments(batch_elements, names, axis=0):
    return {name: np.stack([arguments[name] for arguments in batch_elements], axis) for name in names}


def partition_arguments(op, arguments):
    """The op as a function of a dict of its traceable arguments, and that dict."""
    traced = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray | np.generic)}
    function = partial(getattr(jops, op), **arguments)
    return lambda values: function(**values), traced


def compute_expected(op, arguments):
    return getattr(oracle, op)(**arguments)


def apply_shape_rule(op, arguments):
    return getattr(jops.shapes, op)(**{name: value for name, value in arguments.items() if name != "key"})


def assert_trees_equal(actual, expected, exact=True):
    """Compare shapes, dtypes and values. With `exact=False`, floats may differ by rounding."""
    actual_leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(actual)]
    expected_leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(expected)]
    chex.assert_trees_all_equal_shapes_and_dtypes(actual_leaves, expected_leaves)
    for leaves in zip(actual_leaves, expected_leaves, strict=True):
        dtype = leaves[0].dtype
        if exact or not jnp.issubdtype(dtype, jnp.inexact):
            np.testing.assert_array_equal(*(x.astype(np.float32) if dtype.kind == "V" else x for x in leaves))
        else:
            tolerance = (1 if dtype.itemsize == 2 else 16) * float(jnp.finfo(dtype).eps)
            np.testing.assert_allclose(*(x.astype(complex) for x in leaves), rtol=tolerance, atol=tolerance)


def assert_matches_oracle(op, result, arguments):
    assert_trees_equal(result, compute_expected(op, arguments), TABLE[op].is_data_movement)


def is_poisoned(result):
    if isinstance(result, jops.Segments):
        result = result._replace(mask=~result.mask)

    def is_leaf_poisoned(leaf):
        fill = jnp.zeros(1, leaf.dtype).at[5].get(mode="fill")
        return np.array_equal(leaf, np.broadcast_to(fill, leaf.shape), equal_nan=True)

    return all(map(is_leaf_poisoned, jax.tree.leaves(jax.device_get(result))))


def parametrize_cases(field, table=TABLE, where=lambda op, case: True):
    """Parametrize `op` and `case` over one list field of `OpInfo`."""
    cases = [
        (op, i, case) for op, entry in table.items() for i, case in enumerate(getattr(entry, field)) if where(op, case)
    ]
    return pytest.mark.parametrize(
        "op, case", [pytest.param(op, case, id=f"{op}-{index}") for op, index, case in cases]
    )


def expect_runtime_error(match):
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=match)


def make_mesh(kind, **sizes):
    """A mesh of the four CPU devices, with "Auto" or "Explicit" axes."""
    types = (getattr(jax.sharding.AxisType, kind),) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))


def list_selected_implementations(function, *arguments):
    """The implementations in the lowered program, as a set of "Op.function" and "Op.reference"."""
    text = jax.jit(function).lower(*arguments).as_text(debug_info=True)
    return set(re.findall(r"jops\.(\w+\.\w+)", text))


cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it tests a CPU implementation")


def parametrize_boundaries(*thresholds):
    """Parametrize `n` over each threshold and its two neighbours."""
    return pytest.mark.parametrize("n", [threshold + delta for threshold in thresholds for delta in (-1, 0, 1)])


def assert_movement_matches_oracle(op, x, *arguments, **options):
    """Compare an op that only moves data with its oracle: the result, and for float32 the gradient."""

    def apply_op(module, x):
        return getattr(module, op)(x, *arguments, **options)

    if x.dtype != np.float32:
        assert_trees_equal(apply_op(jops, x), apply_op(oracle, x))
        return

    @jax.jit
    def compute_result_and_gradient(x, cotangent):
        result, pull_back = jax.vjp(partial(apply_op, jops), x)
        return result, pull_back(cotangent)[0]

    # The oracle, applied to indices that count from 1, gives the source index of each output element.
    source_indices = apply_op(oracle, np.arange(1, x.size + 1).reshape(x.shape))
    cotangent = make_data(source_indices.shape, seed=1)
    gradient = np.bincount(source_indices.ravel(), cotangent.ravel(), x.size + 1)[1:]
    expected = apply_op(oracle, x), np.float32(gradient).reshape(x.shape)
    assert_trees_equal(compute_result_and_gradient(x, cotangent), expected)
