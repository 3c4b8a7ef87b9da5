"""`jax.debug_nans` and `jax.debug_infs` report the invalid values in a result, and no others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests.support import (
    assert_matches_oracle,
    build_arguments,
    compute_expected,
    parametrize_cases,
    partition_arguments,
)
from tests.table import OPS, ArraySpec

pytestmark = pytest.mark.usefixtures("skip_llvm_optimization")


def has_finite_result(op, case):
    return all(
        np.isfinite(np.asarray(leaf, complex)).all()
        for leaf in jax.tree.leaves(compute_expected(op, build_arguments(case)))
    )


@parametrize_cases("samples", where=has_finite_result)
def test_finite_result_and_gradient_do_not_raise(op, case):
    arguments = build_arguments(case)
    function, operands = partition_arguments(op, arguments)
    floats = {name: x for name, x in operands.items() if isinstance(case[name], ArraySpec) and x.dtype == np.float32}
    with jax.debug_nans(True), jax.debug_infs(True):
        with jax.disable_jit():
            assert_matches_oracle(op, function(operands), arguments)
        if floats:
            result, pull_back = jax.vjp(jax.jit(lambda floats: function(operands | floats)), floats)
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(pull_back(result)))


@pytest.mark.parametrize("reduce", ["mean", "sum", "max", "min", "var", "std"])
@pytest.mark.parametrize("min_count", [None, 1])
def test_padding_of_rolling_is_not_reported(reduce, min_count):
    def compute_loss(x):
        return jops.rolling(x, 0, 3, padding="causal", reduce=reduce, min_count=min_count).sum()

    x = jnp.array([1.0, 3.0, 2.0])
    expected = jax.value_and_grad(compute_loss)(x)
    for disable_jit in (False, True):
        with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit(disable_jit):
            value, gradient = jax.value_and_grad(compute_loss)(x)
        np.testing.assert_allclose([value, *gradient], [expected[0], *expected[1]])


@pytest.mark.parametrize("mode, value", [(jax.debug_nans, np.nan), (jax.debug_infs, np.inf)], ids=["nan", "inf"])
@pytest.mark.parametrize(
    "op", [op for op in OPS if any(isinstance(spec, ArraySpec) for spec in OPS[op].samples[0].values())]
)
def test_invalid_result_raises_floating_point_error(op, mode, value):
    case = OPS[op].samples[0]
    invalid = {
        name: np.full(spec.shape, value, np.float32) for name, spec in case.items() if isinstance(spec, ArraySpec)
    }
    function, operands = partition_arguments(op, build_arguments(case) | invalid)
    # The softmax of infinities is NaN.
    with (jax.debug_nans if op == "segment_softmax" else mode)(True):
        for call in (function, jax.jit(function)):
            with pytest.raises(FloatingPointError):
                call(operands)
